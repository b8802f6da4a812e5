"""The host tier: entries in this process's memory, under one budget."""

from collections import OrderedDict
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

OVERHEAD = 512
"""What an entry costs beside its arrays. So flags count too."""


class HostEntry(NamedTuple):
    nbytes: int
    arrays: Callable[[], tuple[Any, ...]]
    """Waits for the copy from the device, if that is still under way."""


FLAG = HostEntry(0, tuple)


class HostTier:
    """An LRU cache of entries. Only the engine's thread changes it, and others may read `entries`."""

    def __init__(self, budget: int) -> None:
        self.budget, self.used = budget, 0
        self.entries: OrderedDict[str, HostEntry] = OrderedDict()  # the next to go comes first

    def make_room(self, chain: dict[str, int]) -> bool:
        """For a snapshot and all that it needs, given by their sizes. It fails if they can never fit."""
        if sum(chain.values()) + OVERHEAD * len(chain) > self.budget:
            return False
        self.touch(list(chain))
        wanted = sum(nbytes + OVERHEAD for key, nbytes in chain.items() if key not in self.entries)
        while self.used + wanted > self.budget:
            self.used -= self.entries.popitem(last=False)[1].nbytes + OVERHEAD
        return True

    def add(self, key: str, entry: HostEntry) -> None:
        if key not in self.entries:
            self.entries[key] = entry
            self.used += entry.nbytes + OVERHEAD

    def touch(self, chain: Sequence[str]) -> None:
        """Earlier keys become the more recent, so a snapshot always goes before the chunks under it."""
        for key in reversed(chain):
            if key in self.entries:
                self.entries.move_to_end(key)

    def demote(self, keys: Sequence[str]) -> None:
        for key in keys:
            self.entries.move_to_end(key, last=False)

    def clear(self) -> None:
        self.entries.clear()
        self.used = 0
