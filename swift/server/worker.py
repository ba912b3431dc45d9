"""The thread that runs engine calls one at a time, while the event loop keeps answering health checks."""

import asyncio
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import Any

from starlette.requests import Request

from swift.infer_engine.cancellation import CancelEvent, bind_cancel_event
from swift.infer_engine.protocol import ReplicaEngine
from swift.utils.errors import UserError


class EngineWorker:
    def __init__(self, engine: ReplicaEngine, cancel_event: CancelEvent) -> None:
        self._engine, self._cancel_event = engine, cancel_event
        self._thread = ThreadPoolExecutor(1, initializer=bind_cancel_event, initargs=(cancel_event,))
        self._lock = asyncio.Lock()  # so that `cancel_event` applies to one call only

    async def run(self, function: Callable[..., Any], *arguments: Any) -> Any:
        async with self._lock:
            return await self._submit(function, *arguments)

    async def run_until_disconnect(self, request: Request, function: Callable[..., Any], *arguments: Any) -> Any:
        """Like `run`, but skip or cancel the call if the client of `request`, whose body is read, disconnects."""
        async with self._lock:
            if await request.is_disconnected():
                raise UserError("The client disconnected while its request was queued.")
            result, disconnect = self._submit(function, *arguments), asyncio.ensure_future(request.receive())
            try:
                await asyncio.wait([result, disconnect], return_when=asyncio.FIRST_COMPLETED)
            finally:
                disconnect.cancel()
                if not result.done():
                    self._cancel_event.set()
                    await self._submit(self._finish_cancellation)
            return await result

    def _submit(self, function: Callable[..., Any], *arguments: Any) -> asyncio.Future[Any]:
        return asyncio.wrap_future(self._thread.submit(function, *arguments))

    def _finish_cancellation(self) -> None:
        try:
            self._engine.info()  # a barrier: each replica answers only after its cancelled call has ended
        finally:
            self._cancel_event.clear()
