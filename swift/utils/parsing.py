"""Command lines, config files and mappings to dataclasses of flags."""

import os
import sys
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import fields
from pathlib import Path
from typing import Any, TypeVar

from swift.utils.config_file import config_path, read_config
from swift.utils.errors import UserError
from swift.utils.flags import convert

Arguments = TypeVar("Arguments")


def parse_args(cls: type[Arguments], argv: Sequence[str] | None = None) -> tuple[Arguments, list[str]]:
    """Builds `cls` from a command line, which may start with a config file. Also returns the words it did not know."""
    values, leftover = read_command_line(cls, argv)
    return parse_args_from_dict(cls, values), leftover


def parse_args_from_dict(cls: type[Arguments], mapping: Mapping[str, Any]) -> Arguments:
    """Builds `cls` from a mapping, skipping the keys that it lacks."""
    known = flags_by_name(cls)
    return cls(**{known[name].name: value for name, value in mapping.items() if name in known})


def read_command_line(cls: Any, argv: Sequence[str] | None) -> tuple[dict[str, Any], list[str]]:
    """The values of the flags that `cls` has, not yet checked against each other, and the other words."""
    words = [str(word) for word in (sys.argv[1:] if argv is None else argv)]
    known = flags_by_name(cls)
    values: dict[str, Any] = {}
    leftover: list[str] = []
    if config := config_path(words):
        words = words[1:]
        settings = read_config(config)
        _set_environment(config, settings.pop("ENV", None) or {})
        for name, value in settings.items():
            if item := known.get(name.replace("-", "_")):
                try:
                    values[item.name] = convert(item, value)
                except UserError as error:
                    raise UserError(f"{config}: {error}") from error
            else:
                leftover += [f"--{name}", str(value)]
    for run in split_at_flags(words):
        name, value = name_and_value(run)
        if item := known.get(name):
            values[item.name] = value
        else:
            leftover += run
    return values, leftover


def name_and_value(run: list[str]) -> tuple[str, list[str]]:
    """A flag's name and the words of its value. The name is empty if the words do not start with a flag."""
    name, equals, inline = run[0].partition("=")
    return (
        (name[2:].replace("-", "_"), [inline, *run[1:]] if equals else run[1:]) if name.startswith("--") else ("", run)
    )


def flags_by_name(cls: Any) -> dict[str, Any]:
    return {name: item for item in fields(cls) for name in (item.name, item.metadata.get("alias")) if name}


def split_at_flags(words: Iterable[str]) -> list[list[str]]:
    runs: list[list[str]] = []
    for word in words:
        if word.startswith("--") or not runs:
            runs.append([])
        runs[-1].append(word)
    return runs


def _set_environment(config: Path, variables: Any) -> None:
    if not isinstance(variables, dict):
        raise UserError(f"{config}: ENV must map variable names to values.")
    for name, value in variables.items():
        if value is not None:
            os.environ.setdefault(str(name), str(value))
