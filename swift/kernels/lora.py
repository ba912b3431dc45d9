"""LoRA arithmetic that keeps updates which are smaller than the spacing of a 16-bit type."""

from functools import cache
from typing import Any

import torch
from torch import Tensor


def merge_lora(weight: Tensor, lora_a: Tensor, lora_b: Tensor, scaling: float) -> Tensor:
    """Return `weight + scaling * lora_b @ lora_a`, rounded up or down with the probabilities that keep the mean.

    Rounding to nearest would drop a small update, and so leave the sampler behind. The noise is the same in each call.
    """
    merged = weight.to(torch.float32, copy=True).addmm_(lora_b.float(), lora_a.float(), alpha=scaling)
    if dropped_bits := get_dropped_bits(weight.dtype):
        row_noise, column_noise = get_rounding_noise(weight.shape, dropped_bits, weight.device)
        merged.view(torch.int32).add_(row_noise[:, None] ^ column_noise).bitwise_and_(~dropped_bits)
    return merged.to(weight.dtype)


def get_dropped_bits(dtype: torch.dtype) -> int:
    """Return the mask of the float32 mantissa bits that `dtype` lacks."""
    return max(int(torch.finfo(dtype).eps / torch.finfo(torch.float32).eps) - 1, 0)


@cache
def get_rounding_noise(shape: torch.Size, dropped_bits: int, device: torch.device) -> list[Tensor]:
    generator = torch.Generator().manual_seed(0)
    return [
        torch.randint(dropped_bits + 1, (size,), generator=generator, dtype=torch.int32).to(device) for size in shape
    ]


@torch.library.custom_op("swift::lora_linear", mutates_args=())
def lora_linear(inputs: Tensor, weight: Tensor, reduced: Tensor, lora_b: Tensor) -> Tensor:
    """Return `inputs @ weight.T + reduced @ lora_b.T`, with the update added before the product is rounded.

    It is an operator because the compiler would split the sum into a rounded product and an addition.
    """
    return (reduced @ lora_b.T).addmm_(inputs, weight.T)


def _compute_lora_linear_gradients(ctx: Any, output_grad: Tensor) -> tuple[Tensor, ...]:
    """The compiler removes those that nothing needs."""
    inputs, weight, reduced, lora_b = ctx.saved_tensors
    return output_grad @ weight, output_grad.T @ inputs, output_grad @ lora_b, output_grad.T @ reduced


lora_linear.register_fake(lambda inputs, weight, reduced, lora_b: inputs.new_empty(inputs.shape[0], weight.shape[0]))
lora_linear.register_autograd(
    _compute_lora_linear_gradients, setup_context=lambda ctx, inputs, output: ctx.save_for_backward(*inputs)
)
