"""Attention over a paged KV cache in Triton. In decoding, a tile of rows reads its shared prefix once.

The kernels read the pool's addresses from a table on the device, so a CUDA graph stays valid when the pool grows or is
freed and allocated again. R: rows, H: query heads, G: KV heads, D: head size.
"""

from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
import triton
import triton.language as tl
from torch import Tensor

from swift.kernels import kv_pool
from swift.kernels.attention import Attend, Terms
from swift.kernels.kv_pool import KVPool, PagedBatch, SharedPrefix
from swift.kernels.online_softmax import (
    LOG2_E,
    MIN_SCORE,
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

PAGE_SIZE = tl.constexpr(kv_pool.PAGE_SIZE)
# By the largest head size that each serves. BLOCK_M counts the query heads of a tile's tokens.
PREFILL_CONFIGS = {64: BlockConfig(128, 64, 4, 3), 128: BlockConfig(128, 64, 8, 3), 256: BlockConfig(64, 32, 4, 2)}
DECODE_CONFIGS = {128: BlockConfig(64, 64, 4, 2), 256: BlockConfig(64, 32, 4, 2)}
MAX_SPLITS = 16
TARGET_PROGRAM_COUNT = 1024  # enough to fill an H100's 132 multiprocessors several times
# Fields of the metadata table, which has one row for each sequence and ends with that sequence's page table.
POSITION, SHARED_LENGTH, TILE_START, TILE_SIZE, TILE_ROW, PAGES = map(tl.constexpr, range(6))


class TritonPagedAttention:
    def __init__(self, pool: KVPool) -> None:
        self._pool = pool
        self._addresses = torch.zeros(max(pool.shapes) + 1, 2, dtype=torch.int64, device=pool.device)
        self._metadata = torch.zeros(0, 0, dtype=torch.int32, device=pool.device)

    def get_static_tensors(self) -> list[Tensor]:
        return [self._addresses, self._metadata]

    def prepare_prefill(self, batch: PagedBatch) -> Attend:
        pool, (rows, positions) = self._pool, batch.list_tokens(batch.starts)
        slots, page_table = (
            torch.as_tensor(x, device=pool.device) for x in (batch.get_slots(rows, positions), batch.page_table)
        )
        tiles_by_size: dict[int, Tensor] = {}

        def attend(query: Tensor, key: Tensor, value: Tensor, terms: Terms) -> Tensor:
            pool.write(terms.layer_index, slots, key, value)
            query_NHD, pools = _as_token_major(query), pool.layers[terms.layer_index]
            tile_size, options = _get_launch_options(query_NHD, *pools, terms, PREFILL_CONFIGS)
            if tile_size not in tiles_by_size:
                # The last tiles of a sequence have the most keys, so they start first.
                firsts = np.flatnonzero((positions - batch.starts[rows]) % tile_size == 0)[::-1]
                tiles = np.stack([firsts, rows[firsts], positions[firsts], batch.stops[rows[firsts]]], 1)
                tiles_by_size[tile_size] = torch.as_tensor(tiles.astype(np.int32), device=pool.device)
            output_NHD, tiles_T4 = query.new_empty(*query_NHD.shape[:2], value.shape[3]), tiles_by_size[tile_size]
            _attend_prefill[len(tiles_T4), key.shape[1]](
                query_NHD, *pools, terms.sinks, output_NHD, tiles_T4, page_table, page_table.stride(0),
                *query_NHD.stride()[:2], **options,
            )  # fmt: skip
            return output_NHD[None]

        return attend

    def prepare_decode(self, batch: PagedBatch, prefixes: list[SharedPrefix], padded_size: int) -> "_TritonDecode":
        pool, (row_count, page_count) = self._pool, batch.page_table.shape
        addresses = np.zeros(self._addresses.shape, dtype=np.int64)
        addresses[list(pool.layers)] = [[tensor.data_ptr() for tensor in pair] for pair in pool.layers.values()]
        self._addresses.copy_(torch.from_numpy(addresses))

        # A padding row decodes from position 0, in NULL_PAGE.
        metadata = np.zeros((padded_size, PAGES.value + page_count), dtype=np.int32)
        metadata[:row_count, POSITION.value], metadata[:row_count, PAGES.value :] = batch.starts, batch.page_table
        metadata[:, POSITION.value] -= 1
        tile_size = min(
            _get_tile_size(shape.heads // shape.kv_heads, select_block_config(*pool.layers[index], DECODE_CONFIGS))
            for index, shape in pool.shapes.items()
        )
        # The TILE_ROW column lists the tiles' rows end to end. A row that would be alone in a tile shares nothing.
        tiles = [(p.rows[i : i + tile_size], p.length) for p in prefixes for i in range(0, len(p.rows) - 1, tile_size)]
        start = 0
        for index, (rows, length) in enumerate(tiles):
            metadata[index, [TILE_START.value, TILE_SIZE.value]] = start, len(rows)
            metadata[start : start + len(rows), TILE_ROW.value], metadata[rows, SHARED_LENGTH.value] = rows, length
            start += len(rows)
        if any(needed > size for needed, size in zip(metadata.shape, self._metadata.shape, strict=True)):
            shape = np.maximum([triton.next_power_of_2(size) for size in metadata.shape], self._metadata.shape)
            self._metadata = self._metadata.new_zeros(np.maximum(shape, 512).tolist())
        self._metadata[:padded_size, : metadata.shape[1]] = torch.from_numpy(metadata)
        return _TritonDecode(self._addresses, self._metadata[:padded_size])


@dataclass
class _TritonDecode:
    addresses: Tensor
    metadata: Tensor

    def advance(self) -> None:
        self.metadata[:, POSITION.value].add_(1)

    def flush(self) -> None:
        """Each step has already written to the pool."""

    def __call__(self, query: Tensor, key: Tensor, value: Tensor, terms: Terms) -> Tensor:
        query_RHD, key_RGD, value_RGD = map(_as_token_major, (query, key, value))
        (row_count, heads, _), (_, kv_heads, value_size) = query_RHD.shape, value_RGD.shape
        split_count = max(1, min(TARGET_PROGRAM_COUNT // (row_count * kv_heads), MAX_SPLITS))
        # Own splits come first, then shared ones.
        partial_output = query.new_empty(row_count, heads, 2 * split_count, value_size, dtype=torch.float32)
        partial_lse = query.new_empty(row_count, heads, 2 * split_count, dtype=torch.float32)
        output_RHD, metadata = query.new_empty(row_count, heads, value_size), self.metadata
        shared = (
            self.addresses,
            terms.layer_index,
            metadata,
            metadata.stride(0),
            partial_output,
            partial_lse,
            split_count,
        )
        _, options = _get_launch_options(query_RHD, key_RGD, value_RGD, terms, DECODE_CONFIGS)
        own_block = max(triton.next_power_of_2(heads // kv_heads), 16)
        _attend_decode[split_count, kv_heads, row_count // 2 + row_count](
            query_RHD, *query_RHD.stride()[:2], *shared, row_count // 2, OWN_BLOCK_M=own_block, **options
        )
        _merge_and_cache[row_count, heads](
            query_RHD, key_RGD, value_RGD, terms.sinks, output_RHD,
            *query_RHD.stride()[:2], *key_RGD.stride()[:2], *value_RGD.stride()[:2], *shared,
            SPLIT_BLOCK=max(triton.next_power_of_2(2 * split_count), 8), num_warps=1,
            **get_attention_constants(query_RHD, value_RGD, terms),
        )  # fmt: skip
        return output_RHD[None]


def _as_token_major(states_1HND: Tensor) -> Tensor:
    states_NHD = states_1HND[0].transpose(0, 1)
    return states_NHD if states_NHD.stride(2) == 1 else states_NHD.contiguous()


def _get_tile_size(group_size: int, config: BlockConfig) -> int:
    return max(config.BLOCK_M // group_size, 2)


def _get_launch_options(
    query: Tensor, key: Tensor, value: Tensor, terms: Terms, configs: dict[int, BlockConfig]
) -> tuple[int, dict[str, Any]]:
    """Return the tokens in a tile, and the kernel's keyword arguments."""
    config, group_size = select_block_config(key, value, configs), query.shape[1] // key.shape[1]
    tile_size = _get_tile_size(group_size, config)
    config = config._replace(BLOCK_M=triton.next_power_of_2(tile_size * group_size))
    return tile_size, get_attention_constants(query, value, terms) | config._asdict()


@triton.jit
def _load_pools(addresses, layer_index, dtype: tl.constexpr):
    """The hint lets loads from the pools be vectorised. PyTorch aligns every allocation."""
    keys = tl.load(addresses + 2 * layer_index).to(tl.pointer_type(dtype))
    values = tl.load(addresses + 2 * layer_index + 1).to(tl.pointer_type(dtype))
    return tl.multiple_of(keys, 16), tl.multiple_of(values, 16)


@triton.jit
def _attend_pages(
    q, positions, heads, sinks, key_pool, value_pool, pages, kv_head, start, stop,
    KV_HEADS: tl.constexpr, KEY_SIZE: tl.constexpr, VALUE_SIZE: tl.constexpr, VALUE_BLOCK: tl.constexpr,
    SCALE: tl.constexpr, WINDOW: tl.constexpr, SOFT_CAP: tl.constexpr, BLOCK_N: tl.constexpr,
):  # fmt: skip
    """Attend from queries at `positions` to the keys from `start` to `stop` of one page table."""
    maximum, total, accumulator = initialize_softmax(sinks, heads, VALUE_BLOCK)
    for block_start in range(start, stop, BLOCK_N):
        keys = block_start + tl.arange(0, BLOCK_N)
        slots = tl.load(pages + keys // PAGE_SIZE, keys < stop, 0).to(tl.int64) * PAGE_SIZE + keys % PAGE_SIZE
        k = load_rows(key_pool, (slots * KV_HEADS + kv_head) * KEY_SIZE, keys < stop, KEY_SIZE, q.shape[1])
        v = load_rows(value_pool, (slots * KV_HEADS + kv_head) * VALUE_SIZE, keys < stop, VALUE_SIZE, VALUE_BLOCK)
        is_visible = keys[None, :] <= tl.minimum(positions, stop - 1)[:, None]
        if WINDOW:
            is_visible &= keys[None, :] > positions[:, None] - WINDOW
        scores = tl.where(is_visible, scale_scores(multiply(q, tl.trans(k)), SCALE, SOFT_CAP), float("-inf"))
        maximum, total, accumulator = update_softmax(maximum, total, accumulator, scores, v)
    return finalize_softmax(maximum, total, accumulator)


@triton.jit(do_not_specialize=["page_table_stride"])
def _attend_prefill(
    query, key_pool, value_pool, sinks, output, tiles, page_table, page_table_stride, token_stride, head_stride,
    HEADS: tl.constexpr, KV_HEADS: tl.constexpr, KEY_SIZE: tl.constexpr, VALUE_SIZE: tl.constexpr,
    KEY_BLOCK: tl.constexpr, VALUE_BLOCK: tl.constexpr, SCALE: tl.constexpr, WINDOW: tl.constexpr,
    SOFT_CAP: tl.constexpr, BLOCK_M: tl.constexpr, BLOCK_N: tl.constexpr,
):  # fmt: skip
    """A tile is consecutive tokens of one sequence: its first token, row, first position, and the row's length."""
    GROUP_SIZE: tl.constexpr = HEADS // KV_HEADS
    tile, kv_head, lanes = tiles + 4 * tl.program_id(0), tl.program_id(1), tl.arange(0, BLOCK_M)
    first_position = tl.load(tile + 2)
    stop = tl.minimum(first_position + BLOCK_M // GROUP_SIZE, tl.load(tile + 3))
    tokens, positions = (tl.load(tile) + lanes // GROUP_SIZE).to(tl.int64), first_position + lanes // GROUP_SIZE
    heads = kv_head * GROUP_SIZE + lanes % GROUP_SIZE
    q = load_rows(
        query, tokens * token_stride + heads.to(tl.int64) * head_stride, positions < stop, KEY_SIZE, KEY_BLOCK
    )
    start = tl.maximum(first_position - WINDOW + 1, 0) if WINDOW else 0
    result, _ = _attend_pages(
        q, positions, heads, sinks, key_pool, value_pool, page_table + tl.load(tile + 1) * page_table_stride, kv_head,
        start, stop, KV_HEADS, KEY_SIZE, VALUE_SIZE, VALUE_BLOCK, SCALE, WINDOW, SOFT_CAP, BLOCK_N,
    )  # fmt: skip
    store_rows(output, (tokens * HEADS + heads) * VALUE_SIZE, positions < stop, result, VALUE_SIZE)


@triton.jit
def _attend_split(
    query, row_stride, head_stride, key_pool, value_pool, metadata, metadata_stride, partial_output, partial_lse,
    split_count, rows, is_row, first_row, start, stop, split_offset,
    HEADS: tl.constexpr, KV_HEADS: tl.constexpr, KEY_SIZE: tl.constexpr, VALUE_SIZE: tl.constexpr,
    KEY_BLOCK: tl.constexpr, VALUE_BLOCK: tl.constexpr, SCALE: tl.constexpr, WINDOW: tl.constexpr,
    SOFT_CAP: tl.constexpr, BLOCK_N: tl.constexpr,
):  # fmt: skip
    """Store the partial results of `rows` over this program's share of the keys from `start` to `stop`."""
    GROUP_SIZE: tl.constexpr = HEADS // KV_HEADS
    split, kv_head = tl.program_id(0), tl.program_id(1)
    heads = kv_head * GROUP_SIZE + tl.arange(0, rows.shape[0]) % GROUP_SIZE
    q = load_rows(query, rows * row_stride + heads * head_stride, is_row, KEY_SIZE, KEY_BLOCK)
    positions = tl.load(metadata + rows * metadata_stride + POSITION, is_row, 2**30)
    if WINDOW:
        start = tl.minimum(tl.maximum(start, tl.min(positions) - WINDOW + 1), stop)
    split_length = tl.cdiv(tl.cdiv(stop - start, split_count), BLOCK_N) * BLOCK_N
    start += split * split_length
    result, lse = _attend_pages(
        q, positions, heads, None, key_pool, value_pool, metadata + first_row * metadata_stride + PAGES, kv_head,
        start, tl.minimum(start + split_length, stop),
        KV_HEADS, KEY_SIZE, VALUE_SIZE, VALUE_BLOCK, SCALE, WINDOW, SOFT_CAP, BLOCK_N,
    )  # fmt: skip
    partials = (rows * HEADS + heads) * 2 * split_count + split_offset + split
    tl.store(partial_lse + partials, lse, is_row)
    store_rows(partial_output, partials * VALUE_SIZE, is_row, result, VALUE_SIZE)


@triton.jit(do_not_specialize=["layer_index", "split_count", "tile_count"])
def _attend_decode(
    query, row_stride, head_stride, addresses, layer_index, metadata, metadata_stride, partial_output, partial_lse,
    split_count, tile_count,
    HEADS: tl.constexpr, KV_HEADS: tl.constexpr, KEY_SIZE: tl.constexpr, VALUE_SIZE: tl.constexpr,
    KEY_BLOCK: tl.constexpr, VALUE_BLOCK: tl.constexpr, SCALE: tl.constexpr, WINDOW: tl.constexpr,
    SOFT_CAP: tl.constexpr, BLOCK_M: tl.constexpr, OWN_BLOCK_M: tl.constexpr, BLOCK_N: tl.constexpr,
):  # fmt: skip
    """The first `tile_count` programs attend to shared prefixes, and the others to each row's own cached tokens."""
    GROUP_SIZE: tl.constexpr = HEADS // KV_HEADS
    index = tl.program_id(2)
    key_pool, value_pool = _load_pools(addresses, layer_index, query.dtype.element_ty)
    if index < tile_count:
        tile_size = tl.load(metadata + index * metadata_stride + TILE_SIZE)
        if tile_size > 0:
            tile_rows = metadata + tl.load(metadata + index * metadata_stride + TILE_START) * metadata_stride + TILE_ROW
            members, first_row = tl.arange(0, BLOCK_M) // GROUP_SIZE, tl.load(tile_rows)
            _attend_split(
                query, row_stride, head_stride, key_pool, value_pool, metadata, metadata_stride, partial_output,
                partial_lse, split_count, tl.load(tile_rows + members * metadata_stride, members < tile_size, 0),
                members < tile_size, first_row, 0, tl.load(metadata + first_row * metadata_stride + SHARED_LENGTH),
                split_count, HEADS, KV_HEADS, KEY_SIZE, VALUE_SIZE, KEY_BLOCK, VALUE_BLOCK, SCALE, WINDOW, SOFT_CAP,
                BLOCK_N,
            )  # fmt: skip
    else:
        row = index - tile_count
        _attend_split(
            query, row_stride, head_stride, key_pool, value_pool, metadata, metadata_stride, partial_output,
            partial_lse, split_count, row + tl.zeros([OWN_BLOCK_M], tl.int32), tl.arange(0, OWN_BLOCK_M) < GROUP_SIZE,
            row, tl.load(metadata + row * metadata_stride + SHARED_LENGTH),
            tl.load(metadata + row * metadata_stride + POSITION), 0,
            HEADS, KV_HEADS, KEY_SIZE, VALUE_SIZE, KEY_BLOCK, VALUE_BLOCK, SCALE, WINDOW, SOFT_CAP, BLOCK_N,
        )  # fmt: skip


@triton.jit(do_not_specialize=["layer_index", "split_count"])
def _merge_and_cache(
    query, key, value, sinks, output, query_row_stride, query_head_stride, key_row_stride, key_head_stride,
    value_row_stride, value_head_stride, addresses, layer_index, metadata, metadata_stride, partial_output, partial_lse,
    split_count,
    HEADS: tl.constexpr, KV_HEADS: tl.constexpr, KEY_SIZE: tl.constexpr, VALUE_SIZE: tl.constexpr,
    KEY_BLOCK: tl.constexpr, VALUE_BLOCK: tl.constexpr, SCALE: tl.constexpr, WINDOW: tl.constexpr,
    SOFT_CAP: tl.constexpr, SPLIT_BLOCK: tl.constexpr,
):  # fmt: skip
    """Merge the partial results with the sink and the current token, and write that token's key and value."""
    GROUP_SIZE: tl.constexpr = HEADS // KV_HEADS
    row, head = tl.program_id(0), tl.program_id(1)
    kv_head, key_columns, value_columns = head // GROUP_SIZE, tl.arange(0, KEY_BLOCK), tl.arange(0, VALUE_BLOCK)
    is_key, is_value, fields = key_columns < KEY_SIZE, value_columns < VALUE_SIZE, metadata + row * metadata_stride
    q = tl.load(query + row * query_row_stride + head * query_head_stride + key_columns, is_key, 0.0)
    k = tl.load(key + row * key_row_stride + kv_head * key_head_stride + key_columns, is_key, 0.0)
    v = tl.load(value + row * value_row_stride + kv_head * value_head_stride + value_columns, is_value, 0.0)

    splits = tl.arange(0, SPLIT_BLOCK)
    is_split = splits < tl.where(tl.load(fields + SHARED_LENGTH) > 0, 2 * split_count, split_count)
    partials = (row * HEADS + head) * 2 * split_count + splits
    lse = tl.load(partial_lse + partials, is_split, MIN_SCORE)
    parts = load_rows(partial_output, partials * VALUE_SIZE, is_split, VALUE_SIZE, VALUE_BLOCK)
    own_score = scale_scores(tl.sum(q.to(tl.float32) * k.to(tl.float32)), SCALE, SOFT_CAP)
    sink_score = MIN_SCORE if sinks is None else tl.load(sinks + head).to(tl.float32) * LOG2_E
    maximum = tl.maximum(tl.maximum(tl.max(lse), own_score), sink_score)
    weights, own_weight = tl.exp2(lse - maximum), tl.exp2(own_score - maximum)
    total = tl.sum(weights) + own_weight + tl.exp2(sink_score - maximum)
    merged = (tl.sum(parts * weights[:, None], 0) + own_weight * v.to(tl.float32)) / total
    tl.store(output + (row * HEADS + head) * VALUE_SIZE + value_columns, merged, is_value)

    if head % GROUP_SIZE == 0:
        key_pool, value_pool = _load_pools(addresses, layer_index, query.dtype.element_ty)
        position = tl.load(fields + POSITION)
        slot = tl.load(fields + PAGES + position // PAGE_SIZE).to(tl.int64) * PAGE_SIZE + position % PAGE_SIZE
        tl.store(key_pool + (slot * KV_HEADS + kv_head) * KEY_SIZE + key_columns, k, is_key)
        tl.store(value_pool + (slot * KV_HEADS + kv_head) * VALUE_SIZE + value_columns, v, is_value)
