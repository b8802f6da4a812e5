"""The order of eviction: one order over pages and snapshots, by the compute that they save for each byte.

An entry is a node of the prefix tree: a snapshot, a leaf's pages, or both. Its *density* is the tokens that
it is expected to save, for each token's worth of memory that evicting it frees. Its *worth* is that
density, falling with the number of requests that have come since it was last used.
"""

import dataclasses
import heapq
import itertools
import math
from collections.abc import Container
from typing import NamedTuple

from hybridserve.cache.allocation import Allocation, Mark, Marks
from hybridserve.cache.tree import Node, Path

LEFT_BEHIND = 1 / 64
"""The chance that a conversation returns to a branch from which it has forked, against any other's."""
PRIVATE_TOKENS = 256
"""Prompts that agree on fewer tokens than this, past what is known to be shared, may do so by chance."""
MOST_FORKS = 8
"""A prefix at which more branches than this were left behind is taken to be shared."""
PATIENCE = 4
"""An entry keeps a quarter of its worth after this many of the traffic's usual pauses."""
_SHORTEST_PAUSE = 8
"""The least that the usual pause is taken to be, or one busy conversation would make others look ended."""
NEAR_END = 0.05
"""The most that is assumed of the chance that a raw prompt parts from the last just before its end."""
_RECENT_PAUSES, _RECENT_RAW_HITS = 64, 1024
"""How many requests the two running estimates remember."""
_PRIOR_PASSES = 4
"""Added to a snapshot's passes, so that one sharer out of one does not count as a certainty."""


@dataclasses.dataclass(eq=False, slots=True)
class Snapshot:
    slot: int
    chance: float = 0.0
    """That the next request on its path resumes here, as the latest one suggests."""
    passes: int = 0
    """How many requests have had it on their path."""
    sharers: int = -1
    """How many have resumed here, but for the first: a conversation moves on from its own snapshots."""


class _Entry(NamedTuple):
    last_used: int
    order: int
    density: float
    node: Node


class _Queue:
    """Nodes by worth. That changes with time, so each band of densities has its own heap, oldest first."""

    def __init__(self) -> None:
        self.entries: dict[Node, _Entry] = {}
        self._bands: dict[float, list[_Entry]] = {}
        self._order = itertools.count()
        self._queued = 0

    def put(self, node: Node, density: float) -> None:
        self.entries[node] = entry = _Entry(node.last_used, next(self._order), density, node)
        self._push(entry)
        if self._queued > 2 * len(self.entries) + 64:  # outdated entries would pile up for ever
            self._bands, self._queued = {}, 0
            for entry in self.entries.values():
                self._push(entry)

    def oldest(self) -> list[_Entry]:
        """The oldest entry of each band."""
        found = []
        for heap in self._bands.values():
            while heap and self.entries.get(heap[0].node) is not heap[0]:
                heapq.heappop(heap)
                self._queued -= 1
            if heap:
                found.append(heap[0])
        return found

    def _push(self, entry: _Entry) -> None:
        band = round(2 * math.log2(entry.density)) if entry.density else -math.inf
        heapq.heappush(self._bands.setdefault(band, []), entry)
        self._queued += 1


