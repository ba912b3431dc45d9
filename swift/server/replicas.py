"""A server's copies of the model, each in a process of its own that ends when the server does."""

import multiprocessing
import os
import threading
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from typing import Any

import torch

from swift.infer_engine.cancellation import CancelEvent, bind_cancel_event
from swift.infer_engine.protocol import ReplicaEngine
from swift.utils.errors import UserError

SPAWN_CONTEXT = multiprocessing.get_context("spawn")
_engine: Any = None  # in a replica's process


class Replica:
    """Has an engine's methods, and runs them over there. It starts in the background, so that all start together."""

    def __init__(
        self, build: Callable[[], ReplicaEngine], devices: list[str], threads: int, cancel_event: CancelEvent
    ) -> None:
        self._process = ProcessPoolExecutor(1, SPAWN_CONTEXT, bind_cancel_event, (cancel_event,))
        self._started = self._process.submit(_start, build, devices, threads)

    def __getattr__(self, method: str) -> Callable[..., Any]:
        self._started.result()
        return lambda *arguments: self._process.submit(_call, method, arguments).result()


def start_replicas(
    build: Callable[[], ReplicaEngine], count: int, gpus_each: int, cancel_event: CancelEvent
) -> list[Any]:
    visible = os.environ.get("CUDA_VISIBLE_DEVICES")
    gpus = (
        visible.split(",") if visible else list(map(str, range(torch.cuda.device_count())))
    ) * torch.cuda.is_available()
    if gpus and len(gpus) < count * gpus_each:
        raise UserError(f"--vllm_data_parallel_size {count} needs {count * gpus_each} GPUs, but there are {len(gpus)}.")
    threads = max(1, torch.get_num_threads() // count)
    return [
        Replica(build, gpus[number * gpus_each : (number + 1) * gpus_each], threads, cancel_event)
        for number in range(count)
    ]


def _start(build: Callable[[], ReplicaEngine], devices: list[str], threads: int) -> None:
    global _engine
    threading.Thread(target=_end_with_parent, daemon=True).start()
    if devices:
        os.environ["CUDA_VISIBLE_DEVICES"] = ",".join(devices)
    torch.set_num_threads(threads)
    _engine = build()


def _end_with_parent() -> None:
    """Even if the parent is killed, and so runs no clean-up."""
    parent = multiprocessing.parent_process()
    assert parent
    parent.join()
    os._exit(1)


def _call(method: str, arguments: tuple[Any, ...]) -> Any:
    return getattr(_engine, method)(*arguments)
