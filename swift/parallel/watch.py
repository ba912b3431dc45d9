"""A ring of threads that ends every process when one dies or gives up, even those that wait in a collective."""

import os
import threading
from contextlib import suppress
from datetime import timedelta
from typing import Any, NoReturn

import torch
import torch.distributed as dist

from swift.parallel.interrupts import alert_main_thread
from swift.utils.logger import get_logger

MESSAGE_BYTES = 4096
ALERT_MESSAGE = "!"
FOR_EVER = timedelta(days=3650)


class Watch:
    """Each process listens to the one before it for an alert, and then for a cause or, if all is well, nothing.

    A death shows as a closed connection. Unlike a missed heartbeat, a busy process cannot be taken for one.
    """

    def __init__(self, group: Any) -> None:
        rank, size = group.rank(), group.size()
        self._group, self._previous, self._next = group, (rank - 1) % size, (rank + 1) % size
        self._may_alert, self._lock = True, threading.Lock()
        self._thread = threading.Thread(target=self._listen, daemon=True)
        self._thread.start()

    def alert(self) -> None:
        """Has the others drop what they are doing alone, such as waiting for a reward."""
        with self._lock:
            if self._may_alert:
                self._send(ALERT_MESSAGE)

    def stop(self) -> None:
        with self._lock:
            self._send("")
        self._thread.join()

    def abandon(self, cause: str) -> NoReturn:
        get_logger().error("%s", cause)
        self._send(cause, timedelta(seconds=2))
        os._exit(1)

    def _send(self, text: str, limit: timedelta = FOR_EVER) -> None:
        self._may_alert = False
        with suppress(RuntimeError):  # the next may be the one that died
            sending: Any = dist.isend(_as_message(text), self._next, self._group)
            sending.wait(limit)

    def _listen(self) -> None:
        while (text := self._receive()) == ALERT_MESSAGE:
            alert_main_thread()
            self.alert()
        if text:
            self.abandon(text)

    def _receive(self) -> str:
        try:
            dist.recv(message := _as_message(""), self._previous, self._group)
        except RuntimeError:
            return f"Process {self._previous} died. It may have been killed for using too much memory."
        return bytes(message.tolist()).rstrip(b"\0").decode(errors="replace")


def _as_message(text: str) -> torch.Tensor:
    encoded = text.encode(errors="replace")[:MESSAGE_BYTES].ljust(MESSAGE_BYTES, b"\0")
    return torch.frombuffer(bytearray(encoded), dtype=torch.uint8)
