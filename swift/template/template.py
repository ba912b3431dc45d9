"""A tokenizer's own chat template, with the run's system text and length limit."""

import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property, partial
from pathlib import Path
from typing import Any

from transformers import PreTrainedTokenizerBase, TokenizersBackend

from swift.rl_core.pictures import IMAGE_TAG, Pictures
from swift.rl_core.requests import ImagePrompt, Messages, without_reply
from swift.rl_core.turns import Turn
from swift.template.fallbacks import fallback_template
from swift.template.markup import MARKER, Markup, serialize_arguments
from swift.template.pictures import PictureReader
from swift.template.react import as_react
from swift.template.replies import OPEN_THINKING, Reply, ReplyRenderer
from swift.template.truncation import truncate_messages
from swift.utils.errors import UserError, read_text
from swift.utils.logger import get_logger

_OPENING_TOKENS = 10  # enough for an open <think> tag, even at a byte a token


@dataclass(frozen=True)
class Template:
    """Each `row` is a sample's `to_template_dict()`."""

    tokenizer: PreTrainedTokenizerBase
    default_system: str | None = None
    max_length: int | None = None
    truncation_strategy: str | None = None  # None leaves the choice to the trainer
    enable_thinking: bool | None = None
    response_prefix: str | None = None  # takes the place of a <think> that the template opens
    picture_reader: PictureReader | None = None  # for a vision-language model
    agent_template: str | None = None  # react_grpo, in place of the chat template's own form for tools
    tools: tuple[dict[str, Any], ...] = field(default=(), compare=False)  # for rows that list none
    use_chat_template: bool = True  # if False, a prompt is its one user message's text

    @cached_property
    def markup(self) -> Markup:
        return Markup(self._apply_chat_template, self.tokenizer.bos_token or "")

    @cached_property
    def end_of_turn_id(self) -> int | None:
        """The special token that closes an assistant's turn. A base model's EOS is often another one."""
        if not self.tokenizer.chat_template:
            return self.tokenizer.eos_token_id
        dialogue = [{"role": "user", "content": "?"}, {"role": "assistant", "content": MARKER}]
        closing = self.tokenize(self._apply_chat_template(dialogue, False).rpartition(MARKER)[2])
        added = self.tokenizer.added_tokens_decoder
        special = (token for token in closing if token in added and added[token].content.strip())
        return next(special, self.tokenizer.eos_token_id)

    @property
    def stop_ids(self) -> set[int]:
        return {token for token in (self.end_of_turn_id, self.tokenizer.eos_token_id) if token is not None}

    def render_prompt(self, row: Mapping[str, Any], for_sampling: bool = True) -> str:
        """A dataset's own response is whole, so only sampling gets `response_prefix`. A row's prefill precedes it."""
        messages, prefill = row["messages"], get_prefill(row)
        context = without_reply(messages)
        if not for_sampling:
            depends_on_reply = len(context) < len(messages) and (prefill or Reply.parse(messages[-1]).reasoning)
            return self.split_dialogue(row)[0] if depends_on_reply else self._render(row, context, True)
        if prefill and "think>" not in prefill:  # the template may write a header before an answer
            reply = {"role": "assistant", "content": prefill + MARKER}
            return self.split_dialogue({**row, "messages": [*context, reply]})[0]
        prompt, prefix = self._render(row, context, True), prefill or self.response_prefix
        return prompt if prefix is None else OPEN_THINKING.sub("", prompt) + prefix

    def render_next(self, row: Mapping[str, Any]) -> str:
        """The prompt for the next reply, which continues a trailing assistant message."""
        prompt, last = self.render_prompt(row), row["messages"][-1]
        opening = get_prefill(row) or self.response_prefix or "".join(OPEN_THINKING.findall(prompt))
        return prompt + last["content"].removeprefix(opening) if last["role"] == "assistant" else prompt

    def split_dialogue(self, row: Mapping[str, Any]) -> tuple[str, str]:
        """The prompt and the last message's text. Raises UserError if the template would lose any of that message."""
        messages, prefill = row["messages"], get_prefill(row)
        is_chat = self.use_chat_template or self.markup.is_rendered(messages[0]["content"])
        end_id = self.end_of_turn_id if is_chat else self.tokenizer.eos_token_id
        has_think_tags = bool(self.agent_template) or "think>" in str(self.tokenizer.chat_template)
        end_token = "" if end_id is None else self.decode([end_id])
        prompt, text = ReplyRenderer(partial(self._render, row), end_token, has_think_tags).split_dialogue(messages)
        if prefill and messages[-1]["content"].startswith(prefill):
            # The prompt may have opened the think block already.
            start, following = (
                prefill.lstrip().removeprefix("<think>").lstrip(),
                messages[-1]["content"][len(prefill) :],
            )
            if match := re.search(rf"(<think>\s*)?{re.escape(start)}(?={re.escape(following[:1].strip())})", text):
                return prompt + text[: match.end()], text[match.end() :]
        return prompt, text

    def truncate(
        self, row: Mapping[str, Any], limit: int, for_sampling: bool = True
    ) -> tuple[Messages, list[int]] | None:
        """The messages and their prompt's ids, cut to `limit` tokens, or None if they cannot be."""
        return truncate_messages(
            self, row["messages"], limit, lambda cut: self.encode_prompt({**row, "messages": cut}, for_sampling)
        )

    def encode_turn(self, row: Mapping[str, Any], end: int) -> Turn:
        """The dataset's own reply that ends the first `end` messages."""
        messages = row["messages"][:end]
        images = row.get("images", [])[: sum(message["content"].count(IMAGE_TAG) for message in messages)]
        own = {**row, "messages": messages, "images": images}
        (prompt, pictures), reply = self.encode_with_images(own, False), self.encode_reply(own)
        return Turn(prompt, reply, [1] * len(reply), [], pictures)

    def encode_prompt(self, row: Mapping[str, Any], for_sampling: bool = True) -> list[int]:
        return self.tokenize(self.render_prompt(row, for_sampling))

    def encode_with_images(self, row: Mapping[str, Any], for_sampling: bool) -> tuple[list[int], Pictures | None]:
        """The prompt with a placeholder for each of its images' tokens."""
        reader = self.picture_reader
        if reader and row.get("images"):
            ids, pictures, _ = reader.encode(self.render_prompt(row, for_sampling), row["images"])
            return ids, pictures
        if row.get("images"):
            raise UserError(
                "it has images, which the model cannot see without a vision tower, a processor and a chat template. "
                'To train without them, give --columns \'{"images": "_"}\''
            )
        ids = self.encode_prompt(row, for_sampling)
        has_tag = any(IMAGE_TAG in message["content"] for message in row["messages"] if message["role"] == "user")
        if reader and (has_tag or reader.token_id in ids):
            raise UserError(
                f"it has {IMAGE_TAG if has_tag else self.decode([reader.token_id])} in its text, but no image. "
                'If that is in another column, give --columns \'{"yours": "images"}\''
            )
        return ids, None

    def image_prompt(self, bare_ids: list[int], pictures: Pictures) -> ImagePrompt:
        reader = self.picture_reader
        assert reader
        return ImagePrompt(tuple(bare_ids), pictures.files, reader.max_pixels, tuple(reader.size.items()))

    def save(self, folder: Path) -> None:
        processor = self.picture_reader and self.picture_reader.processor
        # A processor's part for videos, which we may not have loaded, can do with the image processor's own file.
        for part in (processor, processor.image_processor) if processor else (self.tokenizer,):
            part.save_pretrained(folder)

    def encode(self, row: Mapping[str, Any]) -> dict[str, list[int]]:
        """A whole dialogue, as a reward model reads it. Past `max_length` it loses user content, or else its start."""

        def encode_messages(messages: Messages) -> list[int]:
            return self.tokenize(self._render(row, messages, False))

        cut = truncate_messages(self, row["messages"], self.max_length, encode_messages) if self.max_length else None
        return {"input_ids": cut[1] if cut else encode_messages(row["messages"])[-(self.max_length or 0) :]}

    def data_collator(self, encoded: Sequence[Mapping[str, list[int]]]) -> dict[str, Any]:
        """Padded tensors. ms-swift's has `labels` too, which plugins remove."""
        return {"labels": None} | dict(
            self.tokenizer.pad(
                list(encoded), padding_side="right", return_attention_mask=True, return_tensors="pt", verbose=False
            )
        )

    def encode_reply(self, row: Mapping[str, Any]) -> list[int]:
        """The last message as the model would write it after the prompt, with the token that ends it."""
        prompt, text = self.split_dialogue(row)
        prompt_ids, joined_ids = self.tokenize(prompt), self.tokenize(prompt + text)
        is_clean_cut = joined_ids[: len(prompt_ids)] == prompt_ids  # or a token spans the two
        return joined_ids[len(prompt_ids) :] if is_clean_cut else self.tokenize(text)

    def decode(self, token_ids: list[int]) -> str:
        return self.tokenizer.decode(token_ids, clean_up_tokenization_spaces=False)

    def decode_batch(self, sequences: list[list[int]]) -> list[str]:
        """`decode` on every core, and without transformers' check of each id, unless the class decodes its own way."""
        kind = type(self.tokenizer)
        if any(getattr(kind, name, None) is not getattr(TokenizersBackend, name) for name in ("decode", "_decode")):
            return list(map(self.decode, sequences))
        return self.tokenizer.backend_tokenizer.decode_batch(sequences, skip_special_tokens=False)

    def decode_replies(self, prompts: Sequence[Sequence[int]], replies: list[list[int]]) -> list[str]:
        """Thinking templates open the reply's <think> block in the prompt. The reply's text gets it back."""
        texts = self.decode_batch(replies)
        if self.response_prefix is not None:
            return [self.response_prefix + text for text in texts]
        openings = map(OPEN_THINKING.search, self.decode_batch([list(ids[-_OPENING_TOKENS:]) for ids in prompts]))
        return [(opening[0] if opening else "") + text for opening, text in zip(openings, texts, strict=True)]

    def decode_reply(self, prompt_ids: list[int], reply_ids: list[int]) -> str:
        return self.decode_replies([prompt_ids], [reply_ids])[0]

    def _render(self, row: Mapping[str, Any], messages: Messages, add_generation_prompt: bool, **overrides: Any) -> str:
        tools = row.get("tools") or list(self.tools) or None
        if not self.use_chat_template:
            return self._join_contents(messages, bool(tools or row.get("images")))
        user_index = int(messages[0]["role"] == "system" and len(messages) > 1)
        first_content = messages[user_index]["content"]
        if self.default_system and messages[0]["role"] != "system":
            messages, user_index = [{"role": "system", "content": self.default_system}, *messages], 1
        if is_rendered := self.markup.is_rendered(first_content):
            _check_rendered_prompt(first_content, messages[:user_index], tools or [])
            if add_generation_prompt and len(messages) == user_index + 1:
                return self.markup.complete_prompt(first_content)
            messages, tools = [{"role": "user", "content": MARKER}, *messages[user_index + 1 :]], None
        if tools and self.agent_template:
            messages, tools = as_react(messages, tools), None
        if any(message.get("tool_calls") for message in messages) and self.markup.needs_json_arguments:
            messages = serialize_arguments(messages)
        options = {} if self.enable_thinking is None else {"enable_thinking": self.enable_thinking}
        options |= row.get("chat_template_kwargs", {}) | overrides | {"tools": tools}
        text = self._apply_chat_template(messages, add_generation_prompt, bool(row.get("images")), options)
        return self.markup.strip_generation_prompt(first_content) + text.partition(MARKER)[2] if is_rendered else text

    def _join_contents(self, messages: Messages, has_tools_or_images: bool) -> str:
        if has_tools_or_images or [message["role"] for message in without_reply(messages)] != ["user"]:
            raise UserError(
                "--use_chat_template false takes one user message, with no system text, earlier turns, tools or "
                "images. Put it all in the prompt's text, or remove the flag"
            )
        return self._added_bos + "".join(message["content"] for message in messages).removeprefix(self._added_bos)

    def _apply_chat_template(
        self,
        messages: Messages,
        add_generation_prompt: bool,
        has_images: bool = False,
        options: Mapping[str, Any] | None = None,
    ) -> str:
        if self.picture_reader:
            messages = self.picture_reader.with_parts(messages, has_images)
        try:
            text = self.tokenizer.apply_chat_template(
                messages, add_generation_prompt=add_generation_prompt, tokenize=False, **options or {}
            )
        except Exception as error:  # a template is a program, which can fail in any way
            raise UserError(f"the chat template failed: {error}") from error
        opening = self._added_bos if self.picture_reader else ""  # a processor adds it where the template has none
        return opening + text.removeprefix(opening)

    @cached_property
    def _added_bos(self) -> str:
        """The BOS token, if the tokenizer adds it to plain text."""
        adds_bos = self.tokenizer("")["input_ids"][:1] == [self.tokenizer.bos_token_id]
        return self.tokenizer.bos_token if adds_bos else ""

    def tokenize(self, text: str) -> list[int]:
        return self.tokenizer(text, add_special_tokens=False, verbose=False)["input_ids"]


