"""Keeps an engine at work for coroutines that each await a completion."""

import asyncio
from collections.abc import Callable, Mapping
from concurrent.futures import Executor
from functools import partial

from swift.rl_core.requests import Generation, GenerationRequest, SamplingParams

Advance = Callable[[Mapping[str, GenerationRequest], SamplingParams], dict[str, Generation]]
SETTLING_ROUNDS = 20  # of the event loop, so that turns which are ready together share a prefill


class Pump:
    def __init__(self, advance: Advance) -> None:
        self._advance, self._has_work = advance, asyncio.Event()
        self._futures: dict[str, asyncio.Future[Generation]] = {}
        self._unsent: dict[SamplingParams, dict[str, GenerationRequest]] = {}

    async def generate(self, key: str, request: GenerationRequest, params: SamplingParams) -> Generation:
        self._futures[key] = future = asyncio.get_running_loop().create_future()
        self._unsent.setdefault(params, {})[key] = request
        self._has_work.set()
        return await future

    async def run(self, thread: Executor | None) -> None:
        """Until it is cancelled. With no `thread`, the engine takes turns with the coroutines."""
        params, loop = SamplingParams(), asyncio.get_running_loop()
        while await self._has_work.wait():
            for _ in range(SETTLING_ROUNDS):
                await asyncio.sleep(0)
            by_params, self._unsent = self._unsent or {params: {}}, {}
            for params, added in by_params.items():
                work = partial(self._advance, added, params)
                self._deliver(await loop.run_in_executor(thread, work) if thread else work())
            if not self._futures:
                self._has_work.clear()

    def _deliver(self, finished: dict[str, Generation]) -> None:
        for key, generation in finished.items():
            if (future := self._futures.pop(key, None)) and not future.cancelled():  # a plugin may have given up
                future.set_result(generation)
