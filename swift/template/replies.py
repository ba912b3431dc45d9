"""A dialogue to its prompt and the text of its last reply, which has all of its content, reasoning and tool calls."""

import re
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

from swift.rl_core.requests import Messages
from swift.template.markup import MARKER
from swift.utils.errors import UserError

OPEN_THINKING = re.compile(r"<think>\s*\Z")
_CLOSED_THINKING = re.compile(r"</think>\s*\Z")
_SECOND_THINKING = re.compile(r"</?think>\s*<think>")
_REASONING_KEYS = ("reasoning_content", "thinking", "reasoning")  # templates differ in which one they read
_CALL_END_TOKENS = ("<|call|>", "<|tool_response>", "<|eom_id|>")  # end a turn in gpt-oss, Gemma 4 and Llama 3.1
_THINKING_ON = {"enable_thinking": True, "thinking": True}  # the second is DeepSeek's switch
_MINIMAL_CONTEXT = [{"role": "user", "content": "?"}]
_TAIL_LENGTH = 32  # characters: enough for a think tag and the whitespace after it


@dataclass(frozen=True)
class Reply:
    message: dict[str, Any]
    reasoning: str
    answer: str  # the content without its think block
    think_block: str  # as the content has it, with the whitespace that follows

    @classmethod
    def parse(cls, message: dict[str, Any]) -> "Reply":
        content = message["content"]
        before, tag, after = content.partition("</think>")
        inline = before.lstrip().removeprefix("<think>") if tag else ""
        inline, answer = (inline, after.lstrip()) if tag and "<think>" not in inline else ("", content)
        parts = [inline, *(str(message.get(key) or "") for key in _REASONING_KEYS)]
        reasoning = "\n\n".join(filter(None, dict.fromkeys(part.strip() for part in parts)))
        think_block = content[: len(content) - len(answer)] if reasoning == inline.strip() else ""
        return cls(message, reasoning, answer, think_block)

    def build_message(self, reasoning: str) -> dict[str, Any]:
        """With `reasoning` in the fields for it, and no think block in the content."""
        message = {key: value for key, value in self.message.items() if key not in _REASONING_KEYS}
        return message | {"content": self.answer} | dict.fromkeys(_REASONING_KEYS if reasoning else (), reasoning)

    def find_defect(self, prompt: str, text: str) -> str | None:
        """Why `text` cannot stand for this reply after `prompt`, or None."""
        content, tail = self.message["content"], prompt[-_TAIL_LENGTH:]
        if self.answer.strip() not in text:
            calls = " beside tool calls" if self.message.get("tool_calls") else ""
            return f"the chat template does not write all of a reply's content{calls}. Edit the content"
        if text.count(self.reasoning) <= self.answer.count(self.reasoning) and self.reasoning:
            return "the chat template does not write a reply's reasoning. Remove it, or use a template that does"
        if name := self._find_missing_call(text):
            return (
                f"the chat template does not write a reply's call of {name}. "
                "Give --agent_template react_grpo and a tools column, or use a model whose template writes the call"
            )
        tag = OPEN_THINKING.search(tail) or _CLOSED_THINKING.search(tail)
        turn = (tag[0] if tag else "") + text
        has_second_start = len(_SECOND_THINKING.findall(turn)) > len(_SECOND_THINKING.findall(content))
        if has_second_start or turn.count("</think>") > max(1, content.count("</think>")):
            return "a reply has a think block in addition to the chat template's. Give it one at most, at its start"
        if OPEN_THINKING.search(tail) and "</think>" not in text:
            return "the chat template opens a think block that a reply does not close. Add </think> to its content"
        return None

    def _find_missing_call(self, text: str) -> str | None:
        functions = [call["function"] for call in self.message.get("tool_calls") or ()]
        names = [function["name"] for function in functions]
        # A mention of the name is no call, except in ReAct's form, where the content may hold the call itself.
        prose = "" if "Action Input:" in self.answer else f"{self.reasoning}\n{self.answer}"
        for name, function in zip(names, functions, strict=True):
            is_named = text.count(name) - prose.count(name) >= names.count(name)
            if not (is_named and all(word in text for word in _list_words(function["arguments"]))):
                return name
        return None


