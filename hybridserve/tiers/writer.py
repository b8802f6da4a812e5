"""Writes through to a store in the background. It never holds the engine up: what does not fit is skipped."""

import functools
import threading
from collections import OrderedDict
from collections.abc import Iterable, Mapping

from hybridserve.console import log
from hybridserve.tiers import entries
from hybridserve.tiers.health import Health
from hybridserve.tiers.host import Entry
from hybridserve.tiers.stores import Store
from hybridserve.workers import Workers

MOST_CHAINS, MOST_BYTES = 1024, 1 << 30
"""In the queue. Only entries that the host tier does not hold count as bytes."""

_THREADS = 4
_REMEMBERED = 1 << 16


class Writer:
    def __init__(self, store: Store, in_host: Mapping[str, Entry]) -> None:
        self._store, self._in_host = store, in_host
        self.health = Health(f"Writing to {store.name}", "nothing new is stored")
        self.written = self.skipped = 0
        self._queue, self._senders = Workers("write"), Workers("send", _THREADS)
        self._lock = threading.Lock()
        self._queued_bytes = 0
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
        full = self._queue.unfinished >= MOST_CHAINS or (
            self._queued_bytes and self._queued_bytes + nbytes > MOST_BYTES
        )
        if full and not self.skipped:
            log.warning(f"{self._store.name} cannot keep up, so some prefixes are not being stored.")
        self.skipped += bool(full)
        return not (full or self.health.paused)

    def submit(self, chain: list[str], carried: dict[str, Entry]) -> None:
        """Each key's entry is `carried`, or in the host tier, or probably in the store already."""
        with self._lock:
            self._queued_bytes += sum(entry.nbytes for entry in carried.values())
        self.note(chain, present=True)
        self._queue.submit(functools.partial(self._write, chain, carried))

    def flush(self) -> None:
        self._queue.wait()

    def close(self) -> None:
        self._queue.close()
        self._senders.close()

    def _write(self, chain: list[str], carried: dict[str, Entry]) -> None:
        missing = chain
        try:
            if not self.health.paused:
                missing = self._missing(chain)
                sent = [self._senders.submit(functools.partial(self._send, key, carried)) for key in missing]
                if sent:
                    missing = [key for key, done in zip(missing, sent, strict=True) if not done.result()]
                    self._missing(chain)
        except Exception as error:  # whatever goes wrong here must cost hits alone
            self.health.failed(error)
        finally:
            self.note(missing, present=False)
            with self._lock:
                self._queued_bytes -= sum(entry.nbytes for entry in carried.values())

    def _missing(self, chain: list[str]) -> list[str]:
        """Asking also counts as use. The first chunks come last, so that a store evicts them last."""
        return [
            key for key, there in zip(chain, self._store.has(chain[::-1])[::-1], strict=True) if not there
        ]

    def _send(self, key: str, carried: dict[str, Entry]) -> bool:
        if self.health.paused or (entry := carried.get(key) or self._in_host.get(key)) is None:
            return False
        self._store.put(key, entries.encode(key, entry.arrays()))
        with self._lock:
            self.written += entry.nbytes
        self.health.worked()
        return True
