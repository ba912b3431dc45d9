"""Whole-weight sync inside vLLM's workers, and the engine options that it needs."""

import re
from collections.abc import Iterable, Iterator, Mapping
from functools import partial
from pathlib import Path
from typing import Any

from safetensors.torch import load_file
from torch import Tensor

_DEQUANTIZED_METHODS = ("mxfp4", "bitsandbytes")  # a trainer exports these checkpoints' weights as floats
_GPT_OSS_EXPERT_NAMES = {
    "gate_up_proj": "w13_weight",
    "gate_up_proj_bias": "w13_bias",
    "down_proj": "w2_weight",
    "down_proj_bias": "w2_bias",
}


def is_exported_dequantized(config: Any) -> bool:
    return dict(getattr(config, "quantization_config", None) or {}).get("quant_method") in _DEQUANTIZED_METHODS


def get_unquantized_options(config_overrides: Mapping[str, Any]) -> dict[str, Any]:
    """Return `vllm.LLM` options that build unquantized layers, with placeholder values until the first sync."""
    return {"load_format": "dummy", "hf_overrides": partial(_remove_quantization, config_overrides)}


def _remove_quantization(config_overrides: Mapping[str, Any], config: Any) -> Any:
    config.update(config_overrides)
    vars(config).pop("quantization_config", None)  # vLLM's gpt-oss tests for the attribute, so None will not do
    return config


class WorkerExtension:
    """vLLM mixes this into each of its workers."""

    def sync_from_files(self: Any, directory: str) -> None:
        """`reload_weights(weights_path=...)` reads with the engine's loader, which the dummy format lacks."""
        paths = sorted(Path(directory).iterdir())
        self.sync_from_tensors(item for path in paths for item in load_file(path).items())

    def sync_from_tensors(self: Any, weights: Iterable[tuple[str, Tensor]]) -> None:
        model = self.get_model()
        if self.model_config.hf_config.model_type == "gpt_oss":
            sinks: dict[str, Tensor] = {}
            self.reload_weights(weights_iterator=split_gpt_oss_weights(weights, sinks))
            _load_sinks(model, sinks)
        else:
            self.reload_weights(weights_iterator=weights)
        _repack_for_cpu(model)


def split_gpt_oss_weights(
    weights: Iterable[tuple[str, Tensor]], sinks: dict[str, Tensor]
) -> Iterator[tuple[str, Tensor]]:
    """Yield experts one at a time, and add the attention sinks to `sinks`.

    vLLM copies stacked experts and sinks without their weight loaders, so a reload would silently drop them.
    """
    for name, weight in weights:
        if match := re.fullmatch(r"(.*\.mlp\.experts)\.(\w+)", name):
            suffix = _GPT_OSS_EXPERT_NAMES[match[2]]
            yield from ((f"{match[1]}.{index}.{suffix}", expert) for index, expert in enumerate(weight))
            continue
        if name.endswith(".sinks"):
            sinks[name] = weight.clone()
        yield name, weight


def _load_sinks(model: Any, sinks: dict[str, Tensor]) -> None:
    model.load_weights(sinks.items())
    for layer in model.model.layers:  # an attention backend may hold a float32 copy
        layer.attn.attn.impl.sinks.data.copy_(layer.attn.sinks)


def _repack_for_cpu(model: Any) -> None:
    """vLLM's CPU kernels read packed weights, and a reload packs neither a tied head's nor the experts'."""
    for layer in model.modules():
        if hasattr(layer, "cpu_linear") and type(layer).__name__ == "ParallelLMHead":
            layer.quant_method.process_weights_after_loading(layer)
        kernel = getattr(getattr(layer, "quant_method", None), "moe_kernel", None)
        if hasattr(layer, "w13_weight") and kernel and layer.w13_weight.is_cpu:
            kernel.fused_experts.process_weights_after_loading(layer)
