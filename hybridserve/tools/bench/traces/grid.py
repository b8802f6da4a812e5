"""The policy to beat: our coordinator, with snapshots on a fixed grid and the least recently used evicted."""

from hybridserve.cache.allocation import Allocation, Mark, Marks, SnapshotHints
from hybridserve.cache.coordinator import CacheLayout, Coordinator
from hybridserve.cache.pool import Rank
from hybridserve.cache.states import Snapshot, Snapshots, StateGroup
from hybridserve.cache.tree import Node, Path

GRID = 576


class GridCoordinator(Coordinator):
    def __init__(self, layout: CacheLayout) -> None:
        super().__init__(layout)
        self.recurrent = _GridStates(layout.num_slots, self._rank_leaf)
        self.recurrent.snapshots = _RecentSnapshots(self.recurrent.pool, self._rank_leaf)
        self.groups = [*self.paged, self.recurrent]

    def marks_for(self, prompt_length: int, hints: SnapshotHints) -> Marks:
        return _GridMarks(prompt_length, SnapshotHints(), None)

    def will_publish(self, leader: Allocation, fork: int, beyond: int) -> bool:
        """A burst still waits for its leader, as far as the grid lets it gain by that."""
        place = fork - fork % GRID
        return place > beyond and (leader.planned < place or place in leader.kept)

    def _leaf_is_wanted(self, node: Node) -> bool:
        return True


class _GridMarks(Marks):
    def add(self, position: int | None, mark: Mark) -> None:
        pass

    def may_want(self, position: int) -> bool:
        return position % GRID == 0

    def between(self, start: int, end: int) -> dict[int, Mark]:
        return dict.fromkeys(range((start // GRID + 1) * GRID, end + 1, GRID), Mark.SHARED)


class _GridStates(StateGroup):
    def leave_state(self, allocation: Allocation, mark: Mark) -> None:
        if allocation.written % GRID == 0:
            super().leave_state(allocation, Mark.SHARED)


class _RecentSnapshots(Snapshots):
    def record_hit(self, path: Path, resumed: Snapshot, marks: Marks) -> None:
        self._touch(resumed, Mark.SHARED)

    def _rank(self, snapshot: Snapshot) -> Rank:
        return True, snapshot.last_used
