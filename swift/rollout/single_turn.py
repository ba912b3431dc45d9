"""One reply to each prompt."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace

from swift.infer_engine.chat_engine import as_choices, request_seeds
from swift.infer_engine.protocol import (
    ChatCompletionResponse,
    Generation,
    GenerationRequest,
    RolloutOutput,
    SamplingParams,
)
from swift.rl_core.data import OnPolicySample
from swift.rl_core.pictures import keyed
from swift.rl_core.requests import without_stop
from swift.template import Template
from swift.template.template import get_prefill


@dataclass
class SingleTurnRollout:
    generate: Callable[[Sequence[GenerationRequest], SamplingParams], list[Generation]]
    template: Template
    params: SamplingParams
    max_completion_length: int
    context_length: int | None
    on_tokens: Callable[[list[int]], None] | None = None

    def complete(self, samples: Sequence[OnPolicySample], seed: Sequence[int]) -> None:
        """Gives each sample a reply. Uses no global random state."""
        seeds = request_seeds(seed, len(samples))
        by_group = {sample.prompt_id: sample for sample in samples}
        alike = {group: self._request(sample) for group, sample in by_group.items()}
        requests = [replace(alike[sample.prompt_id], seed=own) for sample, own in zip(samples, seeds, strict=True)]
        generations = self.generate(requests, self.params)
        choices = as_choices(generations, [sample.prompt_token_ids for sample in samples], self.template, self.params)
        for sample, generation, choice in zip(samples, generations, choices, strict=True):
            if prefill := get_prefill(sample.to_template_dict()):
                sampled_ids = without_stop(generation.token_ids, self.params.stop_ids)
                choice.message.content = prefill + self.template.decode(sampled_ids)
            logprobs = [generation.logprobs] if generation.logprobs else []
            output = RolloutOutput(ChatCompletionResponse([choice]), rollout_logprobs=logprobs)
            sample.apply_rollout_output(rollout_output=output)

    def _request(self, sample: OnPolicySample) -> GenerationRequest:
        prompt, pictures = keyed(sample.prompt_token_ids, sample.pictures), sample.pictures
        bare_ids = self.template.encode_prompt(sample.to_template_dict()) if pictures else []
        image_prompt = self.template.image_prompt(bare_ids, pictures) if pictures else None
        room = self.context_length - len(prompt) if self.context_length else self.max_completion_length
        limit = min(self.max_completion_length, room)
        return GenerationRequest(tuple(prompt), limit, 0, pictures, image_prompt, self.on_tokens)
