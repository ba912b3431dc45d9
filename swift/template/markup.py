"""What a chat template writes around messages, found by rendering small dialogues."""

import json
import re
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property
from typing import Any

from swift.rl_core.requests import Messages
from swift.rl_core.tree import common_prefix_length
from swift.utils.errors import UserError

MARKER = "0123456789"  # stands for a message's content, to find what the template writes around it
_USER = {"role": "user", "content": MARKER}
_FIRST_TAG = re.compile(r"<[^>]*>|\[[^\]]*\]|\S+")


@dataclass(frozen=True)
class Markup:
    render: Callable[[Messages, bool], str]  # of messages and add_generation_prompt
    bos_token: str

    def is_rendered(self, text: str) -> bool:
        """Whether `text` starts as the template starts a dialogue, and has a user's turn that the template closed."""
        return text.lstrip().startswith(self._first_tags) and (self._has_separator(text) or self._is_closed(text))

    def complete_prompt(self, text: str) -> str:
        """A rendered `text` with the template's BOS and generation prompt, if it lacks them."""
        if self._is_closed(text):
            text = text.removesuffix(self._user_suffix) + self._prompt.partition(MARKER)[2]
        bos_token = self.bos_token if self._prompt.startswith(self.bos_token) else ""
        return bos_token + text.removeprefix(bos_token)

    def strip_generation_prompt(self, text: str) -> str:
        """A rendered `text` up to the end of its last user content."""
        return self.complete_prompt(text).rpartition(self._separator)[0]

    def find_user_content(self, text: str) -> tuple[int, int]:
        """The start and stop indices of the first user content in `text`, which may be rendered."""
        if not self.is_rendered(text):
            return 0, len(text)
        first, _, rest = self._try_render([_USER, {"role": "assistant", "content": "?"}, _USER], True).partition(MARKER)
        second = rest.partition(MARKER)[0]
        header = first[len(first) - common_prefix_length(first[::-1], second[::-1]) :]
        if not header.strip() or header not in text:
            return 0, 0
        start = text.index(header) + len(header)
        stop = text.find(self._separator, start)
        return start, stop if stop >= 0 else len(text.removesuffix(self._user_suffix))

    @cached_property
    def needs_json_arguments(self) -> bool:
        """DeepSeek's templates fail on a call's `arguments` as a dict, or write its repr."""
        call = {"id": "123456789", "type": "function", "function": {"name": "f", "arguments": {"key": MARKER}}}
        reply: dict[str, Any] = {"role": "assistant", "content": "", "tool_calls": [call]}
        dialogue = [{"role": "user", "content": "?"}, reply]
        with_dict, with_json = (self._try_render(own, False) for own in (dialogue, serialize_arguments(dialogue)))
        return MARKER in with_json and (MARKER not in with_dict or "{'key'" in with_dict)

    def _has_separator(self, text: str) -> bool:
        return bool(self._separator) and self._separator in text

    def _is_closed(self, text: str) -> bool:
        suffix = self._user_suffix
        return bool(suffix.strip()) and self._separator not in suffix and text.endswith(suffix)

    @cached_property
    def _prompt(self) -> str:
        return self._try_render([_USER], True)

    @cached_property
    def _user_suffix(self) -> str:
        return self._try_render([_USER], False).partition(MARKER)[2]

    @cached_property
    def _separator(self) -> str:
        """From the end of a user's content through the assistant's header, without any think tags."""
        prompt = re.split("</?think>", self._prompt.partition(MARKER)[2])[0]
        dialogue = self._try_render([_USER, {"role": "assistant", "content": "?"}], False).partition(MARKER)[2]
        return prompt[: common_prefix_length(prompt, dialogue)].rstrip()

    @cached_property
    def _first_tags(self) -> tuple[str, ...]:
        prompts = self._prompt, self._try_render([{"role": "system", "content": MARKER}, _USER], True)
        headers = [prompt.partition(MARKER)[0] for prompt in prompts]
        headers += [header.removeprefix(self.bos_token) for header in headers]
        return tuple(match[0] for match in map(_FIRST_TAG.search, headers) if match)

    def _try_render(self, messages: Messages, add_generation_prompt: bool) -> str:
        """Empty if the template rejects the messages."""
        with suppress(UserError):
            return self.render(messages, add_generation_prompt)
        return ""


def serialize_arguments(messages: Messages) -> Messages:
    """With each tool call's `arguments` as JSON text."""

    def serialize_call(call: dict[str, Any]) -> dict[str, Any]:
        arguments = call["function"]["arguments"]
        text = arguments if isinstance(arguments, str) else json.dumps(arguments, ensure_ascii=False)
        return call | {"function": call["function"] | {"arguments": text}}

    return [
        message | {"tool_calls": list(map(serialize_call, calls))} if (calls := message.get("tool_calls")) else message
        for message in messages
    ]
