"""What the trainers need from an engine, and the records that pass between them."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Protocol

from torch import Tensor

from swift.rl_core.requests import (
    ChatCompletionResponse,
    ChatCompletionResponseChoice,
    ChatMessage,
    Generation,
    GenerationRequest,
    InferRequest,
    RequestConfig,
    RolloutInferRequest,
    RolloutOutput,
    SamplingParams,
    ScoreRequest,
    Scores,
)

__all__ = [
    "ChatCompletionResponse",
    "ChatCompletionResponseChoice",
    "ChatMessage",
    "Engine",
    "EngineInfo",
    "Generation",
    "GenerationRequest",
    "InferRequest",
    "ReplicaEngine",
    "RequestConfig",
    "RolloutInferRequest",
    "RolloutOutput",
    "SamplingParams",
]


class Engine(Protocol):
    def load_weights(self, weights: Iterable[tuple[str, Tensor]]) -> None:
        """Takes the policy's current weights. The stream is lazy, so an engine that shares them pays nothing."""

    def generate(self, requests: Sequence[GenerationRequest], params: SamplingParams) -> list[Generation]:
        """One completion for each request, in their order."""

    def advance(self, added: Mapping[str, GenerationRequest], params: SamplingParams) -> dict[str, Generation]:
        """Takes these in beside those under way, works for a moment, and returns those that have finished, by key.

        A key is GROUP/TRAJECTORY#TURN, so that an engine can keep what a trajectory's next turn will need.
        """

    def release(self) -> None:
        """Frees what the update could use. `load_weights` comes before the next `generate`."""


@dataclass(frozen=True)
class EngineInfo:
    model: str
    architecture: int  # a checksum of the weights' names and shapes
    dtype: str
    is_vllm: bool
    context_length: int | None
    max_lora_rank: int = 0  # 0 if it takes only whole weights
    replicas: int = 1
    weight_version: str = ""  # empty until it has been given weights


class ReplicaEngine(Engine, Protocol):
    """An engine with a copy of the model, which it keeps between rollouts and which can fall out of date."""

    def info(self) -> EngineInfo: ...

    def load_weights(self, weights: Iterable[tuple[str, Tensor]], version: str = "") -> None:
        """Every weight, or the matrices of a LoRA adapter. `weights` may be iterated more than once."""

    def score(self, requests: Sequence[ScoreRequest], top_k: int = 0, temperature: float = 1.0) -> list[Scores]:
        """Unfiltered log-probs of given tokens. Consecutive requests go to different replicas."""
