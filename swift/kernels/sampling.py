"""Sampling in Triton, with each row's own temperature, filters and penalty. Nothing is sorted.

A token is the quantile of its row's uniform number: one kernel sums blocks of the vocabulary, and another finds the
block and then the token. R: rows, V: vocabulary, B: blocks.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from swift.rl_core.requests import SamplingParams

BLOCK_SIZE = 2048
FILTER_BLOCK_SIZE = 8192
ALIGNMENT = tl.constexpr(16)  # rows are read up to a multiple of this, or the loads could not be vectorised
MIN_LOGIT = tl.constexpr(-1e30)
ONE_BITS = tl.constexpr(0x3F800000)  # of float32 1.0. Non-negative floats are ordered as their bits are.
TEMPERATURE, PENALTY, TOP_K, TOP_P, MIN_P, PARAMETER_COUNT = map(tl.constexpr, range(6))


def pack_parameters(params: list[SamplingParams]) -> Tensor:
    """Return the rows of `parameters_R5`, on the host."""
    return torch.tensor(
        [(p.temperature, p.repetition_penalty, p.top_k, p.top_p, p.min_p) for p in params], dtype=torch.float32
    )


def sample_tokens(
    projected_RV: Tensor,
    uniforms_R: Tensor,
    parameters_R5: Tensor,
    seen_RV: Tensor,
    vocab_size: int,
    logit_scale: float,
    soft_cap: float | None,
) -> tuple[Tensor, Tensor]:
    """Return each row's token and its unfiltered log-prob. `seen_RV` is read and updated in rows with a penalty."""
    if padding := -projected_RV.shape[1] % ALIGNMENT.value:
        projected_RV = torch.nn.functional.pad(projected_RV, (0, padding))
    row_count, block_count = len(projected_RV), triton.cdiv(vocab_size, BLOCK_SIZE)
    filters_R2, logprobs_R = uniforms_R.new_empty(row_count, 2), torch.empty_like(uniforms_R)
    block_lse_R2B, tokens_R = (
        uniforms_R.new_empty(row_count, 2, block_count),
        torch.empty_like(uniforms_R, dtype=torch.int64),
    )
    inputs = (
        projected_RV,
        projected_RV.stride(0),
        seen_RV.view(torch.uint8),
        seen_RV.stride(0),
        parameters_R5,
        filters_R2,
    )
    constants = {"VOCAB_SIZE": vocab_size, "LOGIT_SCALE": logit_scale, "SOFT_CAP": soft_cap or 0.0}
    constants["enable_fp_fusion"] = False  # each kernel must round a weight alike, to compare it with the threshold
    _find_threshold[(row_count,)](*inputs, BLOCK=FILTER_BLOCK_SIZE, num_warps=16, **constants)
    _sum_blocks[row_count, block_count](*inputs, block_lse_R2B, BLOCK=BLOCK_SIZE, **constants)
    _select_token[(row_count,)](
        *inputs, block_lse_R2B, uniforms_R, tokens_R, logprobs_R, BLOCK=BLOCK_SIZE, BLOCK_COUNT=block_count,
        PADDED_BLOCK_COUNT=triton.next_power_of_2(block_count), **constants,
    )  # fmt: skip
    return tokens_R, logprobs_R


