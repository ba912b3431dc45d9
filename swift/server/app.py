"""The routes. A request holds JSON or safetensors: nothing is unpickled, and no path or URL in one is opened."""

import json
from collections.abc import Iterable
from dataclasses import asdict, fields
from typing import Annotated, Any

import numpy as np
import safetensors.numpy
from fastapi import FastAPI, Path, Request, Response
from fastapi.exceptions import RequestValidationError
from fastapi.responses import JSONResponse

from swift.infer_engine.cancellation import CancelEvent
from swift.infer_engine.protocol import ReplicaEngine
from swift.infer_engine.remote_engine import PROTOCOL_VERSION
from swift.rl_core.requests import (
    Generation,
    GenerationRequest,
    ImagePrompt,
    SamplingParams,
    ScoreRequest,
    Scores,
    StopWords,
)
from swift.server.bodies import MAX_REQUESTS, AdvanceBody, DetokenizeBody, GenerateBody, ScoreBody
from swift.server.guard import HEALTH_PATHS, Guard
from swift.server.staging import Staging
from swift.server.worker import EngineWorker
from swift.template import Template
from swift.utils.errors import UserError
from swift.version import __version__

Version = Annotated[str, Path(pattern=r"^[\w-]{1,64}$")]


class Routes:
    """`staging` is None in a teacher, whose weights nobody may change."""

    def __init__(
        self,
        engine: ReplicaEngine,
        template: Template,
        vocab_size: int,
        eos_token_ids: set[int],
        max_logprobs: int,
        staging: Staging | None,
        cancel_event: CancelEvent,
    ) -> None:
        self._engine, self._template, self._staging = engine, template, staging
        self._vocab_size, self._max_logprobs, self._info = vocab_size, max_logprobs, engine.info()
        self._eos_token_ids = sorted(eos_token_ids)
        self._turns: dict[str, Generation | None] = {}  # None while running; a result stays until acknowledged
        self._worker = EngineWorker(engine, cancel_event)

    async def health(self) -> dict[str, Any]:
        about = {"protocol": PROTOCOL_VERSION, "version": __version__, "takes_weights": self._staging is not None}
        return about | {"eos_token_ids": self._eos_token_ids} | asdict(self._info)

    async def generate(self, body: GenerateBody, request: Request) -> Response:
        generations = await self._worker.run_until_disconnect(request, self._engine.generate, *self._requests(body))
        return _as_json(list(map(vars, generations)))

    async def advance(self, body: AdvanceBody) -> Response:
        if len(body.keys) != len(body.requests):
            raise UserError("Each request needs one key.")
        requests, params = self._requests(body)
        added = dict(zip(body.keys, requests, strict=True))
        finished = await self._worker.run(self._advance, added, params, body.awaited, body.acknowledged)
        return _as_json({key: vars(generation) for key, generation in finished.items()})

    def _advance(
        self, added: dict[str, GenerationRequest], params: SamplingParams, awaited: list[str], acknowledged: list[str]
    ) -> dict[str, Generation]:
        """Idempotent: a retry starts no turn again, and returns every result that the lost response had."""
        for key in acknowledged:
            self._turns.pop(key, None)
        if not self._turns.keys() >= set(awaited):
            raise UserError("This server has lost turns that were under way. It was restarted, or given new weights.")
        new = {key: request for key, request in added.items() if key not in self._turns}
        if len(self._turns) + len(new) > MAX_REQUESTS:
            raise UserError(f"At most {MAX_REQUESTS} turns may be under way.")
        finished = self._engine.advance(new, params)
        self._turns |= dict.fromkeys(new) | finished
        return {key: one for key in (*added, *awaited) if (one := self._turns[key])}

    def _requests(self, body: GenerateBody) -> tuple[list[GenerationRequest], SamplingParams]:
        if any(one.prompt >= len(body.prompts) for one in body.requests):
            raise UserError("A request names a prompt that was not sent.")
        prompts = [tuple(ids) for ids in body.prompts]
        if body.images and not self._info.is_vllm:
            raise UserError("A server takes images only with vLLM.")
        images = {
            n: ImagePrompt(tuple(i.token_ids), tuple(i.files), i.max_pixels, tuple(i.size))
            for n, i in body.images.items()
        }
        requests = [
            GenerationRequest(prompts[one.prompt], one.max_new_tokens, one.seed, None, images.get(one.prompt))
            for one in body.requests
        ]
        self._check(
            [*prompts, *(one.token_ids for one in images.values())],
            max((len(one.prompt_ids) + one.max_new_tokens for one in requests), default=0),
        )
        settings = body.model_dump(include={item.name for item in fields(SamplingParams)})
        settings["stop_ids"] = frozenset(body.stop_ids)
        settings["stop_words"] = StopWords(tuple(body.stop_words), self._template.decode) if body.stop_words else None
        return requests, SamplingParams(**settings)

    async def score(self, body: ScoreBody, request: Request) -> Response:
        requests = [ScoreRequest(tuple(one.token_ids), one.start) for one in body.requests]
        self._check((one.token_ids for one in requests), max(len(one.token_ids) for one in requests) + 1)
        if any(one.start >= len(one.token_ids) for one in requests):
            raise UserError("A request has no tokens after its start.")
        if body.top_k > self._max_logprobs:
            raise UserError(
                f"The top {body.top_k} were asked for, but the server has --max_logprobs {self._max_logprobs}."
            )
        scores = await self._worker.run_until_disconnect(
            request, self._engine.score, requests, body.top_k, body.temperature
        )
        arrays = dict(zip(Scores._fields, map(np.concatenate, zip(*scores, strict=True)), strict=True))
        return Response(safetensors.numpy.save(arrays), media_type="application/octet-stream")

    async def detokenize(self, body: DetokenizeBody) -> dict[str, str]:
        self._check([body.tokens], 0)
        return {"prompt": self._template.decode(body.tokens)}

    async def add_weights(
        self, version: Version, number: Annotated[int, Path(ge=0, lt=10**5)], request: Request
    ) -> None:
        await self._worker.run(self._stage().add, version, number, await request.body())

    async def commit_weights(self, version: Version) -> None:
        await self._worker.run(self._commit, self._stage(), version)

    def _commit(self, staging: Staging, version: str) -> None:
        if self._info.weight_version == version:  # the caller missed the answer, and is asking again
            return
        try:
            self._engine.load_weights(staging.checked(version, self._info.max_lora_rank), version)
        finally:
            staging.clear()
            self._turns = {}
            self._info = self._engine.info()

    def _stage(self) -> Staging:
        if self._staging is None:
            raise UserError("This is `swift deploy`, whose weights stay as they are. Start it with `swift rollout`.")
        return self._staging

    def _check(self, sequences: Iterable[Iterable[int]], length: int) -> None:
        if (highest := max(map(max, sequences), default=0)) >= self._vocab_size:
            raise UserError(f"The token id {highest} is beyond this model's {self._vocab_size}. Is it another model?")
        if length > (context := self._info.context_length or length):
            raise UserError(f"A sequence needs {length} tokens, but the server's context has {context}.")


