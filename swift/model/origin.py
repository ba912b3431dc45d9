"""What a hub id or a folder says of a model without its weights: config, tokenizer and processor."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

from transformers import (
    MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING,
    PROCESSOR_MAPPING,
    AutoConfig,
    AutoModelForCausalLM,
    AutoModelForImageTextToText,
    AutoProcessor,
    AutoTokenizer,
    PreTrainedTokenizerBase,
)
from transformers.utils import is_torchvision_available

from swift.utils.errors import UserError, did_you_mean
from swift.utils.hub import NOT_FOUND_ADVICE, loadable_name

_PLAIN_TOKENIZER = {"mistral_format": False}  # Mistral's own, which vLLM installs, has no chat template to render


@dataclass(frozen=True)
class Origin:
    """Where a model comes from, and how its files are to be read."""

    name: str
    revision: str | None = None
    trust_remote_code: bool = False
    config_overrides: Mapping[str, Any] = field(default_factory=dict)

    def load(self, kind: Any, **options: Any) -> Any:
        source = loadable_name(self.name, "model", self.revision)
        try:
            return kind.from_pretrained(
                source, revision=self.revision, trust_remote_code=self.trust_remote_code, **options
            )
        except (OSError, ValueError) as error:
            if "trust_remote_code" in str(error):
                raise UserError(f"{source} brings its own code. To run that, give --trust_remote_code true.") from error
            raise UserError(f"Cannot load {source}. Give a model's folder or id. {NOT_FOUND_ADVICE} {error}") from error


def load_tokenizer(origin: Origin) -> PreTrainedTokenizerBase:
    tokenizer = origin.load(AutoTokenizer, **_PLAIN_TOKENIZER)
    # From a folder without tokenizer files, transformers makes a tokenizer that has only special tokens.
    if len(tokenizer) <= len(tokenizer.added_tokens_decoder) + 1:
        raise UserError(f"{origin.name} has no tokenizer files. Save the tokenizer beside the model.")
    return tokenizer


def load_config(origin: Origin) -> Any:
    config, unused = origin.load(AutoConfig, return_unused_kwargs=True, **origin.config_overrides)
    for name in origin.config_overrides.keys() & unused.keys():
        raise UserError(f"--config_overrides has {name}, which the model lacks.{did_you_mean(name, vars(config))}")
    return config


def sees_images(config: Any) -> bool:
    is_offered = "AutoModelForImageTextToText" in getattr(config, "auto_map", ())
    return hasattr(config, "vision_config") and (is_offered or type(config) in MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING)


def model_class(config: Any) -> Any:
    return AutoModelForImageTextToText if sees_images(config) else AutoModelForCausalLM


def runs_own_code(config: Any) -> bool:
    """Whether its class came with the checkpoint, which the user must therefore have trusted."""
    return type(config).__module__.startswith("transformers_modules")


def load_processor(origin: Origin, config: Any) -> Any:
    kind = PROCESSOR_MAPPING.get(type(config), None)
    if is_torchvision_available() or not kind or "video_processor" not in kind.get_attributes():
        return origin.load(AutoProcessor, **_PLAIN_TOKENIZER)
    # Only its part for videos, which are refused anyway, needs torchvision.
    parts = [name for name in kind.get_attributes() if name != "video_processor"]
    return origin.load(type(kind.__name__, (kind,), {"get_attributes": staticmethod(lambda: parts)}))
