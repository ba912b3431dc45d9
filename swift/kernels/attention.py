"""Attention of one block of queries over its keys, the last of which are the queries' own tokens.

Tensors are [1, heads, tokens, D]. Without a mask, each query sees the keys up to its own.
H: key heads, M: a tile's queries in all the heads that share a key head, K: keys.
"""

from collections.abc import Callable, Iterator
from functools import cache
from typing import Any, NamedTuple, Protocol

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.nn.attention.bias import causal_lower_right
from torch.utils.checkpoint import checkpoint

TILE_QUERIES = 128
MAX_KEYS_KEPT = 256


class Terms(NamedTuple):
    """What a layer asks of its attention."""

    scale: float
    window: int | None = None  # in positions; the caller puts it in the mask
    soft_cap: float | None = None
    sinks: Tensor | None = None  # for each query head, the score of a key that has no value
    layer_index: int = 0

    @property
    def are_plain(self) -> bool:
        return not self.soft_cap and self.sinks is None


class AttentionShape(NamedTuple):
    """One layer's attention, as the start-up probe saw it called."""

    heads: int
    kv_heads: int
    key_size: int
    value_size: int
    scale: float
    window: int | None = None
    soft_cap: float | None = None
    has_sinks: bool = False


class Attend(Protocol):
    """Attention that knows which keys each query sees. Takes [1, heads, N, D] and returns [1, N, heads, D]."""

    def __call__(self, query: Tensor, key: Tensor, value: Tensor, terms: Terms) -> Tensor: ...


def choose_kernel(terms: Terms, rounds_scores: bool) -> Callable[..., Tensor]:
    if not terms.are_plain:
        return explicit_attention
    return tiled_attention if rounds_scores else fused_attention


def additive_mask(visible: Tensor, dtype: torch.dtype) -> Tensor:
    return torch.zeros_like(visible, dtype=dtype).masked_fill_(~visible, -torch.inf)


def attention_weights(scores_HXMK: Tensor, mask: Tensor, terms: Terms) -> Tensor:
    """From scaled scores, which may be overwritten. X is any axis, and M here the heads that share a key head."""
    if terms.soft_cap:
        scores_HXMK = torch.tanh(scores_HXMK / terms.soft_cap) * terms.soft_cap
    scores_HXMK.add_(mask)
    if terms.sinks is None:
        return scores_HXMK.softmax(-1)
    sinks = terms.sinks.view(len(scores_HXMK), 1, -1, 1).expand(*scores_HXMK.shape[:-1], 1)
    return torch.cat([scores_HXMK, sinks.to(scores_HXMK.dtype)], dim=-1).softmax(-1)[..., :-1]


def explicit_attention(query: Tensor, key: Tensor, value: Tensor, mask: Tensor | None, terms: Terms) -> Tensor:
    """For soft caps and sinks, which no fused kernel has. Backward computes each tile's scores again."""

    def attend(query_HMD: Tensor, rows: slice, seen: int) -> Tensor:
        count = rows.stop - rows.start
        scores_HMK = torch.bmm(query_HMD.float() * terms.scale, key[0, :, :seen].float().mT)
        future = scores_HMK.new_full((count, seen), -torch.inf).triu_(seen - count + 1)
        by_query = scores_HMK.unflatten(1, (-1, count)).transpose(1, 2)
        weights = attention_weights(by_query, (future if mask is None else mask[rows, :seen])[:, None], terms)
        output = torch.bmm(weights.transpose(1, 2).flatten(1, 2).to(value.dtype), value[0, :, :seen])
        return output.view(query.shape[1], count, -1)

    tiles = _tiles(query[0], key[0])
    return torch.cat([checkpoint(attend, own, rows, seen, use_reentrant=False) for rows, seen, own in tiles], 1)[None]


