"""What the loop needs from the way that weights are spread over processes, and the way in which they are not."""

import math
from abc import ABC, abstractmethod
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from pathlib import Path

import torch
import torch.distributed as dist
from peft import PeftModel, load_peft_weights, set_peft_model_state_dict
from torch import Tensor, nn

from swift.arguments import TrainerConfig
from swift.model.adapters import language_model
from swift.model.policy import Policy
from swift.parallel.world import World
from swift.trainers.optimizer import MasterWeights, build_optimizer
from swift.utils.errors import UserError

OPTIMIZER_FILE = "optimizer.pt"


class Backend(ABC):
    """Every method is called by all processes."""

    optimizer: torch.optim.Optimizer
    in_lockstep = True  # whether passes are collectives, so that all processes must run the same number

    def __init__(self, policy: Policy, args: TrainerConfig, world: World) -> None:
        self.module: nn.Module = policy  # every pass with a gradient goes through it
        self._policy, self._world = policy, world
        self._is_lora = isinstance(policy.model, PeftModel)
        if not any(weight.requires_grad for weight in policy.parameters()):
            raise UserError("The model has no trainable weights. Load an adapter with is_trainable=True.")
        if policy.dtype == torch.float16 and not args.fp32_updates:
            raise UserError("float16 needs --fp32_updates true: its small gradients would be lost.")
        if not getattr(getattr(language_model(policy.model), "hf_quantizer", None), "is_trainable", True):
            raise UserError("This checkpoint's quantisation passes no gradient. Give an unquantised --model.")

    @abstractmethod
    def backward(self, loss: Tensor) -> None:
        """Adds the gradient of this part of the step's loss, which is already divided by the step's count."""

    @abstractmethod
    def step(self) -> float:
        """Clips, updates and clears. Returns the gradient's norm; if that is not finite, nothing was updated."""

    @abstractmethod
    def save_optimizer(self, folder: Path) -> None: ...

    @abstractmethod
    def load(self, folder: Path) -> None:
        """Restores the weights and the optimiser."""

    def load_weights(self, folder: Path) -> None:
        """Restores at least the weights. Shards hold the optimiser too."""
        self.load(folder)

    @abstractmethod
    def exact_weights(self) -> dict[str, Tensor]:
        """The trained weights, whole and as the optimiser has them, where the outline's are not."""

    def offloaded(self, model: bool, optimizer: bool) -> AbstractContextManager[None]:
        """Keeps these in host memory."""
        return nullcontext()

    def save_model(self, folder: Path) -> None:
        """An ordinary transformers or peft folder, which the first process writes."""
        weights, world = self._policy.weights, self._world
        if isinstance(model := weights.outline, PeftModel):
            state = model.state_dict() | self.exact_weights()
            world.on_first(lambda: _save_adapter(model, state, folder))
        else:
            whole = weights.on_host(model.state_dict(keep_vars=True), world.is_first) if weights.is_sharded else None
            world.on_first(lambda: language_model(model).save_pretrained(folder, state_dict=whole))


class OwnStep(Backend):
    """For back ends that leave the loss scale, the clipping and the update to us."""

    def _prepare_step(self, args: TrainerConfig, masters: MasterWeights) -> None:
        self._masters, self._max_grad_norm = masters, args.max_grad_norm or math.inf
        self.optimizer = build_optimizer(masters.tensors, args, self._is_lora)
        is_scaled = self._policy.dtype == torch.float16
        device = masters.tensors[0].device  # the host, if they are offloaded
        self._scaler = torch.amp.GradScaler(device.type, init_scale=2.0**10, enabled=is_scaled)
        self._scaler.scale(torch.zeros((), device=device))  # it sets itself up where it is first used

    def backward(self, loss: Tensor) -> None:
        self._masters.backward(self._scaler.scale(loss))

    def step(self) -> float:
        # Samples with no gradient are never run. AdamW must still see their zeros, for its momentum and decay.
        for tensor in self._masters.tensors:
            if tensor.grad is None:
                tensor.grad = torch.zeros_like(tensor)
        self._sum_gradients()
        self._scaler.unscale_(self.optimizer)
        norm = self._as_number(nn.utils.clip_grad_norm_(self._masters.tensors, self._max_grad_norm))
        if math.isfinite(norm):
            self.optimizer.step()
            self._masters.write_to_model()
        self._scaler.update()
        self.optimizer.zero_grad()
        return norm

    def _sum_gradients(self) -> None:
        """Over processes, if backward has not."""

    def _as_number(self, norm: Tensor) -> float:
        return float(norm)


class Replicated(OwnStep):
    """Each process has all the weights. Gradients are summed once a step, so passes have no collectives."""

    in_lockstep = False

    def __init__(self, policy: Policy, args: TrainerConfig, world: World) -> None:
        super().__init__(policy, args, world)
        for weight in policy.parameters() if world.size > 1 else ():
            if weight.is_floating_point():  # new weights were drawn in each process
                dist.broadcast(weight.data, 0)
        self._prepare_step(args, MasterWeights(policy.model, policy.dtype, args.fp32_updates))

    def exact_weights(self) -> dict[str, Tensor]:
        return self._masters.copies

    @contextmanager
    def offloaded(self, model: bool, optimizer: bool) -> Iterator[None]:
        state = [value for values in self.optimizer.state.values() for value in values.values()]
        tensors = [*self._policy.parameters()] * model + [*self._masters.copies.values(), *state] * optimizer
        moved, device = [tensor for tensor in tensors if not tensor.is_cpu], self._policy.device
        try:
            for tensor in moved:
                tensor.data = tensor.data.cpu()
            if moved:
                torch.cuda.empty_cache()
            yield
        finally:
            for tensor in moved:
                tensor.data = tensor.data.to(device)

    def save_optimizer(self, folder: Path) -> None:
        adamw, scaler = self.optimizer.state_dict()["state"], self._scaler.state_dict()
        state = {"adamw": adamw, "fp32": self._masters.copies, "scaler": scaler}
        self._world.on_first(lambda: torch.save(state, folder / OPTIMIZER_FILE))

    def load_weights(self, folder: Path) -> None:
        if isinstance(model := self._policy.model, PeftModel):
            weights = load_peft_weights(str(folder), device="cpu")
            set_peft_model_state_dict(model, weights, adapter_name=model.active_adapter)
        else:  # from_pretrained undoes the renaming and untying that saving did
            model = language_model(model)
            model.load_state_dict(
                type(model).from_pretrained(folder, dtype=model.dtype, use_kernels=False).state_dict()
            )

    def load(self, folder: Path) -> None:
        self.load_weights(folder)
        state = torch.load(folder / OPTIMIZER_FILE, map_location="cpu", weights_only=True)
        self.optimizer.load_state_dict(self.optimizer.state_dict() | {"state": state["adamw"]})
        self._masters.restore(state["fp32"])
        if state["scaler"]:
            self._scaler.load_state_dict(state["scaler"])

    def _sum_gradients(self) -> None:
        if self._world.size > 1:
            for sum_under_way in [dist.all_reduce(tensor.grad, async_op=True) for tensor in self._masters.tensors]:
                sum_under_way.wait()


def _save_adapter(model: PeftModel, state: dict[str, Tensor], folder: Path) -> None:
    name = model.active_adapter
    # "auto" would ask the hub whether the vocabulary has grown; training here never grows it.
    model.save_pretrained(str(folder), state_dict=state, selected_adapters=[name], save_embedding_layers=False)
    if name != "default":  # peft puts any other adapter in a subfolder
        for file in list((folder / name).iterdir()):
            file.rename(folder / file.name)
        (folder / name).rmdir()
