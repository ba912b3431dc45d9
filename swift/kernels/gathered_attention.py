"""Attention over a paged KV cache in plain PyTorch: the path of CPUs, and the baseline of `paged_attention`.

G: KV heads, R: rows, P: shared prefixes, L: cached tokens, D: head size, M: query heads for each KV head.
"""

import numpy as np
import torch
from torch import Tensor

from swift.kernels.attention import Attend, Terms, additive_mask, attention_weights, choose_kernel
from swift.kernels.kv_pool import KVPool, PagedBatch, SharedPrefix
from swift.rl_core.tree import Indices

NO_POSITION = np.iinfo(np.int64).max  # of padding, which therefore lies in every query's future


class GatheredAttention:
    """Copies the pages that a batch reads into contiguous tensors, which matrix products need."""

    def __init__(self, pool: KVPool, rounds_scores: bool) -> None:
        self._pool, self._rounds_scores = pool, rounds_scores

    def get_static_tensors(self) -> list[Tensor]:
        """Each burst has tensors of its own, so it cannot be captured."""
        return []

    def prepare_prefill(self, batch: PagedBatch) -> Attend:
        pool, query_counts, key_counts = self._pool, (batch.stops - batch.starts).tolist(), batch.stops.tolist()
        new_slots, all_slots = (
            torch.as_tensor(batch.get_slots(*batch.list_tokens(starts)), device=pool.device)
            for starts in (batch.starts, np.zeros_like(batch.starts))
        )

        def attend(query: Tensor, key: Tensor, value: Tensor, terms: Terms) -> Tensor:
            pool.write(terms.layer_index, new_slots, key, value)
            kernel, outputs = choose_kernel(terms, self._rounds_scores), []
            for queries, slots in zip(query.split(query_counts, 2), all_slots.split(key_counts), strict=True):
                keys, values = (_gather_heads(tensor, slots)[None] for tensor in pool.layers[terms.layer_index])
                outputs.append(kernel(queries, keys, values, _build_window_mask(queries, keys, terms.window), terms))
            return torch.cat([output.transpose(1, 2) for output in outputs], dim=1)

        return attend

    def prepare_decode(self, batch: PagedBatch, prefixes: list[SharedPrefix], padded_size: int) -> "_GatheredDecode":
        # Scores take the type of the keys.
        return _GatheredDecode(self._pool, batch, prefixes, self._pool.dtype if self._rounds_scores else torch.float32)


