"""The one logger that the framework and its plugins write to."""

import logging
import re
import sys
import traceback
from collections.abc import Iterator
from contextlib import contextmanager

from swift.utils.redaction import redact_text

_CONTROL_CHARACTERS = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f\ud800-\udfff]")


def printable(text: str) -> str:
    """Users' and models' text must not be able to drive the terminal."""
    return _CONTROL_CHARACTERS.sub(lambda match: repr(match[0])[1:-1], text)


def sanitize_message(text: str) -> str:
    return printable(redact_text(text))


def print_traceback(error: BaseException) -> None:
    """A library's or a reward's exception may quote a URL or a model's text."""
    print(sanitize_message("".join(traceback.format_exception(error))), end="", file=sys.stderr)


class _TerminalHandler(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        # sys.stderr is looked up each time: a progress bar replaces it, to keep lines above itself.
        print(f"[{record.levelname}:swift] {sanitize_message(self.format(record))}", file=sys.stderr)


def get_logger() -> logging.Logger:
    logger = logging.getLogger("swift")
    if not logger.handlers:
        logger.addHandler(_TerminalHandler())
        logger.setLevel(logging.INFO)
        logger.propagate = False
    return logger


@contextmanager
def quiet() -> Iterator[None]:
    """For work that will be done again."""
    logger = get_logger()
    logger.disabled = True
    try:
        yield
    finally:
        logger.disabled = False
