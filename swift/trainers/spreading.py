"""Choosing the back end that the flags ask for. DeepSpeed and FSDP are imported only then."""

import logging
import os
from importlib import import_module
from typing import Any

import torch
from torch import nn

from swift.arguments import TrainerConfig
from swift.model.device import naming_memory_errors
from swift.model.loading import ModelSource, obtain, stays_quantised
from swift.model.policy import Policy
from swift.parallel.world import World
from swift.trainers.backend import Backend, Replicated
from swift.utils.errors import UserError


def obtain_for(source: ModelSource, is_sharded: bool, world: World, device: torch.device) -> nn.Module:
    """What is to be sharded is loaded by the first process alone, into host memory."""
    if is_sharded and stays_quantised(source.config):
        raise UserError(f"{source.name_or_path} is quantised, so it cannot be sharded. Give --deepspeed zero2.")
    return obtain(source, torch.device("cpu" if world.is_first else "meta") if is_sharded else device)


@naming_memory_errors("loading")
def build_backend(
    policy: Policy, args: TrainerConfig, world: World, device: torch.device, is_format1_run: bool = False
) -> Backend:
    if args.fsdp is not None:
        return import_module("swift.trainers.fsdp").Fsdp(policy, args, world, device)
    if args.zero_stage:
        return _zero(device).Zero(policy, args, world, device, is_format1_run)
    return Replicated(policy, args, world)


@naming_memory_errors("loading")
def shard_frozen(policy: Policy, args: TrainerConfig, device: torch.device, deepspeed: dict[str, Any] | None) -> None:
    """With this DeepSpeed JSON, or else as the trained model is sharded."""
    if deepspeed := deepspeed or args.deepspeed:
        _zero(device).shard_frozen(policy, deepspeed, device)
    else:
        import_module("swift.trainers.fsdp").shard(policy, args, device)


def _zero(device: torch.device) -> Any:
    # DeepSpeed reads these, where no launcher has set them.
    os.environ.setdefault("LOCAL_RANK", "0")
    os.environ.setdefault("DS_ACCELERATOR", device.type)
    module = import_module("swift.trainers.zero")
    logging.getLogger("DeepSpeed").setLevel(logging.WARNING)
    return module
