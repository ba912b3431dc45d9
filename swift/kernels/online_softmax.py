"""The Triton functions that tree attention and paged attention share. Scores are in base 2, because exp2 is native.

M: queries of a block, N: keys of a block.
"""

from functools import cache
from typing import Any, NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from swift.kernels.attention import Terms

LOG2_E = tl.constexpr(1.4426950408889634)
MIN_SCORE = tl.constexpr(-1e30)  # finite, so that a query which has seen no key yet gets no NaN
LARGE_SHARED_MEMORY_BYTES = 160 * 1024  # A100 and H100 have this much for a block; most other GPUs have 99 KiB


class BlockConfig(NamedTuple):
    """Launch options, under the names that the kernels and Triton give them."""

    BLOCK_M: int
    BLOCK_N: int
    num_warps: int
    num_stages: int


@cache
def get_shared_memory_bytes(device: torch.device) -> int:
    properties = torch.cuda.get_device_properties(device) if device.type == "cuda" else None
    return getattr(properties, "shared_memory_per_block_optin", 0)


def select_block_config(key: Tensor, value: Tensor, configs_by_head_size: dict[int, BlockConfig]) -> BlockConfig:
    """Return the tuned config for 16-bit heads up to that size, or small blocks that fit every GPU."""
    head_size = max(key.shape[-1], value.shape[-1])
    if key.dtype.itemsize == 2 and get_shared_memory_bytes(key.device) >= LARGE_SHARED_MEMORY_BYTES:
        for max_head_size, config in configs_by_head_size.items():
            if head_size <= max_head_size:
                return config
    row_bytes = head_size * key.dtype.itemsize
    block_size = 64 if row_bytes <= 256 and key.dtype.itemsize == 2 else 32 if row_bytes <= 512 else 16
    return BlockConfig(block_size, min(block_size, 32), 4, 2 if row_bytes <= 512 else 1)


def get_attention_constants(query: Tensor, value: Tensor, terms: Terms) -> dict[str, Any]:
    """Return the compile-time arguments of every attention kernel. Tensors are [tokens, heads, head size]."""
    return {
        "HEADS": query.shape[1],
        "KV_HEADS": value.shape[1],
        "KEY_SIZE": query.shape[2],
        "VALUE_SIZE": value.shape[2],
        "KEY_BLOCK": max(triton.next_power_of_2(query.shape[2]), 16),
        "VALUE_BLOCK": max(triton.next_power_of_2(value.shape[2]), 16),
        "SCALE": terms.scale,
        "WINDOW": terms.window or 0,
        "SOFT_CAP": terms.soft_cap or 0.0,
    }


@triton.jit
def load_rows(pointer, offsets, row_mask, SIZE: tl.constexpr, BLOCK: tl.constexpr):
    """Load `SIZE` values from each offset, padded with zeros to `BLOCK` columns."""
    columns = tl.arange(0, BLOCK)[None, :]
    return tl.load(pointer + offsets[:, None] + columns, row_mask[:, None] & (columns < SIZE), 0.0)


@triton.jit
def store_rows(pointer, offsets, row_mask, values, SIZE: tl.constexpr):
    columns = tl.arange(0, values.shape[1])[None, :]
    tl.store(pointer + offsets[:, None] + columns, values, row_mask[:, None] & (columns < SIZE))


@triton.jit
def multiply(left, right):
    """Triton's default for fp32 operands is TF32, which keeps 10 bits."""
    return tl.dot(left.to(right.dtype), right, input_precision="ieee")


@triton.jit
def scale_scores(products, SCALE: tl.constexpr, SOFT_CAP: tl.constexpr):
    if SOFT_CAP > 0:
        scores = (2 * tl.sigmoid(products * (2 * SCALE / SOFT_CAP)) - 1) * (SOFT_CAP * LOG2_E)
    else:
        scores = products * (SCALE * LOG2_E)
    return scores


@triton.jit
def initialize_softmax(sinks, heads, VALUE_BLOCK: tl.constexpr):
    """Return the running maximum, sum and output of queries in `heads`. A sink is a key that has no value."""
    if sinks is None:
        maximum, total = tl.full(heads.shape, MIN_SCORE, tl.float32), tl.zeros(heads.shape, tl.float32)
    else:
        maximum, total = tl.load(sinks + heads).to(tl.float32) * LOG2_E, tl.full(heads.shape, 1.0, tl.float32)
    return maximum, total, tl.zeros([heads.shape[0], VALUE_BLOCK], tl.float32)


@triton.jit
def update_softmax(maximum, total, output, scores_MN, values):
    new_maximum = tl.maximum(maximum, tl.max(scores_MN, 1))
    weights_MN, decay = tl.exp2(scores_MN - new_maximum[:, None]), tl.exp2(maximum - new_maximum)
    return new_maximum, total * decay + tl.sum(weights_MN, 1), output * decay[:, None] + multiply(weights_MN, values)


@triton.jit
def finalize_softmax(maximum, total, output):
    """Return the normalised output and the log-sum-exp. A query with no key gets 0 and about `MIN_SCORE`."""
    total = tl.maximum(total, 1e-30)
    return output / total[:, None], maximum + tl.log2(total)
