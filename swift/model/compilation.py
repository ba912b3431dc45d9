"""`torch.compile` with a dynamic token axis, so that one compilation serves every layer and every step.

Inductor caches its results on disk, under TORCHINDUCTOR_CACHE_DIR.
"""

import weakref
from collections.abc import Callable, Hashable
from functools import cache, partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_leaves

from swift.kernels.attention_ops import OpaqueAttention, keep_alive
from swift.model.fast_paths import FastPaths, MismatchError
from swift.model.recurrent import is_mixer
from swift.model.weights import repeated_layers

MIN_TOKENS = 8  # fewer run eagerly: a size of 1 would be compiled separately, and 3 or 4 may be another axis
MAX_VARIANTS = 256  # of one function: models x kinds of layer x gradient modes
# Autotuning would time kernels on the inputs of the start-up check, which are too small to rank them.
INDUCTOR_OPTIONS = {"triton.autotune_pointwise": False, "shape_padding": False}

# Takes a decoder layer, its index and its arguments, and returns its output.
RunLayer = Callable[..., Any]


@cache
def _compile(function: Callable[..., Any], **options: Any) -> Callable[..., Any]:
    return torch.compile(function, fullgraph=True, dynamic=False, options=INDUCTOR_OPTIONS | options)


def call_compiled(function: Callable[..., Any], token_count: int, *arguments: Any, **inductor_options: Any) -> Any:
    """Call the compiled `function`. Each tensor's first axis of size `token_count` is dynamic."""
    for tensor in tree_leaves(arguments):
        if isinstance(tensor, Tensor) and token_count in tensor.shape:
            torch._dynamo.maybe_mark_dynamic(tensor, tensor.shape.index(token_count))
    # Attention modules set and reset a context variable, which the recomputation of a checkpoint need not repeat.
    with torch._dynamo.config.patch(recompile_limit=MAX_VARIANTS, skip_fwd_side_effects_in_bwd_under_checkpoint=True):
        return _compile(function, **inductor_options)(*arguments)


def call_with_fallback(
    fast_paths: FastPaths,
    name: str,
    token_count: int,
    compiled: Callable[..., Any],
    eager: Callable[..., Any],
    *arguments: Any,
) -> Any:
    """Call `compiled`, unless the path `name` is off or cannot compile a variant that its check did not cover."""
    if name in fast_paths and token_count >= MIN_TOKENS:
        try:
            return compiled(*arguments)
        except (torch._dynamo.exc.TorchDynamoException, torch._dynamo.exc.FailOnRecompileLimitHit) as error:
            fast_paths.disable(name, f"{type(error).__name__}: {error}")
    return eager(*arguments)


class _LayerForward:
    """A layer's `forward` that defers to the model's argument `run_layer`, where there is one."""

    def __init__(self, layer: nn.Module, layer_index: int | None) -> None:
        # A cycle would keep a released copy of the weights on the device until the garbage collector ran.
        self._layer, self.layer_index = weakref.ref(layer), layer_index

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), (self._layer(), self.layer_index)

    def __call__(self, *args: Any, run_layer: RunLayer | None = None, **kwargs: Any) -> Any:
        if run_layer is None or self.layer_index is None:
            return _call_layer(self._layer(), args, kwargs)
        return run_layer(self._layer(), self.layer_index, args, kwargs)


def install_layer_dispatch(decoder: nn.Module) -> None:
    """Have the layers take `run_layer`. Recurrent layers ignore it, because their shapes follow the tree's."""
    for layer in repeated_layers(decoder):
        indices = {vars(module).get("layer_idx") for module in layer.modules()} - {None}
        is_traceable = len(indices) == 1 and not any(map(is_mixer, layer.modules()))
        vars(layer)["forward"] = _LayerForward(layer, indices.pop() if is_traceable else None)


def rebind_layer_dispatch(clone: nn.Module) -> None:
    """Call on a shallow copy of a module, whose dispatch would otherwise run the original."""
    if isinstance(forward := vars(clone).get("forward"), _LayerForward):
        vars(clone)["forward"] = _LayerForward(clone, forward.layer_index)


