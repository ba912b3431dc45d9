"""The flags that define an experiment, which a resumed run must share with its checkpoint's args.json."""

import json
from collections.abc import Mapping
from dataclasses import fields
from pathlib import Path
from typing import Any

from swift.arguments import objective_flags
from swift.arguments.model import ARGS_FILE
from swift.utils.errors import UserError, read_text

# No resume may change these: the optimiser's state and the pending samples come from them.
_FIXED_FLAGS = ("loss_type", "reward_funcs", "reward_model", "reward_weights")
_OBJECTIVE_GROUPS = [group for name, group in vars(objective_flags).items() if name.endswith("Flags")]
_MONITORING = ("log_", "reward_timeout", "pass_threshold", "num_generations_eval")
# These may change only if the run is written to a new directory.
_EXPERIMENT_FLAGS = (
    *(item.name for group in _OBJECTIVE_GROUPS for item in fields(group) if not item.name.startswith(_MONITORING)),
    *("reward_names", "tools", "multi_turn_scheduler", "gym_env", "loss_scale", "temperature", "columns"),
    *("system_text", "response_prefix", "enable_thinking", "agent_template", "use_chat_template"),
)
_LABELS = {"reward_names": "reward_funcs", "system_text": "system"}
# A trainer that was built in Python has no --rlhf_type, but only its own config has these flags.
_OBJECTIVE_BY_FLAG = {"num_generations": "grpo", "lmbda": "gkd", "rpo_alpha": "dpo"}


def check_experiment(checkpoint_directory: Path, flags: Mapping[str, Any], is_same_run: bool) -> None:
    """`flags` are as args.json would record them. A flag that either side lacks is not compared."""
    saved, current = json.loads(read_text(checkpoint_directory / ARGS_FILE)), json.loads(json.dumps(flags))
    names = [*_FIXED_FLAGS, *(_EXPERIMENT_FLAGS if is_same_run else ())]
    if is_same_run and current.get("tuner_type") == "full":  # there are no frozen weights to identify the model by
        names.append("model")
    values = {name: (saved[name], current[name]) for name in names if name in saved and name in current}
    if len(set(objectives := (_get_objective(saved), _get_objective(current)))) > 1:
        values = {"rlhf_type": objectives}
    differences = [
        f"\n  --{_LABELS.get(name, name)} was {old!r}, and is now {new!r}"
        for name, (old, new) in values.items()
        if old != new
    ]
    if differences:
        raise UserError(
            f"{checkpoint_directory} belongs to a different experiment:{''.join(differences)}\n"
            "To resume it, restore those values. For a new experiment, give another --output_dir; to start that from "
            "the checkpoint's weights, give the checkpoint as --adapters or --model."
        )


def _get_objective(flags: Mapping[str, Any]) -> str:
    return flags.get("rlhf_type") or next((kind for name, kind in _OBJECTIVE_BY_FLAG.items() if name in flags), "sft")
