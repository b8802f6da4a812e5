"""The cache group of recurrent states. A request has one state, so a hit can end only at a snapshot.

A snapshot is a state slot that holds the state after some prefix, and hangs on that prefix's tree node.
"""

import dataclasses
import math
from collections.abc import Callable, Collection

from hybridserve.cache.allocation import (
    NULL_SLOT,
    Advance,
    Allocation,
    Commit,
    Mark,
    Marks,
    PendingSnapshot,
    StateGrant,
)
from hybridserve.cache.pool import Pool, Rank, Ranking, SlotPool, ensure
from hybridserve.cache.transfers import Offer
from hybridserve.cache.tree import Node, Path

HALF_LIVES_PER_TURNOVER = 8
"""How often a snapshot's worth halves while the pool is filled once with newer ones."""


@dataclasses.dataclass(eq=False)
class Snapshot:
    node: Node
    slot: int
    mark: Mark
    last_used: int
    hits: int = 0
    starts_turn: bool = False
    reply: "Snapshot | None" = None
    """On a turn's start: the snapshot at the end of its latest reply. The next request makes that spare."""

    @property
    def superseded(self) -> bool:
        return self.mark is Mark.SPARE


class Snapshots:
    """All the snapshots, ranked for eviction."""

    def __init__(self, pool: Pool, on_change: Callable[[Node], None]) -> None:
        self.at: dict[Node, Snapshot] = {}
        self._pool = pool
        self._on_change = on_change
        self._ranking: Ranking[Snapshot] = Ranking()
        self._clock = 0
        self._half_life = pool.size / HALF_LIVES_PER_TURNOVER

    def add(self, node: Node, slot: int, mark: Mark, *, starts_turn: bool = False) -> Snapshot:
        """If the node has a snapshot already, that one stays."""
        self._clock += mark is not Mark.SPARE
        if (snapshot := self.at.get(node)) is None:
            snapshot = self.at[node] = Snapshot(node, slot, mark, self._clock)
            self._pool.cache([slot])
        snapshot.starts_turn |= starts_turn
        self._touch(snapshot, mark)
        return snapshot

    def drop(self, node: Node) -> None:
        if snapshot := self.at.pop(node, None):
            snapshot.reply = None
            self._ranking.discard(snapshot)
            self._pool.uncache([snapshot.slot])
            self._on_change(node)

    def record_hit(self, path: Path, resumed: Snapshot, marks: Marks) -> None:
        """Refreshes what the new request wants kept, and supersedes the turns that it has moved past."""
        resumed.hits += 1
        self._touch(resumed, Mark.SHARED if resumed.hits > 1 else Mark.TURN)
        for node in path.nodes:
            if node.end > resumed.node.end or (snapshot := self.at.get(node)) is None:
                continue
            if node.end in marks.placed:
                self._touch(snapshot, marks.placed[node.end])
            elif snapshot.mark is Mark.TURN:
                self._supersede(snapshot)
            if snapshot.reply and snapshot.reply.mark is Mark.TURN:
                self._supersede(snapshot.reply)

    def victim(self) -> Snapshot | None:
        """The least valuable snapshot that no request is about to read."""
        in_use, found = [], None
        while found is None and (lowest := self._ranking.lowest()):
            snapshot, rank = lowest
            if snapshot.slot in self._pool.users:
                in_use.append(lowest)
                self._ranking.discard(snapshot)
            elif (current := self._rank(snapshot)) > rank:  # a snapshot before it has gone since
                self._ranking.put(snapshot, current)
            else:
                found = snapshot
        for snapshot, rank in in_use:
            self._ranking.put(snapshot, rank)
        return found

    def _touch(self, snapshot: Snapshot, mark: Mark) -> None:
        snapshot.last_used, snapshot.mark = self._clock, max(snapshot.mark, mark)
        self._rerank(snapshot)

    def _supersede(self, snapshot: Snapshot) -> None:
        if self.at.get(snapshot.node) is snapshot:
            snapshot.mark = Mark.SPARE
            self._rerank(snapshot)

    def _rerank(self, snapshot: Snapshot) -> None:
        self._ranking.put(snapshot, self._rank(snapshot))
        self._on_change(snapshot.node)

    def _rank(self, snapshot: Snapshot) -> Rank:
        """The logarithm of tokens saved, decayed by age. All snapshots take the same bytes."""
        if snapshot.superseded:
            return False, snapshot.last_used
        fallback = 0
        # A turn's start counts in full: a long tool loop reads it only at its end, and by then the
        # snapshots before it may be gone.
        if not snapshot.starts_turn:
            earlier = (self.at.get(node) for node in snapshot.node.lineage() if node is not snapshot.node)
            fallback = next((other.node.end for other in earlier if other and not other.superseded), 0)
        return True, math.log2(snapshot.node.end - fallback) + snapshot.last_used / self._half_life


