"""Brings a waiting request's prefix back from the lower tiers, so that admission finds it on the device."""

import enum
import itertools
from collections.abc import Iterable

from hybridserve.cache.coordinator import Coordinator, Match
from hybridserve.cache.transfers import CHUNK, Load, LowerTiers, TierLookup
from hybridserve.engine.request import Sequence

AT_ONCE = 32
"""How many of a rank's waiting requests storage is asked about at one time."""


class RestoreStatus(enum.Enum):
    NOTHING = enum.auto()
    """No tier adds to the device's hit."""
    RESTORED = enum.auto()
    FETCHING = enum.auto()
    """Others may pass it meanwhile."""
    UNFINISHED = enum.auto()
    """It needs room, or another step."""


class Restorer:
    def __init__(self, coordinator: Coordinator, tiers: LowerTiers) -> None:
        self._coordinator, self._tiers = coordinator, tiers
        self._searches: dict[Sequence, TierLookup] = {}
        self._loads: list[Load] = []

    def prefetch(self, waiting: Iterable[Sequence]) -> None:
        for sequence in itertools.islice(waiting, AT_ONCE):
            if sequence not in self._searches:
                search, limit = self._search(sequence), sequence.limit()
                match = self._coordinator.lookup(sequence.namespace, sequence.tokens, limit)
                if need := self._coordinator.need(match, limit):
                    search.prefetch(need)

    def restore(self, sequence: Sequence, match: Match, *, length: int, headroom: int) -> RestoreStatus:
        coordinator, limit = self._coordinator, sequence.limit()
        if (need := coordinator.need(match, limit)) is None:
            return RestoreStatus.NOTHING
        if not (search := self._search(sequence)).ready(need):
            return RestoreStatus.FETCHING
        offer = search.offer(need)
        if offer is None or coordinator.resume_point(match.path, limit.position, offer) <= match.position:
            return RestoreStatus.NOTHING
        if (most := self._tokens_left()) <= 0:
            return RestoreStatus.UNFINISHED
        load = coordinator.restore(
            sequence.namespace,
            sequence.tokens,
            match.path,
            offer,
            length=length,
            headroom=headroom,
            most=most,
        )
        if load is None:
            return RestoreStatus.UNFINISHED
        self._loads.append(load)
        if sequence.restored_from != "storage":
            sequence.restored_from = offer.tier
        return RestoreStatus.RESTORED if load.end == offer.end else RestoreStatus.UNFINISHED

    def take_loads(self) -> list[Load]:
        loads, self._loads = self._loads, []
        return loads

    def forget(self, sequence: Sequence) -> None:
        if search := self._searches.pop(sequence, None):
            search.close()

    def _search(self, sequence: Sequence) -> TierLookup:
        if sequence not in self._searches:
            self._searches[sequence] = self._tiers.search(sequence.namespace, sequence.tokens)
        return self._searches[sequence]

    def _tokens_left(self) -> int:
        """Whole chunks. A state counts as one."""
        chunks = sum((load.end - load.start) // CHUNK + 1 for load in self._loads)
        return self._tiers.tokens_per_step - chunks * CHUNK
