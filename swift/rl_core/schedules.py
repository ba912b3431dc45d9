"""Weights that change with the optimiser step."""

import math


def rlsd_lambda(step: int, peak: float, warmup_steps: int, decay_steps: int) -> float:
    """Up in a line and, if there are decay steps, down in a line to 0."""
    if step < warmup_steps:
        return peak * step / warmup_steps
    return peak * max(0.0, 1 - (step - warmup_steps) / decay_steps) if decay_steps else peak


def chord_mu(step: int, peak: float, valley: float, warmup_steps: int, decay_steps: int) -> float:
    """Up in a line, and down half a cosine to the valley."""
    if step < warmup_steps:
        return peak * step / warmup_steps
    if step >= warmup_steps + decay_steps:
        return valley
    return valley + (peak - valley) * (1 + math.cos(math.pi * (step - warmup_steps) / decay_steps)) / 2