def select_layer_runner(fast_paths: FastPaths, name: str) -> RunLayer | None:
    """Return the `run_layer` that compiles, if the path `name` has passed its check."""

    def run_layer(layer: nn.Module, layer_index: int, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        compiled, eager = partial(_call_compiled_layer, layer, layer_index), partial(_call_layer, layer)
        return call_with_fallback(fast_paths, name, args[0].shape[1], compiled, eager, args, kwargs)

    return run_layer if name in fast_paths else None


def _call_layer(layer: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    return type(layer).forward(layer, *args, **kwargs)


def _call_compiled_layer(layer: nn.Module, layer_index: int, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    hidden_1ND, backend = args[0], kwargs["attend"]
    if hidden_1ND.requires_grad != torch.is_grad_enabled():  # or the first layer would need a graph of its own
        hidden_1ND = hidden_1ND.detach().requires_grad_(torch.is_grad_enabled())
    kwargs = kwargs | {"attend": OpaqueAttention(backend, layer_index)}
    output = call_compiled(_call_layer, hidden_1ND.shape[1], layer, (hidden_1ND, *args[1:]), kwargs)
    keep_alive(backend, tree_leaves(output)[0])
    return output


class LayerCheck:
    """A `run_layer` that runs eagerly, and compares each kind of layer with its compiled form.

    It raises nothing during the pass, whose collectives other processes may be waiting for.
    """

    def __init__(self, config: Any, with_gradient: bool) -> None:
        self._layer_types, self._with_gradient = getattr(config, "layer_types", None), with_gradient
        self._errors: dict[Hashable, Exception | None] = {}  # by kind of layer

    def __call__(self, layer: nn.Module, layer_index: int, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        shapes = tuple((name, weight.shape, weight.requires_grad) for name, weight in layer.named_parameters())
        kind = (shapes, self._layer_types and self._layer_types[layer_index])
        # One agreeing layer proves the graph. Others can amplify rounding, as Qwen2's first does with its huge scores.
        if kind not in self._errors or isinstance(self._errors[kind], MismatchError):
            try:
                self._compare(layer, layer_index, args, kwargs)
                self._errors[kind] = None
            except Exception as error:
                self._errors[kind] = error
        return _call_layer(layer, args, kwargs)

    def raise_first_error(self) -> None:
        if not self._errors:
            raise MismatchError("The model has no decoder layer that can be compiled.")
        for error in filter(None, self._errors.values()):
            raise error

    def _compare(self, layer: nn.Module, layer_index: int, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        def compute_results(call: Callable[..., Any]) -> list[Tensor]:
            hidden_1ND = args[0].detach().requires_grad_(self._with_gradient)
            with torch.set_grad_enabled(self._with_gradient):
                output_1ND = tree_leaves(call((hidden_1ND, *args[1:]), kwargs))[0]
            if not self._with_gradient:
                return [output_1ND - hidden_1ND]
            trained = [weight for weight in layer.parameters() if weight.requires_grad]
            output_grad = torch.arange(output_1ND.numel(), device=output_1ND.device).square().sin().view_as(output_1ND)
            gradients = torch.autograd.grad(
                output_1ND, [hidden_1ND, *trained], output_grad.to(output_1ND.dtype), materialize_grads=True
            )
            return [output_1ND - hidden_1ND, *gradients]

        actual, was_training = compute_results(partial(_call_compiled_layer, layer, layer_index)), layer.training
        try:
            layer.training = False  # no checkpointing, whose reentrant form does not support autograd.grad
            expected = compute_results(partial(_call_layer, layer))
        finally:
            layer.training = was_training
        tolerance = 5e-3 if args[0].dtype == torch.float32 else 0.1
        for index, (ours, theirs) in enumerate(zip(actual, expected, strict=True)):
            # The median over rows, because rounding sends a few tokens to other experts.
            error = ((ours - theirs).float().norm(dim=-1) / theirs.float().norm(dim=-1).clamp(min=1e-12)).median()
            if not error <= tolerance:
                raise MismatchError(f"Result {index} of layer {layer_index} has a relative error of {error:.3g}.")
