"""Tokens that a run or an adapter adds to a base model's vocabulary."""

from copy import deepcopy
from dataclasses import replace
from pathlib import Path

import torch
from peft import load_peft_weights
from torch import nn
from transformers import PreTrainedModel

from swift.model.loading import DeferredModel, ModelSource, get_vocab_size, skeleton
from swift.model.origin import Origin, load_tokenizer
from swift.utils.errors import UserError


def extend_vocabulary(base: DeferredModel, adapter_directory: str | None, new_tokens: list[str]) -> DeferredModel:
    """Return `base` with the tokens that the adapter was trained with, and then `new_tokens`."""
    tokenizer, base_size, adapter_size = base.tokenizer, get_vocab_size(base.config), None
    if adapter_directory and Path(adapter_directory, "tokenizer_config.json").is_file():
        saved = load_tokenizer(Origin(adapter_directory, trust_remote_code=base.origin.trust_remote_code))
        if len(saved) > len(tokenizer):
            tokenizer, adapter_size = saved, _read_vocab_size(adapter_directory, base, len(saved))
    if new_tokens:
        tokenizer = deepcopy(tokenizer)
        tokenizer.add_tokens(new_tokens, special_tokens=True)
    if len(tokenizer) == len(base.tokenizer):
        return replace(base, tokenizer=tokenizer)
    config, vocab_size = deepcopy(base.config), adapter_size or max(base_size, len(tokenizer))
    config.get_text_config().vocab_size = vocab_size
    return replace(
        base,
        config=config,
        tokenizer=tokenizer,
        is_resized=vocab_size != base_size,
        load=lambda device: _resize_embeddings(base.load(device), vocab_size),
    )


def check_vllm_vocabulary(model: ModelSource) -> None:
    if isinstance(model, DeferredModel) and model.is_resized:
        raise UserError(
            f"vLLM loads {model.name_or_path} without embeddings for the added tokens. Use the built-in sampler, or "
            "give a --model that has them: a full checkpoint, or the result of `swift export`."
        )


def list_embedding_names(model: PreTrainedModel) -> list[str]:
    """Return the names of the input embedding and the output layer."""
    names = {module: name for name, module in model.named_modules()}
    return [names[model.get_input_embeddings()], names[model.get_output_embeddings()]]


def _read_vocab_size(adapter_directory: str, base: DeferredModel, token_count: int) -> int:
    """Return the size that the adapter's embedding has. It may be padded, or below the base's padded size."""
    model, weights = skeleton(base.config), load_peft_weights(adapter_directory, device="cpu")
    prefix = f"base_model.model.{list_embedding_names(model)[0]}"
    for key in weights.keys() & {f"{prefix}.weight", f"{prefix}.base_layer.weight"}:
        return len(weights[key])
    base_size = len(model.get_input_embeddings().weight)
    if token_count > base_size and f"{prefix}.token_adapter.trainable_tokens_delta" not in weights:
        raise UserError(
            f"{adapter_directory} has {token_count} tokens, but no embeddings for those beyond the base model's "
            f"{base_size}. Train with --new_special_tokens, or with the embedding among peft's modules_to_save."
        )
    return max(base_size, token_count)


@torch.no_grad()
def _resize_embeddings(model: PreTrainedModel, vocab_size: int) -> nn.Module:
    """New rows are the mean of the old. transformers would draw them at random, which no later load could repeat."""
    old_size = len(model.get_input_embeddings().weight)
    model.resize_token_embeddings(vocab_size, mean_resizing=False)
    for layer in (model.get_input_embeddings(), model.get_output_embeddings()):
        for weight in layer.parameters():
            weight[old_size:] = weight[:old_size].mean(0)
    return model
