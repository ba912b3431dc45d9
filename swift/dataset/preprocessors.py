"""The classes with which a plugin turns a dataset's own columns into rows."""

from collections.abc import Iterable, Mapping
from copy import copy
from typing import Any

from swift.dataset.forms import alpaca_query, from_arrow, original_columns, query_dialogue, renamed, standard_columns
from swift.dataset.messages import standard_messages
from swift.dataset.readers import Records, numbered
from swift.dataset.rows import Derived, RowChecker
from swift.utils.errors import UserError
from swift.utils.logger import get_logger

Preprocessed = dict[str, Any] | list[dict[str, Any]] | None


class RowPreprocessor:
    """`columns` renames first. Then `preprocess` returns a row in any known form, several rows, or None to drop it."""

    _as_format1 = False

    def __init__(self, *, columns: Mapping[str, str] | None = None) -> None:
        self.columns = dict(columns or {})

    def preprocess(self, row: dict[str, Any]) -> Preprocessed:
        return row

    def prepare_dataset(self, dataset: Any) -> Any:
        """A subclass may filter or change the whole `datasets.Dataset` here, before its rows are preprocessed."""
        return dataset

    def __call__(self, dataset: Any, **kwargs: Any) -> Any:
        rows = [
            row for _, row in _row_by_row(_table_records(self.prepare_dataset(dataset), "dataset"), self, {}, "dataset")
        ]
        return _as_table([dict(row) for row in map(_raised, rows)], type(self).__name__)

    def _prepared(self, record: Any) -> dict[str, Any]:
        columns = getattr(self, "columns", {})  # a subclass may never call our __init__
        return renamed(record, columns, self._as_format1)


class AutoPreprocessor(RowPreprocessor):
    """Leaves the form to be recognised, as it is for a dataset that nobody has registered."""


class ResponsePreprocessor(RowPreprocessor):
    """Its rows have `query`, `response` and `system`, whichever of their aliases the dataset uses."""

    def preprocess(self, row: dict[str, Any]) -> Preprocessed:
        return row | {"messages": query_dialogue(row.get("query"), row.get("response"), row.get("history"))}

    def _prepared(self, record: Any) -> dict[str, Any]:
        row = super()._prepared(record)
        # Without its alias, which would bring back a system text that `preprocess` takes away.
        return {name: value for name, value in row.items() if name != "system_prompt"} | standard_columns(row)


class AlpacaPreprocessor(ResponsePreprocessor):
    @classmethod
    def concat_inst_input(cls, instruction: Any, input_: Any) -> str:
        return alpaca_query(instruction, input_)

    def preprocess(self, row: dict[str, Any]) -> Preprocessed:
        query = self.concat_inst_input(row.get("instruction"), row.get("input")) or row.get("query")
        return super().preprocess(row | {"query": query, "response": row.get("response", row.get("output"))})

    def _prepared(self, record: Any) -> dict[str, Any]:
        row = super()._prepared(record)
        if "output" in row and "response" not in record:  # or a subclass's edit to `output` would be lost
            row.pop("response", None)
        return row


class MessagesPreprocessor(ResponsePreprocessor):
    def preprocess(self, row: dict[str, Any]) -> Preprocessed:
        return row | {"messages": standard_messages(row.get("messages"), self._as_format1)}


def is_row_by_row(function: Any) -> bool:
    return all(
        getattr(type(function), name, None) is getattr(RowPreprocessor, name)
        for name in ("__call__", "prepare_dataset")
    )


def preprocessed(records: Records, function: Any, checker: RowChecker) -> Records:
    """A record that a `RowPreprocessor` fails on becomes its error. What needs all rows gets a `datasets.Dataset`."""
    renames, source = checker.renames, checker.source
    if checker.as_format1 and isinstance(function, RowPreprocessor):
        function = copy(function)  # the registered instance is shared
        function._as_format1 = True
    if is_row_by_row(function):
        return _row_by_row(records, function, renames, source)
    table = _as_table([renamed(record, renames, checker.as_format1) for _, record in records], source)
    if type(function).__call__ is RowPreprocessor.__call__:
        return _row_by_row(_table_records(function.prepare_dataset(table), source), function, {}, source)
    return _table_records(function(table), source)


def _row_by_row(records: Records, preprocessor: RowPreprocessor, renames: Mapping[str, str], source: str) -> Records:
    name, left_out = type(preprocessor).__name__, 0
    for origin, record in records:
        try:
            given = renamed(record, renames, preprocessor._as_format1)
            result = preprocessor.preprocess(preprocessor._prepared(given))
            rows = [
                Derived(row, original_columns(record | given))
                for row in (result if isinstance(result, list) else [result])
                if row
            ]
        except Exception as error:  # the user's code, on one row
            yield origin, UserError(f"{name} raised {type(error).__name__}: {error}")
            continue
        left_out += not rows
        yield from ((origin, row) for row in rows)
    if left_out:
        get_logger().info("%s left out %d rows of %s.", name, left_out, source)


def _table_records(table: Iterable[Any], source: str) -> Records:
    return numbered(f"{source} as preprocessed", map(from_arrow, table))


def _as_table(rows: list[dict[str, Any]], source: str) -> Any:
    import datasets
    import pyarrow

    names = dict.fromkeys(name for row in rows for name in row)
    try:
        return datasets.Dataset.from_dict({name: [row.get(name) for row in rows] for name in names})
    except pyarrow.ArrowException as error:
        raise UserError(f"{source} is preprocessed as a table, so each column must hold one type: {error}") from error


def _raised(row: Any) -> Derived:
    if isinstance(row, UserError):
        raise row
    return row
