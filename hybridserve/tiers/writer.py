"""Writes through to a store in the background. It never holds the engine up: what does not fit is skipped."""

import functools
import math
import threading
import time
from collections import OrderedDict
from collections.abc import Iterable, Mapping
from concurrent import futures

from hybridserve.tiers import entries
from hybridserve.tiers.health import Health
from hybridserve.tiers.host import HostEntry
from hybridserve.tiers.stores import Store
from hybridserve.utils.console import log
from hybridserve.utils.workers import Workers

MOST_CHAINS, MOST_BYTES = 1024, 1 << 30
"""In the queue. Only entries that the host tier does not hold count as bytes."""

QUIET_SECONDS = 1.0
"""A longer wait for the queue is logged."""

_POLL_SECONDS = 0.05
_THREADS = 4
_REMEMBERED = 1 << 16


class StoreWriter:
    def __init__(self, store: Store, in_host: Mapping[str, HostEntry]) -> None:
        self._store, self._in_host = store, in_host
        self.health = Health(f"Writing to {store.name}", "nothing new is stored")
        self.written = self.skipped = 0
        self._queue, self._senders = Workers("write"), Workers("send", _THREADS)
        self._lock = threading.Lock()
        self._pending, self._queued_bytes, self._last_wait_ends = 0, 0, math.inf
        self._has_overflowed = self._closed = False
        self._sent: OrderedDict[str, None] = OrderedDict()

    def probably_has(self, key: str) -> bool:
        """It was queued or seen lately, so it is not worth another copy from the device."""
        return key in self._sent

    def note(self, keys: Iterable[str], *, present: bool) -> None:
        with self._lock:
            for key in keys:
                self._sent.pop(key, None)
                if present:
                    self._sent[key] = None
            while len(self._sent) > _REMEMBERED:
                self._sent.popitem(last=False)

    def accepts(self, nbytes: int) -> bool:
        """Counts a refusal. An empty queue takes any size."""
        full = self._pending >= MOST_CHAINS or (
            self._queued_bytes and self._queued_bytes + nbytes > MOST_BYTES
        )
        if full:
            if not self._has_overflowed:
                log.warning(f"{self._store.name} cannot keep up, so some prefixes are not being stored.")
            self._has_overflowed = True
            self._count_skipped()
        return not (full or self.health.paused)

    def submit(self, chain: list[str], carried: dict[str, HostEntry]) -> None:
        """Each key's entry is `carried`, or in the host tier, or probably in the store already."""
        with self._lock:
            self._pending += 1
            self._queued_bytes += sum(entry.nbytes for entry in carried.values())
        self.note(chain, present=True)
        self._queue.submit(functools.partial(self._write, chain, carried))

    def delete(self, key: str) -> None:
        """Removes a damaged entry, before any later write. Its reader need not wait for a folder's lock."""
        with self._lock:
            self._pending += 1
        self._queue.submit(functools.partial(self._delete, key))

    def flush(self, patience: float = math.inf) -> None:
        """Waits for what is queued. If the wait ends first, the writes go on until `close`."""
        if self._closed or not self._pending:
            return
        start, logged, last = time.monotonic(), False, self._queue.submit(lambda: None)
        while not futures.wait([last], _POLL_SECONDS).done:
            now, left = time.monotonic(), self._pending
            if now >= min(start + patience, self._last_wait_ends):
                log.warning(f"No longer waiting for {self._store.name}, with {left} prefixes unwritten.")
                return
            if not logged and now >= start + QUIET_SECONDS:
                log.info(f"Waiting for {self._store.name} to take {left} prefixes.")
                logged = True

    def stop_waiting(self, after: float) -> None:
        """No `flush` lasts beyond that many seconds from now. A signal handler may call it."""
        self._last_wait_ends = min(self._last_wait_ends, time.monotonic() + after)

    def close(self) -> None:
        """Drops what is still queued."""
        self._closed = True
        self._queue.submit(self._senders.close)  # after the chain that may be using them
        self._queue.close()

    @property
    def _stopped(self) -> bool:
        return self._closed or self.health.paused

    def _count_skipped(self) -> None:
        with self._lock:
            self.skipped += 1

    def _write(self, chain: list[str], carried: dict[str, HostEntry]) -> None:
        missing = chain
        try:
            if not self._stopped:
                missing = self._missing(chain)
                sent = [self._senders.submit(functools.partial(self._send, key, carried)) for key in missing]
                if sent:
                    missing = [key for key, done in zip(missing, sent, strict=True) if not done.result()]
                    if missing and not self._stopped:  # an entry left the host tier before its turn
                        self._count_skipped()
                    self._missing(chain)
        except Exception as error:  # whatever goes wrong here must cost hits alone
            if not self._closed:
                self.health.failed(error)
        finally:
            self.note(missing, present=False)
            with self._lock:
                self._pending -= 1
                self._queued_bytes -= sum(entry.nbytes for entry in carried.values())

    def _delete(self, key: str) -> None:
        try:
            if not self._stopped:
                self._store.delete(key)
        except Exception as error:  # as for a write
            if not self._closed:
                self.health.failed(error)
        finally:
            with self._lock:
                self._pending -= 1

    def _missing(self, chain: list[str]) -> list[str]:
        """Asking also counts as use. The first chunks come last, so that a store evicts them last."""
        present = self._store.has(chain[::-1])[::-1]
        return [key for key, there in zip(chain, present, strict=True) if not there]

    def _send(self, key: str, carried: dict[str, HostEntry]) -> bool:
        if self._stopped or (entry := carried.get(key) or self._in_host.get(key)) is None:
            return False
        self._store.put(key, entries.encode(key, entry.arrays()))
        with self._lock:
            self.written += entry.nbytes
        self.health.worked()
        return True
