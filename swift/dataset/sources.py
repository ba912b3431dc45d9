"""One name of `--dataset`, to the files, folders or hub splits behind it."""

import glob
import os
import re
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, replace
from functools import partial
from itertools import chain, islice
from pathlib import Path
from typing import Any

from swift.dataset.directories import list_data_files, list_saved_splits
from swift.dataset.forms import from_arrow, is_prompt_column, new_name
from swift.dataset.preprocessors import is_row_by_row, preprocessed
from swift.dataset.readers import (
    FILE_SUFFIXES,
    Records,
    get_format_suffix,
    is_saved_dataset,
    numbered,
    read_file,
    read_hub,
)
from swift.dataset.registry import DatasetMeta, find_registered
from swift.dataset.rows import Malformed, Row, RowChecker
from swift.dataset.stores import Indexed, Spool, Store
from swift.utils.errors import UserError, did_you_mean
from swift.utils.hub import loadable_name, split_hub

MAX_COUNT = 10**8
_NAME = re.compile(r"(?P<source>(?:hf::|ms::)?.*?)(?::(?P<subsets>[^:#]+))?(?:#(?P<count>\d+))?", re.DOTALL)


@dataclass(frozen=True)
class Source:
    """A file, or a split of a folder or of a hub dataset."""

    location: str
    subset: str | None
    split: str
    preprocess_func: Callable[..., Any] | None
    checker: RowChecker
    is_only_split: bool = True  # False if a registration lists several, each of which has its own files
    paths: tuple[Path, ...] = ()  # read in place of `location`, as one table

    def stored(self) -> tuple[Store, RowChecker]:
        if not (self.preprocess_func or self._file):
            table = read_hub(self.location, self.subset, self.split, streaming=False)
            return Indexed(table, self.checker.source), self._checker
        records, check = self._records(streaming=False)
        head = list(islice(records, 1))
        for row in (check(*pair) for pair in head):  # known at once, so not worth reading a large dataset for
            if isinstance(row, Malformed) and row.is_unsupported:
                raise UserError(f"{row.reason}.")
        return Spool(chain(head, records)), check

    def streamed(self) -> Iterator[Row | Malformed]:
        if self.preprocess_func and not is_row_by_row(self.preprocess_func):
            raise UserError(
                f"{self.checker.source} is preprocessed as a whole, so it cannot stream. Remove --streaming."
            )
        records, check = self._records(streaming=True)
        return (check(*pair) for pair in records)

    def parts(self) -> list["Source"]:
        """A source for each file of a glob or a directory, unless preprocessing needs all the rows together."""
        paths = self._list_paths()
        if self.preprocess_func and not is_row_by_row(self.preprocess_func):
            return [self if self.checker.as_format1 else replace(self, paths=tuple(paths))]
        return [replace(self, location=str(path), subset=None) for path in paths] or [self]

    def _list_paths(self) -> list[Path]:
        """Empty if `location` is to be read as it is."""
        pattern = os.path.expanduser(split_hub(self.location)[1])
        if re.search(r"[*?[]", pattern) and not os.path.exists(pattern):
            if self.subset:
                raise UserError(f"{pattern} is a glob, so it has no subset {self.subset}.")
            if not (matches := [Path(name) for name in sorted(glob.glob(pattern, recursive=True))]):
                raise UserError(f"No dataset file matches {pattern}.")
            # A recursive glob matches directories as well as their files.
            parents = {parent for path in matches for parent in path.parents}
            leaves = [path for path in matches if path not in parents]
            return [file for path in leaves for file in replace(self, location=str(path))._list_paths() or [path]]
        list_files = partial(list_data_files, subset=self.subset, split=self.split, is_only_split=self.is_only_split)
        if self.checker.as_format1:
            return list_files(Path(pattern), as_format1=True) if os.path.isdir(pattern) else []
        if self._file or not (directory := Path(loadable_name(self.location, "dataset"))).is_dir():
            return []
        saved = (
            [directory] if is_saved_dataset(directory) else list_saved_splits(directory, self.split, self.is_only_split)
        )
        if saved and self.subset:
            raise UserError(f"{directory} was written by save_to_disk, so it has no subset {self.subset}.")
        return saved or list_files(directory, as_format1=False)

    @property
    def _checker(self) -> RowChecker:
        path = Path(split_hub(self.location)[1]).expanduser()
        return replace(self.checker, folder=path if path.is_dir() else path.parent)

    @property
    def _file(self) -> Path | None:
        path = Path(split_hub(self.location)[1]).expanduser()
        if not path.exists() and get_format_suffix(path) in FILE_SUFFIXES:
            raise UserError(
                f"There is no dataset file {path}.{did_you_mean(str(path), map(str, path.parent.glob('*')))}"
            )
        return path if path.is_file() else None

    def _records(self, streaming: bool) -> tuple[Records, RowChecker]:
        checker, records = self._checker, self._read_records(streaming)
        if self.preprocess_func:
            records = preprocessed(records, self.preprocess_func, checker)
            return records, replace(checker, renames={})
        return records, checker

    def _read_records(self, streaming: bool) -> Records:
        name = self.checker.source
        if self.paths:
            parts = [replace(self, location=str(path), subset=None, paths=()) for path in self.paths]
            return chain.from_iterable(part._read_records(streaming) for part in parts)
        if not (file := self._file):
            return numbered(name, map(from_arrow, read_hub(self.location, self.subset, self.split, streaming)))
        if self.subset:
            raise UserError(f"{name} is a file, so it has no subset {self.subset}.")
        renames = {**getattr(self.preprocess_func, "columns", {}), **self.checker.renames}
        renames = {old.partition(".")[0]: new for old, new in renames.items() if is_prompt_column(new)} | renames
        any_column = [bool] if self.preprocess_func else []  # which a preprocessor may build the prompt from
        return read_file(
            file,
            lambda cell: is_prompt_column(new_name(cell, renames) or cell),
            *any_column,
            as_format1=self.checker.as_format1,
        )


def parse_name(name: str) -> tuple[str, list[str], int | None]:
    if os.path.exists(name):
        return name, [], None
    match = _NAME.fullmatch(name)
    assert match
    subsets, count = match["subsets"], match["count"]
    if count and float(count) > MAX_COUNT:
        raise UserError(f"{name} asks for more than {MAX_COUNT:,} rows. Give more epochs instead.")
    return match["source"], subsets.split("/") if subsets else [], int(count) if count else None


def find_sources(
    name: str,
    subsets: list[str],
    renames: Mapping[str, str],
    strict: bool,
    use_hf: bool | None,
    as_format1: bool = False,
) -> list[Source]:
    hub, bare = split_hub(name, use_hf)
    meta = find_registered(bare) or DatasetMeta(bare, bare)
    checker = RowChecker(bare, renames, strict, as_format1=as_format1)
    return [
        Source(
            meta.location(hub),
            None if part.subset == "default" else part.subset,
            split,
            part.preprocess_func,
            checker,
            is_only_split=len(part.split or ()) == 1,
        )
        for part in meta.select(subsets)
        for split in part.split or ()
    ]
