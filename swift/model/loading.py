"""Models from a hub id or a folder, and the stand-in that lets checks run before their weights load."""

import os
from collections.abc import Callable
from contextlib import suppress
from copy import deepcopy
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import nn
from transformers import (
    AutoModelForSequenceClassification,
    BitsAndBytesConfig,
    GenerationConfig,
    Mxfp4Config,
    PreTrainedModel,
    PreTrainedTokenizerBase,
)
from transformers.utils import ENV_VARS_TRUE_VALUES

from swift.model.device import find_device, has_fast_bf16, naming_memory_errors
from swift.model.origin import (
    Origin,
    load_config,
    load_processor,
    load_tokenizer,
    model_class,
    runs_own_code,
    sees_images,
)
from swift.model.vision import LLM, parts_by_module
from swift.utils.errors import UserError
from swift.utils.logger import get_logger


@dataclass(frozen=True)
class DeferredModel:
    """All that can be known of a model without its weights, which `load` fetches once the checks have passed."""

    origin: Origin
    name_or_path: str
    config: Any
    generation_config: Any
    tokenizer: PreTrainedTokenizerBase
    load: Callable[[torch.device], nn.Module]
    is_resized: bool = False  # whether `load` gives it another vocabulary size than its files have


ModelSource = nn.Module | DeferredModel


def defer(origin: Origin, load: Callable[[torch.device], nn.Module]) -> DeferredModel:
    config, tokenizer, generation_config = load_config(origin), load_tokenizer(origin), None
    with suppress(OSError):  # the file is optional
        generation_config = GenerationConfig.from_pretrained(tokenizer.name_or_path, revision=origin.revision)
    return DeferredModel(origin, tokenizer.name_or_path, config, generation_config, tokenizer, load)


def obtain(source: ModelSource, device: torch.device) -> nn.Module:
    """The meta device asks only that no weights be loaded: a model that has some keeps them."""
    with naming_memory_errors("loading"):
        if isinstance(source, DeferredModel):
            return source.load(device)
        return source if device.type == "meta" else source.to(device)


def origin_of(source: ModelSource) -> Origin:
    if isinstance(source, DeferredModel):
        return source.origin
    return Origin(str(source.name_or_path), trust_remote_code=runs_own_code(source.config))


def tokenizer_of(source: ModelSource) -> PreTrainedTokenizerBase:
    """The one that is saved beside the model."""
    return source.tokenizer if isinstance(source, DeferredModel) else load_tokenizer(origin_of(source))


def processor_of(source: ModelSource) -> Any:
    """A vision-language model's processor, or else the tokenizer."""
    try:
        if not sees_images(source.config):
            return tokenizer_of(source)
        processor = load_processor(origin_of(source), source.config)
        if isinstance(source, DeferredModel) and len(source.tokenizer) > (size := len(processor.tokenizer)):
            added = sorted(source.tokenizer.added_tokens_decoder.items())
            processor.tokenizer.add_tokens([token for token_id, token in added if token_id >= size])
        return processor
    except (UserError, ImportError) as error:
        tokenizer = tokenizer_of(source)
        get_logger().warning("%s can be given only text, for lack of its processor: %s", source.name_or_path, error)
        return tokenizer


def get_model_processor(
    model_id_or_path: str,
    torch_dtype: torch.dtype | str | None = None,
    *,
    revision: str | None = None,
    trust_remote_code: bool = False,
    **config_overrides: Any,
) -> tuple[PreTrainedModel, Any]:
    """A language model, on the GPU if there is one, and its tokenizer or, if it sees images, its processor."""
    origin = Origin(str(model_id_or_path), revision, trust_remote_code, config_overrides)
    model = defer(origin, partial(load_model, origin, torch_dtype))
    processor = processor_of(model)
    return obtain(model, find_device()), processor


def stored_dtype(config: Any) -> Any:
    return config.dtype or config.get_text_config().dtype or (torch.bfloat16 if _method(config) else torch.float32)


