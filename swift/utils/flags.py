"""Declaring a flag once, as a dataclass field, and converting and describing it from that."""

import json
import math
import operator
import os
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import Field, field, fields
from pathlib import Path
from types import NoneType, UnionType
from typing import Any, get_args, get_origin

from swift.utils.errors import UserError, did_you_mean, read_text

_BOOLEANS = {"true": True, "yes": True, "1": True, "false": False, "no": False, "0": False}
_BOUNDS = {"above": operator.gt, "at_least": operator.ge, "below": operator.lt, "at_most": operator.le}
_TYPE_NAMES = {bool: "true or false", int: "a whole number", float: "a number", str: "text", dict: "a JSON object"}


def flag(
    default: Any,
    help: str,
    *,
    choices: Sequence[str] = (),
    alias: str | None = None,
    presets: Mapping[str, Any] | None = None,
    **bounds: float,
) -> Any:
    """`bounds` may hold `above`, `at_least`, `below` and `at_most`. `alias` is a second name, `presets` name values."""
    metadata = {"default": default, "help": help, "choices": choices, "alias": alias, "bounds": bounds}
    metadata["presets"] = presets or {}
    if isinstance(default, list):
        return field(default_factory=default.copy, metadata=metadata)
    return field(default=default, metadata=metadata)


def flag_groups(cls: Any) -> Iterator[tuple[str, list[Field]]]:
    """The flags of `cls`, grouped by the class that declares them and titled by its docstring."""
    for group in cls.__mro__:
        own = [item for item in fields(cls) if item.name in vars(group).get("__annotations__", {})]
        if own:
            yield group.__doc__.rstrip("."), own


def describe(item: Field) -> tuple[str, str]:
    """A flag's default as it would be typed, and its explanation."""
    default, text = item.metadata["default"], item.metadata["help"]
    if item.metadata["choices"]:
        text += f" One of: {', '.join(item.metadata['choices'])}."
    if item.metadata["presets"]:
        text += f" JSON, a JSON file, or one of: {', '.join(item.metadata['presets'])}."
    if item.metadata["alias"]:
        text += f" Also --{item.metadata['alias']}."
    if isinstance(default, list):
        return " ".join(default), text
    return "" if default is None else str(default).lower(), text


def convert(item: Field, value: Any) -> Any:
    """The checked value of a flag, from a Python value, from text, or from the words that followed it."""
    kind: Any = item.type
    if isinstance(kind, UnionType):
        kind = next(option for option in get_args(kind) if option is not NoneType)
    if value is None:
        default = item.metadata["default"]
        return default.copy() if isinstance(default, list) else default
    words = list(value) if isinstance(value, list | tuple) else [value]
    if get_origin(kind) is list:
        return [_convert_one(item, get_args(kind)[0], word) for word in words]
    if not words and kind is bool:
        return True
    if len(words) != 1:
        raise UserError(f"--{item.name} takes one value, but got {len(words)}. Quote a value that has spaces.")
    return _convert_one(item, get_origin(kind) or kind, words[0])


def _convert_one(item: Field, kind: type, raw: Any) -> Any:
    presets = item.metadata["presets"]
    try:
        value = _cast(kind, presets.get(str(raw).lower(), raw))
    except UserError as error:
        names = "".join(f"{name}, " for name in presets)
        raise UserError(f"--{item.name} takes {names}JSON or the path of a JSON file. {error}") from error
    except (ValueError, TypeError, KeyError) as error:
        raise UserError(f"--{item.name} takes {_TYPE_NAMES[kind]}, but got {raw!r}.") from error
    choices = item.metadata["choices"]
    if choices and (value := value.lower()) not in choices:
        raise UserError(
            f"--{item.name} {value} is not supported. Use one of: {', '.join(choices)}.{did_you_mean(value, choices)}"
        )
    for name, bound in item.metadata["bounds"].items():
        if not _BOUNDS[name](value, bound):
            raise UserError(f"--{item.name} must be {name.replace('_', ' ')} {bound}, but is {value}.")
    return value


def _cast(kind: type, raw: Any) -> Any:
    if kind is bool:
        return _BOOLEANS[str(raw).lower()]
    if kind is str:
        return str(raw).lower() if isinstance(raw, bool) else os.fspath(raw)
    if kind is dict:
        if isinstance(raw, str | Path):
            raw = json.loads(str(raw) if str(raw).lstrip().startswith("{") else read_text(Path(raw)))
        return {**raw}
    number = float(raw)
    if isinstance(raw, bool) or not math.isfinite(number) or (kind is int and not number.is_integer()):
        raise ValueError(raw)
    return kind(number)
