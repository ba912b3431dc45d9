"""Attention over a prefix tree in Triton: one launch forward and two backward, with no copy of keys or KV heads.

Query i sees key j exactly if j <= i < subtree_ends[j]. Each block of queries has a list of the key blocks that it sees
whole, which need no mask, and a list of those that it sees in part. Tensors are contiguous [tokens, heads, head size].
"""

from typing import Any, NamedTuple

import numpy as np
import torch
import triton
import triton.language as tl
from torch import Tensor

from swift.kernels.attention import Terms
from swift.kernels.online_softmax import (
    LOG2_E,
    BlockConfig,
    finalize_softmax,
    get_attention_constants,
    initialize_softmax,
    load_rows,
    multiply,
    scale_scores,
    select_block_config,
    store_rows,
    update_softmax,
)
from swift.rl_core.tree import Indices, PrefixTree

# By the largest head size that each serves.
FORWARD_CONFIGS = {64: BlockConfig(128, 64, 4, 3), 128: BlockConfig(128, 64, 8, 3), 256: BlockConfig(64, 32, 4, 2)}
QUERY_GRADIENT_CONFIGS = {64: BlockConfig(128, 64, 8, 3), 128: BlockConfig(128, 64, 8, 3)}
KEY_GRADIENT_CONFIGS = {64: BlockConfig(64, 64, 4, 3), 128: BlockConfig(64, 128, 8, 3)}


class BlockLists(NamedTuple):
    """For block b, `indices[offsets[2b]:offsets[2b + 1]]` need no mask, and those up to `offsets[2b + 2]` need one."""

    order: Any  # blocks by falling work, so that the longest programs start first
    offsets: Any
    indices: Any


def build_block_lists(tree: PrefixTree, config: BlockConfig, window: int | None, by_key: bool) -> BlockLists:
    """List the key blocks of each query block or, with `by_key`, the query blocks of each key block."""

    def get_bounds(values: Indices, block_size: int) -> tuple[Indices, Indices]:
        blocks = np.pad(values, (0, -len(values) % block_size)).reshape(-1, block_size)
        return blocks.min(1), blocks.max(1)

    query_starts = np.arange(0, len(tree.token_ids), config.BLOCK_M)[:, None]
    key_starts, query_stops = np.arange(0, len(tree.token_ids), config.BLOCK_N), query_starts + config.BLOCK_M
    min_ends, max_ends = get_bounds(tree.subtree_ends, config.BLOCK_N)
    is_visible = (key_starts < query_stops) & (query_starts < max_ends)
    is_full = (key_starts + config.BLOCK_N <= query_starts + 1) & (query_stops <= min_ends)
    if window:
        min_queries, max_queries = get_bounds(tree.positions, config.BLOCK_M)
        min_keys, max_keys = get_bounds(tree.positions, config.BLOCK_N)
        is_visible &= min_queries[:, None] - window < max_keys
        is_full &= max_queries[:, None] - window < min_keys
    is_listed = np.stack([is_full, is_visible & ~is_full], 1)
    is_listed = is_listed.T if by_key else is_listed
    counts = is_listed.sum(2)
    return BlockLists(np.argsort(-counts.sum(1)), np.append(0, counts.cumsum()), is_listed.nonzero()[2])


