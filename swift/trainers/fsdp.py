"""FSDP2. Each repeated layer is a unit; the rest, with the head and a tied embedding, is gathered once a pass."""

from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from torch import Tensor
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import CPUOffloadPolicy, FSDPModule, MixedPrecisionPolicy, OffloadPolicy, fully_shard
from torch.distributed.tensor import DTensor, distribute_tensor

from swift.arguments import TrainerConfig
from swift.arguments.parallel_flags import fsdp_options
from swift.model.policy import Policy
from swift.model.weights import ShardedWeights, receive, repeated_layers
from swift.parallel.world import World
from swift.trainers.backend import OwnStep
from swift.trainers.optimizer import MasterWeights

SHARDS_FOLDER = "fsdp"


class FsdpWeights(ShardedWeights):
    def _gather(self, shard: Any, dtype: torch.dtype) -> Tensor:
        return shard.detach().to(self.device, dtype).full_tensor()

    def _scatter(self, shard: Any, value: Tensor) -> None:
        own = distribute_tensor(value.to(self.device), shard.device_mesh, shard.placements, src_data_rank=None)
        shard.detach().to_local().copy_(own.to_local())


def shard(policy: Policy, args: TrainerConfig, device: torch.device) -> None:
    """A unit at a time goes from the first process to all, so no device ever has the whole model."""
    options, model = fsdp_options(args.fsdp or {}), policy.model
    unsent = {weight: weight.data for weight in model.parameters()}  # as they are before their cast
    policy.weights = weights = FsdpWeights(model, device, policy.dtype)
    settings: dict[str, Any] = {
        "mesh": init_device_mesh(device.type, (dist.get_world_size(),)),
        # Trained shards are the fp32 weights that the optimiser updates, and are cast as they are gathered.
        "mp_policy": MixedPrecisionPolicy(policy.dtype, torch.float32, cast_forward_inputs=False),
        "offload_policy": CPUOffloadPolicy(pin_memory=device.type != "cpu") if options.offloads else OffloadPolicy(),
    }
    reshards = options.reshards or not any(weight.requires_grad for weight in unsent)
    for unit in [*repeated_layers(model), policy]:
        for weight in [weight for weight in unit.parameters() if weight in unsent]:
            dtype = torch.float32 if weight.requires_grad and args.fp32_updates else policy.dtype
            receive(weight, unsent.pop(weight), device, dtype)
        sharded: Any = fully_shard(unit, reshard_after_forward=reshards and unit is not policy, **settings)
        sharded.set_gradient_divide_factor(1)  # each loss is already divided by the whole step's count
        sharded.set_force_sum_reduction_for_comms(True)
    policy.register_forward_hook(_reshard_unless_backward_follows)
    weights.follow(model)


def _reshard_unless_backward_follows(root: Any, inputs: Any, output: Any) -> None:
    """What stayed gathered would not see the next change to the shards."""
    for unit in () if torch.is_grad_enabled() else root.modules():
        if isinstance(unit, FSDPModule):
            unit.reshard()


class Fsdp(OwnStep):
    def __init__(self, policy: Policy, args: TrainerConfig, world: World, device: torch.device) -> None:
        super().__init__(policy, args, world)
        shard(policy, args, device)
        self._trained: dict[str, Any] = {name: w for name, w in policy.model.named_parameters() if w.requires_grad}
        self._prepare_step(args, MasterWeights(policy.model, None, fp32_updates=False))

    def exact_weights(self) -> dict[str, Tensor]:
        return {name: shard.detach().to(self._policy.device).full_tensor() for name, shard in self._trained.items()}

    def save_optimizer(self, folder: Path) -> None:
        try:
            dcp.save(self._state(), checkpoint_id=folder / SHARDS_FOLDER)
        except dcp.CheckpointException as error:  # which is no Exception
            raise OSError(str(next(iter(error.failures.values()))[0])) from error

    def load(self, folder: Path) -> None:
        """Onto any number of processes."""
        dcp.load(state := self._state(), checkpoint_id=folder / SHARDS_FOLDER)
        if state["scaler"]:
            self._scaler.load_state_dict(state["scaler"])

    def _state(self) -> dict[str, Any]:
        for weight in self._trained.values():
            if not self.optimizer.state[weight]:  # loading fills tensors that exist
                moments = {name: torch.zeros_like(weight) for name in ("exp_avg", "exp_avg_sq")}
                step_device = weight.device if self.optimizer.defaults["fused"] else "cpu"
                self.optimizer.state[weight] = moments | {"step": torch.zeros((), device=step_device)}
        adamw = {name: self.optimizer.state[weight] for name, weight in self._trained.items()}
        weights = {name: weight.detach() for name, weight in self._trained.items()}
        return {"weights": weights, "adamw": adamw, "scaler": self._scaler.state_dict()}

    def _as_number(self, norm: Tensor) -> float:
        return float(norm.full_tensor() if isinstance(norm, DTensor) else norm)