def _list_words(value: Any) -> list[str]:
    """The parts of a call's arguments that no template's quoting or escaping changes."""
    if isinstance(value, dict):
        value = [*value, *value.values()]
    if isinstance(value, list):
        return [word for item in value for word in _list_words(item)]
    return re.findall("[A-Za-z0-9]+", str(value)) if type(value) in (str, int) else []


@dataclass(frozen=True)
class ReplyRenderer:
    render: Callable[..., str]  # of messages, add_generation_prompt and the chat template's variables
    end_token: str
    has_think_tags: bool  # whether the model is known to write them

    def split_dialogue(self, messages: Messages) -> tuple[str, str]:
        """The prompt, and the last message as the model would write it after that, through its end token."""
        *context, message = messages
        if self.end_token and (content := message["content"].rstrip()).endswith(self.end_token):  # rendered already
            message = message | {"content": content.removesuffix(self.end_token)}
        reply, defects = Reply.parse(message), list[str]()
        # Where thinking is off, the prompt closes the think block, so reasoning needs the other prompt.
        for options in [{}, _THINKING_ON] if reply.reasoning else [{}]:
            prompt = self.render(context, True, **options)
            for text in map(self._end_turn, self._render_candidates(context, prompt, reply, options, defects)):
                if not (defect := reply.find_defect(prompt, text)):
                    is_in_thought = prompt.endswith("<|channel>thought\n") and "<channel|>" not in text  # Gemma 4's
                    return prompt, "<channel|>" * is_in_thought + text
                defects.append(defect)
        raise UserError(defects[-1] if defects else "the chat template does not write a reply. Use another template")

    def _render_candidates(
        self, context: Messages, prompt: str, reply: Reply, options: dict[str, Any], errors: list[str]
    ) -> Iterator[str]:
        """The reply's possible texts, starting with the one nearest to what the template writes for the dialogue."""

        def render_after(prefix: str, messages: Messages) -> Iterator[str]:
            try:
                dialogue = self.render(messages, False, **options)
            except UserError as error:
                errors.append(str(error))
                return
            if dialogue.startswith(prefix):
                yield dialogue.removeprefix(prefix)

        forms = reply.message, reply.build_message(reply.reasoning)
        for form in forms:
            yield from render_after(prompt, [*context, form])
        # Some templates rewrite earlier messages once a reply follows them.
        minimal_prompt = self.render(_MINIMAL_CONTEXT, True, **options)
        for form in forms:
            yield from render_after(minimal_prompt, [*_MINIMAL_CONTEXT, form])
        # Others drop a finished turn's think block, or write it otherwise than their prompt does.
        plain = self.render([*_MINIMAL_CONTEXT, {"role": "assistant", "content": MARKER}], False, **options)
        header = plain.rpartition(MARKER)[0]
        for body in render_after(header.rstrip(), [*_MINIMAL_CONTEXT, reply.build_message("")]) if header else ():
            yield self._write_think_block(prompt, header, reply) + body.removeprefix(header[len(header.rstrip()) :])

    def _write_think_block(self, prompt: str, header: str, reply: Reply) -> str:
        """What lies between `prompt` and the answer. `header` is what the template writes before a bare answer."""
        is_open = OPEN_THINKING.search(prompt[-_TAIL_LENGTH:])
        if not reply.reasoning:
            closing = _CLOSED_THINKING.search(header)
            return (closing[0] if closing else "</think>\n\n") if is_open else ""
        block = reply.think_block or (f"<think>\n{reply.reasoning}\n</think>\n\n" if self.has_think_tags else "")
        return block.lstrip().removeprefix("<think>").lstrip() if is_open else block

    def _end_turn(self, text: str) -> str:
        if text.rstrip().endswith(_CALL_END_TOKENS):
            return text.rstrip()
        return (
            text.rpartition(self.end_token)[0] if self.end_token and self.end_token in text else text
        ) + self.end_token
