"""Holds the entries read from a store until their requests are admitted: each once, under one budget."""

import dataclasses
import threading
from collections.abc import Callable, Mapping

from hybridserve.cache.transfers import Need
from hybridserve.tiers.host import FLAG, HostEntry
from hybridserve.tiers.keys import Prefix

MOST_BYTES = 2 << 30
"""Held for requests that are still waiting. The one that has held longest may go beyond it."""


@dataclasses.dataclass(eq=False)
class Share:
    """One entry, which several fetches may want and one of them reads."""

    nbytes: int
    holders: int = 0
    reader: "Fetch | None" = None
    entry: HostEntry | None = None


@dataclasses.dataclass(eq=False)
class Fetch:
    """One waiting request's reads from the store."""

    prefix: Prefix
    need: Need
    shares: dict[str, Share] = dataclasses.field(default_factory=dict)
    """They fill as entries arrive, so whatever came in time can be used."""
    known: dict[str, bool] = dataclasses.field(default_factory=dict)
    """Whether the store has a key."""
    flags: set[str] = dataclasses.field(default_factory=set)
    left_to_host: set[str] = dataclasses.field(default_factory=set)
    """Not read, since the host tier had them. Holding them would defeat its budget."""
    done: bool = False
    cancelled: bool = False

    def entry(self, key: str) -> HostEntry | None:
        if share := self.shares.get(key):
            return share.entry
        return FLAG if key in self.flags else None


class Holdings:
    """The entries of all fetches. A fetch that must wait is set aside, so that it takes no thread."""

    def __init__(self, resume: Callable[[Fetch], None]) -> None:
        self._resume, self._lock = resume, threading.Lock()
        self._shares: dict[str, Share] = {}
        self._holders: dict[Fetch, None] = {}  # the oldest comes first
        self._set_aside: dict[Fetch, Mapping[str, int]] = {}
        self._used = 0

    def claim(self, fetch: Fetch, sizes: Mapping[str, int]) -> set[str] | None:
        """The keys that it must read itself. With None it must stop, and is resumed unless it is released."""
        with self._lock:
            if fetch.cancelled:
                return None
            may_read = self._may_read(fetch, sizes)
            for key, nbytes in sizes.items():
                if key not in fetch.shares and (may_read or key in self._shares):
                    self._hold(fetch, key, nbytes)
            if not may_read:
                self._set_aside[fetch] = sizes
                return None
            to_read = {key for key in sizes if fetch.entry(key) is None}
            for key in to_read:
                fetch.shares[key].reader = fetch
            return to_read

    def stop_reading(self, fetch: Fetch) -> None:
        """Others may now try what it did not get."""
        with self._lock:
            for share in fetch.shares.values():
                if share.reader is fetch:
                    share.reader = None
        self.wake()

    def release(self, fetch: Fetch) -> None:
        with self._lock:
            fetch.cancelled = True
            self._set_aside.pop(fetch, None)
            if fetch not in self._holders:
                return
            del self._holders[fetch]
            for key, share in fetch.shares.items():
                share.holders -= 1
                if not share.holders:
                    self._used -= self._shares.pop(key).nbytes
        self.wake()

    def wake(self) -> None:
        with self._lock:
            able = [fetch for fetch, sizes in self._set_aside.items() if self._may_read(fetch, sizes)]
            for fetch in able:
                del self._set_aside[fetch]
        for fetch in able:
            self._resume(fetch)

    def _may_read(self, fetch: Fetch, sizes: Mapping[str, int]) -> bool:
        more = 0
        for key, nbytes in sizes.items():
            if (share := self._shares.get(key)) is None:
                more += nbytes
            elif share.reader and share.entry is None:
                return False
        return not more or self._used + more <= MOST_BYTES or next(iter(self._holders), fetch) is fetch

    def _hold(self, fetch: Fetch, key: str, nbytes: int) -> None:
        if key not in self._shares:
            self._shares[key] = Share(nbytes)
            self._used += nbytes
        fetch.shares[key] = self._shares[key]
        fetch.shares[key].holders += 1
        self._holders[fetch] = None
