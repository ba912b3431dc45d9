"""Records that can be fetched by number without all being in memory."""

import json
import os
import pickle
import tempfile
import weakref
import zlib
from array import array
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any, Protocol

from swift.dataset.forms import from_arrow
from swift.dataset.readers import Records
from swift.utils.errors import UserError

PICKLE_PROTOCOL = 5  # fixed, because checkpoints hold a checksum of the pickles
CHECKSUM_BATCH_ROWS = 1000


class Store(Protocol):
    def __len__(self) -> int: ...

    def __getitem__(self, index: int) -> tuple[str, Any]:
        """Where a record came from, and the record."""

    def compute_checksum(self) -> int:
        """Of every record, without its origin."""


class Spool:
    """Records in an unnamed temporary file, which also keeps a run safe from later edits to the user's own."""

    def __init__(self, records: Records) -> None:
        self._file, self._offsets = tempfile.TemporaryFile(), array("q", [0])  # noqa: SIM115
        weakref.finalize(self, self._file.close)
        self._checksum = 0
        for origin, record in records:
            try:
                payload = pickle.dumps(record, PICKLE_PROTOCOL)
            except RecursionError:
                payload = pickle.dumps(UserError("it is nested too deeply"), PICKLE_PROTOCOL)
            self._checksum = zlib.crc32(payload, self._checksum)
            self._offsets.append(self._offsets[-1] + self._file.write(pickle.dumps((origin, payload))))
        self._file.flush()

    def __len__(self) -> int:
        return len(self._offsets) - 1

    def __getitem__(self, index: int) -> tuple[str, Any]:
        start, stop = self._offsets[index : index + 2]
        origin, payload = pickle.loads(os.pread(self._file.fileno(), stop - start, start))
        return origin, pickle.loads(payload)

    def compute_checksum(self) -> int:
        return self._checksum


@dataclass
class Indexed:
    """A list or a `datasets.Dataset`, which can fetch by number as it is."""

    table: Any
    name: str

    def __len__(self) -> int:
        return len(self.table)

    def __getitem__(self, index: int) -> tuple[str, Any]:
        record = self.table[index]
        return f"{self.name}[{index}]", from_arrow(record) if hasattr(self.table, "features") else record

    def compute_checksum(self) -> int:
        if not hasattr(self.table, "features"):
            return compute_records_checksum(self.table)
        checksum = 0
        for table in self.table.with_format("arrow").iter(batch_size=CHECKSUM_BATCH_ROWS):
            for batch in table.combine_chunks().to_batches():
                checksum = zlib.crc32(batch.serialize(), checksum)
        return checksum


def compute_records_checksum(records: Iterable[Any]) -> int:
    encoder, checksum = json.JSONEncoder(skipkeys=True, default=_summarise_value), 0
    for record in records:
        checksum = zlib.crc32(encoder.encode(record).encode(), checksum)
    return checksum


def _summarise_value(value: Any) -> Any:
    """A value that JSON cannot hold. An object counts by its type, because its repr may contain an address."""
    if hasattr(value, "tolist"):
        return value.tolist()
    return zlib.crc32(value) if isinstance(value, bytes) else type(value).__name__
