"""Attention backends as PyTorch operators, which `torch.compile` calls without tracing them.

An operator takes only tensors and numbers, so a backend travels as a handle: a CPU tensor that holds its id and the
layer index. One compiled graph therefore serves every layer and backend. Operators take [tokens, heads, head size].
"""

from dataclasses import dataclass
from typing import Any, Protocol
from weakref import WeakValueDictionary

import torch
from torch import Tensor

from swift.kernels.attention import Attend, Terms

_BACKENDS: WeakValueDictionary[int, Any] = WeakValueDictionary()


class AttentionKernels(Protocol):
    def forward(self, query: Tensor, key: Tensor, value: Tensor, terms: Terms) -> tuple[Tensor, Tensor]:
        """Return the output, and the log-sum-exp as [heads, tokens]."""

    def backward(
        self, output_grad: Tensor, query: Tensor, key: Tensor, value: Tensor, output: Tensor, lse: Tensor, terms: Terms
    ) -> list[Tensor]:
        """Return the gradients of the query, the key, the value and, if there are any, the sinks."""


@dataclass(eq=False)
class KernelAttention:
    """Differentiable attention from a forward and a backward kernel."""

    kernels: AttentionKernels

    def __call__(self, query: Tensor, key: Tensor, value: Tensor, terms: Terms) -> Tensor:
        if not torch.is_grad_enabled():
            query, key, value = map(_as_contiguous_tokens, (query, key, value))
            return self.kernels.forward(query, key, value, terms)[0][None]
        output = OpaqueAttention(self, terms.layer_index)(query, key, value, terms)
        keep_alive(self, output)
        return output


class OpaqueAttention:
    """`backend` for one layer, as a call that can be traced. With gradients, it must be a `KernelAttention`."""

    def __init__(self, backend: Attend, layer_index: int) -> None:
        _BACKENDS[id(backend)] = backend
        self.handle = torch.tensor([id(backend), layer_index], device="cpu")

    def __call__(self, query: Tensor, key: Tensor, value: Tensor, terms: Terms) -> Tensor:
        options = (terms.sinks, terms.scale, terms.window, terms.soft_cap)
        query, key = _as_contiguous_tokens(query), _as_contiguous_tokens(key)
        if torch.is_grad_enabled():
            return _attend_with_lse(self.handle, query, key, _as_contiguous_tokens(value), *options)[0][None]
        # The value is often a slice of a fused projection, which the sampler's kernels read in place.
        return _attend(self.handle, query, key, value[0].transpose(0, 1), *options)[None]


def keep_alive(backend: Attend, output: Tensor) -> None:
    """Tie the lifetime of `backend` to the autograd graph of `output`, whose backward resolves its handle."""
    node: Any = output.grad_fn
    if node:
        node.metadata["attention_backend"] = backend


def _as_contiguous_tokens(states_1HND: Tensor) -> Tensor:
    return states_1HND.squeeze(0).transpose(0, 1).contiguous()


def _resolve(handle: Tensor, sinks: Tensor | None, *options: Any) -> tuple[Any, Terms]:
    backend_id, layer_index = handle.tolist()
    scale, window, soft_cap = options
    return _BACKENDS[backend_id], Terms(scale, window, soft_cap, sinks, layer_index)


@torch.library.custom_op("swift::attend", mutates_args=())
def _attend(
    handle: Tensor, query: Tensor, key: Tensor, value: Tensor,
    sinks: Tensor | None, scale: float, window: int | None, soft_cap: float | None,
) -> Tensor:  # fmt: skip
    backend, terms = _resolve(handle, sinks, scale, window, soft_cap)
    return backend(*(states.transpose(0, 1)[None] for states in (query, key, value)), terms)[0].contiguous()


@torch.library.custom_op("swift::attend_with_lse", mutates_args=())
def _attend_with_lse(
    handle: Tensor, query: Tensor, key: Tensor, value: Tensor,
    sinks: Tensor | None, scale: float, window: int | None, soft_cap: float | None,
) -> tuple[Tensor, Tensor]:  # fmt: skip
    backend, terms = _resolve(handle, sinks, scale, window, soft_cap)
    return backend.kernels.forward(query, key, value, terms)


@torch.library.custom_op("swift::attend_backward", mutates_args=())
def _attend_backward(
    output_grad: Tensor, output: Tensor, lse: Tensor, handle: Tensor, query: Tensor, key: Tensor, value: Tensor,
    sinks: Tensor | None, scale: float, window: int | None, soft_cap: float | None,
) -> list[Tensor]:  # fmt: skip
    backend, terms = _resolve(handle, sinks, scale, window, soft_cap)
    return backend.kernels.backward(output_grad, query, key, value, output, lse, terms)


@_attend.register_fake
def _allocate_output(handle: Tensor, query: Tensor, key: Tensor, value: Tensor, *options: Any) -> Tensor:
    return query.new_empty(*query.shape[:2], value.shape[2])


@_attend_with_lse.register_fake
def _allocate_output_and_lse(handle: Tensor, query: Tensor, *others: Any) -> tuple[Tensor, Tensor]:
    return _allocate_output(handle, query, *others), query.new_empty(query.shape[1::-1], dtype=torch.float32)


@_attend_backward.register_fake
def _allocate_gradients(*inputs: Any) -> list[Tensor]:
    return [torch.empty_like(tensor) for tensor in inputs[4:8] if tensor is not None]


def _save_inputs(ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor, Tensor]) -> None:
    ctx.save_for_backward(*output, *inputs[:5])
    ctx.options = inputs[5:]


def _compute_gradients(ctx: Any, output_grad: Tensor, lse_grad: Tensor) -> tuple[Tensor | None, ...]:
    gradients = _attend_backward(output_grad.contiguous(), *ctx.saved_tensors, *ctx.options)
    return None, *gradients, *[None] * (7 - len(gradients))


_attend_with_lse.register_autograd(_compute_gradients, setup_context=_save_inputs)
