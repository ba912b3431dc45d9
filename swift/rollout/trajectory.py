"""One trajectory's calls to the engine, and the stand-in for ms-swift's engine through which a scheduler makes them."""

from collections.abc import Mapping
from contextvars import ContextVar
from copy import deepcopy
from dataclasses import dataclass, field
from itertools import count
from pathlib import Path
from typing import Any

import numpy as np

from swift.dataset.images import standard_images
from swift.dataset.messages import standard_messages
from swift.infer_engine.chat_engine import as_choices, as_params
from swift.infer_engine.pump import Pump
from swift.rl_core.data import OnPolicySample
from swift.rl_core.interaction import Choice
from swift.rl_core.pictures import keyed
from swift.rl_core.requests import (
    ChatCompletionResponse,
    ChatMessage,
    GenerationRequest,
    InferRequest,
    Messages,
    RequestConfig,
    SamplingParams,
    without_reply,
    without_stop,
)
from swift.rl_core.tree import common_prefix_length
from swift.rl_core.turns import Turn
from swift.template import Template
from swift.template.template import get_prefill
from swift.template.transcript import Transcript
from swift.utils.errors import UserError

CURRENT: ContextVar["Trajectory"] = ContextVar("trajectory")
_CALLS = count()  # so that a turn which a plugin gave up on is never taken for a later one


class NoFurtherTurnError(Exception):
    """A dialogue under way is out of room, or the template cannot write it."""


@dataclass(frozen=True)
class TurnRules:
    template: Template
    params: SamplingParams
    max_completion_length: int
    is_limit_total: bool
    context_length: int | None
    takes_images: bool


@dataclass
class Trajectory:
    sample: OnPolicySample
    rng: np.random.Generator
    rules: TurnRules
    pump: Pump
    turns: list[Turn] = field(default_factory=list)
    first_reply: int = -1
    ended_by: str = ""  # why there could be no further turn

    def __post_init__(self) -> None:
        self._transcript, self._last_call, self._prefill = Transcript(self.rules.template), 0, ""
        self._truncation: tuple[Messages, Messages] = [], []  # the first messages, and what is left of them

    async def infer(self, request: InferRequest | Mapping[str, Any], config: RequestConfig) -> ChatCompletionResponse:
        rules, template, transcript = self.rules, self.rules.template, self._transcript
        if config.n != 1:
            raise UserError("A scheduler gets one reply for each call. Leave request_config.n at 1.")
        had_ended = self.ended_by
        try:
            messages, prompt, limit = self._prepare(request if isinstance(request, Mapping) else vars(request), config)
        except NoFurtherTurnError:
            if had_ended:
                raise
            # An empty reply that was cut off lets a plugin's own `run` end in its own way.
            return ChatCompletionResponse([Choice(0, ChatMessage("assistant", ""), "length", {"content": []}, [])])
        pictures, params = transcript.pictures, as_params(config, rules.params, template)
        image_prompt = template.image_prompt(transcript.bare_ids, pictures) if pictures else None
        order = GenerationRequest(
            tuple(keyed(prompt, pictures)), limit, int(self.rng.integers(2**63)), pictures, image_prompt
        )
        self._last_call = call = next(_CALLS)
        generation = await self.pump.generate(f"{self.sample.request_id}#{call}", order, params)
        (choice,), ids = as_choices([generation], [prompt], template, params), generation.token_ids
        said = without_stop(ids, params.stop_ids)
        if call == self._last_call:  # or a call made meanwhile has moved the transcript on
            transcript.add_reply(said)
        if messages[-1]["role"] == "assistant":  # it has its opening already
            choice.message.content = template.decode(said)
        elif self._prefill:
            choice.message.content = self._prefill + template.decode(said)
        choice.token_ids, choice.logprobs = list(ids), {"content": [{"logprob": one} for one in generation.logprobs]}
        logprobs = generation.logprobs if params.temperature == rules.params.temperature else []
        self.turns.append(Turn(prompt, ids, [1] * len(ids), logprobs, pictures, choice.message.content))
        self.last_response, self.last_messages = ChatCompletionResponse([choice]), messages
        return self.last_response

    def _prepare(self, request: Mapping[str, Any], config: RequestConfig) -> tuple[Messages, list[int], int]:
        """The messages, their ids, and the most tokens that the reply may have."""
        rules = self.rules
        try:
            row = self._as_row(request)
            self._follow(row)
            if not self.turns and self._plan_truncation(row):
                self._follow(row)
        except UserError as error:
            if not self.turns:
                raise UserError(f"The scheduler's first request for {self.sample.row_origin}: {error}.") from error
            self.ended_by = str(error)  # what the model wrote may be the cause, and must not end the run
            raise NoFurtherTurnError(self.ended_by) from error
        if not self.turns:
            self.first_reply = len(row["messages"]) - (row["messages"][-1]["role"] == "assistant")
        prompt, used = self._transcript.ids, sum(len(turn.token_ids) for turn in self.turns)
        limits = [config.max_tokens or rules.max_completion_length]
        limits += [rules.max_completion_length - used] if rules.is_limit_total else []
        limits += [rules.context_length - len(prompt)] if rules.context_length else []
        if min(limits) > 0:
            return row["messages"], prompt, min(limits)
        if not self.turns:
            raise UserError(f"The scheduler's first prompt for {self.sample.row_origin} fills the whole context.")
        self.ended_by = "length"
        raise NoFurtherTurnError("There is no room for another turn.")

    def _follow(self, row: dict[str, Any]) -> None:
        (original, truncated), messages = self._truncation, row["messages"]
        if self.turns and get_prefill(row) and len(without_reply(messages)) > self.first_reply:  # a later reply
            row = row | {"chat_template_kwargs": row["chat_template_kwargs"] | {"response_prefix": None}}
        if messages[: len(original)] == original:
            messages = truncated + messages[len(original) :]
        self._prefill = get_prefill(row)
        self._transcript.follow(row | {"messages": messages})

    def _plan_truncation(self, row: dict[str, Any]) -> bool:
        """Whether --truncation_strategy left cut the row's prompt. Every turn then gets the same cut."""
        template, ids, limit = self.rules.template, self._transcript.ids, len(self.sample.prompt_token_ids)
        if len(ids) <= limit or ids != template.encode_prompt(self.sample.to_template_dict()):
            return False
        if not (cut := template.truncate(row, limit)):
            return False
        original, truncated = row["messages"], cut[0]
        unchanged_count = common_prefix_length(original[::-1], truncated[::-1])
        self._truncation = original[: len(original) - unchanged_count], truncated[: len(truncated) - unchanged_count]
        return True

    def _as_row(self, request: Mapping[str, Any]) -> dict[str, Any]:
        messages = deepcopy(request["messages"])
        if messages[-1]["role"] == "assistant" and not messages[-1]["content"]:  # ms-swift's place for the reply
            messages.pop()
        messages = standard_messages(messages)
        images = standard_images(request.get("images"), messages, Path())
        if images and not self.rules.takes_images:
            raise RuntimeError("A scheduler gave images, which this run's model, teacher or server cannot be given.")
        options = {name: request[name] for name in ("tools", "chat_template_kwargs") if request.get(name)}
        return options | {"messages": messages, "images": images}


class SchedulerEngine:
    """What a scheduler has as `infer_engine`."""

    def __init__(self, template: Template) -> None:
        self.template = self.default_template = template
        self.tokenizer = template.tokenizer

    async def infer_async(
        self, infer_request: InferRequest | Mapping[str, Any], request_config: RequestConfig, **kwargs: Any
    ) -> ChatCompletionResponse:
        return await CURRENT.get().infer(infer_request, request_config)
