"""The known signs of trouble, each a pure function of a run's metrics. docs/report.md states the thresholds."""

import math
import re
from collections.abc import Callable
from dataclasses import dataclass, replace
from itertools import pairwise
from statistics import fmean, median

from swift.report.runs import Run

CONSTANT_SHARE = 0.7
CUT_OFF_SHARE = 0.5
ENTROPY_SHARE_LEFT, LOW_ENTROPY = 0.25, 0.25
SAMPLER_GAP, SAMPLER_GAP_IN_FP32 = 0.1, 0.01
LENGTH_CORRELATION = 0.8
UNSCORED_SHARE = 0.7
KL_LIMIT, KL_GROWTH_FACTOR = 1.0, 10
COLLAPSE_STANDARD_ERRORS = 3.5
TAIL_LENGTH = 5  # log lines; a late divergence would be diluted in a mean over a fifth of the run


@dataclass(frozen=True)
class Sign:
    seen: str
    advice: str
    may_be_solved: bool = False  # a run that has learnt its task shows this too


def check_non_finite_values(run: Run) -> Sign | None:
    names = ["loss", "eval_loss", "kl"]
    norms = list(run.metrics.get("grad_norm", {}).values())[-TAIL_LENGTH:]
    # float16's loss scaling overflows occasionally by design, so there only a persistent overflow counts.
    if (
        run.flags.get("torch_dtype") in ("float32", "bfloat16")
        or 2 * norms.count(None) > len(norms)
        or None in norms[-1:]
    ):
        names.append("grad_norm")
    steps = {name: [step for step, value in run.metrics.get(name, {}).items() if value is None] for name in names}
    findings = [
        f"{name} is NaN or infinite in {len(own)} of {len(run.metrics[name])} log lines, first at step {own[0]}."
        for name, own in steps.items()
        if own
    ]
    if not findings:
        return None
    return Sign(
        " ".join([*findings, "A step with a non-finite gradient does not update the weights."]),
        "Restart with a lower --learning_rate. If the model is in float16, use bfloat16 or float32 as --torch_dtype.",
    )


def check_loss_divergence(run: Run) -> Sign | None:
    first, *rest = run.values("loss")
    # The additive margin keeps a low first batch from triggering this.
    if (last := median(rest[-TAIL_LENGTH:])) <= first + abs(first) + 1:
        return None
    return Sign(
        f"The loss rose {_format_change(first, last)}.",
        "Restart with a lower --learning_rate, or a larger --warmup_ratio.",
    )


def check_kl_divergence(run: Run) -> Sign | None:
    values = run.values("kl")
    # With kl_in_reward, kl is summed over a completion's tokens.
    token_count = _late(run.values("completions/mean_length") or [1]) if run.flags.get("kl_in_reward") else 1
    if (last := median(values[1:][-TAIL_LENGTH:])) <= max(KL_LIMIT * token_count, KL_GROWTH_FACTOR * values[0]):
        return None
    seen = f"The KL rose {_format_change(values[0], last)}, so the model is far from its reference."
    remedy = "a lower --learning_rate or a larger --beta"
    if climb := _climb(run):
        return Sign(f"{seen} {climb}", f"Check that the completions are still readable. If not, try {remedy}.", True)
    return Sign(seen, f"Restart from a checkpoint before the rise, with {remedy}.")


def check_reward_collapse(run: Run) -> Sign | None:
    rewards = run.values("reward")
    width = _width(rewards)
    best = max(fmean(rewards[start : start + width]) for start in range(len(rewards) - 2 * width, -1, -width))
    best = max(best, _early(rewards))
    # Successive differences estimate the noise per log line, largely independently of the trend.
    noise = math.sqrt(fmean((after - before) ** 2 for before, after in pairwise(rewards)) / 2)
    minimum_drop = max(best - _early(rewards), _early(run.values("reward_std") or [0])) / 2
    for line_count in (width, min(width, TAIL_LENGTH)):
        last, standard_error = fmean(rewards[-line_count:]), noise * math.sqrt(1 / width + 1 / line_count)
        if best - last > max(minimum_drop, COLLAPSE_STANDARD_ERRORS * standard_error, 1e-9 * abs(best)):
            return Sign(
                f"The reward fell {_format_change(best, last)}.",
                "Restart from a checkpoint before the fall, with a lower --learning_rate or a larger --beta.",
            )
    return None


