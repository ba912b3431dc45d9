"""The one module that back ends wrap: a model's backbone on a prefix tree, then its chunked head."""

import sys
from collections.abc import Callable, Mapping
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn.utils.rnn import pad_sequence

from swift.kernels.attention import Attend, AttentionShape
from swift.kernels.attention_ops import KernelAttention
from swift.kernels.onednn import prepacked
from swift.model.adapters import fuse_lora, language_model
from swift.model.attention import TreeAttention, run_backbone
from swift.model.compilation import RunLayer, select_layer_runner
from swift.model.experts import balancing_loss
from swift.model.fast_paths import FastPaths, import_kernels
from swift.model.head import Head, Statistic, Teacher, TopKTeacher
from swift.model.recurrent import TreeMix
from swift.model.vision import Vision, image_sizes, tree_positions
from swift.model.weights import Weights
from swift.rl_core.pictures import Pictures
from swift.rl_core.tree import Indices, PrefixTree

PicturesByKey = Mapping[int, Pictures]


class Scored(NamedTuple):
    values: Tensor  # these three are the head's TokenScores
    logprobs: Tensor
    statistics: Tensor
    router_loss: Tensor | None
    tokens_computed: int
    tokens_unshared: int  # with one unpadded row for each sequence


@dataclass
class Traits:
    """What `swift.model.probe` finds that a model allows."""

    head: Head
    uses_tree: bool = False
    is_recurrent: bool = False  # whether some layers on the tree carry a state from token to token
    rounds_scores: bool = False  # whether attention scores may have the model's type rather than fp32
    vision: Vision | None = None
    attention_shapes: dict[int, AttentionShape] = field(default_factory=dict)  # by layer index, if each has its own
    fast_paths: FastPaths = field(default_factory=FastPaths)


