"""An engine together with the job of keeping it on the policy's present weights."""

import uuid
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import TypeVar

import torch

from swift.arguments import RLHFConfig
from swift.infer_engine.chat_engine import built_in_engine, sync_engine
from swift.infer_engine.protocol import Engine, ReplicaEngine
from swift.model.device import naming_memory_errors
from swift.model.export import exported_weights
from swift.model.policy import Policy
from swift.parallel.world import World
from swift.rl_core.data import IGNORED, OnPolicySample
from swift.rl_core.packing import group_indices
from swift.rl_core.requests import Generation, GenerationRequest, SamplingParams, ScoreRequest
from swift.rlhf_trainers.passes import Passes
from swift.trainers.backend import Backend
from swift.trainers.metrics import Metrics
from swift.utils.errors import UserError

T = TypeVar("T")
PROBE_TOKENS = 32  # from each end of a prompt, and twice as many of its completion
MAX_GAPS = {True: 0.02, False: 0.2}  # by whether both sides are in float32


class Sampler(ABC):
    engine: Engine
    _is_serving = False

    @contextmanager
    def serving(self, label: str, metrics: Metrics) -> Iterator[None]:
        """Within this, `generate` samples from the present weights, which `label` names. It may be nested."""
        if self._is_serving:
            yield
            return
        with ExitStack() as afterwards:
            try:
                self._is_serving = True
                self._begin(label, metrics, afterwards)
                yield
            finally:
                self._is_serving = False

    @abstractmethod
    def generate(self, requests: Sequence[GenerationRequest], params: SamplingParams) -> list[Generation]:
        """Every process passes all the requests and gets all the completions."""

    def advance(self, added: Mapping[str, GenerationRequest], params: SamplingParams) -> dict[str, Generation]:
        """For this process's own trajectories."""
        return self.engine.advance(added, params)

    @abstractmethod
    def _begin(self, label: str, metrics: Metrics, afterwards: ExitStack) -> None: ...


class BuiltInSampler(Sampler):
    """It runs the policy's own weights. Sharded ones are gathered for each rollout, so decoding has no collectives."""

    def __init__(self, policy: Policy, max_rows: int, world: World) -> None:
        self._policy, self._max_rows, self._world = policy, max_rows, world
        if not policy.weights.is_sharded:
            self.engine = built_in_engine(policy, max_rows)

    def generate(self, requests: Sequence[GenerationRequest], params: SamplingParams) -> list[Generation]:
        return self._world.shared_out(requests, _by_prompt(requests), lambda own: self.engine.generate(own, params))

    def _begin(self, label: str, metrics: Metrics, afterwards: ExitStack) -> None:
        with metrics.timing("sampling"):
            with naming_memory_errors("gathering"):
                whole = self._policy.whole()
            if whole is not self._policy:
                self.engine = built_in_engine(whole, self._max_rows)
                afterwards.callback(delattr, self, "engine")
            afterwards.callback(self.engine.release)
            sync_engine(self.engine, whole)


