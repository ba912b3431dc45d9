"""The model that GRPO and DPO stay near. One that cannot be loaded again from the flags is part of each checkpoint."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from copy import deepcopy
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch
from peft import PeftModel
from torch import Tensor, nn
from torch.distributed.tensor import DTensor

from swift.arguments.objective_flags import ReferenceSyncFlags
from swift.model.adapters import is_untrained
from swift.model.loading import ModelSource
from swift.model.policy import Policy
from swift.model.weights import Weights
from swift.parallel.world import World
from swift.rlhf_trainers.advisors import Advisor, build_switched_advisor, own_advisor, separate_advisor
from swift.rlhf_trainers.base import SampleTrainer
from swift.utils.errors import UserError
from swift.utils.logger import get_logger

REFERENCE_FILE = "reference.pt"


class ReferenceMixin(SampleTrainer):
    args: Any
    ref_adapter_name: str | None
    reference: Advisor | None = None
    _sync: "ReferenceSync | None" = None
    _snapshot: "AdapterSnapshot | None" = None
    _uses_initial_adapter = False

    @contextmanager
    def taking_reference(self, model: ModelSource, ref_model: ModelSource | None) -> Iterator[None]:
        """Around the preparing of the policy, which may shard it: a copy has to be taken before that."""
        args = self.args
        is_copied = (
            args.beta and ref_model is None and isinstance(model, nn.Module) and not isinstance(model, PeftModel)
        )
        as_given = deepcopy(model) if is_copied else model
        yield
        if not args.beta:
            return
        is_lora = isinstance(self.model, PeftModel)
        if ref_model is None and not is_lora:
            self.reference = replace(separate_advisor(as_given, self), description="a copy of the model as loaded")
        elif ref_model is None and not self.ref_adapter_name:
            self._uses_initial_adapter = True
            self._select_initial_adapter(not is_untrained(self.policy.weights))
        elif ref_model is None or ref_model is self.model:
            self.reference = own_advisor(self.policy, self.ref_adapter_name, "reference")
        else:
            self.reference = separate_advisor(ref_model, self)
        assert self.reference
        get_logger().info("The reference is %s.", self.reference.description)
        if is_lora:
            self.report_idle("Under LoRA the reference stays as it is.", "sync_ref_model ref_model_*")
        elif args.sync_ref_model:
            self._sync = ReferenceSync(self.reference.policy.weights, self.policy.weights, args, self.world)

    def after_update(self) -> None:
        if self._sync:
            self._sync.after_step(self.state.global_step)

    def frozen_models(self) -> list[Weights]:
        is_fixed = self.reference and self.reference.is_separate and not self._sync
        return super().frozen_models() + ([self.reference.policy.weights] if self.reference and is_fixed else [])

    def save_progress_files(self, folder: Path) -> None:
        if stored := self._sync or self._snapshot:
            stored.save(folder)

    def restore_progress(self, progress: dict[str, Any], folder: Path) -> None:
        super().restore_progress(progress, folder)
        # Without the file, the run began with a new adapter or under format 1. Its reference is then the base model.
        if self._uses_initial_adapter and (folder / REFERENCE_FILE).exists() != bool(self._snapshot):
            self._select_initial_adapter(not self._snapshot)
            get_logger().info("The reference is the one that %s was trained with.", folder)
        if stored := self._sync or self._snapshot:
            stored.load(folder)

    def _select_initial_adapter(self, needs_snapshot: bool) -> None:
        self._snapshot = AdapterSnapshot(self.policy, self.world) if needs_snapshot else None
        self.reference = (
            build_switched_advisor(self.policy, "the policy as training starts", self._snapshot.activate)
            if self._snapshot
            else own_advisor(self.policy, None, "reference")
        )


class AdapterSnapshot:
    """A copy of this process's shards of the trainable weights. The model gains no module, and no copy of its base."""

    def __init__(self, policy: Policy, world: World) -> None:
        self._weights, self._world = policy.weights, world
        self._named = {name: w for name, w in policy.weights.outline.named_parameters() if w.requires_grad}
        self._parameters = [weight for weight in policy.model.parameters() if weight.requires_grad]
        self._values = [shard.clone() for shard in self._list_shards()]

    @contextmanager
    def activate(self) -> Iterator[None]:
        shards = self._list_shards()
        trained = [shard.clone() for shard in shards]
        try:
            torch._foreach_copy_(shards, self._values)
            yield
        finally:
            torch._foreach_copy_(self._list_shards(), trained)

    def save(self, folder: Path) -> None:
        with self.activate():
            _save_weights(self._weights, self._named, folder, self._world)

    def load(self, folder: Path) -> None:
        with self.activate():
            _load_weights(self._weights, self._named, folder)
            self._values = [shard.clone() for shard in self._list_shards()]

    def _list_shards(self) -> list[Tensor]:
        # ZeRO-3 would go on using its gathered copies of small weights.
        if release_gathered := getattr(self._weights, "release", None):
            release_gathered()
        shards = (getattr(weight, "ds_tensor", weight).data for weight in self._parameters)  # ZeRO-3's
        return [shard.to_local() if isinstance(shard, DTensor) else shard for shard in shards]  # FSDP's


class ReferenceSync:
    def __init__(self, reference: Weights, model: Weights, args: ReferenceSyncFlags, world: World) -> None:
        self._reference, self._model, self._args, self._world = reference, model, args, world
        self._own = dict(reference.outline.named_parameters())
        if _shapes(reference.outline) != _shapes(model.outline):
            raise UserError("--sync_ref_model needs a --ref_model of the same architecture and size as --model.")

    def after_step(self, steps_done: int) -> None:
        if steps_done % self._args.ref_model_sync_steps == 0:
            for weight, target in zip(self._own.values(), self._model.outline.parameters(), strict=True):
                own, theirs = self._reference.read(weight), self._model.read(target).to(weight.dtype)
                self._reference.write(weight, own.lerp(theirs, self._args.ref_model_mixup_alpha))

    def save(self, folder: Path) -> None:
        _save_weights(self._reference, self._own, folder, self._world)

    def load(self, folder: Path) -> None:
        _load_weights(self._reference, self._own, folder)


def _save_weights(weights: Weights, named: Mapping[str, Tensor], folder: Path, world: World) -> None:
    whole = weights.on_host(named, world.is_first)
    world.on_first(lambda: torch.save(whole, folder / REFERENCE_FILE))


def _load_weights(weights: Weights, named: Mapping[str, Tensor], folder: Path) -> None:
    saved = torch.load(folder / REFERENCE_FILE, map_location="cpu", weights_only=True, mmap=True)
    for name, weight in named.items():
        weights.write(weight, saved[name])


def _shapes(model: nn.Module) -> list[tuple[str, torch.Size]]:
    return [(name, weight.shape) for name, weight in model.named_parameters()]
