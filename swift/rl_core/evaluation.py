"""pass@k, and 95% intervals. A prompt's completions are alike, so the prompts are what is counted."""

import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from swift.rl_core.advantages import Floats, Groups, centred, scored

Z = 1.959964
FEWEST_PROMPTS = 5  # for an interval around a mean


class Estimate(NamedTuple):
    mean: float
    low: float
    high: float


def reported_ks(completions: int) -> list[int]:
    return sorted({*(2**power for power in range(completions.bit_length())), completions})


def pass_at_k(completions: int, passed: int, k: int) -> float:
    """The chance that any of k completions, drawn from these without replacement, has passed."""
    return 1 - math.comb(completions - passed, k) / math.comb(completions, k)


def pass_rates(rewards: Floats, groups: Groups, threshold: float, ks: Sequence[int]) -> dict[int, list[float]]:
    """For each k, the pass@k of each prompt that has k scored completions."""
    counts = [(len(own), int((own >= threshold).sum())) for own in (scored(rewards[members]) for members in groups)]
    return {k: [pass_at_k(size, passed, k) for size, passed in counts if size >= k] for k in ks}


def mean_estimate(by_prompt: Sequence[float]) -> Estimate:
    """Student's interval, with his quantile from its series about the normal one."""
    mean, freedom = float(np.mean(by_prompt)), len(by_prompt) - 1
    if len(by_prompt) < FEWEST_PROMPTS:
        return Estimate(mean, math.nan, math.nan)
    quantile = Z + (Z**3 + Z) / (4 * freedom) + (5 * Z**5 + 16 * Z**3 + 3 * Z) / (96 * freedom**2)
    radius = quantile * float(np.std(by_prompt, ddof=1)) / math.sqrt(len(by_prompt))
    return Estimate(mean, mean - radius, mean + radius)


def rate_estimate(by_prompt: Sequence[float]) -> Estimate:
    """Wilson's interval, which still has a width at 0 and 1. For values between those it errs on the wide side."""
    mean, spread = float(np.mean(by_prompt)), Z**2 / len(by_prompt)
    radius = math.sqrt(spread * (mean * (1 - mean) + spread / 4))
    return Estimate(mean, *(min(1, max(0, (mean + spread / 2 + side) / (1 + spread))) for side in (-radius, radius)))


def length_correlation(rewards: Floats, lengths: Floats, groups: Groups) -> float | None:
    """Within groups, which is all that advantages see."""
    sides = (rewards, np.where(np.isnan(rewards), np.nan, lengths))
    both_2N = np.nan_to_num(np.stack([centred(side, groups) for side in sides]))
    return float(both_2N.prod(0).sum() / np.linalg.norm(both_2N, axis=1).prod()) if both_2N.any(axis=1).all() else None
