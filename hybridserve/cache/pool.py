"""Reference counts for pages and state slots, and the pages that store each slot."""

import itertools
from collections import Counter
from collections.abc import Iterable


class InvariantError(AssertionError):
    """The cache's bookkeeping is inconsistent. This is always a bug."""


def ensure(condition: object, message: str) -> None:
    if not condition:
        raise InvariantError(message)


class Pool:
    """Numbered pages or state slots. Each is held by requests, by the prefix tree or by both, or is free."""

    def __init__(self, size: int) -> None:
        self.size = size
        self.users: Counter[int] = Counter()
        self._cached: Counter[int] = Counter()
        self._returned: list[int] = []
        self._untouched = 0  # units from here on were never handed out, so a huge pool costs nothing
        self._lent: dict[int, list[int]] = {}

    @property
    def free(self) -> int:
        return len(self._returned) + self.size - self._untouched

    @property
    def available(self) -> int:
        """Not held by a request. Pages that are lent to a state slot count as available."""
        return self.size - len(self.users)

    def take(self) -> int:
        if self._returned:
            unit = self._returned.pop()
        else:
            ensure(self._untouched < self.size, "took from an empty pool")
            unit, self._untouched = self._untouched, self._untouched + 1
        self.users[unit] = 1
        return unit

    def lend(self, slot: int, count: int) -> list[int]:
        """Gives free pages to a state slot. They move together, so they have no counts of their own."""
        ensure(count <= self.free, "took from an empty pool")
        kept = max(len(self._returned) - count, 0)
        pages = self._lent[slot] = self._returned[kept:]
        del self._returned[kept:]
        untouched, self._untouched = self._untouched, self._untouched + count - len(pages)
        pages += range(untouched, self._untouched)
        return pages

    def take_back(self, slot: int) -> None:
        self._returned += self._lent.pop(slot)

    def use(self, units: Iterable[int]) -> None:
        self.users.update(units)

    def release(self, units: Iterable[int]) -> None:
        self._drop(units, self.users, self._cached)

    def cache(self, units: Iterable[int]) -> None:
        self._cached.update(units)

    def uncache(self, units: Iterable[int]) -> None:
        self._drop(units, self._cached, self.users)

    def check(self, used: Iterable[int], cached: Iterable[int]) -> None:
        """Compares the counts with what the requests and the tree really hold."""
        ensure(Counter(used) == self.users, "a unit's users are miscounted")
        ensure(Counter(cached) == self._cached, "a unit's place in the tree is miscounted")
        accounted = [*self._uncounted(), *(self.users.keys() | self._cached.keys())]
        ensure(sorted(accounted) == list(range(self._untouched)), "a unit leaked, or is both free and held")

    def _uncounted(self) -> Iterable[int]:
        return itertools.chain(self._returned, *self._lent.values())

    def _drop(self, units: Iterable[int], holders: Counter[int], others: Counter[int]) -> None:
        for unit in units:
            remaining = holders.pop(unit) - 1
            if remaining:
                holders[unit] = remaining
            elif unit not in others:
                self._returned.append(unit)


type Placement = tuple[int, list[int]]
"""A state slot, and the pages that store it from now on."""


class SlotPool(Pool):
    """State slots, each stored in `state_pages` pages of another pool.

    A slot that is let go is *idle*: it keeps its pages until they are wanted, so it is cheap to take again.
    """

    def __init__(self, size: int, pages: Pool, state_pages: int) -> None:
        super().__init__(size)
        self.state_pages = state_pages
        self.placements: dict[int, list[int]] = {}
        """Those that the device has yet to learn."""
        self._pages = pages
        self._bare: list[int] = []  # free, and without pages

    @property
    def free(self) -> int:
        return super().free + len(self._bare)

    @property
    def idle(self) -> int:
        return len(self._returned)

    @property
    def can_take(self) -> bool:
        return bool(self._returned) or (self.free > 0 and self._pages.free >= self.state_pages)

    def take(self) -> int:
        if self._returned:
            return super().take()
        self._returned += [self._bare.pop()] if self._bare else []
        slot = super().take()
        if self.state_pages:
            self.placements[slot] = self._pages.lend(slot, self.state_pages)
        return slot

    def free_idle(self) -> bool:
        """Gives one idle slot's pages back, if there is such a slot."""
        if not (self._returned and self.state_pages):
            return False
        self._bare.append(slot := self._returned.pop())
        self._pages.take_back(slot)
        return True

    def check(self, used: Iterable[int], cached: Iterable[int]) -> None:
        super().check(used, cached)
        placed = set(range(self._untouched)).difference(self._bare) if self.state_pages else set()
        ensure(self._pages._lent.keys() == placed, "a slot lacks its pages, or pages outlive their slot")

    def _uncounted(self) -> Iterable[int]:
        return *self._returned, *self._bare