class Ranking:
    """Estimates what each entry is worth, and finds the least."""

    def __init__(self, snapshots: dict[Node, Snapshot] | None, state_tokens: int) -> None:
        """`state_tokens` is a state's size in tokens' pages, or 0 if states have memory of their own."""
        self.now = 0
        """The clock counts admitted requests, so that runs repeat."""
        self._hybrid, self._snapshots = snapshots is not None, {} if snapshots is None else snapshots
        self._state_tokens = state_tokens
        self._pause: float = _SHORTEST_PAUSE  # how long a prefix usually waits for its next request
        self._near_end, self._raw_hits = NEAR_END, 1
        self.clear()

    def clear(self) -> None:
        self._leaves, self._leaf_snapshots, self._inner_snapshots = _Queue(), _Queue(), _Queue()
        self._queues = self._leaves, self._leaf_snapshots, self._inner_snapshots

    def __contains__(self, node: Node) -> bool:
        return any(node in queue.entries for queue in self._queues)

    def update(self, node: Node) -> None:
        """Ranks a node again, after it or its snapshot has changed."""
        self.discard(node)
        if node in self._snapshots:
            queue = self._leaf_snapshots if node.is_idle_leaf else self._inner_snapshots
            queue.put(node, self._density(node))
        elif node.is_idle_leaf:
            self._leaves.put(node, self._density(node))

    def discard(self, node: Node) -> None:
        for queue in self._queues:
            queue.entries.pop(node, None)

    def least(self, *, leaves: bool, snapshots: bool, busy: Container[int]) -> Node | None:
        """The entry worth least, among the kinds asked for. The slots in `busy` are being read."""
        if leaves and self._hybrid and (useless := self._leaves.oldest()):
            return useless[0].node
        queues = [self._leaf_snapshots, *[self._leaves] * leaves, *[self._inner_snapshots] * snapshots]
        skipped, found = [], None
        while found is None and (oldest := [entry for queue in queues for entry in queue.oldest()]):
            _, _, density, node = min(oldest, key=lambda entry: self._worth(entry.density, entry.last_used))
            if node in self._snapshots and self._snapshots[node].slot in busy:
                skipped.append(node)
                self.discard(node)
            elif self._density(node) > density:  # a snapshot before it has gone since
                self.update(node)
            else:
                found = node
        for node in skipped:
            self.update(node)
        return found

    def loss(self, node: Node) -> float:
        """The tokens that a new snapshot must be expected to save, to be worth evicting this entry.

        It is the whole loss, and not the loss for each byte: a snapshot needs few of a leaf's pages.
        """
        if node not in self._snapshots:
            return 0.0
        return self._worth(_loyalty(node) * self.tokens_saved(node), node.last_used) / self._worth(
            1, self.now
        )

    def tokens_saved(self, node: Node) -> float:
        """What a snapshot is expected to save, against resuming from the one before it."""
        snapshot, fallback = self._snapshots[node], self.before(node)
        chance = snapshot.chance + max(snapshot.sharers, 0) / (snapshot.passes + _PRIOR_PASSES)
        return min(chance, 1) * (node.end - (fallback.end if fallback else 0))

    def before(self, node: Node) -> Node | None:
        """The nearest ancestor that has a snapshot."""
        found = node.parent
        while found and found not in self._snapshots:
            found = found.parent
        return found

    def tick(self, path: Path, fork: Node | None, marks: Marks) -> None:
        """Counts a request that is about to be admitted, and learns the traffic's habits from it."""
        self.now += 1
        last = path.nodes[-1] if path.nodes else None
        if last and not (fork or last).shared:
            pause = self._pause + (self.now - last.last_used - self._pause) / _RECENT_PAUSES
            self._pause = max(pause, _SHORTEST_PAUSE)
            if marks.is_raw:
                self._raw_hits = min(self._raw_hits + 1, _RECENT_RAW_HITS)
                self._near_end += ((fork is not None) - self._near_end) / self._raw_hits
        continues = last is not None and last.end == path.length and not last.children
        marks.expect(continues=continues, near_end=min(self._near_end, NEAR_END))

    def record_arrival(self, allocation: Allocation, fork: Node | None) -> None:
        """Learns from a request that has just been given its hit, and that starts a new branch at `fork`."""
        assert allocation.tip is not None
        if fork:
            self._record_fork(fork, allocation)
        node, marks = allocation.tip, allocation.marks
        node.left_behind = False
        if snapshot := self._snapshots.get(node):
            snapshot.sharers += 1
            snapshot.chance = marks.chance(node.end, marks.next_after(node.end))
            self.update(node)

    def record_snapshot(self, allocation: Allocation, mark: Mark) -> None:
        """Ranks the snapshot at a running request's tip, which takes over from the one before it."""
        node, marks = allocation.tip, allocation.marks
        assert node is not None
        snapshot = self._snapshots[node]
        ending = mark if node.end >= marks.prompt_length else None  # as far as is known yet
        snapshot.chance = marks.chance(node.end, marks.next_after(node.end), ending)
        if mark is Mark.SHARED:
            snapshot.sharers = max(snapshot.sharers, 1)
        self.update(node)
        if earlier := self.before(node):
            self._snapshots[earlier].chance = marks.chance(earlier.end, node.end)
            self.update(earlier)

    def record_departure(self, allocation: Allocation, mark: Mark) -> None:
        """Renews all that is on the path of a request that has ended. `mark` says what its end is for."""
        assert allocation.tip is not None
        marks, tokens = allocation.marks, allocation.tokens
        until = math.inf
        for node in allocation.tip.lineage():
            node.last_used, node.left_behind = self.now, False
            if node.forked_from and node.end < len(tokens) and tokens[node.end] in node.forked_from:
                node.shared = True
            if snapshot := self._snapshots.get(node):
                snapshot.chance = marks.chance(node.end, until, mark if until == math.inf else None)
                snapshot.passes, until = snapshot.passes + 1, node.end
                self.update(node)

    def record_eviction(self, node: Node) -> None:
        """The requests that would have resumed at this snapshot will resume at the one before it."""
        if (heir := self.before(node)) is None:
            return
        last_used = max(heir.last_used, node.last_used)
        kept = self._worth(self._snapshots[heir].chance, heir.last_used)
        gained = self._worth(self._snapshots[node].chance * _loyalty(node), node.last_used) / _loyalty(heir)
        self._snapshots[heir].chance, heir.last_used = (kept + gained) / self._worth(1, last_used), last_used
        self.update(heir)

    def _record_fork(self, fork: Node, allocation: Allocation) -> None:
        """Decides whether the branches at a fork are other conversations, or this one's past."""
        shared = next((node.end for node in fork.lineage() if node.shared), 0)
        foreseen = (snapshot := self._snapshots.get(fork)) and snapshot.sharers < 0 and snapshot.chance >= 1
        if not foreseen and fork.end - max(shared, allocation.marks.preamble_end) < PRIVATE_TOKENS:
            return
        if allocation.tokens[fork.end] in fork.forked_from or len(fork.forked_from) >= MOST_FORKS:
            fork.shared = True
            return
        fork.forked_from = (*fork.forked_from, *(key for key in fork.children if key not in fork.forked_from))
        branches = list(fork.children.values())
        while branches:
            if not ((node := branches.pop()).shared or node.left_behind):
                node.left_behind = True
                self.update(node)
                branches += node.children.values()

    def _density(self, node: Node) -> float:
        if node not in self._snapshots:  # a hybrid cannot resume in pages that lead to no snapshot
            return 0.0 if self._hybrid else _loyalty(node)
        size = self._state_tokens or 1
        if self._state_tokens and node.is_idle_leaf:  # the pages that only it makes useful go with it
            top = node
            while (up := top.parent) and up.tokens and len(up.children) == 1:
                if up.pins or up in self._snapshots:
                    break
                top = up
            size += node.end - top.start
        return _loyalty(node) * self.tokens_saved(node) / size

    def _worth(self, density: float, last_used: int) -> float:
        """The longer a conversation has been silent, the longer it will be, and the likelier it has ended."""
        return density / (self.now - last_used + PATIENCE * self._pause) ** 2


def _loyalty(node: Node) -> float:
    return LEFT_BEHIND if node.left_behind else 1.0
