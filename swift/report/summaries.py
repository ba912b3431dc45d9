"""What the page shows of metrics and flags: curves, costs, and the flags that differ."""

import json
import math
import re
from collections import Counter
from collections.abc import Sequence
from contextlib import suppress
from statistics import fmean
from typing import Any

from swift.report.runs import Run

MOST_POINTS = 600
# A title, what it means, and its metrics' names as a pattern. A pattern's group gives each match a chart of its own.
CHARTS = [
    ("Reward", "The weighted total. It should rise.", "reward"),
    ("Reward: {}", "One reward function, before its weight.", "rewards/(.+)/mean"),
    ("pass@k", "The chance that any of k samples is right.", r"pass@\d+"),
    ("KL", "How far the model has moved from its reference.", "kl"),
    ("KL to the teacher", "How far the model is from its teacher.", "teacher_kl"),
    ("Entropy", "How varied the samples are, in nats a token.", "entropy/(?:mean|sampled)"),
    ("Length", "A completion's mean length, in tokens.", "completions/mean_length"),
    ("Gradient norm", "Before clipping. Spikes mean unstable steps.", "grad_norm"),
    ("Loss", "The training objective. It should fall.", "loss"),
    ("Token accuracy", "The share of tokens that were the model's first choice.", "token_acc"),
    ("Implicit rewards", "Chosen answers should pull away from rejected ones.", "rewards/(?:chosen|rejected|margins)"),
    ("Preference accuracy", "The share of pairs in which the chosen answer wins.", "rewards/accuracies"),
    ("Log-probabilities", "Of the chosen and the rejected answers.", "logps/(?:chosen|rejected)"),
    ("Constant groups", "The share of groups whose rewards are all equal.", "frac_reward_zero_std"),
    ("Cut off", "The share of completions that reached the length limit.", "completions/clipped_ratio"),
    ("Sampler gap", "Between the sampler's and the trainer's log-probs.", "sampler_gap/mean"),
    ("Reward against length", "Their correlation within groups.", "reward_length_correlation"),
]
GRPO_LOSS_MEANING = "In GRPO it stays near 0, even while the model learns."
ALWAYS_DIFFER = {"output_dir", "run_name", "logging_dir"}
SECRET_NAME = re.compile(r"token\b|secret|passw|api.?key|access.?key|^key$|auth|credential|header|cookie", re.I)
SECRET_IN_URL = re.compile(r"(?<=://)[^/\s]+(?=@)|(?<=\?)[^\s=]+=\S*")


def charts(runs: Sequence[Run]) -> list[dict[str, Any]]:
    found: dict[str, dict[str, Any]] = {}
    for title, meaning, pattern in CHARTS:
        for index, run in enumerate(runs):
            for name in sorted(run.metrics, key=len):
                match = re.fullmatch(f"(?:eval_)?{pattern}", name)
                is_second_best = name.endswith("entropy/sampled") and run.entropy_name != "entropy/sampled"
                if match and not is_second_best and run.values(name):
                    own = title.format(*match.groups())
                    chart = found.setdefault(own, {"title": own, "meaning": meaning, "curves": []})
                    chart["curves"].append({"run": index, "metric": name} | _points(run, name))
    if "Loss" in found and any(run.is_grpo for run in runs):
        prefix = "" if all(run.is_grpo for run in runs) else f"{found['Loss']['meaning']} "
        found["Loss"]["meaning"] = prefix + GRPO_LOSS_MEANING
    return list(found.values())


def _points(run: Run, name: str) -> dict[str, Any]:
    steps, values = list(run.metrics[name]), list(run.metrics[name].values())
    width = math.ceil(len(steps) / MOST_POINTS)
    starts = range(0, len(steps), width)
    finite = [[value for value in values[start : start + width] if value is not None] for start in starts]
    merge = max if name == "grad_norm" else fmean  # a mean would hide the spikes
    return {
        "x": [steps[start : start + width][-1] for start in starts],
        "y": [merge(own) if own else None for own in finite],
        "width": width,
    }


def costs(run: Run) -> dict[str, dict[str, float]]:
    """Totals over the run of `seconds` by phase, and of `tokens`. A line holds means per step since the one before."""
    steps = run.steps
    spans = {step: step - before for before, step in zip([0, *steps], steps, strict=False)}
    if steps and (interval := run.flags.get("logging_steps") or 0) >= 1:
        spans[steps[0]] = min(steps[0], interval)  # a run resumed in a new folder does not start at 0
    totals: dict[str, Any] = {"seconds": Counter(), "tokens": Counter()}
    for name, series in run.metrics.items():
        kind, _, part = name.partition("/")
        if kind in totals:
            totals[kind][part] = sum((value or 0) * spans[step] for step, value in series.items())
        elif kind == "eval_seconds":
            totals["seconds"]["evaluation"] += sum(run.values(name))
    return totals


def differing_flags(runs: Sequence[Run]) -> dict[str, list[str | None]]:
    """None where a run has no such flag, which alone is no difference."""
    differing = {}
    for name in sorted({name for run in runs for name in run.flags} - ALWAYS_DIFFER):
        values = [run.flags[name] for run in runs if name in run.flags]
        if any(value != values[0] for value in values):
            differing[name] = [shown_flag(run, name) for run in runs]
    return differing


def shown_flag(run: Run, name: str) -> str | None:
    if name not in run.flags:
        return None
    value = _without_secrets(run.flags[name], bool(SECRET_NAME.search(name)))
    return value if isinstance(value, str) else json.dumps(value, ensure_ascii=False)


def _without_secrets(value: Any, is_secret: bool) -> Any:
    if isinstance(value, str) and value.lstrip().startswith(("{", "[")):
        with suppress(ValueError):
            value = json.loads(value)
    if isinstance(value, dict):
        return {key: _without_secrets(own, is_secret or bool(SECRET_NAME.search(key))) for key, own in value.items()}
    if isinstance(value, list):
        return [_without_secrets(own, is_secret) for own in value]
    if not isinstance(value, str):
        return value
    return "***" if is_secret else SECRET_IN_URL.sub("***", value)