@triton.jit
def _load_logits(
    projected, seen, parameters, ids, VOCAB_SIZE: tl.constexpr, LOGIT_SCALE: tl.constexpr, SOFT_CAP: tl.constexpr
):
    """Return one row's logits over its temperature, without and with its repetition penalty."""
    logits = (
        tl.load(projected + ids, ids < (ALIGNMENT + VOCAB_SIZE - 1) // ALIGNMENT * ALIGNMENT, 0.0).to(tl.float32)
        * LOGIT_SCALE
    )
    if SOFT_CAP > 0:
        logits = (2 * tl.sigmoid(logits * (2 / SOFT_CAP)) - 1) * SOFT_CAP
    logits = tl.where(ids < VOCAB_SIZE, logits * (1 / tl.load(parameters + TEMPERATURE)), MIN_LOGIT)
    penalty, penalized = tl.load(parameters + PENALTY), logits
    if penalty != 1:
        is_seen = tl.load(seen + ids, ids < VOCAB_SIZE, 0) != 0
        penalized = tl.where(is_seen, logits * tl.where(logits < 0, penalty, 1 / penalty), logits)
    return logits, penalized


@triton.jit
def _sum_above(
    projected, seen, parameters, maximum, threshold, counts_tokens,
    VOCAB_SIZE: tl.constexpr, LOGIT_SCALE: tl.constexpr, SOFT_CAP: tl.constexpr, BLOCK: tl.constexpr,
):  # fmt: skip
    """Return the number or the total weight of the tokens whose weight, relative to `maximum`, reaches `threshold`."""
    totals = tl.zeros([BLOCK], tl.float32)
    for start in range(0, VOCAB_SIZE, BLOCK):
        ids = start + tl.arange(0, BLOCK)
        weights = tl.exp(_load_logits(projected, seen, parameters, ids, VOCAB_SIZE, LOGIT_SCALE, SOFT_CAP)[1] - maximum)
        totals += tl.where(weights >= threshold, tl.where(counts_tokens, 1.0, weights), 0.0)
    return tl.sum(totals)


@triton.jit
def _find_threshold(
    projected, projected_stride, seen, seen_stride, parameters, filters,
    VOCAB_SIZE: tl.constexpr, LOGIT_SCALE: tl.constexpr, SOFT_CAP: tl.constexpr, BLOCK: tl.constexpr,
):  # fmt: skip
    """Store a row's largest logit and the least relative weight that top-k, then top-p, then min-p keep."""
    row = tl.program_id(0).to(tl.int64)
    projected, seen = projected + row * projected_stride, seen + row * seen_stride
    parameters += row * PARAMETER_COUNT
    top_k, top_p, min_p = tl.load(parameters + TOP_K), tl.load(parameters + TOP_P), tl.load(parameters + MIN_P)
    maximum, threshold = 0.0, 0.0
    if (top_k > 0) | (top_p < 1) | (min_p > 0):
        maxima = tl.full([BLOCK], MIN_LOGIT, tl.float32)
        for start in range(0, VOCAB_SIZE, BLOCK):
            ids = start + tl.arange(0, BLOCK)
            maxima = tl.maximum(
                maxima, _load_logits(projected, seen, parameters, ids, VOCAB_SIZE, LOGIT_SCALE, SOFT_CAP)[1]
            )
        maximum = tl.max(maxima)
        threshold = tl.where(top_k == 1, 1.0, 0.0)
        for stage in tl.static_range(2):
            if (top_k > 1) if stage == 0 else (top_p < 1):
                target = top_k
                if stage == 1:
                    target = top_p * _sum_above(
                        projected, seen, parameters, maximum, threshold, False, VOCAB_SIZE, LOGIT_SCALE, SOFT_CAP, BLOCK
                    )
                # Bisection for the largest threshold whose tokens still reach the target. Ties stay in.
                low, high = threshold.to(tl.int32, bitcast=True), tl.full([], ONE_BITS + 1, tl.int32)
                while high - low > 1:
                    middle = low + (high - low) // 2
                    is_reached = target <= _sum_above(
                        projected, seen, parameters, maximum, middle.to(tl.float32, bitcast=True), stage == 0,
                        VOCAB_SIZE, LOGIT_SCALE, SOFT_CAP, BLOCK,
                    )  # fmt: skip
                    low, high = tl.where(is_reached, middle, low), tl.where(is_reached, high, middle)
                threshold = low.to(tl.float32, bitcast=True)
        threshold = tl.maximum(threshold, min_p)
    tl.store(filters + 2 * row, maximum)
    tl.store(filters + 2 * row + 1, threshold)


@triton.jit
def _apply_filters(penalized, filters):
    threshold = tl.load(filters + 1)
    if threshold > 0:
        penalized = tl.where(tl.exp(penalized - tl.load(filters)) >= threshold, penalized, MIN_LOGIT)
    return penalized


@triton.jit
def _logsumexp(logits):
    maximum = tl.max(logits)
    return maximum + tl.log(tl.sum(tl.exp(logits - maximum)))


@triton.jit
def _sum_blocks(
    projected, projected_stride, seen, seen_stride, parameters, filters, block_lse,
    VOCAB_SIZE: tl.constexpr, LOGIT_SCALE: tl.constexpr, SOFT_CAP: tl.constexpr, BLOCK: tl.constexpr,
):  # fmt: skip
    row, block, block_count = tl.program_id(0).to(tl.int64), tl.program_id(1), tl.num_programs(1)
    logits, penalized = _load_logits(
        projected + row * projected_stride, seen + row * seen_stride, parameters + row * PARAMETER_COUNT,
        block * BLOCK + tl.arange(0, BLOCK), VOCAB_SIZE, LOGIT_SCALE, SOFT_CAP,
    )  # fmt: skip
    tl.store(block_lse + 2 * row * block_count + block, _logsumexp(logits))
    tl.store(block_lse + (2 * row + 1) * block_count + block, _logsumexp(_apply_filters(penalized, filters + 2 * row)))


@triton.jit
def _search_quantile(logits, level):
    """Return the first index of positive weight at which the CDF reaches `level`, and the level within that index."""
    weights, indices = tl.exp(logits - tl.max(logits)), tl.arange(0, logits.shape[0])
    cumulative, target = tl.cumsum(weights, 0), level * tl.sum(weights)
    last_index = tl.max(tl.where(weights > 0, indices, 0))  # rounding can leave the CDF just below the target
    index = tl.min(tl.where((cumulative >= target) & (weights > 0), indices, last_index))
    weight = _select(weights, index)
    return index, tl.minimum(tl.maximum(1 - (_select(cumulative, index) - target) / weight, 1e-7), 1.0)


@triton.jit
def _select(values, index):
    return tl.sum(tl.where(tl.arange(0, values.shape[0]) == index, values, 0.0))


@triton.jit
def _select_token(
    projected, projected_stride, seen, seen_stride, parameters, filters, block_lse, uniforms, tokens, logprobs,
    VOCAB_SIZE: tl.constexpr, LOGIT_SCALE: tl.constexpr, SOFT_CAP: tl.constexpr, BLOCK: tl.constexpr,
    BLOCK_COUNT: tl.constexpr, PADDED_BLOCK_COUNT: tl.constexpr,
):  # fmt: skip
    """A NaN logit gives a valid token and a NaN log-prob, which the caller reports."""
    row, blocks = tl.program_id(0).to(tl.int64), tl.arange(0, PADDED_BLOCK_COUNT)
    seen, parameters = seen + row * seen_stride, parameters + row * PARAMETER_COUNT
    lse = _logsumexp(tl.load(block_lse + 2 * row * BLOCK_COUNT + blocks, blocks < BLOCK_COUNT, float("-inf")))
    filtered_lse = tl.load(block_lse + (2 * row + 1) * BLOCK_COUNT + blocks, blocks < BLOCK_COUNT, float("-inf"))
    block, level = _search_quantile(filtered_lse, tl.load(uniforms + row))
    logits, penalized = _load_logits(
        projected + row * projected_stride, seen, parameters, block * BLOCK + tl.arange(0, BLOCK),
        VOCAB_SIZE, LOGIT_SCALE, SOFT_CAP,
    )  # fmt: skip
    index, _ = _search_quantile(_apply_filters(penalized, filters + 2 * row), level)
    token = tl.minimum(block * BLOCK + index, VOCAB_SIZE - 1)
    tl.store(tokens + row, token)
    tl.store(logprobs + row, _select(logits, index) - lse)
    if tl.load(parameters + PENALTY) != 1:
        tl.store(seen + token, 1)
