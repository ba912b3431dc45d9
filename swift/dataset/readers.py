"""Files to records, each with the place it came from. Values stay as they were typed."""

import bz2
import csv
import gzip
import json
import lzma
import re
import zlib
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from itertools import islice
from pathlib import Path
from typing import Any, TextIO

from swift.dataset.format1 import add_format1_note
from swift.dataset.forms import from_arrow
from swift.utils.errors import UserError, open_text
from swift.utils.hub import NOT_FOUND_ADVICE, loadable_name

Records = Iterator[tuple[str, Any]]
FILE_SUFFIXES = (".jsonl", ".ndjson", ".json", ".csv", ".tsv", ".parquet", ".txt")
MAX_TITLE_ROWS = 20
MAX_CELL_LENGTH = 2**31 - 1  # the csv module's default is shorter than a long prompt
_DECOMPRESSORS: dict[str, Callable[..., Any]] = {".gz": gzip.open, ".bz2": bz2.open, ".xz": lzma.open}
_SEPARATORS = ",;\t|"
_NOT_BLANK = re.compile(r"\S")


def get_format_suffix(path: Path) -> str:
    """The lower-case suffix, or the one before it if the file is compressed."""
    return (Path(path.stem) if path.suffix.lower() in _DECOMPRESSORS else path).suffix.lower()


def read_file(path: Path, *header_tests: Callable[[str], bool], as_format1: bool) -> Records:
    """A table's header is its first row with a cell that passes the first test, or failing that the next."""
    suffix = get_format_suffix(path)
    if suffix not in FILE_SUFFIXES:
        raise UserError(
            f"{path}: a dataset file must end in one of {', '.join(FILE_SUFFIXES)}, "
            f"which one of {', '.join(_DECOMPRESSORS)} may follow."
        )
    if suffix == ".parquet":
        yield from _read_parquet(path)
        return
    with _open_decompressed(path) as file:
        if suffix == ".txt":
            yield from (
                (f"{path}, line {n}", {"query": line.strip()}) for n, line in enumerate(file, 1) if line.strip()
            )
        elif "json" in suffix:
            yield from _read_json_lines(path, file)
        else:
            yield from _read_csv(path, file, header_tests, as_format1)


def read_hub(name: str, subset: str | None, split: str, streaming: bool) -> Any:
    """A split of a hub dataset or of a folder, as the datasets library gives it."""
    import datasets

    source = loadable_name(name, "dataset")
    try:
        if is_saved_dataset(Path(source)):
            return without_decoding(datasets.load_from_disk(source))
        return without_decoding(datasets.load_dataset(source, subset, split=split, streaming=streaming))
    except Exception as error:  # the library has many errors of its own, with no common base
        raise UserError(f"Cannot load {source} as a folder or a hub dataset. {NOT_FOUND_ADVICE} {error}") from error


def without_decoding(table: Any) -> Any:
    """Images stay the files that they are. Decoding each row that is checked would take minutes."""
    import datasets

    for name, feature in (table.features or {}).items():
        if isinstance(getattr(feature, "feature", feature), datasets.Image):
            file = datasets.Image(decode=False)
            table = table.cast_column(name, file if isinstance(feature, datasets.Image) else datasets.List(file))
    return table


def is_saved_dataset(directory: Path) -> bool:
    """Whether `Dataset.save_to_disk` wrote it."""
    return all((directory / name).is_file() for name in ("state.json", "dataset_info.json"))


def numbered(source: Path | str, records: Iterable[Any]) -> Records:
    return ((f"{source}, row {number}", record) for number, record in enumerate(records, 1))


@contextmanager
def _open_decompressed(path: Path) -> Iterator[TextIO]:
    with open_text(path) as file:
        if not (decompress := _DECOMPRESSORS.get(path.suffix.lower())):
            yield file
            return
        try:
            with decompress(file.buffer, "rt", encoding=file.encoding) as decompressed:
                yield decompressed
        except (OSError, EOFError, zlib.error, lzma.LZMAError) as error:
            raise UserError(f"Cannot decompress {path}: {error}.") from error


def _read_json_lines(path: Path, file: TextIO) -> Records:
    """A line at a time for as long as each is one object, so that a large file is never held whole."""
    name = str(path)
    for number, line in enumerate(file, 1):
        try:
            record = json.loads(line)
        except (ValueError, RecursionError):
            record = None
        if isinstance(record, dict):
            yield f"{name}, line {number}", record
        elif not line.isspace():
            yield from _read_json(path, "\n" * (number - 1) + line + file.read())
            return


def _read_json(path: Path, text: str) -> Records:
    """Objects one after another, or in a list: either suffix is used for both."""
    decoder, line, previous, end = json.JSONDecoder(), 1, 0, 0
    while found := _NOT_BLANK.search(text, end):
        line, previous = line + text.count("\n", previous, found.start()), found.start()
        try:
            value, end = decoder.raw_decode(text, found.start())
        except json.JSONDecodeError as error:
            raise UserError(
                f"{path}, line {line}: not valid JSON ({error.msg}, at line {error.lineno} column {error.colno})."
            ) from error
        except (RecursionError, ValueError) as error:
            raise UserError(f"{path}, line {line}: nested too deeply, or holds too long a number.") from error
        if isinstance(value, list) and not _NOT_BLANK.search(text, end):
            yield from numbered(path, value)
        else:
            yield f"{path}, line {line}", value


