"""Estimates of the device memory that a token takes in a pass, from the shapes of the model's weights."""

from typing import NamedTuple

from torch import nn
from transformers import PreTrainedModel

from swift.model.recurrent import is_mixer
from swift.model.weights import repeated_layers

# Multiples of the values that go in and out of a layer's matrices.
SAVED_FACTOR = 1.5  # eager norms and activations keep their inputs too, some in float32
WORKING_FACTOR = 2.5  # of the layer that is running, with the temporaries of its backward
RECURRENT_FACTOR = 6  # the chunked delta rule works in float32, and keeps a state for each chunk


class TokenBytes(NamedTuple):
    inference: int
    checkpointed: int
    training: int


def estimate_token_bytes(model: PreTrainedModel, itemsize: int) -> TokenBytes:
    decoder, config = model.get_decoder(), model.config.get_text_config()
    active_experts = getattr(config, "num_experts_per_tok", None) or 1
    sizes = [itemsize * _count_activations(layer, active_experts) for layer in repeated_layers(decoder) or [decoder]]
    working = WORKING_FACTOR * max(sizes)
    inputs = itemsize * model.get_input_embeddings().weight.shape[1] * len(sizes)
    return TokenBytes(max(sizes), int(working + inputs), int(working + SAVED_FACTOR * sum(sizes)))


def _count_activations(module: nn.Module, active_experts: int) -> int:
    if isinstance(module, nn.Linear):  # a quantised weight has another shape
        return module.in_features + module.out_features
    count = sum(
        sum(weight.shape[-2:]) * (active_experts if weight.ndim == 3 and not isinstance(module, nn.Conv1d) else 1)
        for weight in module.parameters(recurse=False)
        if weight.ndim > 1
    )
    children = (child for name, child in module.named_children() if not name.startswith("lora_"))
    count += sum(_count_activations(child, active_experts) for child in children)
    return count * (RECURRENT_FACTOR if is_mixer(module) else 1)
