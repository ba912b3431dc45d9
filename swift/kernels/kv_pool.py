"""The tensors of the paged KV cache, and the interface of the attention backends that read them."""

from collections.abc import Mapping
from functools import partial
from typing import NamedTuple, Protocol

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from swift.kernels.attention import Attend, AttentionShape
from swift.rl_core.tree import Indices

PAGE_SIZE = 16
NULL_PAGE = 0  # never allocated: padding reads and writes it


class PagedBatch(NamedTuple):
    """R sequences, each of which computes the tokens from `starts` to `stops` and attends to all before them."""

    page_table: NDArray[np.int32]  # [R, pages], padded with NULL_PAGE
    starts: Indices
    stops: Indices

    def get_slots(self, rows: Indices, positions: Indices) -> Indices:
        """Return the pool indices of the tokens at `positions` of `rows`. The arguments broadcast."""
        return self.page_table[rows, positions // PAGE_SIZE] * np.int64(PAGE_SIZE) + positions % PAGE_SIZE

    def list_tokens(self, starts: Indices) -> tuple[Indices, Indices]:
        """Return the row and the position of each token from `starts` to `stops`, row after row."""
        counts = self.stops - starts
        rows = np.repeat(np.arange(len(counts)), counts)
        return rows, np.arange(len(rows)) + (self.stops - counts.cumsum())[rows]


class SharedPrefix(NamedTuple):
    rows: list[int]
    length: int  # in tokens, all of which are in the same pages for these rows


class KVPool:
    """Each layer's keys and values as [slots, KV heads, head size]. Page p is `PAGE_SIZE` consecutive slots."""

    def __init__(self, shapes: Mapping[int, AttentionShape], dtype: torch.dtype, device: torch.device) -> None:
        self.shapes, self.dtype, self.device = shapes, dtype, device
        self.page_bytes = (
            PAGE_SIZE * dtype.itemsize * sum(s.kv_heads * (s.key_size + s.value_size) for s in shapes.values())
        )
        self.release()

    def release(self) -> None:
        self.page_count, zeros = 1, partial(torch.zeros, dtype=self.dtype, device=self.device)
        self.layers = {
            index: (
                zeros(PAGE_SIZE, shape.kv_heads, shape.key_size),
                zeros(PAGE_SIZE, shape.kv_heads, shape.value_size),
            )
            for index, shape in self.shapes.items()
        }

    def grow(self, page_count: int) -> None:
        def extend(old: Tensor) -> Tensor:
            new = old.new_empty(page_count * PAGE_SIZE, *old.shape[1:])
            new[: len(old)] = old
            return new

        for index, (keys, values) in self.layers.items():  # a layer at a time, so that the pool never exists twice
            self.layers[index] = extend(keys), extend(values)
        self.page_count = page_count

    def write(self, layer_index: int, slots_N: Tensor, key_1GND: Tensor, value_1GND: Tensor) -> None:
        for tensor, states in zip(self.layers[layer_index], (key_1GND, value_1GND), strict=True):
            tensor.index_copy_(0, slots_N, states[0].transpose(0, 1))

    def copy_pages(self, sources_and_targets: list[tuple[int, int]]) -> None:
        sources, targets = torch.tensor(sources_and_targets, device=self.device).T.contiguous()
        for pages in (tensor.view(self.page_count, -1) for tensors in self.layers.values() for tensor in tensors):
            pages.index_copy_(0, targets, pages.index_select(0, sources))


class DecodeAttention(Attend, Protocol):
    """Attention for one token of each row, packed as [1, heads, rows, head size]. It caches their keys and values."""

    def advance(self) -> None:
        """Move every row to its next token. Called before each step, including the first."""

    def flush(self) -> None:
        """Finish writing to the pool. Called after the last step."""


class PagedAttention(Protocol):
    def get_static_tensors(self) -> list[Tensor]:
        """Return the tensors whose addresses a captured decoding step depends on."""

    def prepare_prefill(self, batch: PagedBatch) -> Attend:
        """Return attention for the batch's new tokens, packed row after row. It caches their keys and values."""

    def prepare_decode(self, batch: PagedBatch, prefixes: list[SharedPrefix], padded_size: int) -> DecodeAttention: ...
