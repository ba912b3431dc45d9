"""What every set of flags can do: convert its values, say which have no effect, and refuse what it does not know."""

from collections.abc import Callable, Sequence
from dataclasses import InitVar, dataclass, fields
from fnmatch import fnmatchcase
from itertools import pairwise
from typing import Any, ClassVar, NamedTuple, Self

from swift.arguments.unsupported import TRAINER_FLAGS, UNSUPPORTED_FLAGS, is_harmless
from swift.utils.errors import UserError, did_you_mean
from swift.utils.flags import convert
from swift.utils.logger import get_logger
from swift.utils.parsing import flags_by_name, name_and_value, parse_args_from_dict, read_command_line, split_at_flags


class IdleRule(NamedTuple):
    patterns: str  # flag names, in which * matches anything
    holds: Callable[[Any], object]  # asked only of a config that was given one of those flags
    reason: str


@dataclass(kw_only=True)
class CheckedFlags:
    idle_rules: ClassVar[Sequence[IdleRule]] = ()  # the first that holds gives the reason
    # The given and the resolved value of each flag that `_resolve` changed. dataclasses.replace hands it on.
    _derived: InitVar[dict[str, tuple[Any, Any]] | None] = None

    def __new__(cls, *_: Any, **keywords: Any) -> Self:
        self = super().__new__(cls)
        vars(self)["_keyword_order"] = list(keywords)
        return self

    def __post_init__(self, derived: dict[str, tuple[Any, Any]] | None) -> None:
        keywords = vars(self).pop("_keyword_order")
        for name, (given, resolved) in (derived or {}).items():
            if name in _select_copied_flags(keywords, self) and getattr(self, name) == resolved:
                setattr(self, name, given)
        values = {item.name: convert(item, getattr(self, item.name)) for item in fields(self)}
        vars(self).update(values)
        self._given_flags = [item.name for item in fields(self) if getattr(self, item.name) != item.metadata["default"]]
        self._resolve()
        changes = {name: (given, getattr(self, name)) for name, given in values.items() if getattr(self, name) != given}
        vars(self)["_derived"] = changes

    @classmethod
    def from_command_line(cls, argv: Sequence[str]) -> Self:
        """Like `parse_args`, but unknown flags are an error, which comes first: a typo often explains the others."""
        values, leftover = read_command_line(cls, argv)
        _refuse_unknown(cls, [name_and_value(run) for run in split_at_flags(leftover)], values)
        return parse_args_from_dict(cls, values)

    def given(self, patterns: str) -> list[str]:
        """Those of these flags that were set to something other than their default. In a name, * matches anything."""
        return [name for name in self._given_flags if any(fnmatchcase(name, one) for one in patterns.split())]

    def idle_flags(self) -> dict[str, str]:
        """The flags that were given and will have no effect, each with the reason."""
        reasons: dict[str, str] = {}
        for rule in self.idle_rules:
            if (names := self.given(rule.patterns)) and rule.holds(self):
                reasons = dict.fromkeys(names, rule.reason) | reasons
        return reasons

    def _resolve(self) -> None:
        """Fills the defaults that depend on other flags, and checks the flags against each other."""

    def _default(self, **defaults: Any) -> None:
        for name, value in defaults.items():
            if getattr(self, name) is None:
                setattr(self, name, value)


def _select_copied_flags(keywords: list[str], flags: CheckedFlags) -> list[str]:
    """dataclasses.replace passes its caller's keywords first, and then those that it copies, in field order.

    Values cannot tell the two apart: a caller may ask for the very value that had been derived.
    """
    indices = {name: index for index, name in enumerate(flags.__dataclass_fields__)}
    starts = [start for start, (left, right) in enumerate(pairwise(keywords), 1) if indices[left] > indices[right]]
    return keywords[max(starts, default=0) :]


def log_idle(reasons: dict[str, str]) -> None:
    for name, reason in reasons.items():
        get_logger().info("--%s has no effect. %s", name, reason)


class TakesAnyFlag(type):
    """Gives keywords what flags have: aliases, and a reason or the nearest name in place of a TypeError."""

    def __call__(cls, **keywords: Any) -> Any:
        known = {name: item.name for name, item in flags_by_name(cls).items()} | {"_derived": "_derived"}
        unknown = [(name, [str(value)]) for name, value in keywords.items() if name not in known]
        _refuse_unknown(cls, unknown, keywords)
        values: dict[str, Any] = {}
        for name in filter(known.__contains__, keywords):
            if known[name] not in values or "_derived" not in keywords:  # an alias beats what replace() copies
                values[known[name]] = keywords[name]
        return super().__call__(**values)


def _refuse_unknown(cls: type, flags: list[tuple[str, list[str]]], values: dict[str, Any]) -> None:
    known, problems = flags_by_name(cls), []
    for name, words in flags:
        if is_harmless(name, words):
            get_logger().info("--%s has no effect. It asks for what is always so.", name)
        elif name in UNSUPPORTED_FLAGS:
            problems.append(f"--{name} is not supported: {UNSUPPORTED_FLAGS[name]}")
        elif name in TRAINER_FLAGS and "port" in known:
            problems.append(f"--{name} is not the server's. Turns run in the trainer, so give it to `swift rlhf`.")
        elif name:
            problems.append(f"Unknown flag --{name}.{did_you_mean(name.lower(), known, '--')}")
        else:
            problems.append(f"{words[0]!r} is neither a .yaml, .yml or .json file nor a flag, which has two dashes.")
    if problems and not ((item := known.get("ignore_args_error")) and convert(item, values.get(item.name))):
        raise UserError("\n".join(problems))
    for problem in problems:
        get_logger().warning("Ignored, as --ignore_args_error asks: %s", problem)
