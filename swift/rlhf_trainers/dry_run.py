"""`--dry_run`: every row is checked, and what would happen is put in words. No weights load and nothing is written."""

from collections import Counter
from collections.abc import Sequence, Sized
from dataclasses import replace
from itertools import islice
from typing import TYPE_CHECKING, Any

import numpy as np

from swift.arguments.differences import differences
from swift.dataset.row_sets import RowSet
from swift.dataset.rows import Row
from swift.rewards.callers import CallContext, ModelReward
from swift.rewards.scoring import Reward, score
from swift.rl_core.requests import without_reply
from swift.utils.logger import printable

if TYPE_CHECKING:
    from swift.rlhf_trainers.base import SampleTrainer
    from swift.rlhf_trainers.mixin import RLHFTrainerMixin

PERCENTILES = {"least": 0, "median": 50, "90%": 90, "99%": 99, "most": 100}
_UNITS = {"SFT": "rows", "DPO": "pairs"}
STAND_IN_COMPLETION = "I do not know."


def dry_run(trainer: "SampleTrainer") -> dict[str, Any]:
    template, with_reply = trainer.template, trainer.uses_responses
    _, (first, *_) = _first_group(trainer, 1, with_reply)
    datasets = zip(("Training", "Validation"), trainer.row_sets, strict=False)
    sections = {
        f"The first prompt, from {first.row_origin}": [template.decode(first.prompt_token_ids)],
        "Its response": [template.decode(first.response_token_ids)] if with_reply else [],
        **{f"{kind} rows": describe_rows(trainer, rows, with_reply) for kind, rows in datasets},
        "Batches": _batches(trainer),
        **trainer.preview(),
        "Differences from ms-swift that touch this run": differences(trainer.args, trainer.objective),
    }
    report = "\n\n".join("\n".join([f"== {title}", *lines]) for title, lines in sections.items() if lines)
    print(printable(report))
    return {"dry_run": report, "max_steps": trainer.max_steps}


def sampling_preview(trainer: "RLHFTrainerMixin") -> dict[str, list[str]]:
    args, rollout, group = trainer.args, trainer.args.generation_batch_size, trainer.group_size
    stops = [f"{trainer.template.decode([token])!r} ({token})" for token in sorted(trainer.sampling.stop_ids)]
    return {
        "Rollouts": [
            f"A rollout is {rollout // group} prompts x {group} = {rollout} completions of up to "
            f"{args.max_completion_length} tokens, each trained on {trainer.num_iterations} time(s), so it lasts "
            f"{rollout * trainer.num_iterations / trainer.step_size:g} step(s)."
        ],
        "Stop tokens": [", ".join([*stops, *map(repr, args.stop_words)])],
    }


def reward_preview(rewards: Sequence[Reward], trainer: "RLHFTrainerMixin", seconds: float) -> list[str]:
    """Each reward on a group of the first row, with the row's own response as the completion if it has one."""
    row, samples = _first_group(trainer, trainer.group_size, with_reply=False)
    last = row["messages"][-1]
    text = last["content"] if last["role"] == "assistant" and last["content"] else STAND_IN_COMPLETION
    end_ids = [token for token in [trainer.template.end_of_turn_id] if token is not None]
    for sample in samples:
        sample.messages = [*without_reply(sample.messages), {"role": "assistant", "content": text}]
        sample.response_token_ids, sample.finish_reason = trainer.template.tokenize(text) + end_ids, "stop"
    lines = [f"For {row.origin}, with the completion {text[:200]!r}:"] if rewards else []
    for reward in rewards:
        if isinstance(reward, ModelReward):
            lines.append(f"{reward.name}: a model, which a dry run does not load")
            continue
        value = score([reward], samples, CallContext(trainer.state), seconds)[0, 0]
        lines.append(f"{reward.name}: {'None (not scored)' if np.isnan(value) else f'{value:.4g}'}")
    return lines


def _first_group(trainer: "SampleTrainer", size: int, with_reply: bool) -> tuple[Row, list[Any]]:
    quiet = replace(trainer.encoder, is_checking=True, problems=Counter())
    rows = (row for row in trainer.train_dataset if not (with_reply and quiet.lack(row)))
    return next((row, group) for row in rows if (group := quiet.group(row, "dry-run", size, with_reply)))


def describe_rows(trainer: "SampleTrainer", rows: RowSet, with_reply: bool) -> list[str]:
    """A stream may have no end, so it is checked as far as the run would read."""
    encoder, limit = replace(trainer.encoder, problems=Counter()), None
    if not isinstance(rows, Sized):
        limit = -(-trainer.max_steps * trainer.step_size // trainer.group_size)
    groups = (encoder.group(row, "", 1, with_reply) for row in islice(rows.every(), limit))
    lengths = [len(sample.prompt_token_ids) for group in groups for sample in group[:1]]
    counts = {"usable": len(lengths)} | {name.removesuffix("_rows"): n for name, n in encoder.problems.items()}
    spread = [f"{name} {np.percentile(lengths or [0], share):.0f}" for name, share in PERCENTILES.items()]
    return [
        ", ".join(f"{count} {name}" for name, count in counts.items()) + ".",
        f"Prompt tokens: {', '.join(spread)}. The limit is {encoder.limit(with_reply)}.",
    ]


def _batches(trainer: "SampleTrainer") -> list[str]:
    args, is_sized = trainer.args, isinstance(trainer.train_dataset, Sized)
    epochs = f", {float(trainer.max_steps * trainer.epochs_per_step):.3g} epochs" if is_sized else ""
    processes = f" x {args.world_size} processes" if args.world_size > 1 else ""
    return [
        f"An optimiser step is {args.per_device_train_batch_size} per micro-batch x {args.gradient_accumulation_steps} "
        f"accumulated{processes} = {trainer.step_size} {_UNITS.get(trainer.objective, 'completions')}.",
        f"The run is {trainer.max_steps} steps{epochs}.",
    ]
