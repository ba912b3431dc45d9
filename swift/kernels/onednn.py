"""Linear layers whose weights are laid out for the CPU's matrix kernels once, and not again in every call."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

MAX_COPY_BYTES = 4 * 2**30  # a larger model runs on its own weights rather than be held twice
TYPICAL_ROWS = 32  # a hint for the layout; any number of rows works


def is_small_enough_to_copy(model: nn.Module) -> bool:
    return sum(weight.nbytes for weight in model.parameters()) <= MAX_COPY_BYTES


def fixed_linear(weight: Tensor, bias: Tensor | None) -> Callable[[Tensor], Tensor]:
    """x W^T + b for these values of the weights, with no gradient."""
    return _Prepacked(weight, bias).product if _can_prepack(weight) else partial(F.linear, weight=weight, bias=bias)


def linear_plus(layer: nn.Linear, inputs: Tensor, addend: Tensor) -> Tensor:
    """layer(inputs) + addend for 2D tensors, with `addend` added to the product before that is rounded."""
    if isinstance(layer.forward, _FrozenForward):
        return layer(inputs, addend)
    if layer.weight.requires_grad:
        output = _plus(layer.weight, inputs, addend)
    else:
        output = _FrozenProduct.apply(partial(_plus, layer.weight), layer.weight, inputs, addend)
    return output if layer.bias is None else output + layer.bias


def _plus(weight: Tensor, inputs: Tensor, addend: Tensor) -> Tensor:
    return torch.addmm(addend, inputs, weight.T)


@contextmanager
def prepacked(model: nn.Module) -> Iterator[None]:
    """While this lasts, the model's frozen linear layers run on prepacked copies of their weights."""
    layers = [
        module
        for module in (model.modules() if is_small_enough_to_copy(model) else ())
        if type(module) is nn.Linear and "forward" not in vars(module) and _can_prepack(module.weight)
        if not any(weight.requires_grad for weight in module.parameters())
    ]
    try:
        for layer in layers:
            vars(layer)["forward"] = _FrozenForward(layer)
        yield
    finally:
        for layer in layers:
            vars(layer).pop("forward", None)


class _Prepacked:
    def __init__(self, weight: Tensor, bias: Tensor | None) -> None:
        self._packed = torch.ops.mkldnn._reorder_linear_weight(weight.detach(), TYPICAL_ROWS)
        self._bias = bias

    def product(self, inputs: Tensor, addend: Tensor | None = None) -> Tensor:
        if addend is None:
            return _one_dnn_linear(inputs, self._packed, self._bias)
        return torch.ops.mkldnn._linear_pointwise.binary(inputs, addend, self._packed, self._bias, "add")


class _FrozenForward(_Prepacked):
    """Stands in for a frozen layer's `forward`, and passes gradients back to its inputs."""

    def __init__(self, layer: nn.Linear) -> None:
        super().__init__(layer.weight, layer.bias)
        self.weight = layer.weight

    def __call__(self, inputs: Tensor, addend: Tensor | None = None) -> Tensor:
        return _FrozenProduct.apply(self.product, self.weight, inputs, addend)


class _FrozenProduct(torch.autograd.Function):
    """Keeps the parameter, and no view of it: that would hold on to what ZeRO-3 has gathered."""

    @staticmethod
    def forward(ctx: Any, product: Any, weight: Tensor, inputs: Tensor, addend: Tensor | None) -> Tensor:
        ctx.weight = weight
        return product(inputs, addend)

    @staticmethod
    def backward(ctx: Any, output_grad: Tensor) -> tuple[None, None, Tensor | None, Tensor | None]:
        *_, for_inputs, for_addend = ctx.needs_input_grad
        inputs_grad = _times(output_grad, ctx.weight) if for_inputs else None
        return None, None, inputs_grad, output_grad if for_addend else None


def _times(rows: Tensor, matrix: Tensor) -> Tensor:
    # In fp32, `@` goes to MKL, which runs at half of oneDNN's rate on AMD's processors.
    return _one_dnn_linear(rows, matrix.T) if _can_prepack(matrix) else rows @ matrix


def _one_dnn_linear(inputs: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    return torch.ops.mkldnn._linear_pointwise.default(inputs, weight, bias, "none", [], "")


def _can_prepack(weight: Tensor) -> bool:
    if not (weight.is_cpu and torch.backends.mkldnn.is_available()):
        return False
    is_bf16 = weight.dtype == torch.bfloat16
    return torch.ops.mkldnn._is_mkldnn_bf16_supported() if is_bf16 else weight.dtype == torch.float32
