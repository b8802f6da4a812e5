"""Frees pages and state slots by evicting from the prefix tree, in the order that `Ranking` gives."""

import math
from collections.abc import Callable

from hybridserve.cache.pages import PagedGroup
from hybridserve.cache.pool import SlotPool
from hybridserve.cache.ranking import Ranking, Snapshot
from hybridserve.cache.tree import Node, PrefixTree

type Instead = Callable[[Node], bool]
"""Frees something that is worth less than this entry, if it can."""


class Evictor:
    def __init__(self, tree: PrefixTree, paged: list[PagedGroup], slots: SlotPool) -> None:
        self._tree, self._paged, self._slots = tree, paged, slots
        self.snapshots: dict[Node, Snapshot] = {}
        state_tokens = slots.state_pages * paged[0].page_size
        self.ranking = Ranking(self.snapshots if slots.size else None, state_tokens)

    def make_slot(self, tokens_saved: float = math.inf, instead: Instead | None = None) -> bool:
        """Evicts until a slot can be taken, but nothing worth more than a snapshot that saves this much."""
        slots, main = self._slots, self._paged[0]
        if slots.can_take:
            return True
        if not slots.available or main.pool.available < (len(slots.users) + 1) * slots.state_pages:
            return False
        while not slots.can_take:
            least = self.ranking.least(leaves=slots.free > 0, snapshots=True, busy=slots.users)
            if least is None or (tokens_saved < math.inf and tokens_saved <= self.ranking.loss(least)):
                return False
            if not (instead and instead(least)):
                self._evict(least, slots.state_pages - main.pool.free)
        return True

    def free_pages(self, group: PagedGroup, pages: int, instead: Instead) -> bool:
        """Takes one step towards `pages` more free pages in a group. False if there is nothing to evict."""
        holds_states = group is self._paged[0] and self._slots.state_pages > 0
        if holds_states and self._slots.free_idle():
            return True
        least = self.ranking.least(leaves=True, snapshots=holds_states, busy=self._slots.users)
        if least and not (holds_states and instead(least)):
            self._evict(least, pages)
        return least is not None

    def drop_snapshot(self, node: Node) -> None:
        self.ranking.record_eviction(node)
        self._slots.uncache([self.snapshots.pop(node).slot])
        self.ranking.update(node)

    def update(self, node: Node) -> None:
        """Ranks a node whose pins or children have changed."""
        if node.tokens:
            self.ranking.update(node)
        elif node.parent and node.is_idle_leaf:  # an empty namespace
            self._tree.remove(node)

    def _evict(self, node: Node, pages: int) -> None:
        """Evicts a node's snapshot or, if it has none, up to `pages` from its end."""
        if node in self.snapshots:
            self.drop_snapshot(node)
            if len(node.children) == 1 and not (node.pins or node.forked_from):
                self._join(node)  # or paths would grow with every snapshot that they have ever had
            return
        main = self._paged[0]
        end = (main.pages_for(node.end) - pages) * main.page_size
        del node.tokens[max(end - node.start, 0) :]
        if node.tokens:
            for group in self._paged:
                group.trim(node)
        else:
            for group in self._paged:
                group.forget(node)
            self.ranking.discard(node)
            self.update(self._tree.remove(node))

    def _join(self, upper: Node) -> None:
        (lower,) = upper.children.values()
        for group in self._paged:
            group.join(upper, lower)
        self._tree.join(upper, lower)