def get_prefill(row: Mapping[str, Any]) -> str:
    """The text that this row's reply starts with, which is part of its prompt."""
    return str(row.get("chat_template_kwargs", {}).get("response_prefix") or "")


def _check_rendered_prompt(text: str, system_messages: Messages, tools: list[Any]) -> None:
    """A rendered prompt is used as it is, so it must already have what the template would add."""
    names = [tool.get("function", tool).get("name", "") for tool in tools]
    required = [(message["content"].strip(), "the system text (--system or the row's)") for message in system_messages]
    required += [(name, f"the tool {name}") for name in names]
    if missing := next((description for part, description in required if part not in text), None):
        raise UserError(
            f"its prompt is already rendered with the chat template, without {missing}. Give it as plain messages"
        )


def get_template(
    processor: Any,
    default_system: str | None = None,
    max_length: int | None = None,
    *,
    template_type: str | None = None,
    truncation_strategy: str | None = None,
    enable_thinking: bool | None = None,
    response_prefix: str | None = None,
    max_pixels: int | None = None,
    agent_template: str | None = None,
    use_chat_template: bool = True,
) -> Template:
    """A tokenizer's or a processor's template. One that has none is given `template_type`, and is saved with it."""
    reader = None
    if hasattr(processor, "image_processor"):
        template = processor.chat_template or processor.tokenizer.chat_template
        processor.chat_template = processor.tokenizer.chat_template = template
        reader, processor = PictureReader(processor, max_pixels) if template else None, processor.tokenizer
    if not use_chat_template:
        given = {"--system": default_system, "--template": template_type, "--agent_template": agent_template}
        given_flags = [flag for flag, value in given.items() if value]
        if flags := given_flags + ["--enable_thinking"] * (enable_thinking is not None):
            raise UserError(f"{flags[0]} needs the chat template. Remove it, or --use_chat_template false.")
    elif not processor.chat_template:
        processor.chat_template = fallback_template(template_type, processor)
    elif template_type:
        get_logger().info("--template %s has no effect. The tokenizer has a chat template of its own.", template_type)
    if enable_thinking is not None and "enable_thinking" not in str(processor.chat_template):
        get_logger().info("--enable_thinking has no effect. This chat template has no such switch.")
    if agent_template not in (None, "react_grpo"):
        raise UserError(
            f"agent_template must be react_grpo, or None for the template's own, but is {agent_template!r}."
        )
    if truncation_strategy not in (None, "left", "delete"):
        raise UserError(f"truncation_strategy must be left or delete, but is {truncation_strategy!r}.")
    if (
        default_system
        and default_system.endswith(".txt")
        and (" " not in default_system or Path(default_system).is_file())
    ):
        default_system = read_text(Path(default_system)).removesuffix("\n")
    elif default_system:
        default_system = default_system.replace("\\n", "\n")
    prefix = response_prefix and response_prefix.replace("\\n", "\n")
    return Template(
        processor,
        default_system,
        max_length,
        truncation_strategy,
        enable_thinking,
        prefix,
        reader,
        agent_template,
        use_chat_template=use_chat_template,
    )