class TritonTreeAttention:
    """The kernels on one tree. Its metadata moves to the device once, and serves every layer."""

    def __init__(self, tree: PrefixTree, device: torch.device) -> None:
        self._tree, self._device = tree, device
        self._tree_tensors = [self._upload(values) for values in (tree.subtree_ends, tree.positions)]
        self._block_lists: dict[tuple[Any, ...], list[Tensor]] = {}

    def forward(self, query: Tensor, key: Tensor, value: Tensor, terms: Terms) -> tuple[Tensor, Tensor]:
        """Return the output, and the base-2 log-sum-exp as [heads, tokens]."""
        output = query.new_empty(*query.shape[:2], value.shape[2])
        lse = query.new_empty(query.shape[1], len(query), dtype=torch.float32)
        self._launch(_compute_output, FORWARD_CONFIGS, terms, query, key, value, terms.sinks, output, lse)
        return output, lse

    def backward(
        self, output_grad: Tensor, query: Tensor, key: Tensor, value: Tensor, output: Tensor, lse: Tensor, terms: Terms
    ) -> list[Tensor]:
        """Return the gradients of the query, the key, the value and, if there are any, the sinks."""
        query_grad, key_grad, value_grad, delta = map(torch.empty_like, (query, key, value, lse))
        inputs = (query, key, value, output_grad, lse, delta)
        self._launch(_compute_query_gradient, QUERY_GRADIENT_CONFIGS, terms, *inputs, output, query_grad)
        self._launch(_compute_key_gradients, KEY_GRADIENT_CONFIGS, terms, *inputs, key_grad, value_grad)
        if terms.sinks is None:
            return [query_grad, key_grad, value_grad]
        sink_weights = (terms.sinks.float()[:, None] * LOG2_E.value - lse).exp2()
        return [query_grad, key_grad, value_grad, -(sink_weights * delta).sum(1).to(terms.sinks.dtype)]

    def _launch(self, kernel: Any, configs: dict[int, BlockConfig], terms: Terms, *tensors: Any) -> None:
        query, key, value = tensors[:3]
        config, by_key = select_block_config(key, value, configs), kernel is _compute_key_gradients
        if (cache_key := (*config[:2], terms.window, by_key)) not in self._block_lists:
            block_lists = build_block_lists(self._tree, config, terms.window, by_key)
            self._block_lists[cache_key] = list(map(self._upload, block_lists))
        lists, constants = self._block_lists[cache_key], get_attention_constants(query, value, terms)
        grid = ((key if by_key else query).shape[1], len(lists[0]))
        kernel[grid](*tensors, *self._tree_tensors, *lists, len(query), **constants, **config._asdict())

    def _upload(self, values: Indices) -> Tensor:
        return torch.from_numpy(values.astype(np.int32)).to(self._device, non_blocking=True)


@triton.jit
def _mask_scores(scores, queries, keys, subtree_ends, positions, token_count, WINDOW: tl.constexpr):
    """`queries` and `keys` are token indices that broadcast to the shape of `scores`."""
    is_visible = (keys <= queries) & (queries < tl.load(subtree_ends + keys, keys < token_count, 0))
    if WINDOW:
        query_positions = tl.load(positions + queries, queries < token_count, 0)
        is_visible &= query_positions - WINDOW < tl.load(positions + keys, keys < token_count, 0)
    return tl.where(is_visible, scores, float("-inf"))


@triton.jit
def _load_head(pointer, tokens, head, token_count, HEADS: tl.constexpr, SIZE: tl.constexpr, BLOCK: tl.constexpr):
    return load_rows(pointer, (tokens.to(tl.int64) * HEADS + head) * SIZE, tokens < token_count, SIZE, BLOCK)


@triton.jit
def _store_head(pointer, tokens, head, token_count, values, HEADS: tl.constexpr, SIZE: tl.constexpr):
    store_rows(pointer, (tokens.to(tl.int64) * HEADS + head) * SIZE, tokens < token_count, values, SIZE)


@triton.jit
def _apply_cap_derivative(gradient, scores, SOFT_CAP: tl.constexpr):
    if SOFT_CAP > 0:
        tanh = tl.maximum(scores / (SOFT_CAP * LOG2_E), -1.0)  # a masked score is -inf
        gradient *= 1 - tanh * tanh
    return gradient


