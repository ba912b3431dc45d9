"""Datasets as the trainers use them, indexed or streamed. Only a sample is checked before the rows are drawn."""

import zlib
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Iterator, Sequence, Sized
from dataclasses import dataclass
from functools import cached_property
from itertools import chain, count, islice
from typing import Any

import numpy as np
from numpy.typing import NDArray

from swift.dataset.forms import from_arrow
from swift.dataset.readers import numbered, without_decoding
from swift.dataset.rows import Malformed, Row, RowChecker, find_malformed
from swift.dataset.stores import Indexed, Store, compute_records_checksum
from swift.utils.errors import UserError

CHECKED_ROWS = 5000
SHUFFLE_BUFFER_ROWS = 1000


class RowSet(ABC):
    """Iterating gives the well-formed rows."""

    @abstractmethod
    def every(self) -> Iterator[Row | Malformed]: ...

    @abstractmethod
    def spread(self, limit: int) -> Iterator[Row | Malformed]:
        """About `limit` rows at most, always the same ones."""

    @abstractmethod
    def endless(self, seed: int, shuffle: bool, start: int) -> Iterator[Row | Malformed]:
        """Epoch after epoch, from the place where `start` rows have been drawn."""

    @abstractmethod
    def compute_checksum(self) -> int:
        """Changes with any column of any row, but not with a file's path. A stream's covers only its checked rows."""

    def sample(self, limit: int = CHECKED_ROWS) -> Iterator[Row]:
        return (row for row in self.spread(limit) if isinstance(row, Row))

    def __iter__(self) -> Iterator[Row]:
        return (row for row in self.every() if isinstance(row, Row))


class Rows(RowSet):
    """The records at `indices` of some stores laid end to end."""

    def __init__(self, stores: Sequence[tuple[Store, RowChecker]], indices: NDArray[np.int64] | None = None) -> None:
        self._stores = stores
        self._starts = np.cumsum([0, *(len(store) for store, _ in stores)])
        self._indices = np.arange(self._starts[-1]) if indices is None else indices

    @classmethod
    def joined(cls, parts: Sequence["Rows"]) -> "Rows":
        offsets = np.cumsum([0, *(part._starts[-1] for part in parts[:-1])])
        indices = np.concatenate([part._indices + offset for part, offset in zip(parts, offsets, strict=True)])
        return cls([store for part in parts for store in part._stores], indices)

    def checked(self, source: str, as_format1: bool, limit: int = CHECKED_ROWS) -> "Rows":
        """Without the malformed rows that a sample of `limit` shows."""
        places = self._spread_places(limit)
        malformed = find_malformed(map(self._at, places), source, as_format1, is_whole=len(places) == len(self))
        return Rows(self._stores, np.delete(self._indices, places[malformed]))

    def select(self, places: Any) -> "Rows":
        return Rows(self._stores, self._indices[places])

    def __len__(self) -> int:
        return len(self._indices)

    def __getitem__(self, place: int | slice) -> Any:
        if isinstance(place, slice):
            return self.select(place)
        if isinstance(row := self._at(place), Malformed):
            raise UserError(f"{row.reason}.")
        return row

    def every(self) -> Iterator[Row | Malformed]:
        return map(self._at, range(len(self)))

    def spread(self, limit: int) -> Iterator[Row | Malformed]:
        return map(self._at, self._spread_places(limit))

    def endless(self, seed: int, shuffle: bool, start: int) -> Iterator[Row | Malformed]:
        for epoch in count(start // len(self)):
            order = np.random.default_rng([seed, epoch]).permutation(len(self)) if shuffle else np.arange(len(self))
            yield from map(self._at, order[max(0, start - epoch * len(self)) :])

    def compute_checksum(self) -> int:
        store_checksums = np.array([store.compute_checksum() for store, _ in self._stores], np.int64)
        return zlib.crc32(store_checksums.tobytes() + self._indices.astype(np.int64).tobytes())

    def _spread_places(self, limit: int) -> NDArray[np.int64]:
        """With a row of each store, so that a small dataset is not missed beside a large one."""
        _, firsts = np.unique(self._starts.searchsorted(self._indices, "right"), return_index=True)
        return np.union1d(firsts, np.linspace(0, len(self) - 1, min(limit, len(self))).round().astype(np.int64))

    def _at(self, place: int) -> Row | Malformed:
        index = self._indices[place]
        number = self._starts.searchsorted(index, "right") - 1
        store, check = self._stores[number]
        return check(*store[int(index - self._starts[number])])


@dataclass
class StreamedRows(RowSet):
    """Rows that are read from the start each time, and only as far as they are used."""

    read: Callable[[], Iterator[Row | Malformed]]

    def checked(self, source: str, as_format1: bool) -> "StreamedRows":
        find_malformed(self.spread(CHECKED_ROWS), source, as_format1, is_whole=False)
        return self

    def every(self) -> Iterator[Row | Malformed]:
        return self.read()

    def spread(self, limit: int) -> Iterator[Row | Malformed]:
        return iter(self._head[:limit])

    def compute_checksum(self) -> int:
        without_paths = (row | {"dataset": None, "images": None} for row in self.sample())
        return compute_records_checksum(without_paths)

    @cached_property
    def _head(self) -> list[Row | Malformed]:
        """Kept, because several checks read it and it may come over a network."""
        return list(islice(self.read(), CHECKED_ROWS))

    def _epoch(self) -> Iterator[Row | Malformed]:
        rows = self.read()
        if (first := next(rows, None)) is None:
            raise UserError("The streamed dataset is empty when it is read again. Pass one that can start over.")
        return chain([first], rows)

    def endless(self, seed: int, shuffle: bool, start: int) -> Iterator[Row | Malformed]:
        epochs = (_shuffled(self._epoch(), [seed, epoch]) if shuffle else self._epoch() for epoch in count())
        return islice(chain.from_iterable(epochs), start, None)


def _shuffled(rows: Iterator[Any], seed: list[int]) -> Iterator[Any]:
    rng, buffer = np.random.default_rng(seed), list(islice(rows, SHUFFLE_BUFFER_ROWS))
    for row in rows:
        place = rng.integers(len(buffer))
        yield buffer[place]
        buffer[place] = row
    yield from (buffer[place] for place in rng.permutation(len(buffer)))


class RowStream:
    """Rows without end. `position` is all its state."""

    def __init__(self, rows: RowSet, seed: int, shuffle: bool) -> None:
        self.rows, self._seed, self._shuffle = rows, seed, shuffle
        self.seek(0)

    def seek(self, position: int) -> None:
        self.position, self._upcoming = position, self.rows.endless(self._seed, self._shuffle, position)

    def __next__(self) -> Row | Malformed:
        self.position += 1
        return next(self._upcoming)


def as_rows(dataset: Iterable[Any], name: str, as_format1: bool = False) -> RowSet:
    """A dataset passed in Python: rows from `load_dataset`, or records in any form that a file may have."""
    if isinstance(dataset, RowSet):
        return dataset
    check = RowChecker(name, as_format1=as_format1)
    if isinstance(dataset, Sized | Iterator):
        table = without_decoding(dataset) if hasattr(dataset, "features") else list(dataset)
        return Rows([(Indexed(table, name), check)]).checked(name, as_format1)
    stream = StreamedRows(lambda: (check(*pair) for pair in numbered(name, map(from_arrow, dataset))))
    return stream.checked(name, as_format1)