class SyncedSampler(Sampler):
    """For an engine with a copy. After each sync, every replica must score a recent text as the trainer does.

    Colocated, each process has an engine or a tensor-parallel part of one. Servers hear from the first process alone.
    """

    engine: ReplicaEngine

    def __init__(
        self, engine: ReplicaEngine, policy: Policy, backend: Backend, passes: Passes, args: RLHFConfig, text: list[int]
    ) -> None:
        self.engine, self._policy, self._backend, self._world = engine, policy, backend, passes.world
        self._passes, self._args, self._probe = passes.own(), args, text[: 4 * PROBE_TOKENS]
        self._run, self._version = self._world.on_first(lambda: uuid.uuid4().hex[:12]), ""
        self._is_colocated = args.vllm_mode == "colocate"
        self._pending_requests: dict[str, GenerationRequest] = {}

    def generate(self, requests: Sequence[GenerationRequest], params: SamplingParams) -> list[Generation]:
        world, generate = self._world, partial(self.engine.generate, params=params)
        if self._is_colocated:
            team = min(self._args.vllm_tensor_parallel_size, world.size)
            generations = world.shared_out(requests, _by_prompt(requests), generate, team)
        else:
            generations = world.on_first(partial(generate, requests))
        self._check_versions(generations)
        self._update_probe(requests[0], generations[0])
        return generations

    def _update_probe(self, request: GenerationRequest, generation: Generation) -> None:
        prompt = [token for token in request.prompt_ids if token >= 0]
        ends = [*prompt[:PROBE_TOKENS], *prompt[PROBE_TOKENS:][-PROBE_TOKENS:]]
        self._probe = ends + generation.token_ids[: 2 * PROBE_TOKENS]

    def _begin(self, label: str, metrics: Metrics, afterwards: ExitStack) -> None:
        args, self._version = self._args, f"{self._run}-{label}"
        with metrics.timing("sync"), ExitStack() as awake:
            awake.callback(self.engine.release)
            info, expected = self._where_engine_is(self.engine.info), None
            self._pending_requests.clear()
            self._probe = self._world.on_first(lambda: self._probe)  # each process samples different turns
            probe = ScoreRequest(tuple(self._probe[: info.context_length and info.context_length - 1]), 1)
            if info.weight_version != self._version:
                self._send(exported_weights(self._policy.weights, info.max_lora_rank))
                expected = self._own_logprobs(probe, with_spare_ids=info.is_vllm)
            if self._is_colocated:
                afterwards.enter_context(self._backend.offloaded(args.offload_model, args.offload_optimizer))
            afterwards.push(awake.pop_all())  # vLLM sleeps before the model comes back
            if expected is not None:
                limit = args.max_sync_gap or MAX_GAPS[info.dtype == str(self._policy.dtype) == "torch.float32"]
                for scores in self._where_engine_is(partial(self.engine.score, [probe] * info.replicas)):
                    self._check(torch.tensor(scores.logprobs) - expected, limit, metrics)

    def advance(self, added: Mapping[str, GenerationRequest], params: SamplingParams) -> dict[str, Generation]:
        self._pending_requests.update(added)
        finished = self.engine.advance(added, params)
        self._check_versions(finished.values())
        for key, generation in finished.items():
            if request := self._pending_requests.pop(key, None):
                self._update_probe(request, generation)
        return finished

    def _check_versions(self, generations: Iterable[Generation]) -> None:
        if others := {one.weight_version for one in generations} - {self._version}:
            raise UserError(
                f"The sampler used the weights {others.pop() or 'that it started with'}, not {self._version}. "
                "Its server was restarted, or another trainer is using it."
            )

    def _where_engine_is(self, call: Callable[[], T]) -> T:
        return call() if self._is_colocated else self._world.on_first(call)

    def _send(self, weights: Iterable[tuple[str, torch.Tensor]]) -> None:
        if self._policy.weights.is_sharded and not self._is_colocated:
            # Reading them is a collective, which servers' threads and retries cannot take part in.
            weights = [(name, weight.cpu()) for name, weight in weights if self._world.is_first]
        self._where_engine_is(partial(self.engine.load_weights, weights, self._version))

    def _own_logprobs(self, probe: ScoreRequest, with_spare_ids: bool) -> torch.Tensor:
        """vLLM leaves a padded head's spare ids in the softmax when it scores given tokens."""
        ids = list(probe.token_ids)
        sample = OnPolicySample([], encoded={"input_ids": ids, "labels": [IGNORED, *ids[1:]]})
        return self._passes.by_sample(
            [sample], lambda inputs: self._policy(**inputs, with_spare_ids=with_spare_ids).logprobs.cpu()
        )[0]

    def _check(self, differences: torch.Tensor, limit: float, metrics: Metrics) -> None:
        # Experts may be routed otherwise for a few tokens, so each counts for little, and chance is allowed for.
        gaps = differences.abs().nan_to_num(nan=1).clamp(max=1)
        metrics.add_maximum("sync_gap", gaps.mean())
        if gaps.mean() - 2 * gaps.std() / len(gaps) ** 0.5 > limit:
            raise UserError(
                f"The sampler is not running the policy: after a sync, its log-probs are {gaps.mean():.3f} from the "
                f"trainer's on average, and rounding explains {limit:g}. Check that it serves the same --model. "
                "If it is quantised on purpose, raise --max_sync_gap."
            )


def _by_prompt(requests: Sequence[GenerationRequest]) -> list[list[int]]:
    return group_indices([request.prompt for request in requests])
