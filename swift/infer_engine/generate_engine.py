"""The built-in sampler's plain twin: `model.generate` on padded rows. It also serves models that have no tree."""

from collections.abc import Iterable, Mapping, Sequence
from copy import copy
from functools import partial

import numpy as np
import torch
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence
from transformers import GenerationConfig

from swift.infer_engine.builtin.sampling import draw_tokens, seen_tokens, uniform_draws
from swift.infer_engine.cancellation import raise_if_cancelled
from swift.model.adapters import language_model
from swift.model.policy import Policy
from swift.rl_core.packing import group_indices, in_order
from swift.rl_core.pictures import by_key
from swift.rl_core.requests import Generation, GenerationRequest, SamplingParams


class GenerateEngine:
    def __init__(self, policy: Policy, max_rows: int = 256) -> None:
        self._policy = policy
        self._max_rows = max_rows

    def load_weights(self, weights: Iterable[tuple[str, Tensor]]) -> None:
        """Nothing to take: this engine runs the policy itself."""

    def release(self) -> None:
        """Nothing is held between calls."""

    def generate(self, requests: Sequence[GenerationRequest], params: SamplingParams) -> list[Generation]:
        batches = [
            same_limit[start : start + self._max_rows]
            for same_limit in group_indices([request.max_new_tokens for request in requests])
            for start in range(0, len(same_limit), self._max_rows)
        ]
        return in_order(batches, (self._generate_batch([requests[i] for i in batch], params) for batch in batches))

    def advance(self, added: Mapping[str, GenerationRequest], params: SamplingParams) -> dict[str, Generation]:
        """`model.generate` takes no one in on the way, so it finishes these."""
        return dict(zip(added, self.generate(list(added.values()), params), strict=True))

    @torch.no_grad()
    def _generate_batch(self, requests: list[GenerationRequest], params: SamplingParams) -> list[Generation]:
        limit, device, vocab_size = requests[0].max_new_tokens, self._policy.device, self._policy.head.vocab_size
        uniforms = uniform_draws([np.random.default_rng(request.seed) for request in requests], limit, device)
        seen_RV = seen_tokens((request.prompt_ids for request in requests), params, vocab_size, device)
        generations, uniforms_by_step = [Generation() for _ in requests], iter(uniforms)

        def force_our_draw(input_ids: Tensor, scores: Tensor) -> Tensor:
            raise_if_cancelled()
            # generate's own sampling has one seed for the whole batch, and keeps no log-prob without all the logits.
            logits_RV = scores[:, :vocab_size] / params.temperature
            tokens_R, logprobs_R = draw_tokens(logits_RV, next(uniforms_by_step), params, seen_RV)
            for request, own, *drawn in zip(requests, generations, tokens_R.tolist(), logprobs_R.tolist(), strict=True):
                if not own.finish_reason:
                    own.extend(drawn[:1], drawn[1:], params, limit)
                    if request.on_tokens:
                        request.on_tokens(own.token_ids)
            return torch.full_like(scores, -torch.inf).scatter_(1, tokens_R[:, None], 0.0)

        def are_finished(input_ids: Tensor, scores: Tensor, **kwargs: object) -> Tensor:
            return torch.tensor([bool(own.finish_reason) for own in generations], device=device)

        prompts = [torch.tensor(request.prompt_ids) for request in requests]
        left_padded = partial(pad_sequence, batch_first=True, padding_side="left")
        pictures = by_key([request.pictures for request in requests])
        inputs = self._policy.row_inputs(left_padded(prompts).numpy(), pictures, self._policy.image_features(pictures))
        model = copy(language_model(self._policy.model))
        model.generation_config = GenerationConfig()  # or the checkpoint's penalties would apply unasked
        model.generate(
            **inputs,
            attention_mask=left_padded(list(map(torch.ones_like, prompts))).to(device),
            logits_processor=[force_our_draw],
            max_new_tokens=limit,
            stopping_criteria=[are_finished],
            pad_token_id=0,
            use_cache=True,
        )
        return generations
