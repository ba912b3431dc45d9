"""Several engines as one: a trainer's servers, or a server's replicas."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from typing import Any

from torch import Tensor

from swift.infer_engine.protocol import EngineInfo, ReplicaEngine
from swift.model.loading import shortest
from swift.rl_core.packing import group_indices, in_order
from swift.rl_core.requests import Generation, GenerationRequest, SamplingParams, ScoreRequest, Scores


class EnginePool:
    def __init__(self, engines: Sequence[ReplicaEngine]) -> None:
        self._engines = engines
        replicas = self._each(lambda number: engines[number].info().replicas)
        self._slots = [number for number, count in enumerate(replicas) for _ in range(count)]
        self._under_way = [0] * len(engines)

    def info(self) -> EngineInfo:
        """What they all can do."""
        infos = self._each(lambda number: self._engines[number].info())
        versions = {info.weight_version for info in infos}
        return replace(
            min(infos, key=lambda info: info.dtype == "torch.float32"),
            is_vllm=all(info.is_vllm for info in infos),
            context_length=shortest(*(info.context_length for info in infos)),
            max_lora_rank=min(info.max_lora_rank for info in infos),
            replicas=len(self._slots),
            weight_version=versions.pop() if len(versions) == 1 else "",
        )

    def load_weights(self, weights: Iterable[tuple[str, Tensor]], version: str = "") -> None:
        self._under_way = [0] * len(self._engines)
        self._each(lambda number: self._engines[number].load_weights(weights, version))

    def generate(self, requests: Sequence[GenerationRequest], params: SamplingParams) -> list[Generation]:
        groups = group_indices([request.prompt for request in requests])
        return self._shared_out(requests, groups, lambda engine, part: engine.generate(part, params))

    def advance(self, added: Mapping[str, GenerationRequest], params: SamplingParams) -> dict[str, Generation]:
        """A group's turns all go to one engine, which has their earlier tokens cached."""
        shares: list[dict[str, GenerationRequest]] = [{} for _ in self._engines]
        for key, request in added.items():
            # By the group's own number, so that several callers together spread their groups evenly too.
            group_number = int("0" + "".join(filter(str.isdecimal, key.rpartition("/")[0])))
            shares[self._slots[group_number % len(self._slots)]][key] = request

        def advance(number: int) -> dict[str, Generation]:
            is_busy = self._under_way[number] or shares[number]
            finished = self._engines[number].advance(shares[number], params) if is_busy else {}
            self._under_way[number] += len(shares[number]) - len(finished)
            return finished

        return {key: generation for finished in self._each(advance) for key, generation in finished.items()}

    def score(self, requests: Sequence[ScoreRequest], top_k: int = 0, temperature: float = 1.0) -> list[Scores]:
        singly = [[index] for index in range(len(requests))]
        return self._shared_out(requests, singly, lambda engine, part: engine.score(part, top_k, temperature))

    def release(self) -> None:
        self._under_way = [0] * len(self._engines)
        self._each(lambda number: self._engines[number].release())

    def _shared_out(
        self, requests: Sequence[Any], groups: list[list[int]], call: Callable[..., list[Any]]
    ) -> list[Any]:
        shares: list[list[int]] = [[] for _ in self._engines]
        for turn, group in enumerate(groups):
            shares[self._slots[turn % len(self._slots)]] += group
        answers = self._each(lambda n: call(self._engines[n], [requests[i] for i in shares[n]]) if shares[n] else [])
        return in_order(shares, answers)

    def _each(self, call: Callable[[int], Any]) -> list[Any]:
        return concurrently(call, range(len(self._engines)), len(self._engines))


def concurrently(call: Callable[[Any], Any], items: Sequence[Any], at_once: int) -> list[Any]:
    """The first failure, or Ctrl-C, does not wait for the calls that are still out."""
    if len(items) == 1:
        return [call(items[0])]
    threads = ThreadPoolExecutor(at_once)
    try:
        return list(threads.map(call, items))
    finally:
        threads.shutdown(wait=False, cancel_futures=True)
