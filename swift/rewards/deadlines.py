"""Time limits on users' code, plain or async."""

import asyncio
import faulthandler
import signal
import threading
import time
from collections.abc import Awaitable, Coroutine, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, nullcontext
from functools import cache
from typing import Any, TypeVar

# Rewards stay in the main thread because checkers set alarms of their own, which is also why this is not SIGALRM.
_SIGNAL = signal.SIGVTALRM
_GRACE_SECONDS = 1.0
_STDERR_DESCRIPTOR = 2  # in a notebook, sys.stderr has none
CLEAN_UP_SECONDS = 10.0
EXIT_GRACE_SECONDS = 20.0
T = TypeVar("T")


class Overdue(BaseException):
    """Not an Exception, which rewards commonly catch and turn into a score."""


@contextmanager
def time_limit(seconds: float) -> Iterator[None]:
    """Raises Overdue inside the block. If the block still does not end, prints the stacks and exits with status 1."""
    is_main_thread = threading.current_thread() is threading.main_thread()
    # Native code may never check for signals. This watchdog is a C thread, which needs no GIL.
    faulthandler.dump_traceback_later(seconds + EXIT_GRACE_SECONDS, exit=True, file=_STDERR_DESCRIPTOR)
    try:
        with _interrupt_after(seconds) if is_main_thread else nullcontext():  # only that thread handles signals
            yield
    finally:
        faulthandler.cancel_dump_traceback_later()


@contextmanager
def _interrupt_after(seconds: float) -> Iterator[None]:
    is_over, deadline = threading.Event(), time.monotonic() + seconds

    def interrupt(*_: Any) -> None:
        if not is_over.is_set() and time.monotonic() >= deadline:
            raise Overdue

    def watch() -> None:
        wait = seconds
        while not is_over.wait(wait):  # again and again, in case a bare `except` swallows it
            signal.pthread_kill(threading.main_thread().ident or 0, _SIGNAL)
            wait = _GRACE_SECONDS

    previous, watcher = signal.signal(_SIGNAL, interrupt), threading.Thread(target=watch, daemon=True)
    watcher.start()
    # The watcher cannot run while the block holds the GIL, so the kernel's CPU timer sends the same signal.
    signal.setitimer(signal.ITIMER_VIRTUAL, min(seconds, _GRACE_SECONDS), _GRACE_SECONDS)
    try:
        yield
    finally:
        is_over.set()
        signal.setitimer(signal.ITIMER_VIRTUAL, 0)
        watcher.join()
        signal.signal(_SIGNAL, previous)


def await_all(awaitables: Sequence[Awaitable[Any]], seconds: float) -> list[Any]:
    """Each one's result or exception, which is Overdue if it ran out of time."""

    async def together() -> list[Any]:
        tasks = [asyncio.ensure_future(one) for one in awaitables]
        _, late = await asyncio.wait(tasks, timeout=seconds)
        for task in late:
            task.cancel()
        await asyncio.wait(tasks, timeout=_GRACE_SECONDS)
        return [Overdue() if task in late else task.exception() or task.result() for task in tasks]

    with time_limit(seconds + 2 * _GRACE_SECONDS):  # for one that blocks the loop instead of awaiting
        return run_async(together())


def run_async(work: Coroutine[Any, Any, T]) -> T:
    """If a signal cuts it short, it is cancelled and given time to clean up."""
    try:
        asyncio.get_running_loop()
    except RuntimeError:
        pass
    else:  # as in a notebook, whose thread cannot run a second loop
        with ThreadPoolExecutor(1) as helper:
            return helper.submit(lambda: run_async(work)).result()
    task = (loop := _event_loop()).create_task(work)
    try:
        return loop.run_until_complete(task)
    except KeyboardInterrupt:
        task.cancel()
        loop.run_until_complete(asyncio.wait([task], timeout=CLEAN_UP_SECONDS))
        raise


@cache
def _event_loop() -> asyncio.AbstractEventLoop:
    """One for good, because the clients that rewards keep are bound to the loop that they first ran in."""
    return asyncio.new_event_loop()
