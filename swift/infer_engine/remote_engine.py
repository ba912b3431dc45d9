"""The clients of `swift rollout` and `swift deploy`, and of a stock `vllm serve` as a teacher."""

import uuid
from base64 import b64encode
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import fields
from typing import Any, Protocol

import numpy as np
import safetensors.numpy
import safetensors.torch
from torch import Tensor

from swift.infer_engine.buckets import to_buckets
from swift.infer_engine.connection import Connection
from swift.infer_engine.protocol import EngineInfo
from swift.infer_engine.top_logprobs import as_scores
from swift.rl_core.requests import Generation, GenerationRequest, SamplingParams, ScoreRequest, Scores
from swift.utils.errors import UserError
from swift.version import __version__

PROTOCOL_VERSION = 3


class RemoteScorer(Protocol):
    connection: Connection
    context_length: int | None
    eos_token_ids: set[int] | None  # None if the server does not report them

    def score(self, requests: Sequence[ScoreRequest], top_k: int = 0, temperature: float = 1.0) -> list[Scores]: ...

    def decode(self, token_ids: list[int]) -> str: ...


def connect_scorer(connection: Connection) -> RemoteScorer:
    return RemoteEngine(connection) if _health(connection) else StockVllm(connection)


class RemoteEngine:
    def __init__(self, connection: Connection) -> None:
        self.connection = connection
        self._pending_keys: dict[str, str] = {}  # the caller's key -> the key on the server
        self._acknowledged: list[str] = []
        health = self._checked_health()
        self.takes_weights, self.context_length = health["takes_weights"], health["context_length"]
        self.eos_token_ids: set[int] | None = set(health["eos_token_ids"])

    def info(self) -> EngineInfo:
        health = self._checked_health()
        return EngineInfo(**{item.name: health[item.name] for item in fields(EngineInfo)})

    def load_weights(self, weights: Iterable[tuple[str, Tensor]], version: str = "") -> None:
        """They take effect together, once all have arrived."""
        for number, bucket in enumerate(to_buckets(weights)):
            self.connection.call("PUT", f"/weights/{version}/{number}/", content=safetensors.torch.save(bucket))
        self.connection.call("POST", f"/weights/{version}/")

    def generate(self, requests: Sequence[GenerationRequest], params: SamplingParams) -> list[Generation]:
        answer = self.connection.json("POST", "/generate/", json=_as_body(requests, params))
        return [Generation(**one) for one in answer]

    def advance(self, added: Mapping[str, GenerationRequest], params: SamplingParams) -> dict[str, Generation]:
        # Callers reuse keys between rollouts. A unique suffix lets the server tell a new turn from a retry.
        suffix = f"@{uuid.uuid4().hex[:16]}"
        new_keys = {key: key + suffix for key in added}
        awaited = list(self._pending_keys.values())
        keys = {"keys": list(new_keys.values()), "awaited": awaited, "acknowledged": self._acknowledged}
        answer = self.connection.json("POST", "/advance/", json=_as_body(list(added.values()), params) | keys)
        pending_keys, self._acknowledged = self._pending_keys | new_keys, list(answer)
        self._pending_keys = {key: remote_key for key, remote_key in pending_keys.items() if remote_key not in answer}
        return {
            key: Generation(**answer[remote_key]) for key, remote_key in pending_keys.items() if remote_key in answer
        }

    def score(self, requests: Sequence[ScoreRequest], top_k: int = 0, temperature: float = 1.0) -> list[Scores]:
        body = {"requests": list(map(vars, requests)), "top_k": top_k, "temperature": temperature}
        arrays = safetensors.numpy.load(self.connection.call("POST", "/score/", json=body).content)
        ends = np.cumsum([len(request.token_ids) - request.start for request in requests])[:-1]
        return [
            Scores(*parts) for parts in zip(*(np.split(arrays[name], ends) for name in Scores._fields), strict=True)
        ]

    def decode(self, token_ids: list[int]) -> str:
        return self.connection.json("POST", "/detokenize/", json={"tokens": token_ids})["prompt"]

    def release(self) -> None:
        """The server's memory is its own."""
        self._pending_keys = {}

    def _checked_health(self) -> dict[str, Any]:
        if not (health := _health(self.connection)):
            raise UserError(f"{self.connection.name} is not swift-rlhf's. Start it with `swift rollout`.")
        if health["protocol"] != PROTOCOL_VERSION:
            raise UserError(
                f"{self.connection.name} runs swift-rlhf {health['version']}. Install {__version__} there too."
            )
        return health


class StockVllm:
    eos_token_ids: set[int] | None = None

    def __init__(self, connection: Connection) -> None:
        self.connection = connection
        try:
            (card, *_) = connection.json("GET", "/v1/models", is_quick=True, may_be_missing=True)["data"]
            self._model, self.context_length = card["id"], card["max_model_len"]
        except (TypeError, KeyError, ValueError) as error:
            if isinstance(error, UserError):
                raise
            raise UserError(f"{connection.name} is neither `vllm serve` nor swift-rlhf's `swift deploy`.") from error

    def score(self, requests: Sequence[ScoreRequest], top_k: int = 0, temperature: float = 1.0) -> list[Scores]:
        if temperature != 1:
            raise UserError(f"{self.connection.name} scores given tokens at temperature 1 only. Give --temperature 1.")
        body = {
            "model": self._model,
            "prompt": [r.token_ids for r in requests],
            "max_tokens": 1,
            "prompt_logprobs": top_k,
        }
        choices = sorted(
            self.connection.json("POST", "/v1/completions", json=body)["choices"], key=lambda one: one["index"]
        )
        return [
            as_scores(
                request,
                [{int(i): p["logprob"] for i, p in at.items()} for at in one["prompt_logprobs"][request.start :]],
                top_k,
            )
            for request, one in zip(requests, choices, strict=True)
        ]

    def decode(self, token_ids: list[int]) -> str:
        return self.connection.json("POST", "/detokenize", json={"model": self._model, "tokens": token_ids})["prompt"]


def _as_body(requests: Sequence[GenerationRequest], params: SamplingParams) -> dict[str, Any]:
    settings = vars(params) | {"stop_ids": sorted(params.stop_ids)}
    settings["stop_words"] = params.stop_words.words if params.stop_words else []
    distinct = {request.prompt: request for request in requests}
    numbers = {prompt: number for number, prompt in enumerate(distinct)}
    rows = [{"prompt": numbers[r.prompt], "max_new_tokens": r.max_new_tokens, "seed": r.seed} for r in requests]
    body: dict[str, Any] = {
        "prompts": [[max(i, 0) for i in r.prompt_ids] for r in distinct.values()],
        "requests": rows,
    }
    if images := {numbers[prompt]: r.image_prompt for prompt, r in distinct.items() if r.image_prompt}:
        body["images"] = {
            n: vars(one) | {"files": [b64encode(f).decode() for f in one.files]} for n, one in images.items()
        }
    return body | settings


def _health(connection: Connection) -> dict[str, Any] | None:
    """None if the server is not ours."""
    health = connection.json("GET", "/health", is_quick=True, may_be_missing=True)
    return health if isinstance(health, dict) and "protocol" in health else None