@triton.jit(do_not_specialize=["token_count"])
def _compute_output(
    query, key, value, sinks, output, lse, subtree_ends, positions, order, offsets, indices, token_count,
    HEADS: tl.constexpr, KV_HEADS: tl.constexpr, KEY_SIZE: tl.constexpr, VALUE_SIZE: tl.constexpr,
    KEY_BLOCK: tl.constexpr, VALUE_BLOCK: tl.constexpr, SCALE: tl.constexpr, WINDOW: tl.constexpr,
    SOFT_CAP: tl.constexpr, BLOCK_M: tl.constexpr, BLOCK_N: tl.constexpr,
):  # fmt: skip
    head, block = tl.program_id(0), tl.load(order + tl.program_id(1))
    kv_head, queries = head // (HEADS // KV_HEADS), block * BLOCK_M + tl.arange(0, BLOCK_M)
    q = _load_head(query, queries, head, token_count, HEADS, KEY_SIZE, KEY_BLOCK)
    maximum, total, accumulator = initialize_softmax(sinks, head + tl.zeros([BLOCK_M], tl.int32), VALUE_BLOCK)
    for is_masked in tl.static_range(2):
        for entry in range(tl.load(offsets + 2 * block + is_masked), tl.load(offsets + 2 * block + is_masked + 1)):
            keys = tl.load(indices + entry) * BLOCK_N + tl.arange(0, BLOCK_N)
            k = _load_head(key, keys, kv_head, token_count, KV_HEADS, KEY_SIZE, KEY_BLOCK)
            scores = scale_scores(multiply(q, tl.trans(k)), SCALE, SOFT_CAP)
            if is_masked:
                scores = _mask_scores(
                    scores, queries[:, None], keys[None, :], subtree_ends, positions, token_count, WINDOW
                )
            v = _load_head(value, keys, kv_head, token_count, KV_HEADS, VALUE_SIZE, VALUE_BLOCK)
            maximum, total, accumulator = update_softmax(maximum, total, accumulator, scores, v)
    accumulator, query_lse = finalize_softmax(maximum, total, accumulator)
    _store_head(output, queries, head, token_count, accumulator, HEADS, VALUE_SIZE)
    tl.store(lse + head * token_count + queries, query_lse, queries < token_count)


@triton.jit(do_not_specialize=["token_count"])
def _compute_query_gradient(
    query, key, value, output_grad, lse, delta, output, query_grad,
    subtree_ends, positions, order, offsets, indices, token_count,
    HEADS: tl.constexpr, KV_HEADS: tl.constexpr, KEY_SIZE: tl.constexpr, VALUE_SIZE: tl.constexpr,
    KEY_BLOCK: tl.constexpr, VALUE_BLOCK: tl.constexpr, SCALE: tl.constexpr, WINDOW: tl.constexpr,
    SOFT_CAP: tl.constexpr, BLOCK_M: tl.constexpr, BLOCK_N: tl.constexpr,
):  # fmt: skip
    """Also stores `delta`, each output's dot product with its gradient, which the keys' kernel reads."""
    head, block = tl.program_id(0), tl.load(order + tl.program_id(1))
    kv_head, queries = head // (HEADS // KV_HEADS), block * BLOCK_M + tl.arange(0, BLOCK_M)
    q = _load_head(query, queries, head, token_count, HEADS, KEY_SIZE, KEY_BLOCK)
    do = _load_head(output_grad, queries, head, token_count, HEADS, VALUE_SIZE, VALUE_BLOCK)
    o = _load_head(output, queries, head, token_count, HEADS, VALUE_SIZE, VALUE_BLOCK)
    query_delta = tl.sum(o.to(tl.float32) * do.to(tl.float32), 1)
    tl.store(delta + head * token_count + queries, query_delta, queries < token_count)
    query_lse = tl.load(lse + head * token_count + queries, queries < token_count, 0.0)
    dq = tl.zeros([BLOCK_M, KEY_BLOCK], tl.float32)
    for is_masked in tl.static_range(2):
        for entry in range(tl.load(offsets + 2 * block + is_masked), tl.load(offsets + 2 * block + is_masked + 1)):
            keys = tl.load(indices + entry) * BLOCK_N + tl.arange(0, BLOCK_N)
            k = _load_head(key, keys, kv_head, token_count, KV_HEADS, KEY_SIZE, KEY_BLOCK)
            v = _load_head(value, keys, kv_head, token_count, KV_HEADS, VALUE_SIZE, VALUE_BLOCK)
            scores = scale_scores(multiply(q, tl.trans(k)), SCALE, SOFT_CAP)
            if is_masked:
                scores = _mask_scores(
                    scores, queries[:, None], keys[None, :], subtree_ends, positions, token_count, WINDOW
                )
            scores_grad = tl.exp2(scores - query_lse[:, None]) * (multiply(do, tl.trans(v)) - query_delta[:, None])
            dq += multiply(_apply_cap_derivative(scores_grad, scores, SOFT_CAP), k)
    _store_head(query_grad, queries, head, token_count, dq * SCALE, HEADS, KEY_SIZE)