def fused_attention(query: Tensor, key: Tensor, value: Tensor, mask: Tensor | None, terms: Terms) -> Tensor:
    """PyTorch's own kernels, which hold scores in fp32."""
    bias = causal_lower_right(query.shape[2], key.shape[2]) if mask is None else mask
    # Only some of CUDA's fused kernels take fewer key heads than query heads; the fallback stores every score.
    key, value = (states.repeat_interleave(query.shape[1] // key.shape[1], dim=1) for states in (key, value))
    return F.scaled_dot_product_attention(query, key, value, bias, scale=terms.scale)


def tiled_attention(query: Tensor, key: Tensor, value: Tensor, mask: Tensor | None, terms: Terms) -> Tensor:
    """Plain matrix products, a tile of queries at a time. Faster on a CPU, but scores have the inputs' type."""
    return _TiledAttention.apply(query.squeeze(0) * terms.scale, key.squeeze(0), value.squeeze(0), mask)[None]


class _TiledAttention(torch.autograd.Function):
    """Backward computes the weights again for tiles that see many keys, so that memory is linear in the tokens."""

    @staticmethod
    def forward(ctx: Any, query: Tensor, key: Tensor, value: Tensor, mask: Tensor | None) -> Tensor:
        outputs, kept = [], []
        for rows, seen, query_HMD in _tiles(query, key):
            weights_HMK = _weights(query_HMD, key[:, :seen], rows, mask)
            outputs.append(torch.bmm(weights_HMK, value[:, :seen]))
            kept.append(weights_HMK if seen <= MAX_KEYS_KEPT else None)
        ctx.save_for_backward(query, key, value, mask, *kept)
        return _side_by_side(outputs, len(query))

    @staticmethod
    def backward(ctx: Any, output_grad: Tensor) -> tuple[Tensor, Tensor, Tensor, None]:
        query, key, value, mask, *kept = ctx.saved_tensors
        query_grads, key_grad, value_grad = [], None, None
        for (rows, seen, query_HMD), saved in reversed([*zip(_tiles(query, key), kept, strict=True)]):
            weights_HMK = _weights(query_HMD, key[:, :seen], rows, mask) if saved is None else saved
            grad_HMD = output_grad[:, rows].reshape(len(key), -1, value.shape[2])
            weights_grad_HMK = torch.bmm(grad_HMD, value[:, :seen].mT)
            scores_grad_HMK = torch._softmax_backward_data(weights_grad_HMK, weights_HMK, -1, weights_HMK.dtype)
            query_grads.append(torch.bmm(scores_grad_HMK, key[:, :seen]))
            key_grad = _add_to_first(key_grad, torch.bmm(scores_grad_HMK.mT, query_HMD))
            value_grad = _add_to_first(value_grad, torch.bmm(weights_HMK.mT, grad_HMD))
        assert key_grad is not None and value_grad is not None
        return _side_by_side(query_grads[::-1], len(query)), key_grad.to(key.dtype), value_grad.to(value.dtype), None


def _side_by_side(tiles: list[Tensor], query_heads: int) -> Tensor:
    by_head = [tile.view(query_heads, -1, tile.shape[2]) for tile in tiles]
    return torch.cat(by_head, dim=1) if by_head[1:] else by_head[0]


def _add_to_first(total_HKD: Tensor | None, part: Tensor) -> Tensor:
    """A sum in fp32, whose first part has all the keys."""
    if total_HKD is None:
        return part
    (total_HKD := total_HKD.float())[:, : part.shape[1]].add_(part)
    return total_HKD


def _tiles(query: Tensor, key: Tensor) -> Iterator[tuple[slice, int, Tensor]]:
    """Each tile's rows, how many keys it can see, and its queries."""
    _, queries, size = query.shape
    for start in range(0, queries, TILE_QUERIES):
        rows = slice(start, min(start + TILE_QUERIES, queries))
        yield rows, key.shape[1] - queries + rows.stop, query[:, rows].reshape(len(key), -1, size)


def _weights(query_HMD: Tensor, key_HKD: Tensor, rows: slice, mask: Tensor | None) -> Tensor:
    count, seen = rows.stop - rows.start, key_HKD.shape[1]
    scores_HMK = torch.bmm(query_HMD, key_HKD.mT)
    by_query = scores_HMK.view(-1, count, seen)
    if mask is None:
        by_query[..., -count:].add_(_future(TILE_QUERIES, scores_HMK.dtype)[:count, :count])
    else:
        by_query.add_(mask[rows, :seen])
    return scores_HMK.softmax(-1)


@cache
def _future(size: int, dtype: torch.dtype) -> Tensor:
    return torch.full((size, size), -torch.inf, dtype=dtype).triu_(1)