class _GatheredDecode:
    """Holds each shared prefix once, so that one product serves all of its rows, and each row's own tokens beyond it.

    Own tokens are padded on the left, so that every row's next token goes in the same column.
    """

    def __init__(self, pool: KVPool, batch: PagedBatch, prefixes: list[SharedPrefix], key_dtype: torch.dtype) -> None:
        self._pool, row_count = pool, len(batch.starts)
        # Rows sit in a grid for the shared product. Empty cells repeat row 0, and are never read back.
        grid_width = max((len(prefix.rows) for prefix in prefixes), default=0)
        row_of_cell = np.zeros(len(prefixes) * grid_width, dtype=np.int64)
        cell_of_row, shared_lengths = np.zeros((2, row_count), dtype=np.int64)
        for index, (rows, length) in enumerate(prefixes):
            cell_of_row[rows], shared_lengths[rows] = index * grid_width + np.arange(len(rows)), length
            row_of_cell[cell_of_row[rows]] = rows
        self._are_rows_cells = np.array_equal(row_of_cell, np.arange(row_count)) and bool(shared_lengths.all())
        self._row_of_cell, self._cell_of_row = self._upload(row_of_cell), self._upload(cell_of_row)
        self._shares_R11 = self._upload(shared_lengths > 0).to(pool.dtype)[:, None, None]  # the others have no cell

        rows_R1, columns_L = np.arange(row_count)[:, None], np.arange(shared_lengths.max())
        shared_positions_RL = np.where(columns_L < shared_lengths[:, None], columns_L, NO_POSITION)
        own_positions_RL = batch.stops[:, None] + np.arange(-(batch.stops - shared_lengths).max(), 0)
        own_positions_RL[own_positions_RL < shared_lengths[:, None]] = NO_POSITION
        self._key_positions_RL = self._upload(np.concatenate([shared_positions_RL, own_positions_RL], axis=1))
        self._shared_width, step_count = len(columns_L), int(batch.stops[0] - batch.starts[0])
        self._first_column = own_positions_RL.shape[1] - step_count
        self._column = self._first_column - 1
        self._new_slots_RS = self._upload(batch.get_slots(rows_R1, own_positions_RL[:, self._first_column :]))

        def get_cached_slots(rows: Indices, positions_XL: Indices) -> Tensor:
            is_cached = positions_XL < batch.starts[rows]
            return self._upload(batch.get_slots(rows, positions_XL * is_cached) * is_cached)  # padding reads NULL_PAGE

        first_rows_P1 = np.array([prefix.rows[0] for prefix in prefixes], dtype=np.int64)[:, None]
        own_slots_RL = get_cached_slots(rows_R1, own_positions_RL)
        shared_slots_PL = get_cached_slots(first_rows_P1, shared_positions_RL[first_rows_P1[:, 0]])
        self._own, self._shared = (
            {
                index: (_gather_heads(keys, slots).to(key_dtype), _gather_heads(values, slots))
                for index, (keys, values) in pool.layers.items()
            }
            for slots in (own_slots_RL, shared_slots_PL)
        )
        # Views are made once, because a step's time goes by its number of operations.
        self._operands = {
            index: [
                view for keys, values in (self._own[index], self._shared[index]) for view in _as_batches(keys, values)
            ]
            for index in pool.layers
        }

    def advance(self) -> None:
        self._column += 1
        self._masks_by_window: dict[int | None, Tensor] = {}

    def flush(self) -> None:
        slots_N = self._new_slots_RS[:, : self._column + 1 - self._first_column].flatten()
        for index, states in self._own.items():
            new_states = (tensor[:, :, self._first_column : self._column + 1].flatten(1, 2) for tensor in states)
            self._pool.write(index, slots_N, *(tensor[None].to(self._pool.dtype) for tensor in new_states))

    def __call__(self, query: Tensor, key: Tensor, value: Tensor, terms: Terms) -> Tensor:
        own_keys, own_values, shared_keys, shared_values = self._operands[terms.layer_index]
        for cached_GRLD, new_1GRD in zip(self._own[terms.layer_index], (key, value), strict=True):
            cached_GRLD[:, :, self._column] = new_1GRD
        _, kv_heads, row_count, size = key.shape
        query_GRMD = query.view(kv_heads, -1, row_count, size).transpose(1, 2).contiguous().to(own_keys.dtype)
        query_GRMD = query_GRMD * terms.scale
        scores, shared_width = _multiply_own(query_GRMD, own_keys), self._shared_width
        if shared_width:
            scores = torch.cat([self._multiply_shared(query_GRMD, shared_keys), scores], dim=-1)
        weights = attention_weights(scores, self._get_mask(terms.window, scores.dtype), terms).to(value.dtype)
        output_GRMD = _multiply_own(weights[..., shared_width:], own_values)
        if shared_width:
            output_GRMD.addcmul_(self._multiply_shared(weights[..., :shared_width], shared_values), self._shares_R11)
        return output_GRMD.transpose(0, 1).reshape(1, row_count, query.shape[1], -1)

    def _multiply_shared(self, rows_GRMX: Tensor, shared: Tensor) -> Tensor:
        kv_heads, _, queries, inner = rows_GRMX.shape
        grid = rows_GRMX if self._are_rows_cells else rows_GRMX.index_select(1, self._row_of_cell)
        product = torch.bmm(grid.reshape(len(shared), -1, inner), shared).view(kv_heads, -1, queries, shared.shape[2])
        return product if self._are_rows_cells else product.index_select(1, self._cell_of_row)

    def _get_mask(self, window: int | None, dtype: torch.dtype) -> Tensor:
        if window not in self._masks_by_window:
            positions_R1 = self._key_positions_RL[:, self._shared_width + self._column, None]
            is_visible_RL = _is_in_window(positions_R1, self._key_positions_RL, window)
            self._masks_by_window[window] = additive_mask(is_visible_RL, dtype)[:, None]
        return self._masks_by_window[window]

    def _upload(self, values: np.ndarray) -> Tensor:
        return torch.as_tensor(values, device=self._pool.device)


def _gather_heads(pool_SGD: Tensor, slots: Tensor) -> Tensor:
    """Return contiguous [G, *slots.shape, D]."""
    _, kv_heads, size = pool_SGD.shape
    indices = slots.flatten() * kv_heads + torch.arange(kv_heads, device=slots.device)[:, None]
    return pool_SGD.view(-1, size).index_select(0, indices.flatten()).view(kv_heads, *slots.shape, size)


def _as_batches(keys_GXLD: Tensor, values_GXLD: Tensor) -> tuple[Tensor, Tensor]:
    return keys_GXLD.flatten(0, 1).mT, values_GXLD.flatten(0, 1)


def _multiply_own(rows_GRMX: Tensor, own: Tensor) -> Tensor:
    return torch.bmm(rows_GRMX.flatten(0, 1), own).view(*rows_GRMX.shape[:3], -1)


def _is_in_window(query_positions: Tensor, key_positions: Tensor, window: int | None) -> Tensor:
    is_visible = key_positions <= query_positions
    return is_visible if window is None else is_visible & (key_positions > query_positions - window)


def _build_window_mask(query: Tensor, key: Tensor, window: int | None) -> Tensor | None:
    if window is None or key.shape[2] <= window:
        return None
    positions_L = torch.arange(key.shape[2], device=key.device)
    return additive_mask(_is_in_window(positions_L[-query.shape[2] :, None], positions_L, window), query.dtype)
