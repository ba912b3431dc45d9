"""Reading and writing a model's weights whole, whether or not they are sharded over processes."""

from abc import ABC, abstractmethod
from collections.abc import Mapping
from copy import deepcopy
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn
from transformers.modeling_layers import GradientCheckpointingLayer

from swift.utils.errors import UserError


def repeated_layers(model: nn.Module) -> list[nn.Module]:
    """The units of sharding: the layers that transformers checkpoints, or else those that it says not to split."""
    found = [module for module in model.modules() if isinstance(module, GradientCheckpointingLayer)]
    names = {name for module in model.modules() for name in getattr(module, "_no_split_modules", None) or ()}
    found = found or [module for module in model.modules() if type(module).__name__ in names]
    inner = {child for layer in found for child in layer.modules() if child is not layer}
    return [layer for layer in found if layer not in inner]


def set_data(tensor: Tensor, value: Tensor) -> None:
    """`tensor.data = value`, also from the meta device. It stays the same object, so ties hold."""
    if tensor.is_meta:
        is_weight = isinstance(tensor, nn.Parameter)
        torch.utils.swap_tensors(tensor, nn.Parameter(value, tensor.requires_grad) if is_weight else value.detach())
    else:
        tensor.data = value


def receive(tensor: Tensor, own_value: Tensor, device: torch.device, dtype: torch.dtype) -> None:
    """Gives the tensor the first process's `own_value`."""
    if own_value.is_meta:
        own_value = torch.empty_like(own_value, device=device, dtype=dtype)
    dist.broadcast(value := own_value.to(device, dtype).contiguous(), 0)
    set_data(tensor, value)


class Weights:
    """Of a model that this process holds whole. The methods take parts of `outline`."""

    is_sharded = False
    supports_compilation = True

    def __init__(self, model: nn.Module) -> None:
        self.outline = model  # has the names, shapes and types

    @property
    def device(self) -> torch.device:
        """Where the arithmetic is done."""
        return next(self.outline.parameters()).device

    def read(self, weight: Tensor) -> Tensor:
        return weight.detach()

    def write(self, weight: Tensor, value: Tensor) -> None:
        weight.detach().copy_(value)

    def whole(self, part: nn.Module) -> Any:
        """The part with its weights, to be run and not changed."""
        return part

    def on_host(self, weights: Mapping[str, Tensor], is_kept: bool) -> dict[str, Tensor]:
        """All processes read, and those that are to keep them do. Tied weights stay tied."""
        values: dict[Tensor, Tensor] = {}
        for weight in dict.fromkeys(weights.values()) if is_kept or self.is_sharded else ():
            value = self.read(weight)
            values |= {weight: value.cpu()} if is_kept else {}
        return {name: values[weight] for name, weight in weights.items() if is_kept}


class ShardedWeights(Weights, ABC):
    """Every method is a collective. The outline is a copy on the meta device, made before the model is sharded."""

    is_sharded = True

    def __init__(self, model: nn.Module, device: torch.device, dtype: torch.dtype) -> None:
        """The first process has the model's values, and the others may have it on the meta device."""
        self._device, names = device, [name for name, _ in model.named_parameters()]
        firsts: list[Any] = [names, {name: own.dtype for name, own in model.named_buffers()}]
        dist.broadcast_object_list(firsts, 0)
        if differing := set(names) ^ set(firsts[0]):
            raise UserError(f"The checkpoint and its config disagree on {min(differing)}. Check tie_word_embeddings.")
        for name, buffer_dtype in firsts[1].items():  # all of them: no checkpoint has the rotary frequencies
            buffer = model.get_buffer(name)
            receive(buffer, buffer.data, device, buffer_dtype)
        for weight in model.parameters():
            weight.data = weight.data.to(dtype)
        configs = (module.config for module in model.modules() if hasattr(module, "config"))
        self._shared = {id(thing): thing for thing in (*configs, *model.buffers())}
        self.outline = self._copy(model, {weight: weight.detach().to("meta") for weight in model.parameters()})

    @property
    def device(self) -> torch.device:
        return self._device

    def follow(self, model: nn.Module) -> None:
        """Called once the model is sharded."""
        self._shards = {self.outline.get_parameter(name): shard for name, shard in model.named_parameters()}

    def read(self, weight: Any) -> Tensor:
        return self._gather(self._shards[weight], weight.dtype) if weight in self._shards else super().read(weight)

    def write(self, weight: Any, value: Tensor) -> None:
        self._scatter(self._shards[weight], value) if weight in self._shards else super().write(weight, value)

    def whole(self, part: nn.Module) -> Any:
        return self._copy(part, {weight: self.read(weight) for weight in part.parameters()}).eval()

    @abstractmethod
    def _gather(self, shard: Any, dtype: torch.dtype) -> Tensor: ...

    @abstractmethod
    def _scatter(self, shard: Any, value: Tensor) -> None: ...

    def _copy(self, part: nn.Module, values: dict[nn.Parameter, Tensor]) -> nn.Module:
        replaced = {id(weight): nn.Parameter(value, weight.requires_grad) for weight, value in values.items()}
        return deepcopy(part, self._shared | replaced)
