"""Checked rows, which remember where they came from."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from swift.dataset.format1 import add_format1_note
from swift.dataset.forms import standard_row
from swift.dataset.messages import UnsupportedColumnError
from swift.utils.errors import UserError
from swift.utils.logger import get_logger

REASONS_SHOWN = 3
MAX_DROPPED_SHARE = 0.1


class Row(dict[str, Any]):
    __slots__ = ("as_format1", "origin")

    def __init__(self, columns: Mapping[str, Any], origin: str, as_format1: bool = False) -> None:
        super().__init__(columns)
        self.origin, self.as_format1 = origin, as_format1


class Derived(dict[str, Any]):
    """A preprocessor's record, with the columns that it left behind: rewards get them, and the dialogue does not."""

    def __init__(self, columns: Mapping[str, Any], originals: Mapping[str, Any]) -> None:
        super().__init__(columns)
        self.originals = {name: value for name, value in originals.items() if name not in columns}


@dataclass(frozen=True)
class Malformed:
    """Stands where a row would have been."""

    reason: str
    is_unsupported: bool


@dataclass(frozen=True)
class RowChecker:
    source: str
    renames: Mapping[str, str] = field(default_factory=dict)
    strict: bool = False
    folder: Path = Path()  # where images are looked for if they are not in the working directory
    as_format1: bool = False

    def __call__(self, origin: str, record: Any) -> Row | Malformed:
        """A record that is an error is one that an earlier stage failed on."""
        if isinstance(record, Row):
            return record
        try:
            if isinstance(record, UserError):
                raise record
            originals = record.originals if isinstance(record, Derived) else {}
            columns = standard_row(record, self.renames, self.folder, self.as_format1)
            return Row({"dataset": self.source} | originals | columns, origin, self.as_format1)
        except UserError as error:
            if self.strict:
                raise UserError(f"{origin}: {error}.") from error
            return Malformed(f"{origin}: {error}", isinstance(error, UnsupportedColumnError))


def find_malformed(rows: Iterable[Row | Malformed], source: str, as_format1: bool, is_whole: bool) -> list[int]:
    """Their places among `rows`, which are all of a dataset or a sample. Says what it found."""
    places, reasons, count = [], "", 0
    for count, row in enumerate(rows, 1):
        if isinstance(row, Malformed):
            if row.is_unsupported:
                raise UserError(f"{row.reason}.")
            places.append(count - 1)
            reasons += f"\n  {row.reason}." if len(places) <= REASONS_SHOWN else ""
    if len(places) == count:
        raise UserError(f"{source} has no usable rows{'' if is_whole else f' among the {count} checked'}.{reasons}")
    summary = f"{len(places)} of {count} {'rows' if is_whole else 'checked rows'} of {source}"
    if len(places) > MAX_DROPPED_SHARE * count and not as_format1:
        message = f"{summary} are malformed, which is over {MAX_DROPPED_SHARE:.0%}. Fix or remove them:{reasons}"
        raise add_format1_note(UserError(message))
    if places:
        get_logger().warning("Dropped %s:%s", summary, reasons)
    return places
