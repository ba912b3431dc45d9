"""`lora.merge_lora` as one Triton kernel, which reads and writes each weight once."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from swift.kernels.lora import get_dropped_bits, get_rounding_noise

BLOCK_ROWS, BLOCK_COLUMNS, BLOCK_RANK = 64, 128, 16


def merge_lora(weight: Tensor, lora_a: Tensor, lora_b: Tensor, scaling: float) -> Tensor:
    weight, lora_a, lora_b = (matrix.contiguous() for matrix in (weight, lora_a, lora_b))
    merged, dropped_bits = torch.empty_like(weight), get_dropped_bits(weight.dtype)
    _merge[triton.cdiv(weight.shape[1], BLOCK_COLUMNS), triton.cdiv(len(weight), BLOCK_ROWS)](
        weight, lora_a, lora_b, *get_rounding_noise(weight.shape, dropped_bits, weight.device), merged, float(scaling),
        *weight.shape, len(lora_a), dropped_bits, BLOCK_ROWS, BLOCK_COLUMNS, BLOCK_RANK,
    )  # fmt: skip
    return merged


@triton.jit(do_not_specialize=["rank"])
def _merge(
    weight, lora_a, lora_b, row_noise, column_noise, merged, scaling, row_count, column_count, rank,
    DROPPED_BITS: tl.constexpr, BLOCK_ROWS: tl.constexpr, BLOCK_COLUMNS: tl.constexpr, BLOCK_RANK: tl.constexpr,
):  # fmt: skip
    rows = (tl.program_id(1).to(tl.int64) * BLOCK_ROWS + tl.arange(0, BLOCK_ROWS))[:, None]
    columns = (tl.program_id(0) * BLOCK_COLUMNS + tl.arange(0, BLOCK_COLUMNS))[None, :]
    is_row, is_column = rows < row_count, columns < column_count
    update = tl.zeros([BLOCK_ROWS, BLOCK_COLUMNS], tl.float32)
    for start in range(0, rank, BLOCK_RANK):
        ranks = start + tl.arange(0, BLOCK_RANK)
        b = tl.load(lora_b + rows * rank + ranks[None, :], is_row & (ranks[None, :] < rank), 0.0)
        a = tl.load(lora_a + ranks[:, None] * column_count + columns, (ranks[:, None] < rank) & is_column, 0.0)
        update += tl.dot(b, a, input_precision="ieee")
    exact = tl.load(weight + rows * column_count + columns, is_row & is_column).to(tl.float32) + scaling * update
    noise = tl.load(row_noise + rows, is_row) ^ tl.load(column_noise + columns, is_column)
    rounded = ((exact.to(tl.int32, bitcast=True) + noise) & ~DROPPED_BITS).to(tl.float32, bitcast=True)
    tl.store(merged + rows * column_count + columns, rounded, is_row & is_column)