@triton.jit(do_not_specialize=["token_count"])
def _compute_key_gradients(
    query, key, value, output_grad, lse, delta, key_grad, value_grad,
    subtree_ends, positions, order, offsets, indices, token_count,
    HEADS: tl.constexpr, KV_HEADS: tl.constexpr, KEY_SIZE: tl.constexpr, VALUE_SIZE: tl.constexpr,
    KEY_BLOCK: tl.constexpr, VALUE_BLOCK: tl.constexpr, SCALE: tl.constexpr, WINDOW: tl.constexpr,
    SOFT_CAP: tl.constexpr, BLOCK_M: tl.constexpr, BLOCK_N: tl.constexpr,
):  # fmt: skip
    """One program sums in fp32 over every branch and query head that reads its keys, so no atomics are needed."""
    GROUP_SIZE: tl.constexpr = HEADS // KV_HEADS
    kv_head, block = tl.program_id(0), tl.load(order + tl.program_id(1))
    keys = block * BLOCK_N + tl.arange(0, BLOCK_N)
    k = _load_head(key, keys, kv_head, token_count, KV_HEADS, KEY_SIZE, KEY_BLOCK)
    v = _load_head(value, keys, kv_head, token_count, KV_HEADS, VALUE_SIZE, VALUE_BLOCK)
    dk, dv = tl.zeros([BLOCK_N, KEY_BLOCK], tl.float32), tl.zeros([BLOCK_N, VALUE_BLOCK], tl.float32)
    for is_masked in tl.static_range(2):
        start, stop = tl.load(offsets + 2 * block + is_masked), tl.load(offsets + 2 * block + is_masked + 1)
        for iteration in range(start * GROUP_SIZE, stop * GROUP_SIZE):
            head = kv_head * GROUP_SIZE + iteration % GROUP_SIZE
            queries = tl.load(indices + iteration // GROUP_SIZE) * BLOCK_M + tl.arange(0, BLOCK_M)
            q = _load_head(query, queries, head, token_count, HEADS, KEY_SIZE, KEY_BLOCK)
            do = _load_head(output_grad, queries, head, token_count, HEADS, VALUE_SIZE, VALUE_BLOCK)
            query_lse = tl.load(lse + head * token_count + queries, queries < token_count, 0.0)
            query_delta = tl.load(delta + head * token_count + queries, queries < token_count, 0.0)
            scores = scale_scores(multiply(k, tl.trans(q)), SCALE, SOFT_CAP)
            if is_masked:
                scores = _mask_scores(
                    scores, queries[None, :], keys[:, None], subtree_ends, positions, token_count, WINDOW
                )
            weights = tl.exp2(scores - query_lse[None, :])
            dv += multiply(weights, do)
            scores_grad = weights * (multiply(v, tl.trans(do)) - query_delta[None, :])
            dk += multiply(_apply_cap_derivative(scores_grad, scores, SOFT_CAP), q)
    _store_head(key_grad, keys, kv_head, token_count, dk * SCALE, KV_HEADS, KEY_SIZE)
    _store_head(value_grad, keys, kv_head, token_count, dv, KV_HEADS, VALUE_SIZE)