def check_unscored_rewards(run: Run) -> Sign | None:
    shares = _get_unscored_shares(run)
    # One reward among several may apply to few rows, so it counts only if it has never returned a score.
    names = [name for name, own in shares.items() if min(own) == 1 or _is_mostly_unscored(run)]
    if not names:
        return None
    findings = [f"Lately, {name} returned None for {_late(shares[name]):.0%} of completions." for name in names]
    return Sign(
        " ".join([*findings, "None is not a score, and gives no training signal."]),
        "Check that the function returns a number, and that the dataset has the columns that it reads; "
        "--columns renames them.",
    )


def check_constant_groups(run: Run) -> Sign | None:
    if (share := _late(run.values("frac_reward_zero_std"))) < CONSTANT_SHARE:
        return None
    seen = f"Lately, in {share:.0%} of groups all completions got the same reward, which then teaches nothing."
    remedy = "a larger --num_generations" + ("" if run.flags.get("dynamic_sample") else ", or --dynamic_sample true")
    if climb := _climb(run):
        return Sign(f"{seen} {climb}", f"If so, stop or use harder prompts. If not, try {remedy}.", True)
    if rewards := run.values("reward"):
        seen += f" The reward is {_format_number(_late(rewards))}."
    return Sign(
        seen,
        "Read a group: the prompts may be too hard or too easy, or the reward may not find the answer. "
        f"Try a reward that gives partial credit, a higher --temperature, {remedy}.",
    )


def check_cut_off(run: Run) -> Sign | None:
    if (share := _late(run.values("completions/clipped_ratio"))) <= CUT_OFF_SHARE:
        return None
    return Sign(
        f"Lately, {share:.0%} of completions reached the length limit before they ended.",
        "Raise --max_completion_length, or ask for shorter answers with --system. "
        "If they run on past the answer, check --template and --stop_words.",
    )


def check_collapsing_entropy(run: Run) -> Sign | None:
    entropies = run.values(run.entropy_name)
    early, late = _early(entropies), _late(entropies)
    if late >= min(LOW_ENTROPY, ENTROPY_SHARE_LEFT * early):
        return None
    seen = f"Entropy fell from {early:.2g} to {late:.2g} nats a token, so the model hardly tries anything new."
    remedy = "a lower --learning_rate or a higher --temperature"
    if "reward" in run.metrics:
        remedy += ", or a larger --beta to stay near the reference"
    if climb := _climb(run):
        return Sign(f"{seen} {climb}", f"If not, try {remedy}.", True)
    return Sign(seen, f"Try {remedy}.")


def check_drifting_sampler(run: Run) -> Sign | None:
    gap, staleness = _late(run.values("sampler_gap/mean")), _late(run.values("staleness") or [0])
    is_exact = run.flags.get("torch_dtype") == "float32" and not staleness and not run.flags.get("quant_bits")
    if gap <= (SAMPLER_GAP_IN_FP32 if is_exact else SAMPLER_GAP):
        return None
    seen = (
        f"Lately, the sampler's and the trainer's log-probs of a token differ by {gap:.2g}, where rounding gives "
        f"{'under 0.0001 in fp32' if is_exact else 'about 0.03 in bf16'}. The model learns from samples unlike its own."
    )
    if staleness:
        seen += f" They are {staleness:.2g} steps old on average."
        advice = "Lower --steps_per_generation or --learning_rate, or do without --async_generate."
    else:
        advice = "Check that the sampler has the trainer's model, --torch_dtype and quantisation."
    if "reward" in run.metrics and not run.flags.get("rollout_importance_sampling_mode"):
        advice += " --rollout_importance_sampling_mode token_truncate corrects for a small gap."
    return Sign(seen, advice)


