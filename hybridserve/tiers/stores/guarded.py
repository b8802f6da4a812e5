"""Wraps a store, so that any failure or time-out becomes a StoreError with no password in it."""

import threading
import time
from collections.abc import Callable, Sequence

from hybridserve.tiers.stores.interface import Store, StoreError
from hybridserve.tiers.stores.locations import cause_of
from hybridserve.utils.workers import Workers

MOST_CALLS = 16
"""Under way at once. This bounds the threads and the values that a hung store can hold."""


class Guarded:
    """Calls run in threads, since neither a hung disk nor every client can be given a deadline."""

    def __init__(self, store: Store, location: str, timeout: float) -> None:
        self.name = store.name
        self._store, self._location, self._timeout = store, location, timeout
        self._workers = Workers("store", MOST_CALLS)
        self._free = threading.Semaphore(MOST_CALLS)
        self._closed = False

    def has(self, keys: Sequence[str]) -> list[bool]:
        return self._call(lambda: self._store.has(keys)) if keys else []

    def get(self, keys: Sequence[str]) -> list[bytes | None]:
        return self._call(lambda: self._store.get(keys)) if keys else []

    def put(self, key: str, value: bytes) -> None:
        self._call(lambda: self._store.put(key, value))

    def delete(self, key: str) -> None:
        self._call(lambda: self._store.delete(key))

    def close(self) -> None:
        if not self._closed:
            self._closed = True
            self._workers.close()
            self._store.close()

    def _call[Result](self, call: Callable[[], Result]) -> Result:
        def run() -> Result:
            try:
                return call()
            finally:
                self._free.release()

        if self._closed:
            raise StoreError("The store is closed.")
        deadline = time.monotonic() + self._timeout
        cause = f"No answer within {self._timeout:g} s"
        if self._free.acquire(timeout=self._timeout):
            future = self._workers.submit(run)
            try:
                if (error := future.exception(max(deadline - time.monotonic(), 0))) is None:
                    return future.result()
                cause = cause_of(error, self._location)
            except TimeoutError:
                pass
        # Raised outside any `except`, so that the client's own error is not chained to it.
        raise StoreError(f"{cause}.")
