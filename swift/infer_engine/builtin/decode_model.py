"""A copy of a model that is quicker to decode with: adapters merged, and sibling projections fused into one product."""

from collections import defaultdict
from collections.abc import Callable, Iterable
from copy import copy
from functools import partial
from inspect import signature
from typing import Any

import torch
from peft.tuners import lora
from torch import Tensor, nn

from swift.kernels.onednn import fixed_linear
from swift.model.adapters import is_parameter_adapter, is_plain_linear
from swift.model.compilation import rebind_layer_dispatch
from swift.model.vision import LLM, parts_by_module
from swift.utils.wrapping import patch_getattr

# Sibling layers that usually read the same input. Where they do not, the result is still right.
_FUSED_NAMES = {"q_proj": "qkv", "k_proj": "qkv", "v_proj": "qkv", "gate_proj": "gate_up", "up_proj": "gate_up"}


class _FusedProjection:
    """Some linear layers as one product, computed when the first of them meets a new input."""

    def __init__(self, layers: list[Any]) -> None:
        self._layers, self._sizes = layers, [layer.out_features for layer in layers]
        self._weight: Tensor | None = None
        self._bias: Tensor | None = None
        self._inputs: Tensor | None = None
        self._outputs: tuple[Tensor, ...] = ()
        # A lone layer with no adapter needs no copy, unless its device prepacks one.
        self._is_alias = len(layers) == 1 and type(layers[0]) is nn.Linear

    @property
    def copied_bytes(self) -> int:
        return sum(layer.weight.nbytes for layer in self._layers if layer.weight.is_cpu or not self._is_alias)

    def load(self, weights: list[Tensor]) -> None:
        biases = [layer.bias.detach() for layer in self._layers if layer.bias is not None]
        self._bias = torch.cat(biases, out=self._bias) if biases else None
        if self._is_alias or (weights[0].is_cpu and len(weights) == 1):
            weight = weights[0]
        else:
            weight = torch.cat(weights, out=self._weight)
            self._weight = None if weight.is_cpu else weight  # a CPU keeps only the prepacked form
        self._linear = fixed_linear(weight, self._bias)

    def get_output(self, index: int, inputs: Tensor) -> Tensor:
        if len(self._sizes) == 1:
            return self._linear(inputs)
        if inputs is not self._inputs:
            self._inputs, self._outputs = inputs, self._linear(inputs).split_with_sizes(self._sizes, -1)
        output = self._outputs[index]
        if index == len(self._sizes) - 1:  # or every layer would hold on to its prefill's activations
            self._inputs, self._outputs = None, ()
        return output


class _MergedParameters:
    """A layer with adapted parameters, such as fused experts, on merged copies. peft would merge for each token."""

    def __init__(self, wrapper: Any) -> None:
        self.layer = copy(wrapper.get_base_layer())
        self.names: list[str] = []
        self.layer._parameters, self._is_loaded = dict(self.layer._parameters), False
        while isinstance(wrapper, lora.ParamWrapper):
            self.names, wrapper = [*self.names, wrapper.parameter_name], wrapper.base_layer
        self.copied_bytes = sum(self.layer._parameters[name].nbytes for name in self.names)

    def load(self, weights: list[Tensor]) -> None:
        for name, weight in zip(self.names, weights, strict=True):
            if self._is_loaded:
                self.layer._parameters[name].copy_(weight)
            else:
                self.layer._parameters[name] = nn.Parameter(weight.clone(), requires_grad=False)
        self._is_loaded = True


class _Replacement(nn.Module):
    """`forward` is a method, because the compiler would guard on the identity of an instance's own function."""

    def __init__(self, original: nn.Module, function: Callable[[Tensor], Tensor]) -> None:
        super().__init__()
        self.original, self._function = original, function

    def forward(self, inputs: Tensor) -> Tensor:
        return self._function(inputs)

    __call__ = forward  # it has no hooks to look for


