"""Recurrent and convolutional layers on a prefix tree: a shared stem is run once, and hands its state to each tail.

N: packed tokens, R: rows, L: a row's tokens, D: hidden size, C: channels.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from functools import cache
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from swift.rl_core.packing import pack_rows
from swift.rl_core.tree import Indices, PrefixTree

# These keep all that they remember in the cache, and their kernels pass a gradient to the state that they start from.
_MIXERS = ("GatedDeltaNet", "ShortConv")
_FEWEST_TOKENS = 2  # a single one would be taken for decoding, whose kernels have no gradient
_PADDING_ALLOWED = 1.25


@dataclass
class State:
    """What one layer remembers of each row. It answers the layer as transformers' cache would.

    That one overwrites its tensors, which backward still needs.
    """

    tensors: dict[tuple[str, int], Tensor] = field(default_factory=dict)

    @classmethod
    def joined(cls, states: Sequence["State"]) -> "State":
        return cls({name: torch.cat([state.tensors[name] for state in states]) for name in states[0].tensors})

    def rows(self, rows: list[int]) -> "State":
        return State({name: tensor[rows] for name, tensor in self.tensors.items()})

    def get_conv_state(self, layer: int, state_idx: int = 0) -> Tensor | None:
        return self.tensors.get(("conv", state_idx))

    def update_conv_state(self, new_RCL: Tensor, layer: int, conv_kernel_size: int, state_idx: int = 0) -> Tensor:
        if (past := self.get_conv_state(layer, state_idx)) is None:
            past = new_RCL.new_zeros(*new_RCL.shape[:2], conv_kernel_size)
        whole_RCL = torch.cat([past, new_RCL], dim=-1)
        self.tensors["conv", state_idx] = whole_RCL[..., -conv_kernel_size:].clone()
        return whole_RCL

    def get_recurrent_state(self, layer: int, state_idx: int = 0) -> Tensor | None:
        return self.tensors.get(("recurrent", state_idx))

    def update_recurrent_state(self, state: Tensor, layer: int, state_idx: int = 0) -> None:
        self.tensors["recurrent", state_idx] = state

    def _no_history(self, *arguments: int) -> int:
        """Nothing is ever rolled back."""
        return 0

    increase_count = is_recording_past = get_recurrent_states_to_keep = _no_history


Run = Callable[[Tensor, State], Tensor]  # a layer on [R, L, D], which moves the state on
Mix = Callable[[Run, Tensor, int], Tensor]  # how to run a layer on its input, given the layer's number


def is_mixer(module: nn.Module) -> bool:
    return type(module).__name__.endswith(_MIXERS)


def take_over_mixers(decoder: nn.Module) -> int:
    """Has these layers follow the model's argument `mix`, where there is one. Returns how many there are."""
    mixers = list(filter(is_mixer, decoder.modules()))
    for mixer in mixers:
        mixer.__class__ = _following(vars(type(mixer)).get("stock", type(mixer)))
    return len(mixers)


@cache
def _following(stock: Any) -> type[nn.Module]:
    def forward(self: Any, hidden_states: Tensor, *args: Any, mix: Mix | None = None, **kwargs: Any) -> Tensor:
        if mix is None:
            return stock.forward(self, hidden_states, *args, **kwargs)

        def run(rows_RLD: Tensor, state: State) -> Tensor:
            output_RLD = stock.forward(self, rows_RLD, cache=state)
            if not state.tensors:  # older versions of transformers have another name for it
                raise TypeError(f"{stock.__name__} takes no `cache`")
            return output_RLD

        return mix(run, hidden_states, self.layer_idx)

    return type(stock.__name__, (stock,), {"forward": forward, "stock": stock})


class TreeMix:
    """Runs each stem on its own, and then its tails as padded rows."""

    def __init__(self, tree: PrefixTree, device: torch.device) -> None:
        self._families: list[tuple[bool, list[tuple[int, int]]]] = []  # whether it has a stem, and each call's shape
        read: list[Indices] = []
        for stem, tails in tree.stems_and_tails(_FEWEST_TOKENS):
            budget = int(_PADDING_ALLOWED * sum(map(len, tails)))
            batches = [[stem]] * bool(len(stem)) + [[tails[i] for i in own] for own in pack_rows(tails, budget)]
            shapes = [(len(rows), max(_FEWEST_TOKENS, *map(len, rows))) for rows in batches]
            self._families.append((bool(len(stem)), shapes))
            for rows, (_, width) in zip(batches, shapes, strict=True):
                read += [np.pad(row, (0, width - len(row)), constant_values=-1) for row in rows]
        tokens, firsts = np.unique(padded := np.concatenate(read), return_index=True)
        self._inputs = torch.as_tensor(padded.clip(min=0), device=device)
        self._outputs = torch.as_tensor(firsts[tokens >= 0], device=device)

    def __call__(self, run: Run, hidden_1ND: Tensor, layer: int) -> Tensor:
        sizes = [rows * width for _, shapes in self._families for rows, width in shapes]
        pieces, outputs = iter(hidden_1ND.index_select(1, self._inputs).split(sizes, dim=1)), []
        for has_stem, shapes in self._families:
            stem = State()
            for number, (rows, width) in enumerate(shapes):
                state = stem if has_stem and number == 0 else stem.rows([0] * rows)
                outputs.append(run(next(pieces).view(rows, width, -1), state).flatten(0, 1))
        return torch.cat(outputs).index_select(0, self._outputs)[None]


class PromptMix:
    """Runs sequences that are packed end to end, and keeps each layer's state after each of them."""

    def __init__(self, lengths: list[int]) -> None:
        self._lengths = lengths
        self.states: dict[int, State] = {}

    def __call__(self, run: Run, hidden_1ND: Tensor, layer: int) -> Tensor:
        states = [State() for _ in self._lengths]
        outputs = list(map(run, hidden_1ND.split(self._lengths, dim=1), states))
        self.states[layer] = State.joined(states)
        return torch.cat(outputs, dim=1)
