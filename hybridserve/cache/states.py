"""The cache group of recurrent states. A request has one state, so a hit can end only at a snapshot.

A snapshot is a state slot that holds the state after some prefix, and hangs on that prefix's tree node.
"""

import math
from collections.abc import Collection

from hybridserve.cache.allocation import (
    MOST_EXTRAS,
    NULL_SLOT,
    SPARE_INTERVAL,
    Advance,
    Allocation,
    Commit,
    Mark,
    Marks,
    PendingSnapshot,
    StateGrant,
)
from hybridserve.cache.eviction import Evictor
from hybridserve.cache.pool import SlotPool, ensure
from hybridserve.cache.ranking import Snapshot
from hybridserve.cache.transfers import Offer
from hybridserve.cache.tree import Node, Path


class StateGroup:
    """Chooses the slots that each row reads and writes. That is all a hit or a snapshot takes: no copy."""

    name = "recurrent"

    def __init__(self, pool: SlotPool, evictor: Evictor, *, tiered: bool) -> None:
        self.pool, self.snapshots = pool, evictor.snapshots
        self.commits: list[Commit] = []
        """For the device to run in this order, before any row that has yet to be planned."""
        self._evictor, self._ranking = evictor, evictor.ranking
        self._always_from = Mark.FALLBACK if tiered else Mark.TURN  # lesser marks must be worth their memory
        self._extras_left: float = MOST_EXTRAS
        self._borrowers: dict[Allocation, None] = {}  # those that may hold a slot for `give_up`
        self._reading: list[int] = []  # the snapshots that the step being planned reads

    def latest_resumable(self, path: Path, position: int) -> int:
        """The longest hit, up to `position`, that ends at a snapshot on the device."""
        reach = min(position, path.length)
        return next((n.end for n in reversed(path.nodes) if n.end <= reach and n in self.snapshots), 0)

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

    def give_up(self, rival: Node) -> bool:
        """Frees a slot that was taken while memory was idle, if its use is worth less than `rival`."""
        if not (self._borrowers and (loss := self._ranking.loss(rival))):
            return False
        for allocation in self._borrowers:
            for position, pending in allocation.kept.items():
                if pending.tokens_saved < loss:
                    self.pool.release([allocation.kept.pop(position).slot])
                    return True
            source, node = allocation.source_slot, allocation.tip
            if source == NULL_SLOT or allocation.slot == NULL_SLOT or self.pool.users[source] > 1:
                continue
            if node and self._ranking.tokens_saved(node) < loss:
                self.pool.release([allocation.slot])
                self._take_over(allocation, node)
                return True
        return False

    def slots_wanted(self, path: Path, position: int, marks: Marks) -> int:
        """How many more slots a new request should wait for: its own, and one for a prefix that many share.

        Without that one, a full pool would lose a system prompt's snapshot, and each request would compute
        the prompt again.
        """
        node = self._source(path, position)
        source = node and self.snapshots[node]
        if source and source.sharers > 0 and source.slot not in self.pool.users:
            return 2
        return 1 + any(at > position and mark is Mark.SHARED for at, mark in marks.placed.items())

    def open(self, allocation: Allocation, path: Path, *, room_for_two: bool) -> StateGrant:
        """Holds the snapshot that a new request reads.

        If that is not worth a second slot, the request takes it over, and the state advances in place.
        """
        if (node := self._source(path, allocation.written)) is None:
            return StateGrant(0, NULL_SLOT)
        allocation.source_slot = slot = self.snapshots[node].slot
        self.pool.use([slot])
        if room_for_two and self.snapshots[node].sharers > 1:
            allocation.shared_slot = slot
            self.pool.use([slot])
        elif self.pool.users[slot] == 1 and not (
            room_for_two and self._evictor.make_slot(self._ranking.tokens_saved(node))
        ):
            self._take_over(allocation, node)
        else:
            self._borrowers[allocation] = None
        return StateGrant(node.end, slot)

    def prefill(self, allocation: Allocation, end: int) -> Advance:
        read = allocation.slot if allocation.started else allocation.source_slot
        if allocation.source_slot != NULL_SLOT:
            self._reading.append(read)
        allocation.started, allocation.source_slot = True, NULL_SLOT
        start = allocation.planned
        if allocation.tip:
            self._keep_along(allocation, start, end)
        snapshots = tuple((at, pending.slot) for at, pending in allocation.kept.items() if at > start)
        return Advance(start, end, read, allocation.slot, snapshots)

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
            self._reserve(allocation, marks)
        if allocation.windows_in_flight and allocation.tip:
            if allocation.reserved and min(marks) <= start:
                allocation.aside, allocation.slot = read, allocation.reserved.pop()
            elif may_have_ended and (slot := self._take()) is not None:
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
        if allocation.unfolded and allocation.tip not in self.snapshots:
            self.commits.append(Commit(allocation.slot, allocation.slot, allocation.unfolded))
        self.add(allocation, allocation.slot, mark)

    def add(self, allocation: Allocation, slot: int, mark: Mark) -> None:
        """Makes `slot` the snapshot at the allocation's tip. If there is one already, that one stays."""
        assert allocation.tip is not None
        if allocation.tip not in self.snapshots:
            self.snapshots[allocation.tip] = Snapshot(slot)
            self.pool.cache([slot])
        self._ranking.record_snapshot(allocation, mark)

    def finish_planning(self) -> None:
        """Lets go of the snapshots that a step reads, once it is planned. Only later steps can reuse them."""
        self._extras_left = min(self._extras_left + 1, MOST_EXTRAS)
        self.pool.release(self._reading)
        self._reading.clear()
        if self._borrowers:
            self._borrowers = {a: None for a in self._borrowers if a.kept or not a.started}

    def close(self, allocation: Allocation) -> None:
        self.pool.release(_held_by(allocation))
        self._borrowers.pop(allocation, None)

    def forget(self, node: Node) -> None:
        if node in self.snapshots:
            self._evictor.drop_snapshot(node)

    def check(self, nodes: set[Node], allocations: Collection[Allocation]) -> None:
        ensure(self.snapshots.keys() <= nodes, "a snapshot outlives its pages")
        cached = [snapshot.slot for snapshot in self.snapshots.values()]
        written = [allocation.slot for allocation in allocations]
        written += [pending.slot for allocation in allocations for pending in allocation.kept.values()]
        ensure(len({*cached, *written}) == len(cached) + len(written), "a slot holds two states")
        held = (slot for allocation in allocations for slot in _held_by(allocation))
        self.pool.check([*self._reading, *held], cached)

    def _source(self, path: Path, position: int) -> Node | None:
        position = self.latest_resumable(path, position)
        return next((node for node in path.nodes if node.end == position), None)

    def _take_over(self, allocation: Allocation, source: Node) -> None:
        self._evictor.drop_snapshot(source)
        self.pool.use([allocation.source_slot])
        allocation.slot = allocation.source_slot

    def _keep_along(self, allocation: Allocation, start: int, end: int) -> None:
        """Takes slots for a prefill chunk's snapshots: first the sure ones, then the others from the end."""
        marks, kept = allocation.marks, allocation.kept
        wanted = marks.between(start, end)
        sure = [position for position, mark in wanted.items() if mark >= self._always_from]
        for position in sorted(sure, key=lambda position: (wanted[position], position), reverse=True):
            if (slot := self._take()) is not None:
                kept[position] = PendingSnapshot(slot, wanted[position])

        self._extras_left = min(self._extras_left + (end - start) / SPARE_INTERVAL, MOST_EXTRAS)
        until, earlier = marks.next_after(end), [self._latest_snapshot(allocation), *kept]
        for position in sorted(wanted.keys() | marks.extras(start, end), reverse=True):
            rationed = position not in wanted and position not in marks.messages[-1:]
            if position not in kept and (self._extras_left >= 1 or not rationed):
                fallback = max(at for at in earlier if at < position)
                saved = marks.chance(position, until) * (position - fallback)
                if (slot := self._take(saved)) is not None:
                    kept[position] = PendingSnapshot(slot, wanted.get(position, Mark.SPARE), saved)
                    self._borrowers[allocation] = None
                    self._extras_left -= rationed
            if position in kept:
                until = position

    def _reserve(self, allocation: Allocation, marks: dict[int, Mark]) -> None:
        """Holds a slot for each mark.

        Commits run before a step's saves and placements. So a slot that was taken only once its window had
        run might have no pages yet, or have those that a save has yet to read.
        """
        self.pool.release(allocation.reserved[len(marks) :])
        del allocation.reserved[len(marks) :]
        savings = sorted((self._saving(allocation, *marked) for marked in marks.items()), reverse=True)
        for saved in savings[len(allocation.reserved) :]:
            if (slot := self._take(saved)) is not None:
                allocation.reserved.append(slot)

    def _keep_start(self, allocation: Allocation, *, may_have_ended: bool) -> None:
        """To keep the state that the next row starts from, gives the row a new slot to write."""
        start = allocation.planned
        if not allocation.tip or start in allocation.kept or self._has_snapshot(allocation.tip, start):
            return
        mark = allocation.marks.between(start - 1, start).get(start)
        if may_have_ended:
            slot = self._take()
        else:
            slot = None if mark is None else self._take(self._saving(allocation, start, mark))
        if slot is not None:
            allocation.kept[start], allocation.slot = PendingSnapshot(allocation.slot, mark), slot

    def _has_snapshot(self, tip: Node, position: int) -> bool:
        return tip.end == position and tip in self.snapshots

    def _latest_snapshot(self, allocation: Allocation) -> int:
        assert allocation.tip is not None
        return next((node.end for node in allocation.tip.lineage() if node in self.snapshots), 0)

    def _saving(self, allocation: Allocation, position: int, mark: Mark) -> float:
        """The tokens that a snapshot within a reply is expected to save."""
        if mark >= self._always_from:
            return math.inf
        chance = allocation.marks.chance(position, position + 1, Mark.SPARE)
        return chance * (position - self._latest_snapshot(allocation))

    def _take(self, tokens_saved: float = math.inf) -> int | None:
        """A slot for a snapshot that is expected to save this much, or None if memory has a better use."""
        return self.pool.take() if self._evictor.make_slot(tokens_saved) else None


def _held_by(allocation: Allocation) -> list[int]:
    pending = (snapshot.slot for snapshot in allocation.kept.values())
    slots = (
        allocation.slot,
        allocation.source_slot,
        allocation.shared_slot,
        allocation.aside,
        *allocation.reserved,
        *pending,
    )
    return [slot for slot in slots if slot != NULL_SLOT]
