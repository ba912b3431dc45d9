"""Checksums of a base model's weights, to verify that an adapter is loaded onto the model that it was trained on."""

import zlib
from collections.abc import Mapping, Sequence

import torch
from torch import Tensor, nn

SAMPLED_ROWS = 64  # the first of each matrix, so that resizing the vocabulary changes no checksum
SAMPLED_VALUES = 251  # of each tensor; a prime, so that the stride does not fall on one column

Fingerprint = Mapping[str, Sequence[int]]


def compute_fingerprint(model: nn.Module) -> Fingerprint:
    """Return checksums of an unsharded model's weights. Adapters, and biases, which peft can train, are excluded."""
    excluded_names = {"bias", *getattr(model, "peft_config", ())}
    weights = [weight.data for name, weight in model.named_parameters() if excluded_names.isdisjoint(name.split("."))]
    if any(weight.is_meta for weight in weights):
        return {}
    groups = {"vectors": [weight for weight in weights if weight.ndim == 1]}
    if all(weight.is_floating_point() and weight.itemsize > 1 for weight in weights):  # else they are quantised
        groups["matrices"] = [weight[:SAMPLED_ROWS] for weight in weights if weight.ndim > 1]
    return {name: _compute_checksums(tensors) for name, tensors in groups.items()}


def is_same_base(saved: Fingerprint, current: Fingerprint) -> bool:
    return all(set(saved[name]) & set(current[name]) for name in saved.keys() & current.keys())


def _compute_checksums(tensors: list[Tensor]) -> list[int]:
    """Both are taken in bfloat16, one after rounding to float16, so that one matches under another --torch_dtype."""
    samples = [tensor.flatten()[:: tensor.numel() // SAMPLED_VALUES + 1].cpu() for tensor in tensors]
    return [
        sum(zlib.crc32(values.to(dtype).bfloat16().view(torch.int16).numpy().tobytes()) for values in samples)
        for dtype in (torch.bfloat16, torch.float16)
    ]
