"""Looks up one waiting request's prompt in the tiers. It is the scheduler's `TierLookup`."""

import time
from typing import NamedTuple

from hybridserve.cache.transfers import Need, Offer
from hybridserve.tiers.fetches import Fetch
from hybridserve.tiers.finding import find
from hybridserve.tiers.host import HostEntry, HostTier
from hybridserve.tiers.keys import Item, Prefix
from hybridserve.tiers.reader import StoreReader


class Offered(NamedTuple):
    prefix: Prefix
    entries: dict[str, HostEntry]


class Search:
    def __init__(
        self, prefix: Prefix, host: HostTier, reader: StoreReader | None, *, timeout: float, stateless: bool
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
        self.prefetch(need)
        fetch = self._fetch
        assert fetch is not None
        done = fetch.done  # read once, so that a fetch that ends just now is still checked
        if done and not fetch.cancelled and self._is_outdated(fetch, need):
            self._reader.look(fetch, need)
            done, self._deadline = fetch.done, None
        if self._deadline is None:
            self._deadline = time.monotonic() + self._timeout
        if not (done or fetch.cancelled) and time.monotonic() > self._deadline:
            self._reader.give_up(fetch, self._timeout)
        return done or fetch.cancelled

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

    def _is_outdated(self, fetch: Fetch, need: Need) -> bool:
        """Whether the device or the host tier has lost something that the fetch counted on."""
        on_device = need.position >= fetch.need.position and need.held >= fetch.need.held
        return not (on_device and all(key in self._host.entries for key in fetch.left_to_host))

    def _entry(self, item: Item) -> HostEntry | None:
        return self._host.entries.get(item.key) or (self._fetch.entry(item.key) if self._fetch else None)

    def _has(self, items: list[Item]) -> list[bool]:
        return [self._entry(item) is not None for item in items]