class Policy(nn.Module):
    """Scores tokens under a transformers or peft model. `swift.model.probe.build_policy` makes a checked one."""

    def __init__(self, model: nn.Module, vocab_size: int) -> None:
        super().__init__()
        self.model = model.eval()
        for module in model.modules():
            # In evaluation mode, bitsandbytes would repack 4-bit weights for a CPU kernel that passes no gradient back.
            if hasattr(module, "support_avx512bf16_for_cpu"):
                vars(module)["support_avx512bf16_for_cpu"] = False
        fuse_lora(model)
        self.dtype = language_model(model).get_input_embeddings().weight.dtype
        self.traits = Traits(Head(nn.Identity(), vocab_size))
        self.weights = Weights(model)  # a back end that shards the model puts its own here

    @property
    def head(self) -> Head:
        # Looked up each time, because loading an adapter can put another module in its place.
        projection = language_model(self.model).get_output_embeddings()
        return replace(self.traits.head, projection=projection, fast_paths=self.traits.fast_paths)

    @property
    def device(self) -> torch.device:
        return self.weights.device

    @property
    def uses_tree(self) -> bool:
        return self.traits.uses_tree

    def whole(self) -> "Policy":
        """One that runs with no collectives: this one, or a copy if this one is sharded."""
        if not self.weights.is_sharded:
            return self
        twin = Policy(self.weights.whole(self.weights.outline), self.head.vocab_size)
        twin.traits = self.traits
        return twin

    def prepacked(self) -> AbstractContextManager[None]:
        """A vision tower runs too seldom to earn a copy."""
        if self.device.type != "cpu" or self.weights.is_sharded or "compiled_layers" in self.traits.fast_paths:
            return nullcontext()
        return prepacked(nn.ModuleList([language_model(self.model).get_decoder(), self.head.projection]))

    def forward(self, method: Callable[..., Any] | None = None, **arguments: Any) -> Any:
        """Runs `score`, or another method. Sharded weights are gathered only within this call."""
        return (method or self.score)(**arguments)

    def score(
        self,
        targets: Tensor,
        temperature: float = 1.0,
        teacher: Teacher | TopKTeacher | None = None,
        statistic: Statistic | None = None,
        with_spare_ids: bool = False,
        with_router_loss: bool = False,
        **inputs: Any,
    ) -> Scored:
        """Scores each target token by the hidden state at its packed position in `read_at`."""
        hidden_ND, router_loss = self._run(**inputs, with_router_loss=with_router_loss)
        head = replace(self.head, vocab_size=sys.maxsize) if with_spare_ids else self.head
        lengths = list(map(len, inputs["tree"].paths))
        computed = len(inputs["tree"].token_ids) if self.uses_tree else len(lengths) * max(lengths)
        scores = head.score(hidden_ND, targets, temperature, teacher, statistic)
        return Scored(*scores, router_loss, computed, sum(lengths))

    def hidden_states(self, targets: Tensor | None = None, **inputs: Any) -> Tensor:
        """At `read_at`. It takes `targets` only so that it takes all that `score` does."""
        return self._run(**inputs)[0]

    def image_features(self, pictures: PicturesByKey | None, in_lockstep: bool = False) -> dict[int, Tensor]:
        vision, wanted = self.traits.vision, list((pictures or {}).values())
        return vision.features(language_model(self.model), wanted, self.device, in_lockstep) if vision else {}

    def attention(self, tree: PrefixTree) -> Attend:
        if "tree_attention" in self.traits.fast_paths:
            return KernelAttention(import_kernels("tree_attention").TritonTreeAttention(tree, self.device))
        return TreeAttention(tree, self.device, self.traits.rounds_scores)

    def get_positions(self, tree: PrefixTree, pictures: PicturesByKey) -> Tensor:
        """Return the tree's position ids on the host, with its tokens on the last axis."""
        if pictures:
            return tree_positions(language_model(self.model), tree, pictures)
        return torch.as_tensor(tree.positions[None])

    def tree_inputs(self, tree: PrefixTree, pictures: PicturesByKey, features: dict[int, Tensor]) -> dict[str, Any]:
        """The backbone's arguments for a packed tree."""
        inputs = self.token_inputs(tree.token_ids[None], pictures, features)
        inputs |= {"mix": TreeMix(tree, self.device)} if self.traits.is_recurrent else {}
        return inputs | {"position_ids": self.get_positions(tree, pictures).to(self.device)}

    def row_inputs(self, ids_BL: Indices, pictures: PicturesByKey, features: dict[int, Tensor]) -> dict[str, Any]:
        """Its arguments for padded rows, but for their mask."""
        return self.token_inputs(ids_BL, pictures, features) | image_sizes(ids_BL, pictures, self.device)

    def token_inputs(self, ids_BL: Indices, pictures: PicturesByKey, features: dict[int, Tensor]) -> dict[str, Any]:
        if not pictures:
            return {"input_ids": torch.as_tensor(ids_BL, device=self.device)}
        assert self.traits.vision
        return self.traits.vision.inputs(ids_BL, pictures, features)

    def _run(
        self,
        tree: PrefixTree,
        read_at: Tensor,
        pictures: PicturesByKey | None = None,
        others_have_pictures: bool = False,
        with_router_loss: bool = False,
        attend: Attend | None = None,
        run_layer: RunLayer | None = None,
    ) -> tuple[Tensor, Tensor | None]:
        model, pictures = language_model(self.model), pictures or {}
        features = self.image_features(pictures, in_lockstep=others_have_pictures)
        options: dict[str, Any] = {"output_router_logits": True} if with_router_loss else {}
        if self.uses_tree:
            attend = attend or self.attention(tree)
            if not with_router_loss:  # transformers collects the routers' logits with hooks that cannot be traced
                run_layer = run_layer or select_layer_runner(self.traits.fast_paths, "compiled_layers")
            output = run_backbone(
                model, attend, run_layer=run_layer, **self.tree_inputs(tree, pictures, features), **options
            )
            places = torch.arange(len(tree.token_ids), device=self.device)
        else:  # the tree's plain twin: each sequence as a row of the stock model
            rows_BL = pad_sequence(list(map(torch.as_tensor, tree.paths)), batch_first=True, padding_value=-1).numpy()
            inputs = self.row_inputs(np.where(rows_BL < 0, 0, tree.token_ids[rows_BL]), pictures, features)
            mask_BL = torch.as_tensor(rows_BL >= 0, device=self.device).long()
            output = model.base_model(**inputs, attention_mask=mask_BL, use_cache=False, **options)
            tokens, firsts = np.unique(rows_BL, return_index=True)
            places = torch.as_tensor(firsts[tokens >= 0], device=self.device)
        hidden_ND = output.last_hidden_state.flatten(0, 1).index_select(0, places[read_at])
        for unused in (own for key, own in features.items() if key not in pictures):
            hidden_ND = hidden_ND + 0 * unused.mean()  # so that the tower's backward runs here as it does elsewhere
        return hidden_ND, balancing_loss(model, output.router_logits, places) if with_router_loss else None
