"""Chat requests to a fixed model, such as a judge, answered by the built-in sampler."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np
import torch
from torch import nn

from swift.infer_engine.builtin.engine import TreeEngine
from swift.infer_engine.generate_engine import GenerateEngine
from swift.infer_engine.protocol import Engine
from swift.model.adapters import language_model, merged_weights
from swift.model.capabilities import select_lora_merge
from swift.model.loading import context_length, end_of_sequence_ids
from swift.model.policy import Policy
from swift.model.probe import build_policy, usable_vocab_size
from swift.rl_core.pictures import keyed
from swift.rl_core.requests import (
    ChatCompletionResponse,
    ChatCompletionResponseChoice,
    ChatMessage,
    Generation,
    GenerationRequest,
    InferRequest,
    RequestConfig,
    SamplingParams,
    StopWords,
    at_temperature,
    without_stop,
)
from swift.template import Template
from swift.utils.errors import UserError

DEFAULT_MAX_ROWS = 256
DEFAULT_MAX_TOKENS = 2048


def built_in_engine(policy: Policy, max_rows: int) -> Engine:
    return (TreeEngine if policy.traits.attention_shapes else GenerateEngine)(policy, max_rows)


def sync_engine(engine: Engine, policy: Policy) -> None:
    """Give a built-in engine the current weights of `policy`, which this process holds whole."""
    engine.load_weights(merged_weights(language_model(policy.model), merge=select_lora_merge(policy)))


def as_choices(
    generations: Sequence[Generation], prompts: Sequence[Sequence[int]], template: Template, params: SamplingParams
) -> list[ChatCompletionResponseChoice]:
    if any(math.isnan(sum(one.logprobs)) for one in generations):
        raise UserError("The model's logits are NaN. Lower --learning_rate, or use a wider --torch_dtype.")
    texts = template.decode_replies(prompts, [without_stop(one.token_ids, params.stop_ids) for one in generations])
    return [
        ChatCompletionResponseChoice(0, ChatMessage("assistant", text), one.finish_reason, None, one.token_ids)
        for one, text in zip(generations, texts, strict=True)
    ]


def request_seeds(seed: int | Sequence[int], count: int) -> list[int]:
    return np.random.SeedSequence(seed).generate_state(count, np.uint64).tolist()


def as_params(config: RequestConfig, base: SamplingParams, template: Template) -> SamplingParams:
    stop_words = StopWords(tuple(config.stop), template.decode) if config.stop else None
    filters = {name: getattr(config, name) for name in ("top_k", "top_p", "repetition_penalty")}
    return at_temperature(replace(base, stop_words=stop_words, **filters), config.temperature or 0)


class TransformersEngine:
    def __init__(self, model: nn.Module, *, template: Template, max_batch_size: int = 0) -> None:
        self.model, self.template = model, template
        examples = template.picture_reader.examples() if template.picture_reader else ()
        with self._select_device():
            self._policy = build_policy(model, usable_vocab_size(template.tokenizer, model.config), examples=examples)
        self._engine = built_in_engine(self._policy, max_batch_size or DEFAULT_MAX_ROWS)

    def infer(
        self,
        infer_requests: Sequence[InferRequest | Mapping[str, Any]],
        request_config: RequestConfig | None = None,
        *,
        use_tqdm: bool | None = None,
    ) -> list[ChatCompletionResponse]:
        """A text prompt that leaves no room for the reply loses its oldest user content. `use_tqdm` is unused."""
        config, template = request_config or RequestConfig(), self.template
        limit, context = config.max_tokens or DEFAULT_MAX_TOKENS, context_length(self.model.config)
        limit = min(limit, context // 2) if context else limit
        rows = [request if isinstance(request, Mapping) else vars(request) for request in infer_requests]
        encoded = [
            template.encode_with_images(row, True)
            if row.get("images")
            else (self._encode_within(row, context and context - limit), None)
            for row in rows
        ]
        prompts = [ids for ids, _ in encoded]
        seed = int(torch.randint(2**62, ())) if config.seed is None else config.seed
        seeds = iter(request_seeds(seed, len(prompts) * config.n))
        requests = [
            GenerationRequest(tuple(keyed(ids, pictures)), limit, next(seeds), pictures)
            for ids, pictures in encoded
            for _ in range(config.n)
        ]
        stop_ids = frozenset(template.stop_ids | end_of_sequence_ids(self.model))
        params = as_params(config, SamplingParams(stop_ids=stop_ids), template)
        try:
            with self._select_device():
                sync_engine(self._engine, self._policy)
                generations = self._engine.generate(requests, params)
        finally:
            self._engine.release()
        choices = iter(as_choices(generations, [ids for ids in prompts for _ in range(config.n)], template, params))
        return [ChatCompletionResponse([replace(next(choices), index=i) for i in range(config.n)]) for _ in prompts]

    def _encode_within(self, row: Mapping[str, Any], max_length: int | None) -> list[int]:
        if not max_length:
            return self.template.encode_prompt(row)
        if not (truncated := self.template.truncate(row, max_length)):
            raise UserError(
                f"A prompt for {self.model.name_or_path} exceeds {max_length} tokens even without its user content. "
                "Shorten its system text, or lower RequestConfig's max_tokens."
            )
        return truncated[1]

    def _select_device(self) -> torch.cuda.device_of:
        """Triton launches on the current GPU, and a plugin may have put its model on another."""
        return torch.cuda.device_of(next(self.model.parameters()))