patch_getattr(_Replacement, "original")  # some families read a layer's `weight` for its type or shape


class DecodeModel:
    """`module` shares all but the linear and adapted layers of its language model with the given model."""

    def __init__(self, model: nn.Module) -> None:
        """No weight is copied before `load_weights`."""
        modules = {path: model.get_submodule(path) for path, part in parts_by_module(model).items() if part == LLM}
        groups: dict[tuple[Any, ...], dict[str, Any]] = defaultdict(dict)
        self._loaders: dict[str, tuple[Any, list[str]]] = {}  # by weight name, with all the names that it needs
        replacements: dict[nn.Module, nn.Module] = {}
        for path, layer in modules.items():
            parent, _, name = path.rpartition(".")
            if any(map(_is_adapter, _list_ancestors(modules, path))):
                continue
            if is_plain_linear(layer):
                groups[parent, _FUSED_NAMES.get(name, name), layer.in_features, layer.bias is None][path] = layer
            elif is_parameter_adapter(layer):
                merged = _MergedParameters(layer)
                replacements[layer], names = merged.layer, [f"{path}.{name}" for name in merged.names]
                self._loaders |= dict.fromkeys(names, (merged, names))
        for layers in groups.values():
            projection, names = _FusedProjection(list(layers.values())), [f"{path}.weight" for path in layers]
            self._loaders |= dict.fromkeys(names, (projection, names))
            for index, layer in enumerate(layers.values()):
                replacements[layer] = _Replacement(layer, partial(projection.get_output, index))
        norms = {norm: _as_rms_norm(norm) for norm in modules.values() if type(norm).__name__.endswith("RMSNorm")}
        replacements |= {norm: _Replacement(norm, forward) for norm, forward in norms.items() if forward}
        self.module: Any = _copy_with_replacements(model, replacements)
        self.copied_bytes = sum(one.copied_bytes for one in {pair[0] for pair in self._loaders.values()})

    def load_weights(self, weights: Iterable[tuple[str, Tensor]]) -> None:
        """Take the merged weights. On a GPU, each later call overwrites the same tensors."""
        pending: dict[str, Tensor] = {}
        for name, weight in weights:
            if name in self._loaders:
                pending[name], (loader, names) = weight, self._loaders[name]
                if all(sibling in pending for sibling in names):
                    loader.load(list(map(pending.pop, names)))


def _list_ancestors(modules: dict[str, nn.Module], path: str) -> list[nn.Module | None]:
    return [modules.get(path[:index]) for index, character in enumerate(path) if character == "."]


def _is_adapter(module: nn.Module | None) -> bool:
    """Its inner layers stay as they are: peft reads their weights."""
    return type(module).__module__.startswith("peft.") or is_plain_linear(module)


@torch.no_grad()
def _as_rms_norm(module: Any) -> Callable[[Tensor], Tensor] | None:
    """PyTorch's own norm, which is one kernel on a GPU, if it does what the module does."""
    weight, epsilon = getattr(module, "weight", None), getattr(module, "variance_epsilon", None)
    if epsilon is None or weight is None or weight.ndim != 1 or len(signature(module.forward).parameters) > 1:
        return None
    own = partial(torch.rms_norm, normalized_shape=tuple(weight.shape), weight=weight.detach(), eps=epsilon)
    trial = torch.linspace(-1, 3, len(weight)).to(weight)[None]
    return own if torch.allclose(own(trial), module(trial), rtol=4 * torch.finfo(weight.dtype).eps) else None


def _copy_with_replacements(module: nn.Module, replacements: dict[nn.Module, nn.Module]) -> nn.Module:
    if module in replacements:
        return replacements[module]
    clone = copy(module)
    clone._modules = {
        name: _copy_with_replacements(child, replacements)
        for name, child in module._modules.items()
        if child is not None
    }
    vars(clone).update(clone._modules)  # found without nn.Module's slow __getattr__
    rebind_layer_dispatch(clone)
    return clone