def _read_csv(path: Path, file: TextIO, header_tests: Sequence[Callable[[str], bool]], as_format1: bool) -> Records:
    def from_the_top(separator: str, **options: Any) -> Any:
        file.seek(0)
        return csv.reader(file, delimiter=separator, **options)

    csv.field_size_limit(MAX_CELL_LENGTH)
    tops = [list(islice(from_the_top(separator), MAX_TITLE_ROWS)) for separator in _SEPARATORS]
    if not (found := next(filter(None, (_find_header(tops, test) for test in header_tests)), None)):
        raise UserError(
            f"{path}: no header names a prompt column, such as query, prompt, question or messages. "
            'Rename yours, or give --columns \'{"yours": "query"}\'.'
        )
    title_rows, rank = found
    separator = _SEPARATORS[rank]
    written = next(islice(from_the_top(separator), title_rows, None))
    header = [cell.strip().strip('"') for cell in written]
    # A space after each separator is layout if the header has it too, and otherwise part of the value.
    is_spaced = any(cell.startswith(" ") for cell in written[1:])
    named = max(index for index, name in enumerate(header) if name) + 1
    is_tsv = not as_format1 and (separator == "\t" or (len(header) == 1 and get_format_suffix(path) == ".tsv"))
    separator = "\t" if is_tsv else separator
    quoting = csv.QUOTE_NONE if is_tsv and _has_literal_quotes(path, file, title_rows, named) else csv.QUOTE_MINIMAL
    reader = from_the_top(separator, skipinitialspace=is_spaced, strict=True, quoting=quoting)
    try:
        if repeated := [name for name in header if name and header.count(name) > 1]:
            raise UserError(f"{path}: the header has {repeated[0]!r} twice. Rename one.")
        for cells in islice(reader, title_rows + 1, None):
            place = f"{path}, line {reader.line_num}"
            if cells == header or not any(cell.strip() for cell in cells):
                continue
            if not _has_cell_count(cells, named):
                raise UserError(
                    f"{place} has {len(cells)} cells, but the header has {named}. "
                    f"Quote cells that hold {separator!r}, and remove lines that are not data."
                )
            yield place, {name: cell or None for name, cell in zip(header, cells, strict=False) if name}
    except csv.Error as error:
        raise UserError(f"{path}, line {reader.line_num}: {error}. Check the quotes.") from error


def _has_cell_count(cells: list[str], count: int) -> bool:
    return len(cells) >= count and not any(cell.strip() for cell in cells[count:])


def _has_literal_quotes(path: Path, file: TextIO, title_rows: int, column_count: int) -> bool:
    """Spreadsheets quote a TSV's cells, and most programs do not.

    Quotes are literal if every line is a complete row, and reading them as quoting fails or merges lines.
    """

    def iterate_lines() -> Iterator[str]:
        file.seek(0)
        return islice(file, title_rows, None)

    if not all(_has_cell_count(line.split("\t"), column_count) for line in iterate_lines() if line.strip()):
        return False
    reader, merged_cells = csv.reader(iterate_lines(), delimiter="\t", strict=True), []
    try:
        for cells in reader:
            if not _has_cell_count(cells, column_count) and any(map(str.strip, cells)):
                return True
            merged_cells += [(title_rows + reader.line_num, cell) for cell in cells if "\n" in cell]
    except csv.Error:
        return True
    for line_number, cell in merged_cells:
        if column_count == 1 or "\n\t" in cell:  # as plausibly one cell of several lines, such as indented code
            message = (
                f"{path}, line {line_number}: ambiguous quotes, which may enclose a multi-line cell or be text in "
                "separate rows. Save the data as CSV or JSONL."
            )
            raise add_format1_note(UserError(message))
    return any("\t" in cell for _, cell in merged_cells)


def _find_header(tops: list[list[list[str]]], test: Callable[[str], bool]) -> tuple[int, int] | None:
    """Its row, and which separator's reading of the top rows shows it. Right under a row as full, it would be data."""
    found = []
    for rank, rows in enumerate(tops):
        filled = [0, *(sum(bool(cell.strip()) for cell in cells) for cells in rows)]
        for number, cells in enumerate(rows):
            if any(test(cell.strip()) for cell in cells) and not 1 < filled[number + 1] == filled[number]:
                found.append((number, -len(cells), rank))
    return min(found)[::2] if found else None


def _read_parquet(path: Path) -> Records:
    import pyarrow
    import pyarrow.parquet

    try:
        batches = pyarrow.parquet.ParquetFile(path).iter_batches(batch_size=1024)
        yield from numbered(path, (from_arrow(record) for batch in batches for record in batch.to_pylist()))
    except (pyarrow.ArrowException, OSError) as error:
        raise UserError(f"Cannot read {path} as Parquet: {error}") from error
