"""Reads a waiting request's entries from a store in the background."""

import contextlib
import dataclasses
import functools
import itertools
import threading
from collections.abc import Callable, Mapping
from typing import Any

from hybridserve.buffers import Form, size_of
from hybridserve.cache.transfers import Need
from hybridserve.console import log
from hybridserve.tiers import entries
from hybridserve.tiers.finding import find
from hybridserve.tiers.health import Health
from hybridserve.tiers.host import FLAG, Entry
from hybridserve.tiers.keys import Item, Prefix
from hybridserve.tiers.stores import Store, StoreError
from hybridserve.tiers.writer import Writer
from hybridserve.workers import Workers

MOST_BYTES = 2 << 30
"""Held for requests that are still waiting. One alone may hold more."""

_THREADS = 6
_BYTES_AT_ONCE = 64 << 20


@dataclasses.dataclass(eq=False)
class Fetch:
    prefix: Prefix
    need: Need
    entries: dict[str, Entry] = dataclasses.field(default_factory=dict)
    """It grows as they arrive, so whatever came in time can be used."""
    done: bool = False
    cancelled: bool = False
    reserved: int = 0


class Reader:
    def __init__(
        self,
        store: Store,
        in_host: Mapping[str, Entry],
        writer: Writer,
        *,
        forms: Callable[[Item], list[Form]],
        keep: Callable[[Any], Any],
        stateless: bool,
    ) -> None:
        self._store, self._in_host, self._writer = store, in_host, writer
        self._forms, self._keep, self._stateless = forms, keep, stateless
        self.health = Health(f"Reading from {store.name}", "prompts that only it holds are computed")
        self.read = self.damaged = 0
        self.finished = threading.Event()
        """Is set whenever a fetch ends."""
        self._workers, self._room = Workers("read", _THREADS), threading.Condition()
        self._reserved = 0

    @property
    def busy(self) -> bool:
        return self._workers.unfinished > 0

    def start(self, prefix: Prefix, need: Need) -> Fetch:
        fetch = Fetch(prefix, need, done=self.health.paused)
        if not fetch.done:
            self._workers.submit(functools.partial(self._run, fetch))
        return fetch

    def release(self, fetch: Fetch) -> None:
        with self._room:
            self._reserved -= fetch.reserved
            fetch.reserved, fetch.cancelled = 0, True
            self._room.notify_all()

    def close(self) -> None:
        self._workers.close()

    def _run(self, fetch: Fetch) -> None:
        """Where an entry turns out to be missing or damaged, it looks for the next best place."""
        known: dict[str, bool] = {}
        probe = functools.partial(self._probe, fetch, known)
        try:
            while not (fetch.cancelled or self.health.paused):
                found = find(fetch.prefix, fetch.need, probe, stateless=self._stateless)
                absent = [item for item in (found.items if found else ()) if not self._at_hand(fetch, item)]
                if not absent:
                    self.health.worked()
                    break
                self._reserve(fetch, sum(size_of(self._forms(item)) for item in absent))
                self._get(fetch, absent, known)
        except Exception as error:  # whatever goes wrong here must cost hits alone
            self.health.failed(error)
        finally:
            fetch.done = True
            self.finished.set()

    def _at_hand(self, fetch: Fetch, item: Item) -> bool:
        return item.key in fetch.entries or item.key in self._in_host

    def _probe(self, fetch: Fetch, known: dict[str, bool], items: list[Item]) -> list[bool]:
        unknown = [item for item in items if item.key not in known and not self._at_hand(fetch, item)]
        if unknown and not fetch.cancelled:
            keys = [item.key for item in reversed(unknown)]  # as a use, the first chunks count as the latest
            known |= zip(keys, self._store.has(keys), strict=True)
            self._writer.note([key for key in keys if not known[key]], present=False)
            fetch.entries |= {item.key: FLAG for item in unknown if item.tokens is None and known[item.key]}
        return [known.get(item.key, False) or self._at_hand(fetch, item) for item in items]

    def _reserve(self, fetch: Fetch, nbytes: int) -> None:
        with self._room:
            self._room.wait_for(
                lambda: (
                    fetch.cancelled
                    or fetch.reserved
                    or not self._reserved
                    or self._reserved + nbytes <= MOST_BYTES
                )
            )
            if not fetch.cancelled:
                fetch.reserved += nbytes
                self._reserved += nbytes

    def _get(self, fetch: Fetch, items: list[Item], known: dict[str, bool]) -> None:
        """Stops at the first batch with a gap, since nothing past one can be used."""
        count = max(_BYTES_AT_ONCE // max(size_of(self._forms(items[0])), 1), 1)
        for batch in itertools.batched(items, count):
            if fetch.cancelled:
                return
            for item, content in zip(batch, self._store.get([item.key for item in batch]), strict=True):
                known[item.key] = content is not None and self._accept(fetch, item, content)
                self._writer.note([item.key], present=known[item.key])
            if not all(known[item.key] for item in batch):
                return

    def _accept(self, fetch: Fetch, item: Item, content: bytes) -> bool:
        if (arrays := entries.decode(item.key, content, self._forms(item))) is None:
            if not self.damaged:
                log.warning(
                    f"{self._store.name} has a damaged entry, {item.key}. Such entries are computed again."
                )
            self.damaged += 1
            with contextlib.suppress(StoreError):  # a read-only store still serves its other entries
                self._store.delete(item.key)
            return False
        kept = tuple(map(self._keep, arrays))
        fetch.entries[item.key] = Entry(nbytes := size_of(self._forms(item)), lambda: kept)
        with self._room:
            self.read += nbytes
        return True