def default_dtype(config: Any, device: torch.device) -> torch.dtype:
    """The checkpoint's, unless the device would emulate it."""
    dtype = stored_dtype(config)
    is_slow = device.type == "cpu" if dtype == torch.float16 else not has_fast_bf16(device)
    return torch.float32 if is_slow else dtype


def load_model(
    origin: Origin,
    dtype: torch.dtype | str | None,
    device: torch.device,
    quantization: Callable[..., BitsAndBytesConfig] | None = None,
    as_classifier: bool = False,
) -> PreTrainedModel:
    config = load_config(origin)
    dtype = dtype or default_dtype(config, device)
    if device.type == "meta":
        return skeleton(config, dtype=dtype)
    # Passing None for it would discard the settings of a checkpoint that is quantised already.
    options = (
        {"quantization_config": quantization(bnb_4bit_compute_dtype=dtype, llm_int8_skip_modules=_unquantised(config))}
        if quantization
        else {}
    )
    if _method(config) == "mxfp4":  # gpt-oss's, whose kernels have no backward
        options = {"quantization_config": Mxfp4Config(dequantize=True)}
    kind = AutoModelForSequenceClassification if as_classifier else model_class(config)
    return origin.load(
        kind, config=config, dtype=dtype, device_map=device, use_kernels=asks_for_hub_kernels(), **options
    )


def asks_for_hub_kernels() -> bool:
    """transformers would load them unasked: they need a network, run remote code, and may have no backward."""
    return os.environ.get("USE_HUB_KERNELS", "").upper() in ENV_VARS_TRUE_VALUES


def stays_quantised(config: Any) -> bool:
    return _method(config) not in (None, "mxfp4")


def _method(config: Any) -> str | None:
    settings = getattr(config, "quantization_config", None)
    return dict(settings).get("quant_method", "unnamed") if settings else None


def _unquantised(config: Any) -> list[str] | None:
    """A vision tower is small, and suffers more. None leaves it to transformers, which spares the head."""
    if not sees_images(config):
        return None
    model = skeleton(config)
    linears = {name: module for name, module in model.named_modules() if isinstance(module, nn.Linear)}
    parts, head = parts_by_module(model), model.get_output_embeddings()
    return [name for name, module in linears.items() if parts[name] != LLM or module is head]


def skeleton(config: Any, **options: Any) -> PreTrainedModel:
    """The plain model with names and shapes, and no memory."""
    with torch.device("meta"):
        return model_class(config).from_config(deepcopy(config), trust_remote_code=runs_own_code(config), **options)


def is_classifier(model: Any) -> bool:
    """By its checkpoint if it is yet to load, and otherwise by the classes of what has been loaded."""
    names = (
        model.config.architectures if isinstance(model, DeferredModel) else [type(m).__name__ for m in model.modules()]
    )
    return any(name.endswith("ForSequenceClassification") for name in names or ())


def check_same_vocabulary(tokenizer: PreTrainedTokenizerBase, other: PreTrainedTokenizerBase, role: str) -> None:
    """Token ids pass between models, so each id must mean the same to both. Either may have more at the end."""
    ids = range(min(len(tokenizer), len(other)))
    for token_id, ours, theirs in zip(
        ids, *(side.convert_ids_to_tokens(ids) for side in (tokenizer, other)), strict=True
    ):
        if ours != theirs:
            raise UserError(
                f"The {role} {other.name_or_path} has another vocabulary: its token {token_id} is {theirs!r}, not "
                f"{ours!r}. Choose a {role} that shares the model's tokenizer."
            )


def get_vocab_size(config: Any) -> int:
    return config.get_text_config().vocab_size


def context_length(config: Any) -> int | None:
    return getattr(config.get_text_config(), "max_position_embeddings", None)


def shortest(*limits: int | None) -> int | None:
    """Of those that there are."""
    return min(filter(None, limits), default=None)


def end_of_sequence_ids(model: Any) -> set[int]:
    configs = [getattr(model, "generation_config", None), model.config.get_text_config()]
    declared = [getattr(config, "eos_token_id", None) for config in configs]
    return {one for ids in declared for one in (ids if isinstance(ids, list) else [ids]) if one is not None}