def build_app(routes: Routes, key: str, is_user_key: bool) -> FastAPI:
    app = FastAPI(openapi_url=None)
    for path in HEALTH_PATHS:
        app.get(path)(routes.health)
    app.post("/generate/")(routes.generate)
    app.post("/advance/")(routes.advance)
    app.post("/score/")(routes.score)
    app.post("/detokenize/")(routes.detokenize)
    app.put("/weights/{version}/{number}/")(routes.add_weights)
    app.post("/weights/{version}/")(routes.commit_weights)
    app.add_exception_handler(RequestValidationError, _invalid)
    app.add_exception_handler(UserError, lambda request, error: JSONResponse({"detail": str(error)}, 400))
    app.add_exception_handler(Exception, lambda request, error: JSONResponse({"detail": repr(error)}, 500))
    app.add_middleware(Guard, key=key, is_user_key=is_user_key)
    return app


def _as_json(value: Any) -> Response:
    """Python's own encoder lets a NaN log-prob through, for the trainer to explain."""
    return Response(json.dumps(value), media_type="application/json")


def _invalid(request: Request, error: Any) -> JSONResponse:
    """Only the first fault, and without the input, which FastAPI would send back whole."""
    first = error.errors()[0]
    return JSONResponse({"detail": f"{'.'.join(map(str, first['loc']))[:200]}: {first['msg']}"}, 400)
