"""Lets work on a worker thread stop between its parts, once nobody waits for its result."""

import contextvars
import threading
from collections.abc import Callable
from concurrent.futures import CancelledError

_cancelled: contextvars.ContextVar[threading.Event | None] = contextvars.ContextVar("cancelled", default=None)


def run_until[Result](cancelled: threading.Event, work: Callable[[], Result]) -> Result:
    """Runs `work`, which stops at its first `checkpoint` after `cancelled` is set."""
    token = _cancelled.set(cancelled)
    try:
        return work()
    finally:
        _cancelled.reset(token)


def checkpoint() -> None:
    """Raises `CancelledError` if this thread's work is no longer wanted."""
    if (cancelled := _cancelled.get()) and cancelled.is_set():
        raise CancelledError
