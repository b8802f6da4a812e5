"""Copies a waiting sequence's prefix from host memory or storage to the device, before it is admitted."""

import enum
import itertools
from collections.abc import Iterable

from hybridserve.cache.coordinator import Coordinator, Match
from hybridserve.cache.transfers import CHUNK, Load, LowerTiers, TierLookup
from hybridserve.engine.request import Sequence

MAX_FETCHES = 32
"""The most sequences of one rank whose prefixes are fetched from storage at the same time."""


class RestoreStatus(enum.Enum):
    NOTHING = enum.auto()
    """No tier has a longer hit than the device."""
    RESTORED = enum.auto()
    """The device now has a longer hit."""
    FETCHING = enum.auto()
    """Storage has not answered yet. Later sequences may be admitted meanwhile."""
    BLOCKED = enum.auto()
    """The device has no room, or the copy needs another step. Later sequences wait too."""


class Restorer:
    """Looks prefixes up in the lower tiers for one scheduler, and plans the copies to the device."""

    def __init__(self, coordinator: Coordinator, tiers: LowerTiers) -> None:
        self._coordinator, self._tiers = coordinator, tiers
        self._lookups: dict[Sequence, TierLookup] = {}
        self._loads: list[Load] = []

    @property
    def is_loading(self) -> bool:
        """Whether this step has a copy to the device."""
        return bool(self._loads)

    def prefetch(self, waiting: Iterable[Sequence]) -> None:
        """Starts reading from storage for the sequences at the front of the queue."""
        for sequence in itertools.islice(waiting, MAX_FETCHES):
            if sequence not in self._lookups:
                lookup, limit = self._lookup(sequence), sequence.hit_limit()
                match = self._coordinator.lookup(sequence.namespace, sequence.tokens, limit)
                if need := self._coordinator.need(match, limit):
                    lookup.prefetch(need)

    def restore(self, sequence: Sequence, match: Match, length: int, headroom: int) -> RestoreStatus:
        """Plans to copy what the tiers add to `match`, if the sequence could then be admitted."""
        coordinator, limit = self._coordinator, sequence.hit_limit()
        if (need := coordinator.need(match, limit)) is None:
            return RestoreStatus.NOTHING
        if not (lookup := self._lookup(sequence)).ready(need):
            return RestoreStatus.FETCHING
        offer, path = lookup.offer(need), match.path
        if offer is None or coordinator.find_longest_cache_hit(path, limit.position, offer) <= match.position:
            return RestoreStatus.NOTHING
        if (most := self._tokens_left()) <= 0:
            return RestoreStatus.BLOCKED
        load = coordinator.restore(
            sequence.namespace, sequence.tokens, path, offer, length=length, headroom=headroom, most=most
        )
        if load is None:
            return RestoreStatus.BLOCKED
        self._loads.append(load)
        if sequence.restored_from is None:
            sequence.resident_tokens = match.position
        if sequence.restored_from != "storage":
            sequence.restored_from = offer.tier
        return RestoreStatus.RESTORED if load.end == offer.end else RestoreStatus.BLOCKED

    def take_loads(self) -> list[Load]:
        """Hands over the copies that were planned for this step."""
        loads, self._loads = self._loads, []
        return loads

    def forget(self, sequence: Sequence) -> None:
        if lookup := self._lookups.pop(sequence, None):
            lookup.close()

    def _lookup(self, sequence: Sequence) -> TierLookup:
        if sequence not in self._lookups:
            self._lookups[sequence] = self._tiers.search(sequence.namespace, sequence.tokens)
        return self._lookups[sequence]

    def _tokens_left(self) -> int:
        """How many more tokens this step may restore, in whole chunks. A state counts as one chunk."""
        chunks = sum((load.end - load.start) // CHUNK + 1 for load in self._loads)
        return self._tiers.tokens_per_step - chunks * CHUNK
