"""Dataset names, as `--dataset` takes them, to training and validation rows."""

from collections.abc import Hashable, Iterator, Mapping, Sequence
from functools import partial
from itertools import chain, islice, zip_longest

import numpy as np

from swift.dataset.forms import was_renamed
from swift.dataset.row_sets import CHECKED_ROWS, Rows, RowSet, StreamedRows
from swift.dataset.rows import Malformed, Row
from swift.dataset.sources import Source, find_sources, parse_name
from swift.dataset.splitting import assign_prompts, count_validation_rows, hash_prompt
from swift.dataset.stores import Indexed
from swift.utils.errors import UserError
from swift.utils.logger import get_logger


def load_dataset(
    datasets: str | Sequence[str],
    *,
    split_dataset_ratio: float = 0.0,
    seed: int = 42,
    columns: Mapping[str, str] | None = None,
    strict: bool = False,
    streaming: bool = False,
    use_hf: bool | None = None,
    shuffle: bool = True,
    as_format1: bool = False,
    num_proc: int | None = None,
    load_from_cache_file: bool | None = None,
) -> tuple[RowSet, RowSet | None]:
    """Reads each `NAME[:subsetA/subsetB][#N]`. Returns the training rows, and those split off for validation.

    Without `shuffle`, `#N` and the split go by the rows' order. ms-swift's last two arguments change no row.
    `as_format1` yields the rows and the split of a run that began under checkpoint format 1, to resume it.
    """
    renames = columns or {}
    if not all(isinstance(new, str) for new in renames.values()):
        raise UserError('--columns must map old names to new ones, as in {"answer": "solution"}.')
    is_held_out: dict[Hashable, bool] | None = {} if split_dataset_ratio and not as_format1 else None
    read = _streamed if streaming else partial(_stored, seed=seed if shuffle else None, is_held_out=is_held_out)
    train: list = []
    validation: list[Rows] = []
    for name in [datasets] if isinstance(datasets, str) else datasets:
        source, subsets, count = parse_name(name)
        found = find_sources(source, subsets, renames, strict, use_hf, as_format1)
        sources = [part for one in found for part in one.parts()]
        kept, held_out = read(name, sources, count, split_dataset_ratio)
        train.append(kept)
        validation.append(held_out)
        for old, new in renames.items():
            if not any(was_renamed(row, old, new) for row in kept.sample()):
                get_logger().warning("--columns renames %r, which %s does not have.", old, source)
    validation_rows = Rows.joined(validation) or None
    if not streaming:
        return Rows.joined(train), validation_rows
    stream = StreamedRows(partial(_taking_turns, train))
    return _exclude_prompts(stream, validation_rows) if validation_rows and not as_format1 else stream, validation_rows


def _stored(
    name: str,
    sources: list[Source],
    count: int | None,
    ratio: float,
    seed: int | None,
    is_held_out: dict[Hashable, bool] | None,
) -> tuple[RowSet, Rows]:
    rows = Rows([source.stored() for source in sources])
    # A strict run stops at a malformed row, so it had better do so now than hours in.
    checker = sources[0].checker
    rows = rows.checked(name, checker.as_format1, len(rows) if checker.strict else CHECKED_ROWS)
    count = len(rows) if count is None else count
    # Split before repeating, so that no row is on both sides.
    chosen = (
        np.arange(len(rows))[:count][::-1]
        if seed is None
        else np.random.default_rng(seed).permutation(len(rows))[:count]
    )
    validation_count = count_validation_rows(name, len(chosen), ratio)
    mask = np.arange(len(chosen)) < validation_count
    if is_held_out is not None:
        prompts = [hash_prompt(row) for row in rows.select(chosen).every()]
        assign_prompts(prompts, validation_count, is_held_out)
        mask = np.array([is_held_out[prompt] for prompt in prompts])
        if mask.all():
            raise _build_overlap_error(name)
    return rows.select(np.resize(np.sort(chosen[~mask]), count - mask.sum())), rows.select(np.sort(chosen[mask]))


def _streamed(name: str, sources: list[Source], count: int | None, ratio: float) -> tuple[RowSet, Rows]:
    if ratio and count is None:
        raise UserError(f"A stream has no size for --split_dataset_ratio. Write {name}#N, or give --val_dataset.")

    def read(start: int, stop: int | None) -> Iterator[Row | Malformed]:
        return islice(chain.from_iterable(source.streamed() for source in sources), start, stop)

    held_out = 0 if count is None else count_validation_rows(name, count, ratio)
    first_rows = list(StreamedRows(partial(read, 0, held_out)))
    checker = sources[0].checker
    stream = StreamedRows(partial(read, held_out, count)).checked(name, checker.as_format1)
    return stream, Rows([(Indexed(first_rows, name), checker)])


def _exclude_prompts(stream: StreamedRows, validation_rows: Rows) -> StreamedRows:
    prompts = set(map(hash_prompt, validation_rows))
    filtered = StreamedRows(lambda: (row for row in stream.every() if hash_prompt(row) not in prompts))
    if next(iter(filtered), None) is None:
        raise _build_overlap_error("--dataset")
    return filtered


def _build_overlap_error(name: str) -> UserError:
    return UserError(
        f"{name} leaves no rows to train on: every row has a prompt that --split_dataset_ratio holds out. "
        "Give more distinct prompts, or --val_dataset."
    )


def _taking_turns(row_sets: list[RowSet]) -> Iterator[Row | Malformed]:
    return (row for turn in zip_longest(*(rows.every() for rows in row_sets)) for row in turn if row is not None)
