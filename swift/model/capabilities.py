"""Selects a policy's fast paths, by comparing each with its baseline on the model's own shapes and device."""

from collections.abc import Callable, Iterable
from functools import partial
from typing import Any

import numpy as np
import torch
from peft import PeftModel
from torch import Tensor

from swift.kernels.attention import Attend, AttentionShape, Terms
from swift.kernels.attention_ops import KernelAttention
from swift.kernels.lora import merge_lora
from swift.model.adapters import language_model
from swift.model.attention import TreeAttention
from swift.model.compilation import LayerCheck, install_layer_dispatch
from swift.model.fast_paths import CANDIDATES_BY_DEVICE, FastPaths, check_close, import_kernels
from swift.model.loading import context_length
from swift.model.policy import Policy
from swift.rl_core.tree import Indices, PrefixTree

# Enough for several attention blocks, and for Inductor to choose the launch sizes that it would for a real pass.
CHECK_PROMPT_TOKENS, CHECK_BRANCH_TOKENS = 261, (1, 37, 140, 75)
CHECK_WINDOW = 200  # a real window is longer than the check's sequences, where it would mask nothing


def select_fast_paths(policy: Policy, is_enabled: bool) -> None:
    """Call after `probe`. The head and the sampler check their own paths when they first run."""
    traits, candidates = policy.traits, CANDIDATES_BY_DEVICE[policy.device.type] if is_enabled else ()
    traits.fast_paths = FastPaths(type(language_model(policy.model)).__name__, candidates)
    if shapes := set(traits.attention_shapes.values()):
        traits.fast_paths.verify("tree_attention", partial(check_tree_attention, shapes, policy.dtype, policy.device))


@torch.no_grad()
def select_compiled_layers(policy: Policy, with_gradient: bool, variant: str = "") -> None:
    """Call with the model in the mode in which it will run, which `variant` names. Sharded, it is a collective."""
    fast_paths, decoder = policy.traits.fast_paths, language_model(policy.model).get_decoder()
    if not (policy.traits.attention_shapes and fast_paths.is_enabled):
        return
    if not policy.weights.supports_compilation:
        fast_paths.disable("compiled_layers", "ZeRO-3 replaces the weights' storage between forward and backward.")
        return
    if "tree_attention" not in fast_paths:
        fast_paths.disable("compiled_layers", "They need tree_attention.")
    install_layer_dispatch(decoder)
    check = LayerCheck(decoder.config, with_gradient)
    # Every process runs the pass, even one in which the path has already failed.
    policy(
        policy.hidden_states,
        tree=build_model_check_tree(policy),
        read_at=torch.zeros(1, dtype=torch.long, device=policy.device),
        run_layer=check if fast_paths.is_candidate("compiled_layers") else None,
    )
    fast_paths.verify("compiled_layers", check.raise_first_error, (with_gradient, variant))


def select_lora_merge(policy: Policy) -> Callable[..., Tensor]:
    check = partial(check_lora_merge, policy.dtype, policy.device)
    is_verified = isinstance(policy.model, PeftModel) and policy.traits.fast_paths.verify("lora_merge", check)
    return import_kernels("lora_merge").merge_lora if is_verified else merge_lora


def build_check_tree(max_length: int | None = None, token_ids: Indices | None = None) -> PrefixTree:
    """Return a prompt with uneven branches, and an unrelated sequence."""
    rng = np.random.default_rng(0)
    prompt, other, *branches = (
        rng.choice(np.arange(1000) if token_ids is None else token_ids, length).tolist()
        for length in (CHECK_PROMPT_TOKENS, 9, *CHECK_BRANCH_TOKENS)
    )
    return PrefixTree.build([other, *((prompt + branch)[-(max_length or 0) :] for branch in branches)])


def build_model_check_tree(policy: Policy) -> PrefixTree:
    config = language_model(policy.model).config
    token_ids = np.arange(policy.head.vocab_size)
    return build_check_tree(context_length(config), token_ids[token_ids != getattr(config, "image_token_id", -1)])


def create_attention_inputs(
    shape: AttentionShape, token_count: int, dtype: torch.dtype, generator: torch.Generator
) -> tuple[list[Tensor], Terms]:
    """Return a random query, key and value, and the layer's terms."""

    def draw(*sizes: int) -> Tensor:
        return torch.randn(sizes, generator=generator, device=generator.device).to(dtype)

    sizes = [(shape.heads, shape.key_size), (shape.kv_heads, shape.key_size), (shape.kv_heads, shape.value_size)]
    states = [draw(1, token_count, *size).transpose(1, 2) for size in sizes]
    return states, Terms(shape.scale, shape.window, shape.soft_cap, draw(shape.heads) if shape.has_sinks else None)


def with_short_windows(shapes: Iterable[AttentionShape]) -> set[AttentionShape]:
    return {shape._replace(window=shape.window and min(shape.window, CHECK_WINDOW)) for shape in shapes}


@torch.enable_grad()
def check_tree_attention(shapes: Iterable[AttentionShape], dtype: torch.dtype, device: torch.device) -> None:
    """Compare the output and the gradients with those of the block loop in float32."""
    tree, generator = build_check_tree(), torch.Generator(device).manual_seed(0)
    kernels = import_kernels("tree_attention").TritonTreeAttention(tree, device)

    def compute_results(attend: Attend, cast: Callable[[Tensor], Any], states: list[Tensor], terms: Terms) -> Any:
        inputs = [cast(tensor).detach().requires_grad_() for tensor in (*states, terms.sinks) if tensor is not None]
        output = attend(inputs[0], inputs[1], inputs[2], terms._replace(sinks=inputs[3] if inputs[3:] else None))
        return [output, *torch.autograd.grad(output.square().sum(), inputs)]

    for shape in with_short_windows(shapes):
        inputs = create_attention_inputs(shape, len(tree.token_ids), dtype, generator)
        expected = compute_results(TreeAttention(tree, device), Tensor.float, *inputs)
        check_close(compute_results(KernelAttention(kernels), Tensor.detach, *inputs), expected, dtype)


def check_lora_merge(dtype: torch.dtype, device: torch.device) -> None:
    """The update is below a 16-bit type's spacing, so it shows only if both round with the same noise."""
    generator = torch.Generator(device).manual_seed(0)
    shapes = [(80, 144), (24, 144), (80, 24)]
    weight, lora_a, lora_b = (torch.randn(shape, generator=generator, device=device).to(dtype) for shape in shapes)
    scaling = max(torch.finfo(dtype).eps / 16, 1e-4 if dtype != torch.float32 else 1)
    merges = (import_kernels("lora_merge").merge_lora, merge_lora)
    actual, expected = ([merge(weight, lora_a, lora_b, scaling).float() - weight.float()] for merge in merges)
    check_close(actual, expected, dtype)
