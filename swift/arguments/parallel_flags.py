"""How many processes there are, and how they divide the weights: the flags, and the JSON that they may name."""

import os
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple

from swift.utils.errors import UserError, did_you_mean
from swift.utils.flags import flag

_ON_CPU = {"device": "cpu", "pin_memory": True}
_ZERO: dict[str, dict[str, Any]] = {
    **{f"zero{stage}": {"stage": stage} for stage in range(4)},
    "zero2_offload": {"stage": 2, "offload_optimizer": _ON_CPU},
    "zero3_offload": {"stage": 3, "offload_optimizer": _ON_CPU, "offload_param": _ON_CPU},
}
# As in ms-swift's presets. DeepSpeed would overlap at stage 3, which takes memory for more buckets.
ZERO_PRESETS = {name: {"zero_optimization": settings | {"overlap_comm": False}} for name, settings in _ZERO.items()}
FSDP_PRESETS = {"fsdp2": {"fsdp": "full_shard"}, "fsdp2_offload": {"fsdp": "full_shard offload"}}
_FSDP_WORDS = ("full_shard", "shard_grad_op", "auto_wrap", "offload")
# A tuple has the values that ask for what happens here anyway.
_FSDP_OPTIONS: dict[str, tuple[Any, ...]] = {
    **dict.fromkeys(("reshard_after_forward", "activation_checkpointing", "offload_params"), (True, False)),
    "version": (2,),
    "auto_wrap_policy": ("TRANSFORMER_BASED_WRAP",),
    "cpu_ram_efficient_loading": (True, False),
    "state_dict_type": ("SHARDED_STATE_DICT", "FULL_STATE_DICT"),
}


@dataclass(kw_only=True)
class ParallelFlags:
    """Several processes, which NPROC_PER_NODE and NNODES ask for."""

    deepspeed: dict[str, Any] | None = flag(
        None, "Shard the optimiser (1), gradients too (2) or weights too (3) with DeepSpeed.", presets=ZERO_PRESETS
    )
    teacher_deepspeed: dict[str, Any] | None = flag(
        None, "Stage 3 shards the teacher, and the others leave it whole. Default: as the model.", presets=ZERO_PRESETS
    )
    fsdp: dict[str, Any] | None = flag(None, "Shard everything with PyTorch's FSDP2.", presets=FSDP_PRESETS)
    ddp_timeout: float = flag(7200.0, "Seconds that a process waits for others that are alive.", above=0)

    @property
    def world_size(self) -> int:
        return _count("WORLD_SIZE") if is_launched() else _count("NPROC_PER_NODE") * _count("NNODES")

    @property
    def zero_stage(self) -> int:
        return zero_stage(self.deepspeed)

    @property
    def shards_weights(self) -> bool:
        return self.fsdp is not None or self.zero_stage == 3

    @property
    def shards_teacher(self) -> bool:
        return self.shards_weights if self.teacher_deepspeed is None else zero_stage(self.teacher_deepspeed) == 3


class FsdpOptions(NamedTuple):
    reshards: bool
    offloads: bool
    checkpoints: bool


def is_launched() -> bool:
    return "RANK" in os.environ and "WORLD_SIZE" in os.environ


def zero_stage(config: Mapping[str, Any] | None) -> int:
    settings = (config or {}).get("zero_optimization", {})
    if not isinstance(settings, dict) or settings.get("stage", 0) not in range(4):
        raise UserError('DeepSpeed\'s JSON needs a stage from 0 to 3, as in {"zero_optimization": {"stage": 2}}.')
    return settings.get("stage", 0)


def without_auto(config: Mapping[str, Any]) -> dict[str, Any]:
    """DeepSpeed's JSON says "auto" for what it leaves to the trainer."""
    return {key: without_auto(v) if isinstance(v, dict) else v for key, v in config.items() if v != "auto"}


def check_deepspeed(config: Mapping[str, Any], by_flags: Mapping[str, tuple[str, Any]]) -> None:
    """The flags decide the recipe, so the JSON must not say otherwise. `by_flags` has each key's flag and value."""
    given = without_auto(config)
    for key, (name, value) in by_flags.items():
        if given.get(key, value) != value:
            raise UserError(f'--deepspeed has {key} {given[key]}, but {name} makes it {value}. Write "auto" there.')
    for key, kinds in {"optimizer": ("adam", "adamw"), "scheduler": ()}.items():
        section = given.get(key, {})
        if section and (section.get("params") or str(section.get("type")).lower() not in kinds):
            raise UserError(f"--deepspeed has its own {key}, which the flags set here. Remove that section.")


def fsdp_options(config: Mapping[str, Any]) -> FsdpOptions:
    """From the JSON that ms-swift and transformers take."""
    words = str(config.get("fsdp", "")).split()
    given = config.get("fsdp_config", {}) | {k: v for k, v in config.items() if k not in ("fsdp", "fsdp_config")}
    options = {key.removeprefix("fsdp_"): value for key, value in given.items() if not key.startswith("_")}
    for word in (word for word in words if word not in _FSDP_WORDS):
        raise UserError(f"--fsdp has {word}, which is not one of: {', '.join(_FSDP_WORDS)}.")
    for key, value in options.items():
        if value not in _FSDP_OPTIONS.get(key, ()):
            raise UserError(f"--fsdp has {key} {value}, which is not supported.{did_you_mean(key, _FSDP_OPTIONS)}")
    return FsdpOptions(
        options.get("reshard_after_forward", True) and "shard_grad_op" not in words,
        options.get("offload_params", False) or "offload" in words,
        options.get("activation_checkpointing", False),
    )


def _count(variable: str) -> int:
    value = os.environ.get(variable, "").strip() or "1"
    if not value.isdecimal() or int(value) < 1:
        raise UserError(f"{variable} must be a whole number of at least 1, but is {value!r}.")
    return int(value)
