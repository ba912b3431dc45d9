"""A dialogue at the terminal."""

import sys
from collections.abc import Callable, Collection, Iterator
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

from swift.dataset.rows import Malformed, Row, RowChecker
from swift.rl_core.pictures import IMAGE_TAG
from swift.template import Template
from swift.utils.logger import get_logger, printable

COMMANDS = "exit or quit; clear; reset-system; multi-line, after which # at a line's end sends the text; single-line"


@dataclass
class ReplyPrinter:
    template: Template
    prompt_ids: list[int]
    stop_ids: Collection[int]
    _shown: int = 0

    def show(self, token_ids: list[int]) -> None:
        text = self.template.decode_reply(self.prompt_ids, [one for one in token_ids if one not in self.stop_ids])
        self._print(text.rstrip("\N{REPLACEMENT CHARACTER}"))  # a token may hold part of a character

    def finish(self, text: str) -> None:
        self._print(f"{text}\n")

    def _print(self, text: str) -> None:
        print(printable(text[self._shown :]), end="", flush=True)
        self._shown = max(self._shown, len(text))


def chat(
    answer: Callable[[list[Row | Malformed]], list[dict[str, Any]]], sees_images: bool, streams: bool
) -> Iterator[dict[str, Any]]:
    """Until the person leaves, or the input ends."""
    get_logger().info("Type a message, or: %s.", COMMANDS)
    opening: list[dict[str, str]] = []
    messages, images, is_multi_line = opening, list[str](), False
    with suppress(EOFError):
        while (command := (text := _read(is_multi_line)).strip().lower()) not in ("exit", "quit"):
            if command in ("multi-line", "single-line"):
                is_multi_line = command == "multi-line"
            elif command in ("clear", "reset-system"):
                if command == "reset-system":
                    system = _read(is_multi_line, "System text, or default-system ")
                    opening = [] if system == "default-system" else [{"role": "system", "content": system}]
                messages, images = opening, []
            elif command:
                added = [_read(False, "Image path or URL ").strip() for _ in range(text.count(IMAGE_TAG) * sees_images)]
                row = {"messages": [*messages, {"role": "user", "content": text}], "images": images + added}
                for record in answer([RowChecker("chat")("This message", row)]):
                    messages, images = record["messages"], images + added
                    if not streams:
                        print(printable(record["response"]))
                    yield record


def _read(is_multi_line: bool, label: str = "") -> str:
    lines = [input(f"{label}<<< " if sys.stdin.isatty() else "")]
    while is_multi_line and not lines[-1].endswith("#"):
        lines.append(input())
    return "\n".join(lines).removesuffix("#" * is_multi_line)
