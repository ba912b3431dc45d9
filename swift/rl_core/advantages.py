"""Rewards to advantages, in fp64. NaN means "not scored": it stays out of every statistic."""

from collections.abc import Callable, Hashable, Sequence

import numpy as np
from numpy.typing import NDArray

from swift.rl_core.packing import group_indices

Floats = NDArray[np.float64]
Groups = list[list[int]]
STD_EPSILON = 1e-4
GDPO_EPSILON = 1e-8


def total_rewards(rewards_NF: Floats, weights_F: Sequence[float]) -> Floats:
    """The weighted sum over the F functions that scored each of N samples."""
    return np.where(np.isnan(rewards_NF).all(axis=1), np.nan, np.nansum(rewards_NF * weights_F, axis=1))


def scored(rewards: Floats) -> Floats:
    return rewards[~np.isnan(rewards)]


def sample_std(rewards: Floats) -> float:
    """Exactly 0 for equal rewards, whose mean may round to another number."""
    values = scored(rewards)
    return float(values.std(ddof=1)) if len(set(values)) > 1 else 0.0


def group_advantages(
    rewards: Floats, group_ids: Sequence[Hashable], scale: str = "group", estimator: str = "grpo"
) -> Floats:
    """Each reward against its group's, over the standard deviation of the `group`, the `batch` or `none`."""
    groups = group_indices(group_ids)
    advantages, spread_of = ESTIMATORS[estimator](rewards, groups)
    return np.nan_to_num(advantages / DIVISORS[scale](spread_of, groups))


def gdpo_advantages(rewards_NF: Floats, weights_F: Sequence[float], group_ids: Sequence[Hashable]) -> Floats:
    """Each function is standardised within the group before they are added, so that no scale drowns another."""
    groups = group_indices(group_ids)
    standard = [centred(r, groups) / (_by_group(sample_std, r, groups) + GDPO_EPSILON) for r in rewards_NF.T]
    # Every group sums to zero, so the batch's mean is zero already. Taking it off would only add rounding.
    combined = total_rewards(np.stack(standard, axis=1), weights_F)
    return np.nan_to_num(combined / (sample_std(combined) + GDPO_EPSILON))


def _by_group(statistic: Callable[[Floats], float], values: Floats, groups: Groups) -> Floats:
    """For each sample, the statistic of its group's scored values."""
    result = np.zeros_like(values)
    for members in groups:
        result[members] = statistic(scored(values[members]))
    return result


def centred(rewards: Floats, groups: Groups) -> Floats:
    """Exactly 0 in a constant group."""
    return rewards - _by_group(
        lambda group: group.mean() if sample_std(group) else max(group, default=0), rewards, groups
    )


def _group_mean(rewards: Floats, groups: Groups) -> tuple[Floats, Floats]:
    return centred(rewards, groups), rewards


def _leave_one_out(rewards: Floats, groups: Groups) -> tuple[Floats, Floats]:
    sizes = _by_group(len, rewards, groups)
    return centred(rewards, groups) * sizes / np.maximum(sizes - 1, 1), rewards


def _reinforce_plus_plus(rewards: Floats, groups: Groups) -> tuple[Floats, Floats]:
    advantages = centred(rewards, groups)
    return advantages, advantages


# By --advantage_estimator: the advantages before scaling, and the values whose spread scales them.
ESTIMATORS = {"grpo": _group_mean, "rloo": _leave_one_out, "reinforce_plus_plus": _reinforce_plus_plus}
# By --scale_rewards.
DIVISORS: dict[str, Callable[[Floats, Groups], Floats | float]] = {
    "group": lambda values, groups: _by_group(sample_std, values, groups) + STD_EPSILON,
    "batch": lambda values, groups: sample_std(values) + STD_EPSILON,
    "none": lambda values, groups: 1.0,
}
