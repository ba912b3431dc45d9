"""Cooperative cancellation. A server sets the event when a client disconnects, and engines poll it between steps."""

import multiprocessing.synchronize
import threading
from contextvars import ContextVar

from swift.utils.errors import UserError

CancelEvent = threading.Event | multiprocessing.synchronize.Event
_cancel_event: ContextVar[CancelEvent | None] = ContextVar("cancel_event", default=None)


def bind_cancel_event(event: CancelEvent) -> None:
    """Make `event` cancel the engine calls of the current thread."""
    _cancel_event.set(event)


def raise_if_cancelled() -> None:
    if (event := _cancel_event.get()) and event.is_set():
        raise UserError("The request was cancelled, because its client disconnected or the server is stopping.")
