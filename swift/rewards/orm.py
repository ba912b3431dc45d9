"""The reward classes that plugins extend, the built-in rewards, and the registry of both."""

import json
import math
import re
from collections.abc import Callable
from typing import Any

from swift.rewards.math_check import score_answers
from swift.utils.errors import UserError

Scores = list[float | None]


class ORM:
    """An outcome reward. It is called with the completions as text, and each dataset column as a list by name."""

    def __init__(self, args: Any = None, **kwargs: Any) -> None:
        self.args = args

    def __call__(self, completions: list[str], *columns: Any, **named_columns: Any) -> Any:
        """A score for each completion, or None where this reward does not apply."""
        raise NotImplementedError


class AsyncORM(ORM):
    """A reward that waits, as for a service. Those of a run are awaited together."""

    async def __call__(self, completions: list[str], *columns: Any, **named_columns: Any) -> Any:
        raise NotImplementedError


class MathAccuracy(ORM):
    """1 if the completion's answer equals `solution` as mathematics, else 0."""

    def __call__(self, completions: list[str], solution: list[Any], **kwargs: Any) -> Scores:
        return score_answers(completions, solution)


class Format(ORM):
    """1 if the whole completion is a <think> block and then an <answer> block, else 0."""

    def __call__(self, completions: list[str], **kwargs: Any) -> Scores:
        opening = re.compile(r"<think>.*?</think>\s*<answer>", re.DOTALL)
        return [float(text.endswith("</answer>") and bool(opening.match(text))) for text in completions]


class ReActFormat(ORM):
    """1 if a <think> block is followed by Action: and later by Action Input:, else 0."""

    def __call__(self, completions: list[str], **kwargs: Any) -> Scores:
        shape = re.compile(r"(?><think>.*?</think>\s*Action:).*Action Input:", re.DOTALL)
        return [float(bool(shape.match(text))) for text in completions]


class CosineReward(ORM):
    """Half a cosine over the length: by default, short is best for a right answer and worst for a wrong one."""

    def __init__(self, args: Any, accuracy_orm: Callable[..., Scores] | None = None) -> None:
        super().__init__(args)
        self.accuracy_orm = accuracy_orm or MathAccuracy()

    def __call__(
        self, completions: list[str], solution: list[Any], response_token_ids: list[Any], **kwargs: Any
    ) -> Scores:
        pairs = zip(self.accuracy_orm(completions, solution, **kwargs), response_token_ids, strict=True)
        return [None if accuracy is None else self._value(accuracy >= 1, _length(ids)) for accuracy, ids in pairs]

    def recover_accuracy(self, score: float, length: int) -> float:
        """The accuracy that gave `score` to a completion of `length` tokens. NaN stays NaN."""
        return score if math.isnan(score) else float(score == self._value(True, length))

    def _value(self, is_correct: bool, length: int) -> float:
        args = self.args
        start = args.cosine_min_len_value_correct if is_correct else args.cosine_min_len_value_wrong
        end = args.cosine_max_len_value_correct if is_correct else args.cosine_max_len_value_wrong
        share = length / (args.cosine_max_len or args.max_completion_length)
        return start + (end - start) * (1 - math.cos(math.pi * share)) / 2


class RepetitionPenalty(ORM):
    """The penalty times the share of word n-grams that are repeats."""

    def __call__(self, completions: list[str], **kwargs: Any) -> Scores:
        return [self.args.repetition_max_penalty * self._repeated_share(text.lower().split()) for text in completions]

    def _repeated_share(self, words: list[str]) -> float:
        phrases = list(zip(*(words[start:] for start in range(self.args.repetition_n_grams)), strict=False))
        return 1 - len(set(phrases)) / len(phrases) if phrases else 0.0


class SoftOverlong(ORM):
    """0, then falling in a line to -1 over the last `soft_cache_length` tokens before the limit."""

    def __init__(self, args: Any) -> None:
        super().__init__(args)
        self._limit, self._ramp = args.soft_max_length or args.max_completion_length, args.soft_cache_length
        if self._ramp is None or self._ramp >= self._limit:
            raise UserError(f"The reward soft_overlong needs a --soft_cache_length below {self._limit}.")

    def __call__(self, completions: list[str], response_token_ids: list[Any], **kwargs: Any) -> Scores:
        return [min(0.0, (self._limit - self._ramp - _length(ids)) / self._ramp) for ids in response_token_ids]


class ReactORM(ORM):
    """1 if the last Action and its JSON input are those of `solution`, else 0."""

    def __call__(self, completions: list[str], solution: list[Any], **kwargs: Any) -> Scores:
        pairs = zip(map(_last_action, completions), solution, strict=True)
        return [None if gold is None else float(bool(call) and call == _last_action(str(gold))) for call, gold in pairs]


def _length(token_ids: list[Any]) -> int:
    """The ids are flat for one turn, and a list for each of several."""
    return sum(len(item) if isinstance(item, list) else 1 for item in token_ids)


def _last_action(text: str) -> tuple[str, Any] | None:
    _, has_action, call = text.strip().removesuffix("Observation:").rpartition("Action:")
    name, _, arguments = call.partition("Action Input:")
    try:
        return (name.strip(), json.loads(arguments.strip() or "{}")) if has_action else None
    except (ValueError, RecursionError):
        return None


orms: dict[str, Any] = {
    "accuracy": MathAccuracy,
    "math": MathAccuracy,
    "format": Format,
    "react_format": ReActFormat,
    "cosine": CosineReward,
    "repetition": RepetitionPenalty,
    "soft_overlong": SoftOverlong,
    "toolbench": ReactORM,
}


def uses_math_checker(function: Any) -> bool:
    """Whether `function` gives the solution column, unchanged, to the built-in checker."""
    if type(function).__call__ is CosineReward.__call__:
        function = function.accuracy_orm
    return type(function).__call__ is MathAccuracy.__call__


def gym_reward(rollout_infos: list[dict[str, Any]], **kwargs: Any) -> Scores:
    """The sum of an environment's rewards."""
    return [infos.get("total_reward") for infos in rollout_infos]
