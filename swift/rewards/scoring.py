"""Calling a run's rewards on a rollout, and saying which one failed on which row."""

import inspect
import time
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import numpy as np

from swift.rewards.callers import CallContext, FunctionReward, ModelReward, RewardLike
from swift.rewards.deadlines import Overdue, await_all, time_limit
from swift.rl_core.advantages import Floats
from swift.rl_core.data import ROLLOUT_FIELDS, OnPolicySample
from swift.utils.errors import UserError
from swift.utils.logger import get_logger

Reward = FunctionReward | ModelReward
SEARCH_SECONDS = 60.0  # for the row that a reward fails on


class BadScoresError(UserError):
    """What a reward returned is not one score for each completion."""


def build_rewards(
    functions: Sequence[RewardLike], models: Sequence[ModelReward], config: Any, *datasets: Iterable[Mapping[str, Any]]
) -> list[Reward]:
    """The rewards, with distinct names, having checked that each dataset has the columns that they need."""
    has_text_prompts, columns = True, []
    for rows in datasets:
        every_column: dict[str, Any] = {}
        for row in rows:
            has_text_prompts &= isinstance(row.get("prompt"), str) and row["prompt"] in (
                m["content"] for m in row["messages"]
            )
            every_column |= {name: value for name, value in row.items() if value is not None}
        columns.append(every_column)
    built = [FunctionReward(function, config, has_text_prompts) for function in functions]
    for every_column in filter(None, columns):
        for function in built:
            function.check_columns(OnPolicySample.from_columns(every_column))
    rewards: list[Reward] = [*built, *models]
    for name in ROLLOUT_FIELDS:
        if rewards and any(name in every_column for every_column in columns):
            get_logger().info("Rewards get the rollout's %s. To get the dataset's, rename it with --columns.", name)
    names = [reward.name for reward in rewards]
    for index, reward in enumerate(rewards):
        if names.count(reward.name) > 1:
            reward.name += f"_{index}"
    return rewards


def score(rewards: Sequence[Reward], samples: Sequence[OnPolicySample], context: CallContext, seconds: float) -> Floats:
    """[samples, rewards], with NaN where a reward returned None."""
    outcomes = _outcomes(rewards, samples, context, seconds)
    for reward, outcome in zip(rewards, outcomes, strict=True):
        if not isinstance(outcome, BaseException):
            continue
        where = _where_it_fails(reward, samples, context.trainer_state, type(outcome), seconds)
        if isinstance(outcome, Overdue):
            raise UserError(
                f"The reward {reward.name} took over {seconds:g} s (--reward_timeout). {where}"
            ) from outcome
        if isinstance(outcome, BadScoresError):
            raise UserError(f"The reward {reward.name} {outcome}. {where}")
        outcome.add_note(f"Raised by the reward {reward.name}. {where}")
        raise outcome
    return np.array(outcomes).reshape(len(rewards), len(samples)).T


def _outcomes(
    rewards: Sequence[Reward], samples: Sequence[OnPolicySample], context: CallContext, seconds: float
) -> list[Any]:
    """Each reward's scores, or its exception."""
    returned: list[Any] = []
    for reward in rewards:
        try:
            with time_limit(seconds):
                value = reward(samples, context)
                returned.append(list(value) if inspect.isgenerator(value) else value)
        except (Exception, Overdue) as error:
            returned.append(error)
        except SystemExit:  # as when it runs a completion's code; the run would end as if it had succeeded
            returned.append(BadScoresError("called sys.exit"))
    if waiting := {index: value for index, value in enumerate(returned) if inspect.isawaitable(value)}:
        for index, value in zip(waiting, await_all(list(waiting.values()), seconds), strict=True):
            returned[index] = value
    return [value if isinstance(value, BaseException) else _as_scores(value, len(samples)) for value in returned]


def _as_scores(returned: Any, count: int) -> Floats | BadScoresError:
    try:
        if isinstance(returned, str | Mapping):
            raise TypeError(f"it returned a {type(returned).__name__}")
        scores = np.array([np.nan if value is None else float(value) for value in returned])
    except (TypeError, ValueError) as error:
        return BadScoresError(f"must return a list of numbers or None: {error}")
    if len(scores) != count:
        return BadScoresError(f"returned {len(scores)} scores for {count} completions")
    return BadScoresError("returned an infinite score, not a number or None") if np.isinf(scores).any() else scores


def _where_it_fails(
    reward: Reward, samples: Sequence[OnPolicySample], state: Any, failure: type, seconds: float
) -> str:
    """A reward is given all the samples at once, so the one at fault shows only when it gets them singly."""
    deadline = time.monotonic() + SEARCH_SECONDS
    for sample in samples:
        (outcome,) = _outcomes([reward], [sample], CallContext(state), min(seconds, SEARCH_SECONDS))
        if isinstance(outcome, failure):
            text = sample.messages[-1]["content"]
            return f"Given one completion at a time, it first fails on {sample.row_origin}, with {text[:200]!r}."
        if time.monotonic() > deadline:
            break
    origins = list(dict.fromkeys(sample.row_origin for sample in samples))
    shown = "; ".join(origins[:4]) + ("; ..." if origins[4:] else "")
    return f"No single completion was found at fault. The rows were {shown}."
