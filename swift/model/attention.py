"""Attention over a prefix tree, plugged into stock transformers layers.

N: packed tokens, H: heads, D: head size, Q and K: a block's queries and keys.
"""

import sys
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from transformers import AttentionInterface, AttentionMaskInterface, PreTrainedModel

from swift.kernels.attention import Attend, Terms, additive_mask, choose_kernel
from swift.rl_core.tree import PrefixTree, Segment

# By the stock attention that serves the model's ordinary calls, such as model.generate in a callback.
TREE_ATTENTION = {stock: f"swift_tree_{stock}" for stock in ("sdpa", "eager")}
# Neighbouring segments share a call up to this many tokens: fewer calls, for a little work that is masked away.
BLOCK_TOKENS = {"cpu": 128, "cuda": 1024}


class UnsupportedAttentionError(Exception):
    """The model's attention has a term that the tree's lacks."""


def run_backbone(model: PreTrainedModel, attend: Attend, input_ids: Tensor, **inputs: Any) -> Any:
    """The output of the model without its head, with `attend` as every layer's attention.

    `attend` travels as an argument, so that a checkpointed layer has it again when it is recomputed. So do
    `mix` and `run_layer`, which are left out if they are None.
    """
    # transformers passes a 4D mask through untouched, which keeps it from building an N x N one.
    no_mask = input_ids.new_ones((1, 1, 1, 1), dtype=torch.bool)
    inputs = {name: value for name, value in inputs.items() if value is not None}
    return model.base_model(input_ids=input_ids, attention_mask=no_mask, use_cache=False, attend=attend, **inputs)


def _dispatch(
    stock: str, module: nn.Module, query: Tensor, key: Tensor, value: Tensor, attention_mask: Any, **options: Any
) -> tuple[Tensor, None]:
    if (attend := options.pop("attend", None)) is None:
        eager = getattr(sys.modules[type(module).__module__], "eager_attention_forward", None)
        return AttentionInterface().get(stock, eager)(module, query, key, value, attention_mask, **options)
    if options.get("position_bias") is not None:
        raise UnsupportedAttentionError("position_bias")
    scale = options.get("scaling") or query.shape[-1] ** -0.5
    # A compiled layer has its index in `attend`. Reading the attribute would compile each layer separately.
    layer_index = 0 if torch.compiler.is_compiling() else getattr(module, "layer_idx", 0)
    terms = Terms(scale, options.get("sliding_window"), options.get("softcap"), options.get("s_aux"), layer_index)
    return attend(query, key, value, terms), None


for _stock, _name in TREE_ATTENTION.items():
    AttentionInterface.register(_name, partial(_dispatch, _stock))
    AttentionMaskInterface.register(_name, AttentionMaskInterface()[_stock])


@dataclass
class _Block:
    """Consecutive segments. Any ancestor of theirs that lies before them is an ancestor of the first."""

    first: Segment
    stop: int

    @property
    def size(self) -> int:
        return self.stop - self.first.start

    @property
    def keys(self) -> np.ndarray:
        return np.concatenate([self.first.ancestors, np.arange(self.first.start, self.stop)])

    @property
    def is_one_segment(self) -> bool:
        return self.stop == self.first.stop


class TreeAttention:
    """Lets each token see its ancestors and itself, a block at a time, so that the cost follows the tree."""

    def __init__(self, tree: PrefixTree, device: torch.device, rounds_scores: bool = False) -> None:
        self._rounds_scores = rounds_scores
        self._blocks: list[_Block] = []
        for segment in tree.segments:
            if self._blocks and segment.stop - self._blocks[-1].first.start <= BLOCK_TOKENS[device.type]:
                self._blocks[-1].stop = segment.stop
            else:
                self._blocks.append(_Block(segment, segment.stop))
        keys = [block.keys for block in self._blocks]
        self._query_counts = [block.size for block in self._blocks]
        self._key_counts = [len(block_keys) for block_keys in keys]
        self._keys = torch.as_tensor(np.concatenate(keys), device=device)
        self._positions = torch.as_tensor(tree.positions, device=device)
        self._subtree_ends = torch.as_tensor(tree.subtree_ends, device=device)
        self.masks_by_window: dict[int | None, list[Tensor | None]] = {}  # built once for all layers

    def __call__(self, query: Tensor, key: Tensor, value: Tensor, terms: Terms) -> Tensor:
        window, kernel = terms.window, choose_kernel(terms, self._rounds_scores)
        if window not in self.masks_by_window:
            blocks = zip(self._blocks, self._keys.split(self._key_counts), strict=True)
            self.masks_by_window[window] = [self._mask(block, keys, window, query.dtype) for block, keys in blocks]
        queries, keys, values = query.split(self._query_counts, dim=2), self._gather(key), self._gather(value)
        outputs = [
            kernel(*block, terms) for block in zip(queries, keys, values, self.masks_by_window[window], strict=True)
        ]
        return torch.cat([output.transpose(1, 2) for output in outputs], dim=1)

    def _gather(self, states: Tensor) -> tuple[Tensor, ...]:
        return states.squeeze(0).index_select(1, self._keys)[None].split(self._key_counts, dim=2)

    def _mask(self, block: _Block, keys_K: Tensor, window: int | None, dtype: torch.dtype) -> Tensor | None:
        if block.is_one_segment and (window is None or len(keys_K) <= window):
            return None
        queries_Q1 = keys_K[-block.size :, None]
        visible_QK = (keys_K <= queries_Q1) & (queries_Q1 < self._subtree_ends[keys_K])
        if window is not None:
            visible_QK &= self._positions[queries_Q1] - window < self._positions[keys_K]
        return additive_mask(visible_QK, dtype)
