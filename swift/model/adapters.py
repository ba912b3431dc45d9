"""LoRA adapters: adding, switching, running, and folding them into plain weights."""

import re
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import torch
from peft import LoraConfig, PeftModel, get_peft_model
from peft.tuners import lora
from torch import Tensor, nn
from transformers import PreTrainedModel

from swift.kernels.lora import lora_linear, merge_lora
from swift.kernels.onednn import linear_plus
from swift.model.weights import Weights
from swift.utils.errors import UserError


def new_lora(
    model: PreTrainedModel, targets: list[str] | str, also_train: list[str], frozen: Sequence[str] = (), **options: Any
) -> PeftModel:
    """`targets` are names, which pass over the `frozen` modules, or one regular expression. `options` are peft's."""
    # peft is content when any one name matches, which would let a typo among them pass.
    names = [f".{name}" for name, _ in model.named_modules()]
    if frozen and not isinstance(targets, str):
        general_names = {re.sub(r"\d+", r"\\d+", re.escape(name)) for name in frozen}
        options["exclude_modules"] = "|".join(sorted(general_names))
    targets = "all-linear" if targets == ["all-linear"] else targets
    for wanted in [*([] if isinstance(targets, str) else targets), *also_train]:
        if not any(name.endswith(f".{wanted}") for name in names):
            leaves = sorted({name.rpartition(".")[2] for name in names if name[-1].isalpha()})
            raise UserError(
                f"The model has no module {wanted}. Give all-linear alone, or some of: {', '.join(leaves)}."
            )
    config = LoraConfig(task_type="CAUSAL_LM", target_modules=targets, modules_to_save=also_train or None, **options)
    return get_peft_model(model, config)


def is_untrained(weights: Weights) -> bool:
    """Whether all trainable weights are LoRA's, and still change nothing."""
    trainable = {name: weight for name, weight in weights.outline.named_parameters() if weight.requires_grad}
    zero_initialized = (weight for name, weight in trainable.items() if re.search("lora_(B|embedding_A)", name))
    return all("lora_" in name for name in trainable) and not any(weights.read(w).any() for w in zero_initialized)


def cast_adapters(model: nn.Module, dtype: torch.dtype) -> None:
    """peft keeps adapters in fp32, which costs a cast of every layer's input and output."""
    for name, weight in model.named_parameters():
        if "lora_" in name:
            weight.data = weight.data.to(dtype)


def language_model(model: nn.Module) -> PreTrainedModel:
    """The transformers model inside a peft model. Its layers still hold the adapters."""
    return model.get_base_model() if isinstance(model, PeftModel) else model


@contextmanager
def switched_adapter(model: nn.Module, name: str | None, then: str) -> Iterator[None]:
    """Runs a peft model with the adapter `name`, or with none. A plain model runs as it is."""
    if not isinstance(model, PeftModel):
        yield
        return
    # peft also freezes and unfreezes parameters as it switches, and not always back to how they were.
    trained = [(parameter, parameter.requires_grad) for parameter in model.parameters()]
    try:
        if name:
            model.set_adapter(name)
            yield
        else:
            with model.disable_adapter():
                yield
    finally:
        if name:
            model.set_adapter(then)
        for parameter, requires_grad in trained:
            parameter.requires_grad_(requires_grad)


@contextmanager
def lora_dropout(model: nn.Module) -> Iterator[None]:
    """Within this, an adapter's own dropout acts."""
    parts = [layer.lora_dropout.train() for layer in model.modules() if isinstance(layer, lora.LoraLayer)]
    try:
        yield
    finally:
        for part in parts:
            part.eval()


