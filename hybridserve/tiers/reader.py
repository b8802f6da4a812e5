"""Reads a waiting request's entries from a store in the background."""

import functools
import itertools
import threading
from collections.abc import Callable, Mapping
from typing import Any

from hybridserve.cache.transfers import Need
from hybridserve.tiers import entries
from hybridserve.tiers.fetches import Fetch, Holdings
from hybridserve.tiers.finding import find
from hybridserve.tiers.health import Health
from hybridserve.tiers.host import HostEntry
from hybridserve.tiers.keys import Item, Prefix
from hybridserve.tiers.stores import Store
from hybridserve.tiers.writer import StoreWriter
from hybridserve.utils.buffers import Form, size_of
from hybridserve.utils.console import log
from hybridserve.utils.workers import Workers

_THREADS = 6
_BYTES_AT_ONCE = 64 << 20


class StoreReader:
    def __init__(
        self,
        store: Store,
        in_host: Mapping[str, HostEntry],
        writer: StoreWriter,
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
        self._workers, self._lock = Workers("read", _THREADS), threading.Lock()
        self._holdings = Holdings(self._submit)
        self._has_given_up = False

    @property
    def busy(self) -> bool:
        return self._workers.unfinished > 0

    def start(self, prefix: Prefix, need: Need) -> Fetch:
        self.look(fetch := Fetch(prefix, need), need)
        return fetch

    def look(self, fetch: Fetch, need: Need) -> None:
        """For a fetch that is new or done. It keeps what it has read."""
        fetch.need, fetch.known, fetch.left_to_host, fetch.done = need, {}, set(), self.health.paused
        if not fetch.done:
            self._submit(fetch)

    def release(self, fetch: Fetch) -> None:
        self._holdings.release(fetch)

    def give_up(self, fetch: Fetch, seconds: float) -> None:
        """It may have waited for a thread or for room, so this is no failure. A late call raises its own."""
        self.release(fetch)
        if not self._has_given_up:
            log.warning(
                f"A request's reads from {self._store.name} took over {seconds:g} seconds (hicache_timeout). "
                "Such requests compute what has not arrived."
            )
        self._has_given_up = True

    def close(self) -> None:
        self._workers.close()

    def _submit(self, fetch: Fetch) -> None:
        self._workers.submit(functools.partial(self._run, fetch))

    def _run(self, fetch: Fetch) -> None:
        try:
            if not self._advance(fetch):
                return
        except Exception as error:  # whatever goes wrong here must cost hits alone
            self.health.failed(error)
            self._holdings.stop_reading(fetch)
        fetch.done = True
        self.finished.set()

    def _advance(self, fetch: Fetch) -> bool:
        """Returns whether it has ended. Past a missing or damaged entry, it takes the next best place."""
        probe = functools.partial(self._probe, fetch)
        while not (fetch.cancelled or self.health.paused):
            found = find(fetch.prefix, fetch.need, probe, stateless=self._stateless)
            absent = [item for item in (found.items if found else ()) if not self._at_hand(fetch, item)]
            if not absent:
                self.health.worked()
                break
            to_read = self._holdings.claim(fetch, {item.key: size_of(self._forms(item)) for item in absent})
            if to_read is None:
                return False
            if to_read:
                self._get(fetch, [item for item in absent if item.key in to_read])
                self._holdings.stop_reading(fetch)
        return True

    def _at_hand(self, fetch: Fetch, item: Item) -> bool:
        if fetch.entry(item.key):
            return True
        if in_host := item.key in self._in_host:
            fetch.left_to_host.add(item.key)
        return in_host

    def _probe(self, fetch: Fetch, items: list[Item]) -> list[bool]:
        known = fetch.known
        unknown = [item for item in items if item.key not in known and not self._at_hand(fetch, item)]
        if unknown and not fetch.cancelled:
            keys = [item.key for item in reversed(unknown)]  # as a use, the first chunks count as the latest
            known |= zip(keys, self._store.has(keys), strict=True)
            self._writer.note([key for key in keys if not known[key]], present=False)
            fetch.flags |= {item.key for item in unknown if item.tokens is None and known[item.key]}
        return [known.get(item.key, False) or self._at_hand(fetch, item) for item in items]

    def _get(self, fetch: Fetch, items: list[Item]) -> None:
        """Stops at the first batch with a gap, since nothing past one can be used."""
        count, known = max(_BYTES_AT_ONCE // max(size_of(self._forms(items[0])), 1), 1), fetch.known
        for batch in itertools.batched(items, count):
            if fetch.cancelled:
                return
            for item, content in zip(batch, self._store.get([item.key for item in batch]), strict=True):
                known[item.key] = content is not None and self._accept(fetch, item, content)
                self._writer.note([item.key], present=known[item.key])
            if not all(known[item.key] for item in batch):
                return
            self._holdings.wake()

    def _accept(self, fetch: Fetch, item: Item, content: bytes) -> bool:
        if (arrays := entries.decode(item.key, content, self._forms(item))) is None:
            if not self.damaged:
                log.warning(
                    f"{self._store.name} has a damaged entry, {item.key}. Such entries are computed again."
                )
            self.damaged += 1
            self._writer.delete(item.key)
            return False
        kept = tuple(map(self._keep, arrays))
        fetch.shares[item.key].entry = HostEntry(nbytes := size_of(self._forms(item)), lambda: kept)
        with self._lock:
            self.read += nbytes
        return True
