"""SIGTERM and Ctrl-C, held back until stopping would leave a whole step."""

import os
import signal
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache
from typing import Any

ALERT = signal.SIGURG  # another process has failed; with no handler, this signal does nothing
LAUNCHER_VARIABLE = "SWIFT_LAUNCHER_PID"  # the launcher may die before a worker has imported torch
LAUNCHER_POLL_SECONDS = 0.5


class Interrupted(KeyboardInterrupt):
    def __init__(self, number: int) -> None:
        super().__init__(f"Stopped by {signal.Signals(number).name}.")
        self.number = number


def is_main_thread() -> bool:
    return threading.current_thread() is threading.main_thread()


def alert_main_thread() -> None:
    signal.pthread_kill(threading.main_thread().ident or 0, ALERT)


@cache
def watch_launcher() -> None:
    """Sends this worker SIGTERM once its launcher is gone: after SIGKILL, torchrun cannot do so."""
    launcher_pid = int(os.environ.get(LAUNCHER_VARIABLE, os.getppid()))

    def poll_parent() -> None:
        while os.getppid() == launcher_pid:
            time.sleep(LAUNCHER_POLL_SECONDS)
        signal.pthread_kill(threading.main_thread().ident or 0, signal.SIGTERM)

    threading.Thread(target=poll_parent, daemon=True).start()


class Interrupts:
    def __init__(self) -> None:
        self._pending: int | None = None
        self._is_allowed = False

    @contextmanager
    def held(self) -> Iterator[None]:
        """Within this, a signal waits for `allowed`. A second Ctrl-C does not."""
        numbers = (signal.SIGINT, signal.SIGTERM, ALERT) if is_main_thread() else ()
        before = {number: signal.signal(number, self._receive) for number in numbers}
        try:
            yield
        finally:
            self._pending = None
            for number, handler in before.items():
                signal.signal(number, handler)

    @contextmanager
    def allowed(self) -> Iterator[None]:
        was_allowed, self._is_allowed = self._is_allowed, True
        try:
            self.raise_pending()
            yield
        finally:
            self._is_allowed = was_allowed

    def raise_pending(self) -> None:
        if self._pending:
            self._is_allowed = False  # a scheduler and a launcher may each send it, and the second must not cut a save
            raise Interrupted(self._pending)

    def _receive(self, number: int, frame: Any) -> None:
        is_insistent, self._pending = self._pending == number == signal.SIGINT, number
        if self._is_allowed or is_insistent:
            self.raise_pending()