class StateGroup:
    """Chooses the slots that each row reads and writes. That is all a hit or a snapshot takes: no copy."""

    name = "recurrent"

    def __init__(
        self, pool: SlotPool, on_change: Callable[[Node], None], make_room: Callable[[Mark], bool]
    ) -> None:
        """`make_room` evicts until a slot can be taken, as far as a snapshot of that kind justifies."""
        self.pool = pool
        self.snapshots = Snapshots(self.pool, on_change)
        self.commits: list[Commit] = []
        """For the device to run in this order, before any row that has yet to be planned."""
        self._make_room = make_room

    def latest_resumable(self, path: Path, position: int) -> int:
        """The longest hit, up to `position`, that ends at a snapshot on the device."""
        reach = min(position, path.length)
        return next((n.end for n in reversed(path.nodes) if n.end <= reach and n in self.snapshots.at), 0)

    def latest_offered(self, offer: Offer, path: Path, position: int) -> int:
        return offer.end if offer.end <= position else 0

    def needed(self, allocations: Collection[Allocation]) -> int:
        """How many slots the running requests cannot do without. The others that they hold can be revoked."""
        pending = sum(len(a.kept) + len(a.reserved) + (a.aside != NULL_SLOT) for a in allocations)
        return len(self.pool.users) - pending

    def revoke(self, allocations: Collection[Allocation]) -> bool:
        """Frees a slot that was meant for a snapshot, if there is one.

        Steps run in order, so whatever is on its way into that slot is simply overwritten.
        """
        for allocation in allocations:
            if allocation.reserved:
                slot = allocation.reserved.pop()
            elif allocation.kept:
                slot = allocation.kept.popitem()[1].slot
            elif allocation.aside != NULL_SLOT:
                slot, allocation.aside = allocation.aside, NULL_SLOT
            else:
                continue
            self.pool.release([slot])
            return True
        return False

    def source(self, path: Path, position: int) -> Snapshot | None:
        """The snapshot from which a hit of `position` tokens resumes."""
        position = self.latest_resumable(path, position)
        return next((self.snapshots.at[node] for node in path.nodes if node.end == position), None)

    def open(self, allocation: Allocation, path: Path, source: Snapshot | None) -> StateGrant:
        """Holds the snapshot that a new request reads. The request has no slot of its own yet."""
        if source is None:
            return StateGrant(0, NULL_SLOT)
        self.snapshots.record_hit(path, source, allocation.marks)
        allocation.source_slot = source.slot
        self.pool.use([source.slot])
        return StateGrant(source.node.end, source.slot)

    def take_over(self, allocation: Allocation, source: Snapshot) -> None:
        """Gives a request its snapshot's own slot, so that the state advances in place."""
        self.snapshots.drop(source.node)
        self.pool.use([source.slot])
        allocation.slot = source.slot

    def prefill(self, allocation: Allocation, end: int) -> Advance:
        read = allocation.slot if allocation.started else allocation.source_slot
        allocation.started = True
        wanted = allocation.marks.between(allocation.planned, end) if allocation.tip else {}
        snapshots = []
        for position in sorted(wanted, key=lambda position: (wanted[position], position), reverse=True):
            if (slot := self._take(wanted[position])) is not None:
                allocation.kept[position] = PendingSnapshot(slot, wanted[position])
                snapshots.append((position, slot))
        return Advance(allocation.planned, end, read, allocation.slot, tuple(snapshots))

    def decode(self, allocation: Allocation, *, may_have_ended: bool) -> Advance:
        read = allocation.slot
        if may_have_ended or allocation.marks.may_want(allocation.planned):
            self._keep_start(allocation, may_have_ended=may_have_ended)
        return Advance(allocation.planned, allocation.planned + 1, read, allocation.slot)

    def verify(self, allocation: Allocation, window: int, *, may_have_ended: bool) -> Advance:
        """As `decode`, but what is worth keeping may lie anywhere in the window before."""
        start, read = allocation.planned, allocation.slot
        marks = allocation.marks.between(allocation.written, start + window) if allocation.tip else {}
        if marks or allocation.reserved:
            self._reserve(allocation, sorted(marks.values(), reverse=True))
        if allocation.windows_in_flight and allocation.tip:
            if allocation.reserved and min(marks) <= start:
                allocation.aside, allocation.slot = read, allocation.reserved.pop()
            elif may_have_ended and (slot := self._take(Mark.TURN)) is not None:
                allocation.aside, allocation.slot = read, slot
        elif not allocation.unfolded:  # it follows a prefill, whose end is known
            self._keep_start(allocation, may_have_ended=may_have_ended)
        return Advance(start, start + window, read, allocation.slot, verifies=True)

    def keep_from_window(self, allocation: Allocation, advance: Advance, *, ended: bool) -> None:
        """Commits the wanted states within a window that has just run, if no later row has overwritten it."""
        aside, allocation.aside = allocation.aside, NULL_SLOT
        wanted: dict[int, Mark | None] = {}
        if allocation.tip and (aside != NULL_SLOT or not allocation.windows_in_flight):
            wanted |= allocation.marks.between(advance.start, advance.end)
            if ended and aside != NULL_SLOT:
                wanted.setdefault(advance.end, None)
            elif ended:  # its own slot is about to serve
                wanted.pop(advance.end, None)
        for position, mark in sorted(wanted.items()):
            if aside != NULL_SLOT and position == max(wanted):
                slot, aside = aside, NULL_SLOT
            elif allocation.reserved:
                slot = allocation.reserved.pop()
            else:
                continue
            self.commits.append(Commit(advance.write, slot, position - advance.start))
            allocation.kept[position] = PendingSnapshot(slot, mark)
        if aside != NULL_SLOT:
            self.pool.release([aside])

    def leave_state(self, allocation: Allocation, mark: Mark) -> None:
        """Makes a departing request's own slot the snapshot at its tip."""
        if allocation.unfolded and allocation.tip not in self.snapshots.at:
            self.commits.append(Commit(allocation.slot, allocation.slot, allocation.unfolded))
        self.add_ending(allocation, allocation.slot, mark)

    def add_ending(self, allocation: Allocation, slot: int, mark: Mark) -> None:
        """Makes `slot` the snapshot at the allocation's tip, where its reply ends or is cut short."""
        assert allocation.tip is not None
        ending = self.snapshots.add(allocation.tip, slot, mark)
        opener = next(
            (node for node in allocation.tip.lineage() if node.end == allocation.marks.turn_start), None
        )
        if opener and opener is not allocation.tip and opener in self.snapshots.at:
            self.snapshots.at[opener].reply = ending

    def release_source(self, allocation: Allocation) -> None:
        if allocation.source_slot != NULL_SLOT:
            self.pool.release([allocation.source_slot])
            allocation.source_slot = NULL_SLOT

    def close(self, allocation: Allocation) -> None:
        self.pool.release(_held_by(allocation))

    def forget(self, node: Node) -> None:
        self.snapshots.drop(node)

    def check(self, nodes: set[Node], allocations: Collection[Allocation]) -> None:
        ensure(self.snapshots.at.keys() <= nodes, "a snapshot outlives its pages")
        cached = [snapshot.slot for snapshot in self.snapshots.at.values()]
        written = [allocation.slot for allocation in allocations]
        written += [pending.slot for allocation in allocations for pending in allocation.kept.values()]
        ensure(len({*cached, *written}) == len(cached) + len(written), "a slot holds two states")
        held = (slot for allocation in allocations for slot in _held_by(allocation))
        self.pool.check(held, cached)

    def _reserve(self, allocation: Allocation, marks: list[Mark]) -> None:
        """Holds a slot for each mark.

        Commits run before a step's saves and placements. So a slot that was taken only once its window had
        run might have no pages yet, or have those that a save has yet to read.
        """
        self.pool.release(allocation.reserved[len(marks) :])
        del allocation.reserved[len(marks) :]
        for mark in marks[len(allocation.reserved) :]:
            if (slot := self._take(mark)) is not None:
                allocation.reserved.append(slot)

    def _keep_start(self, allocation: Allocation, *, may_have_ended: bool) -> None:
        """To keep the state that the next row starts from, gives the row a new slot to write."""
        start = allocation.planned
        if not allocation.tip or start in allocation.kept or self._has_snapshot(allocation.tip, start):
            return
        mark = allocation.marks.between(start - 1, start).get(start)
        wanted = Mark.TURN if may_have_ended else mark
        if wanted is not None and (slot := self._take(wanted)) is not None:
            allocation.kept[start], allocation.slot = PendingSnapshot(allocation.slot, mark), slot

    def _has_snapshot(self, tip: Node, position: int) -> bool:
        return tip.end == position and tip in self.snapshots.at

    def _take(self, mark: Mark) -> int | None:
        """A slot for a snapshot, or None if the memory has a better use."""
        return self.pool.take() if self.pool.can_take or self._make_room(mark) else None


def _held_by(allocation: Allocation) -> list[int]:
    pending = (snapshot.slot for snapshot in allocation.kept.values())
    slots = allocation.slot, allocation.source_slot, allocation.aside, *allocation.reserved, *pending
    return [slot for slot in slots if slot != NULL_SLOT]
