"""Errors that the user can fix, and help with wording them."""

from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from difflib import get_close_matches
from pathlib import Path
from typing import Any, TextIO

from swift.utils.logger import sanitize_message


class UserError(ValueError):
    """Bad input. The message names the file, row or flag and the fix; the command shows it without a traceback."""

    def __str__(self) -> str:
        return sanitize_message(super().__str__())


def did_you_mean(word: str, known: Iterable[str], prefix: str = "") -> str:
    """A sentence that offers the known name nearest to `word`, or nothing if none is near."""
    nearest = get_close_matches(word, list(known), n=1)
    return f" Did you mean {prefix}{nearest[0]}?" if nearest else ""


@contextmanager
def open_text(path: Path) -> Iterator[TextIO]:
    """A user's text file, whatever its line ends."""
    try:
        with path.open(encoding="utf-8-sig") as file:
            yield file
    except UnicodeDecodeError as error:
        raise UserError(f"{path} is not UTF-8. Save it as UTF-8.") from error
    except OSError as error:
        raise UserError(f"Cannot read {path}: {error.strerror}.") from error


def read_text(path: Path) -> str:
    with open_text(path) as file:
        return file.read()


def registered(name: str, registry: Mapping[str, Any], flag: str, registry_name: str) -> Any:
    if name not in registry:
        raise UserError(
            f"--{flag} {name} is unknown.{did_you_mean(name, registry)} The known ones are "
            f"{', '.join(registry) or 'none so far'}; a file given as --external_plugins can add to `{registry_name}`."
        )
    return registry[name]