def check_reward_follows_length(run: Run) -> Sign | None:
    correlations = run.values("reward_length_correlation")
    # Half of the run, because a step with few groups that vary gives an extreme value by chance.
    later_half = correlations[len(correlations) // 2 :]
    if abs(correlation := fmean(later_half)) < LENGTH_CORRELATION:
        return None
    return Sign(
        f"Within a group the {'longer' if correlation > 0 else 'shorter'} completion nearly always wins: "
        f"reward and length have a correlation of {correlation:+.2f} over its last {len(later_half)} logged values.",
        "Unless length is what you meant to teach, compare a group's best and worst, and give the rewards that judge "
        "content more weight with --reward_weights.",
    )


def find_signs(run: Run) -> dict[str, Sign | None]:
    """By title, for the checks that this run has logged enough values for: what was seen, or None if all is well."""

    def has_values(metric: str, count: int = 1) -> bool:
        return len(run.values(metric)) >= count

    def run_checks(*checks: tuple[str, bool, Callable[[Run], Sign | None]]) -> dict[str, Sign | None]:
        return {title: check(run) for title, is_applicable, check in checks if is_applicable}

    divergences = run_checks(
        ("A non-finite loss or gradient", bool({"loss", "grad_norm"} & set(run.metrics)), check_non_finite_values),
        ("A diverging loss", has_values("loss", 2) and not run.is_grpo, check_loss_divergence),
        ("A collapsing reward", has_values("reward", 6), check_reward_collapse),
        ("An exploding KL", has_values("kl", 2), check_kl_divergence),
    )
    symptoms = run_checks(
        # A group with no scores is logged as constant.
        ("Constant groups", has_values("frac_reward_zero_std") and not _is_mostly_unscored(run), check_constant_groups),
        ("Most completions cut off", has_values("completions/clipped_ratio"), check_cut_off),
        ("Collapsing entropy", has_values(run.entropy_name, 4), check_collapsing_entropy),
    )
    # Advice on prompts, temperature or length does not help a model that has diverged.
    if cause := next((title for title, sign in divergences.items() if sign and not sign.may_be_solved), None):
        advice = f"This may be a consequence of “{cause}”. Fix that first."
        symptoms = {
            title: sign and replace(sign, advice=advice, may_be_solved=False) for title, sign in symptoms.items()
        }
    return (
        divergences
        | run_checks(
            ("A reward that returns None", bool(_get_unscored_shares(run)), check_unscored_rewards),
            ("A drifting sampler", has_values("sampler_gap/mean"), check_drifting_sampler),
            (
                "A reward that only follows length",
                has_values("reward_length_correlation", 5),
                check_reward_follows_length,
            ),
        )
        | symptoms
    )


def _get_unscored_shares(run: Run) -> dict[str, list[float]]:
    """By reward name, the share of None in each log line."""
    matches = (re.fullmatch("rewards/(.+)/unscored", name) for name in run.metrics if run.values(name))
    return {match[1]: run.values(match[0]) for match in matches if match}


def _is_mostly_unscored(run: Run) -> bool:
    """Whether the shares of None imply that at least UNSCORED_SHARE of completions have no score from any reward."""
    shares = _get_unscored_shares(run).values()
    return bool(shares) and 1 - sum(1 - _late(own) for own in shares) >= UNSCORED_SHARE


def _format_number(value: float, difference: float = 0) -> str:
    """At least three significant digits and two decimals, and enough to resolve two digits of `difference`."""
    resolution = min(abs(difference) / 10 or 0.01, 0.01)
    digit_count = math.floor(math.log10(abs(value) or 1)) - math.floor(math.log10(resolution)) + 1
    return f"{value:.{min(12, max(3, digit_count))}g}"


def _format_change(before: float, after: float) -> str:
    return f"from {_format_number(before, after - before)} to {_format_number(after, after - before)}"


def _climb(run: Run) -> str:
    """A sentence, if the reward rose clearly and is still near its best. Its ceiling is not known."""
    if not (rewards := run.values("reward")):
        return ""
    early, late, width = _early(rewards), _late(rewards), _width(rewards)
    best = max(fmean(rewards[start : start + width]) for start in range(0, len(rewards), width))
    if late - early <= max(_early(run.values("reward_std") or [0]) / 2, 0.05 * abs(late), 0.8 * (best - early)):
        return ""
    return f"The reward rose {_format_change(early, late)}: if that is near the most it can be, the task is solved."


def _width(values: list[float]) -> int:
    return max(3, len(values) // 5)


def _early(values: list[float]) -> float:
    return fmean(values[: _width(values)])


def _late(values: list[float]) -> float:
    return fmean(values[-_width(values) :])
