"""A priority queue whose items can be re-ranked and removed."""

import heapq
import itertools
from collections.abc import Hashable

type Rank = tuple[bool, float]
"""Whether an entry is expected to be used at all, and then how much it is worth."""


class Ranking[Item: Hashable]:
    def __init__(self) -> None:
        self._heap: list[tuple[Rank, int, Item]] = []
        self._current: dict[Item, tuple[Rank, int, Item]] = {}
        self._order = itertools.count()

    def __contains__(self, item: Item) -> bool:
        return item in self._current

    def put(self, item: Item, rank: Rank) -> None:
        self._current[item] = entry = rank, next(self._order), item
        heapq.heappush(self._heap, entry)
        if len(self._heap) > 2 * len(self._current) + 64:  # outdated entries would pile up for ever
            self._heap = sorted(self._current.values())

    def discard(self, item: Item) -> None:
        self._current.pop(item, None)

    def lowest(self) -> tuple[Item, Rank] | None:
        while self._heap:
            rank, _, item = entry = self._heap[0]
            if self._current.get(item) is entry:
                return item, rank
            heapq.heappop(self._heap)
        return None
