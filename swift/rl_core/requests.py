"""What is asked of an engine, and what comes back: as tokens, and as ms-swift's chat records."""

from collections.abc import Callable, Collection, Hashable
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from swift.rl_core.pictures import Pictures

Messages = list[dict[str, Any]]


def without_reply(messages: Messages) -> Messages:
    return messages[:-1] if messages and messages[-1]["role"] == "assistant" else messages


@dataclass(frozen=True)
class StopWords:
    words: tuple[str, ...]
    decode: Callable[[list[int]], str] = field(compare=False)

    def are_reached(self, token_ids: list[int]) -> bool:
        """Asked after every token, so only the end is read. A token is at least a byte."""
        text = self.decode(token_ids[-1 - max(len(word.encode()) for word in self.words) :])
        return any(word in text for word in self.words)


@dataclass(frozen=True)
class SamplingParams:
    temperature: float = 1.0
    top_k: int = -1
    top_p: float = 1.0
    min_p: float = 0.0
    stop_ids: frozenset[int] = frozenset()
    repetition_penalty: float = 1.0
    stop_words: StopWords | None = None
    regex: str | None = None

    @property
    def is_filtered(self) -> bool:
        return self.top_k > 0 or self.top_p < 1 or self.min_p > 0 or self.repetition_penalty != 1 or bool(self.regex)


def at_temperature(params: SamplingParams, temperature: float | None) -> SamplingParams:
    """0 takes the likeliest token, and None changes nothing."""
    if temperature == 0:
        return replace(params, temperature=1.0, top_k=1, top_p=1.0, min_p=0.0)
    return replace(params, temperature=temperature or params.temperature)


@dataclass(frozen=True)
class ImagePrompt:
    """A prompt with images, for an engine that runs the processor itself."""

    token_ids: tuple[int, ...]  # with one placeholder for each image
    files: tuple[bytes, ...]
    max_pixels: int | None
    size: tuple[tuple[str, int], ...]  # the processor's, if it is not to use its own


@dataclass(frozen=True)
class GenerationRequest:
    """One completion to sample. Its random draws depend on its own seed, not on the other requests."""

    prompt_ids: tuple[int, ...]
    max_new_tokens: int
    seed: int
    pictures: Pictures | None = None  # with these, `prompt_ids` are keyed
    image_prompt: ImagePrompt | None = None
    on_tokens: Callable[[list[int]], None] | None = None  # an engine in this process shows it the ids so far

    @property
    def prompt(self) -> Hashable:
        return self.prompt_ids, self.image_prompt


@dataclass
class Generation:
    """Sampled ids, with the stop token if there was one. Log-probs are divided by temperature and unfiltered.

    An engine that cannot give those gives none.
    """

    token_ids: list[int] = field(default_factory=list)
    logprobs: list[float] = field(default_factory=list)
    finish_reason: str | None = None
    weight_version: str = ""  # from an engine that has its own copy of the weights

    def extend(self, token_ids: list[int], logprobs: list[float], params: SamplingParams, limit: int) -> None:
        """Takes tokens until one finishes the completion."""
        if (
            not params.stop_words
            and params.stop_ids.isdisjoint(token_ids)
            and len(self.token_ids) + len(token_ids) < limit
        ):
            self.token_ids += token_ids
            self.logprobs += logprobs
            return
        for token_id, logprob in zip(token_ids, logprobs, strict=True):
            self.token_ids.append(token_id)
            self.logprobs.append(logprob)
            stops = token_id in params.stop_ids or (params.stop_words and params.stop_words.are_reached(self.token_ids))
            if stops or len(self.token_ids) == limit:
                self.finish_reason = "stop" if stops else "length"
                return


@dataclass(frozen=True)
class ScoreRequest:
    """Asks for the log-probs of `token_ids[start:]`."""

    token_ids: tuple[int, ...]
    start: int


class Scores(NamedTuple):
    """Of N tokens. The likeliest ids may include a padded head's spare ones."""

    logprobs: NDArray[np.float32]  # [N]
    top_ids: NDArray[np.int64]  # [N, K]
    top_logprobs: NDArray[np.float32]  # [N, K]


@dataclass
class RequestConfig:
    """How to answer chat requests. Temperature 0 takes the likeliest token."""

    max_tokens: int | None = None
    temperature: float = 1.0
    top_k: int = -1
    top_p: float = 1.0
    repetition_penalty: float = 1.0
    stop: list[str] = field(default_factory=list)
    seed: int | None = None
    n: int = 1
    logprobs: bool = False  # a scheduler gets them whatever this says


@dataclass
class InferRequest:
    messages: Messages
    images: list[Any] = field(default_factory=list)
    audios: list[Any] = field(default_factory=list)
    videos: list[Any] = field(default_factory=list)
    tools: list[Any] | None = None
    objects: dict[str, Any] = field(default_factory=dict)
    chat_template_kwargs: dict[str, Any] = field(default_factory=dict)


@dataclass
class RolloutInferRequest(InferRequest):
    data_dict: dict[str, Any] = field(default_factory=dict)
    uuid: str | None = None


@dataclass
class ChatMessage:
    role: str
    content: str


@dataclass
class ChatCompletionResponseChoice:
    index: int
    message: ChatMessage
    finish_reason: str | None
    logprobs: dict[str, Any] | None = None
    token_ids: list[int] | None = None


@dataclass
class ChatCompletionResponse:
    choices: list[ChatCompletionResponseChoice]


@dataclass
class RolloutOutput:
    """A finished rollout. The id, mask and log-prob fields hold one list per turn."""

    response: ChatCompletionResponse
    messages: Messages | None = None
    response_token_ids: list[list[int]] = field(default_factory=list)
    response_loss_mask: list[list[int]] = field(default_factory=list)
    rollout_infos: dict[str, Any] = field(default_factory=dict)
    rollout_logprobs: list[list[float]] = field(default_factory=list)


def without_stop(token_ids: list[int], stop_ids: Collection[int]) -> list[int]:
    return token_ids[:-1] if token_ids[-1] in stop_ids else token_ids
