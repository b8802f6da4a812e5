"""The snapshots in the prefix tree, and which of them to give up first."""

import dataclasses
import math
from collections.abc import Callable

from hybridserve.cache.marks import Mark, Marks
from hybridserve.cache.pool import Pool
from hybridserve.cache.ranking import Rank, Ranking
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
    """On a turn's start, the end of the turn's latest reply. The next request has read it, or never will."""

    @property
    def superseded(self) -> bool:
        return self.mark is Mark.SPARE


class Snapshots:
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
