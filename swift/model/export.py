"""A model's weights for an engine that has never heard of peft. The model is never changed."""

import json
import zlib
from collections.abc import Callable, Iterable, Iterator
from copy import deepcopy
from dataclasses import dataclass
from functools import partial
from itertools import groupby
from typing import Any

import torch
from peft.tuners import lora
from peft.tuners.tuners_utils import BaseTunerLayer
from peft.utils import ModulesToSaveWrapper
from peft.utils.integrations import dequantize_module_weight
from peft.utils.other import AuxiliaryTrainingWrapper, TrainableTokensWrapper
from torch import Tensor, nn
from transformers import PreTrainedModel
from transformers.core_model_loading import revert_weight_conversion

from swift.model.adapters import is_plain_linear, language_model, merged_weights
from swift.model.vision import LLM, parts_by_module
from swift.model.weights import Weights


@dataclass
class WeightStream:
    """Made again each time that it is read, so that no whole copy is ever held."""

    read: Callable[[], Iterator[tuple[str, Tensor]]]

    def __iter__(self) -> Iterator[tuple[str, Tensor]]:
        return self.read()


def exported_weights(weights: Weights, max_lora_rank: int) -> WeightStream:
    """The adapter, if the engine takes that and that is enough, or else a plain model's weights."""
    rank = adapter_rank(language_model(weights.outline))
    return WeightStream(partial(adapter_weights if rank and rank <= max_lora_rank else whole_weights, weights))


def whole_weights(weights: Weights) -> Iterator[tuple[str, Tensor]]:
    """As the plain model's state dict would have them with the adapter merged. A tied head is not sent twice."""
    model = language_model(weights.outline)
    embedding, head = model.get_input_embeddings(), model.get_output_embeddings()
    is_tied = not has_adapted_end(model) and head.weight is embedding.weight
    return _plain_weights(weights, model, "", embedding.weight.dtype, skipped=head if is_tied else None)


def has_adapted_end(model: PreTrainedModel) -> bool:
    """Whether an adapter sits on the embedding or the output layer."""
    ends = (model.get_input_embeddings(), model.get_output_embeddings())
    return any(isinstance(end, BaseTunerLayer | AuxiliaryTrainingWrapper) for end in ends)


def adapter_rank(model: PreTrainedModel) -> int | None:
    """Its highest rank, if the adapter's matrices say all that the model has beyond its checkpoint."""
    layers = [module for module in model.modules() if isinstance(module, BaseTunerLayer | ModulesToSaveWrapper)]
    is_enough = all(is_plain_linear(layer) and layer is not model.get_output_embeddings() for layer in layers)
    is_enough &= all("lora_" in name for name, weight in model.named_parameters() if weight.requires_grad)
    parts = parts_by_module(model)  # vLLM passes over an adapter's matrices for a vision tower
    is_enough &= all(parts[path] == LLM for path, _, _ in _lora_layers(model))
    return max((layer.r[name] for _, layer, name in _lora_layers(model)), default=None) if is_enough else None


def adapter_weights(weights: Weights) -> Iterator[tuple[str, Tensor]]:
    """B carries the scale, so the receiver needs none of the adapter's settings."""
    for path, layer, name in _lora_layers(language_model(weights.outline)):
        yield f"{path}.lora_A.weight", weights.read(layer.lora_A[name].weight)
        yield f"{path}.lora_B.weight", weights.read(layer.lora_B[name].weight) * layer.scaling[name]


def is_adapter_weight(name: str) -> bool:
    return name.endswith((".lora_A.weight", ".lora_B.weight"))


def architecture_checksum(plain_model: nn.Module) -> int:
    shapes = sorted((name, list(weight.shape)) for name, weight in plain_model.state_dict().items())
    return zlib.crc32(json.dumps(shapes).encode())


def in_checkpoint_form(
    weights: Iterable[tuple[str, Tensor]], plain_model: PreTrainedModel
) -> Iterator[tuple[str, Tensor]]:
    """Undoes the renaming and fusing that transformers does as it loads, which are within one layer at a time."""
    for _, layer in groupby(weights, key=lambda item: next(filter(str.isdigit, item[0].split(".")), item[0])):
        yield from revert_weight_conversion(plain_model, dict(layer)).items()


def _lora_layers(model: nn.Module) -> Iterator[tuple[str, Any, str]]:
    layers = ((path, layer) for path, layer in model.named_modules() if isinstance(layer, lora.Linear))
    return ((path, layer, name) for path, layer in layers for name in layer.active_adapters if name in layer.lora_A)


@torch.no_grad()
def _plain_weights(
    weights: Weights, module: Any, prefix: str, dtype: torch.dtype, skipped: Any
) -> Iterator[tuple[str, Tensor]]:
    if isinstance(module, ModulesToSaveWrapper):
        trained = [module.modules_to_save[name] for name in module.active_adapters if name in module.modules_to_save]
        module = trained[0] if trained else module.original_module
    if isinstance(module, TrainableTokensWrapper):
        module = module.token_adapter
    base = module.get_base_layer() if isinstance(module, BaseTunerLayer) else module
    if module is skipped:
        return
    if is_plain_linear(module):
        yield from merged_weights(weights.whole(module), prefix)
    elif type(base).__module__.startswith("bitsandbytes"):  # merging would quantise the update away
        adapters = [name for name in getattr(module, "active_adapters", ()) if name in module.lora_A]
        weight = dequantize_module_weight(base).float() + sum(
            map(module.get_delta_weight, adapters) if adapters else ()
        )
        for name in (name for name in adapters if module.use_dora.get(name)):
            weight = weight * (module.lora_magnitude_vector[name].weight / weight.norm(dim=1))[:, None]
        yield f"{prefix}weight", weight.to(dtype)
        yield from ((f"{prefix}bias", bias.to(dtype)) for bias in [base.bias] if bias is not None)
    elif base is not module:
        twin = deepcopy(weights.whole(module))
        while isinstance(twin, BaseTunerLayer):  # adapters on fused experts nest
            twin.merge()
            twin = twin.base_layer
        yield from _plain_weights(Weights(twin), twin, prefix, dtype, skipped)
    else:
        yield from ((prefix + name, weights.read(own)) for name, own in module.named_parameters(recurse=False))
        buffers = module.named_buffers(recurse=False)
        yield from ((prefix + name, own) for name, own in buffers if name not in module._non_persistent_buffers_set)
        for name, child in module.named_children():
            yield from _plain_weights(weights, child, f"{prefix}{name}.", dtype, skipped)
