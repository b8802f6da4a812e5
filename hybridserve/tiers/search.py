"""One waiting request's look into the tiers."""

import time
from typing import NamedTuple

from hybridserve.cache.transfers import Need, Offer
from hybridserve.tiers.finding import find
from hybridserve.tiers.host import Entry, HostTier
from hybridserve.tiers.keys import Item, Prefix
from hybridserve.tiers.reader import Fetch, Reader


class Offered(NamedTuple):
    prefix: Prefix
    entries: dict[str, Entry]


class Search:
    def __init__(
        self, prefix: Prefix, host: HostTier, reader: Reader | None, *, timeout: float, stateless: bool
    ) -> None:
        self._prefix, self._host, self._reader = prefix, host, reader
        self._timeout, self._stateless = timeout, stateless
        self._fetch: Fetch | None = None
        self._deadline: float | None = None

    def prefetch(self, need: Need) -> None:
        if self._reader and self._fetch is None:
            self._fetch = self._reader.start(self._prefix, need)

    def ready(self, need: Need) -> bool:
        if self._reader is None:
            return True
        if self._deadline is None:
            self._deadline = time.monotonic() + self._timeout
            earlier = self._fetch and self._fetch.need
            if earlier and (need.position < earlier.position or need.held < earlier.held):
                self.close()  # while it waited, the device lost some of what that fetch counted on
            self.prefetch(need)
        fetch = self._fetch
        assert fetch is not None
        if not (fetch.done or fetch.cancelled) and time.monotonic() > self._deadline:
            self._reader.release(fetch)
            self._reader.health.failed(f"it took over {self._timeout:g} seconds (hicache_timeout).")
        return fetch.done or fetch.cancelled

    def offer(self, need: Need) -> Offer | None:
        found = find(self._prefix, need, self._has, stateless=self._stateless)
        if found is None:
            return None
        tier = "host" if all(item.key in self._host.entries for item in found.items) else "storage"
        entries = {item.key: entry for item in found.items if (entry := self._entry(item))}
        return Offer(found.start, found.end, tier, Offered(self._prefix, entries))

    def close(self) -> None:
        if self._reader and self._fetch:
            self._reader.release(self._fetch)
            self._fetch = None

    def _entry(self, item: Item) -> Entry | None:
        return self._host.entries.get(item.key) or (
            self._fetch.entries.get(item.key) if self._fetch else None
        )

    def _has(self, items: list[Item]) -> list[bool]:
        return [self._entry(item) is not None for item in items]
