"""Wraps a store, so that any failure or time-out becomes a StoreError with no password in it."""

import threading
import time
from collections.abc import Callable, Sequence

from hybridserve.tiers.stores.interface import Store, StoreError
from hybridserve.tiers.stores.locations import cause_of
from hybridserve.utils.workers import Workers

MOST_CALLS = 16
"""Reads under way at once, and as many writes. This bounds the threads and values that a hung store holds."""


class _Lane:
    def __init__(self, name: str) -> None:
        self.workers, self.free = Workers(name, MOST_CALLS), threading.Semaphore(MOST_CALLS)


class Guarded:
    """Calls run in threads, since neither a hung disk nor every client can be given a deadline.

    Reads have threads of their own, so they go on while writes hang, as on a folder's lock.
    """

    def __init__(self, store: Store, location: str, timeout: float) -> None:
        self.name = store.name
        self._store, self._location, self._timeout = store, location, timeout
        self._reads, self._writes = _Lane("store-read"), _Lane("store-write")
        self._closed = False

    def has(self, keys: Sequence[str]) -> list[bool]:
        return self._call(self._reads, lambda: self._store.has(keys)) if keys else []

    def get(self, keys: Sequence[str]) -> list[bytes | None]:
        return self._call(self._reads, lambda: self._store.get(keys)) if keys else []

    def put(self, key: str, value: bytes) -> None:
        self._call(self._writes, lambda: self._store.put(key, value))

    def delete(self, key: str) -> None:
        self._call(self._writes, lambda: self._store.delete(key))

    def close(self) -> None:
        if not self._closed:
            self._closed = True
            self._reads.workers.close()
            self._writes.workers.close()
            self._store.close()

    def _call[Result](self, lane: _Lane, call: Callable[[], Result]) -> Result:
        def run() -> Result:
            try:
                return call()
            finally:
                lane.free.release()

        if self._closed:
            raise StoreError("The store is closed.")
        deadline = time.monotonic() + self._timeout
        cause = f"No answer within {self._timeout:g} s"
        if lane.free.acquire(timeout=self._timeout):
            future = lane.workers.submit(run)
            try:
                if (error := future.exception(max(deadline - time.monotonic(), 0))) is None:
                    return future.result()
                cause = cause_of(error, self._location)
            except TimeoutError:
                pass
        # Raised outside any `except`, so that the client's own error is not chained to it.
        raise StoreError(f"{cause}.")
