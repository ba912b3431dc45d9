"""A vision-language model's tower, run once for each distinct set of images, and its features put in their places.

B: rows, L: their length, N: image tokens, D: hidden size, S: sets of features (some families feed several layers).
"""

from collections.abc import Mapping, Sequence
from contextlib import nullcontext
from typing import Any
from weakref import WeakKeyDictionary

import numpy as np
import torch
import torch.nn.functional as F
from peft.tuners.tuners_utils import BaseTunerLayer
from torch import Tensor
from transformers import PreTrainedModel

from swift.rl_core.pictures import Pictures, unkeyed
from swift.rl_core.tree import Indices, PrefixTree

LLM, VIT, ALIGNER = "llm", "vit", "aligner"


def parts_by_module(model: PreTrainedModel) -> dict[str, str]:
    """Which part each module belongs to, by the module's name. A text model is all LLM."""
    if not hasattr(model.config, "vision_config"):
        return {name: LLM for name, _ in model.named_modules()}
    language = {*model.get_decoder().modules(), *model.get_output_embeddings().modules()}
    tower = set(model.get_encoder("image").modules())
    # Some families keep the layers that merge patches into tokens inside the tower.
    return {
        name: LLM if module in language else VIT if module in tower and "merger" not in name else ALIGNER
        for name, module in model.named_modules()
    }


class Vision:
    def __init__(self, model: PreTrainedModel, spare: Pictures, is_sharded: bool) -> None:
        """The tower runs on `spare` where other processes' collectives need it to run."""
        modules = [model.get_submodule(name) for name, part in parts_by_module(model).items() if part != LLM]
        self._is_fixed = not any(
            isinstance(module, BaseTunerLayer) or any(w.requires_grad for w in module.parameters(recurse=False))
            for module in modules
        )
        self._spare, self._has_collectives = spare, is_sharded or not self._is_fixed
        self._kept: WeakKeyDictionary[Pictures, Tensor] = WeakKeyDictionary()  # for as long as their samples live

    def features(
        self, model: PreTrainedModel, wanted: Sequence[Pictures], device: torch.device, in_lockstep: bool = False
    ) -> dict[int, Tensor]:
        """[S, N, D] by key. The tower is called once at most, and in lockstep exactly once."""
        missing = [one for one in wanted if one not in self._kept]
        if not missing and in_lockstep and self._has_collectives:
            missing = [self._spare]
        fresh = dict(zip(missing, self._run_tower(model, missing, device), strict=True)) if missing else {}
        if self._is_fixed:
            self._kept.update(fresh)
        return {one.key: fresh[one] if one in fresh else self._kept[one] for one in (*wanted, *missing)}

    def inputs(self, ids_BL: Indices, pictures: Mapping[int, Pictures], features: dict[int, Tensor]) -> dict[str, Any]:
        """The model's arguments for rows of keyed ids."""
        lengths = {key: own.shape[1] for key, own in features.items()}
        starts = dict(zip(lengths, np.cumsum([0, *lengths.values()]), strict=False))
        keys, places = unkeyed(ids_BL[ids_BL < 0])
        all_SND = torch.cat(list(features.values()), dim=1)
        index = torch.as_tensor(places + np.array([starts[key] for key in keys.tolist()]), device=all_SND.device)
        last, *deeper = all_SND.index_select(1, index)
        encoded = self._output_class(pooler_output=self._in_form["pooler_output"](last))
        if deeper:
            encoded["deepstack_features"] = list(map(self._in_form["deepstack_features"], deeper))
        return token_inputs(ids_BL, pictures, all_SND.device) | {"mm_encoder_outputs": {"image": encoded}}

    def _run_tower(self, model: PreTrainedModel, pictures: list[Pictures], device: torch.device) -> Sequence[Tensor]:
        with torch.no_grad() if self._is_fixed else nullcontext():
            inputs = joined([one.read(one.files) for one in pictures], device)
            output = model.base_model.get_image_features(**inputs, return_dict=True)
        sets = [output.pooler_output, *(output.get("deepstack_features") or ())]
        self._output_class = type(output)
        self._in_form = dict(zip(("pooler_output", "deepstack_features"), map(_form_of, sets), strict=False))
        flat = [torch.cat([piece.reshape(-1, piece.shape[-1]) for piece in own]) for own in sets]
        return torch.stack(flat).split([one.token_count for one in pictures], dim=1)


def token_inputs(ids_BL: Indices, pictures: Mapping[int, Pictures], device: torch.device) -> dict[str, Tensor]:
    """The true ids, and whatever else the processor gives for each token."""
    ids_BL = np.where(ids_BL < 0, next(iter(pictures.values())).token_id, ids_BL)
    inputs = {"input_ids": ids_BL}
    for name, values in (item for one in pictures.values() for item in one.token_types.items()):
        types = inputs.setdefault(name, np.zeros_like(ids_BL))
        for token, value in values.items():
            types[ids_BL == token] = value
    return {name: torch.as_tensor(values, device=device) for name, values in inputs.items()}


def image_sizes(ids_BL: Indices, pictures: Mapping[int, Pictures], device: torch.device) -> dict[str, Tensor]:
    """Of each row's images, from which a model works out positions."""
    firsts = ids_BL[range(len(ids_BL)), (ids_BL < 0).argmax(1)]
    return joined([pictures[key].sizes for key in unkeyed(firsts[firsts < 0])[0].tolist()], device)


def tree_positions(model: PreTrainedModel, tree: PrefixTree, pictures: Mapping[int, Pictures]) -> Tensor:
    """[1, tokens] or, for families in which an image's tokens have a time, a height and a width, [3, 1, tokens]."""
    positions, cpu = torch.as_tensor(tree.positions)[None], torch.device("cpu")
    if not hasattr(model.base_model, "get_rope_index"):
        return positions
    positions = positions.repeat(3, 1, 1)
    for path in tree.paths:
        if ((ids_BL := tree.token_ids[None, path]) < 0).any():
            inputs = token_inputs(ids_BL, pictures, cpu) | image_sizes(ids_BL, pictures, cpu)
            positions[..., path] = model.base_model.get_rope_index(**inputs)[0]
    return positions


def joined(inputs: Sequence[Mapping[str, Tensor]], device: torch.device) -> dict[str, Tensor]:
    """Several prompts' inputs as one batch, padded with zeros as processors pad them."""

    def join(tensors: list[Tensor]) -> Tensor:
        shapes = np.array([tensor.shape[1:] for tensor in tensors], dtype=int)
        pads = [[n for size in missing[::-1].tolist() for n in (0, size)] for missing in shapes.max(0) - shapes]
        return torch.cat(list(map(F.pad, tensors, pads))).to(device)

    return {name: join([one[name] for one in inputs]) for name in (inputs[0] if inputs else ())}


def _form_of(features: Any) -> Any:
    """Turns [N, D] into the form that the model's own features have: a list by image, a batch, or flat."""
    if not isinstance(features, Tensor):
        return lambda flat: [flat]
    return (lambda flat: flat[None]) if features.ndim == 3 else (lambda flat: flat)