class FusedLoraLinear(lora.Linear):
    """Adds the update inside the base layer's product, so that their sum is rounded once.

    peft adds it to an output that is already rounded. In bf16 a small update is then rounded away, and the model acts
    as if it had not been trained.
    """

    def forward(self, x: Tensor, *args: Any, **kwargs: Any) -> Tensor:
        name, *others = self.active_adapters or [None]
        is_usual = name in self.lora_A and not (others or args or kwargs or self.training)
        if not is_usual or self.disable_adapters or self.merged or self.lora_A[name].weight.dtype != x.dtype:
            return super().forward(x, *args, **kwargs)
        inputs = x.flatten(0, -2)
        base, reduced = self.base_layer, self.lora_A[name](self.lora_dropout[name](inputs)) * self.scaling[name]
        if not torch.compiler.is_compiling():
            return linear_plus(base, inputs, self.lora_B[name](reduced)).unflatten(0, x.shape[:-1])
        output = lora_linear(inputs, base.weight, reduced, self.lora_B[name].weight).unflatten(0, x.shape[:-1])
        return output if base.bias is None else output + base.bias


class TraceableParamWrapper(lora.ParamWrapper):
    """LoRA on a parameter, such as fused experts. peft registers a parametrization, which cannot be compiled."""

    def forward(self, x: Tensor, *args: Any, **kwargs: Any) -> Any:
        if not torch.compiler.is_compiling():
            return super().forward(x, *args, **kwargs)
        return torch.func.functional_call(self.get_base_layer(), merge_parameters(self), (x, *args), kwargs)


def merge_parameters(wrapper: Any) -> dict[str, Tensor]:
    """Return the parameters that nested wrappers adapt, by name, computed as peft's forward does."""
    merged = {}
    while isinstance(wrapper, lora.ParamWrapper):
        weight = wrapper.get_param()
        for name in _list_applied_adapters(wrapper):
            if wrapper.num_experts > 1:
                left, right, scaling = wrapper.get_delta_factors(name)
                weight = torch.baddbmm(weight, left, right, alpha=scaling)
            else:
                weight = weight + wrapper.get_delta_weight(name)
        merged[wrapper.parameter_name], wrapper = weight, wrapper.base_layer
    return merged


def is_parameter_adapter(module: Any) -> bool:
    """Return whether the module is LoRA on parameters of a layer that has no submodule with weights."""
    return isinstance(module, lora.ParamWrapper) and all(
        "." not in name for name, _ in module.get_base_layer().named_parameters()
    )


def _list_applied_adapters(layer: Any) -> list[str]:
    return (
        []
        if layer.disable_adapters or layer.merged
        else [name for name in layer.active_adapters if name in layer.lora_A]
    )


def fuse_lora(model: nn.Module) -> None:
    """Only the class changes. Weights, their names and saved adapters stay peft's."""
    for module in model.modules():
        if type(module) is lora.Linear and is_plain_linear(module):
            module.__class__ = FusedLoraLinear
        elif type(module) is lora.ParamWrapper and is_parameter_adapter(module):
            module.__class__ = TraceableParamWrapper


def is_plain_linear(module: Any) -> bool:
    """Whether the module is x W^T + b for some W: a linear layer, bare or under ordinary LoRA."""
    if type(module) in (lora.Linear, FusedLoraLinear):
        return type(module.base_layer) is nn.Linear and not module.lora_variant and not any(module.lora_bias.values())
    return type(module) is nn.Linear


def merged_weights(
    module: nn.Module, prefix: str = "", merge: Callable[..., Tensor] = merge_lora
) -> Iterator[tuple[str, Tensor]]:
    """The weights that a built-in engine takes, by name, with LoRA merged into copies. The model is never changed."""
    if is_plain_linear(module) and isinstance(module, lora.Linear):
        yield f"{prefix}weight", _merge_adapters(module, merge)
        if module.bias is not None:
            yield f"{prefix}bias", module.bias.detach()
        return
    if is_parameter_adapter(module):
        yield from ((prefix + name, weight.detach()) for name, weight in merge_parameters(module).items())
        return
    for name, parameter in module.named_parameters(recurse=False):
        yield prefix + name, parameter.detach()
    for name, child in module.named_children():
        yield from merged_weights(child, f"{prefix}{name}.", merge)


@torch.no_grad()
def _merge_adapters(layer: lora.Linear, merge: Callable[..., Tensor]) -> Tensor:
    weight = layer.weight.detach()
    for name in _list_applied_adapters(layer):
        weight = merge(weight, layer.lora_A[name].weight, layer.lora_B[name].weight, layer.scaling[name])
    return weight
