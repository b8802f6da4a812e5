"""Replays a trace through the real scheduler and cache, with no model, and counts the prefilled tokens."""

import dataclasses
import itertools
from collections import Counter, deque

from hybridserve.cache.allocation import Allocation, Mark, Marks, SnapshotHints
from hybridserve.cache.coordinator import CacheLayout, Coordinator
from hybridserve.cache.pool import Rank
from hybridserve.cache.states import Snapshot, Snapshots, StateGroup
from hybridserve.cache.tree import Node, Path
from hybridserve.engine.request import Sequence
from hybridserve.engine.scheduler import Scheduler
from hybridserve.options import EngineOptions
from hybridserve.runner.batch import Sampling, StepResult
from hybridserve.setup import memory
from hybridserve.tools import reporting
from hybridserve.tools.bench.traces import Arrival, Text, Trace, length_of, make_trace
from hybridserve.utils.console import size

BUDGETS = {"ample": 10.0, "a half": 0.5, "a tenth": 0.1}
"""The cache sizes to compare, as multiples of the working set."""
AT_ONCE, CHUNK = 16, 8192
DRAFTS = 255
"""All drafts are accepted, so that a reply takes few steps. Snapshots still land on the same tokens."""
GRID = 576


@dataclasses.dataclass(frozen=True)
class PolicyComparison:
    trace: str
    requests: int
    prompt_tokens: int
    new_tokens: int
    working_set_bytes: int
    ours: dict[str, int]
    """The tokens prefilled, by budget."""
    grid: dict[str, int]


class Replay:
    """One trace's replay. The constructor checks the sizes, so that a bad one fails before any has run."""

    def __init__(self, kind: str, requests: int, units: memory.UnitBytes, options: EngineOptions) -> None:
        self.kind = kind
        self._trace = trace = make_trace(kind, requests, options.seed)
        page_bytes = trace.live_tokens * units.page // options.block_size
        self._working_set = page_bytes + trace.live_conversations * units.state
        budgets = {name: int(share * self._working_set) for name, share in BUDGETS.items()}
        self._layouts = {name: _layout(budget, units, options) for name, budget in budgets.items()}
        turns = [arrival.call for arrival in trace.arrivals]
        longest = max(length_of(turn.prompt + reply) for turn in turns for reply in turn.replies)
        if any(layout.longest_sequence < longest for layout in self._layouts.values()):
            raise ValueError(
                f"A tenth of the working set of {trace.requests:,} requests of {kind} cannot hold the "
                "longest of them; raise --num-requests, to 1,000 or so."
            )

    def compare(self) -> PolicyComparison:
        trace, layouts = self._trace, self._layouts.items()
        ours = {name: prefilled_tokens(trace, Coordinator(layout)) for name, layout in layouts}
        grid = {name: prefilled_tokens(trace, GridCoordinator(layout)) for name, layout in layouts}
        sizes = trace.requests, trace.prompt_tokens, trace.new_tokens, self._working_set
        return PolicyComparison(self.kind, *sizes, ours, grid)


def comparison_table(comparisons: list[PolicyComparison]) -> str:
    header = ["Trace", "Requests", "New tokens", "Working set", *(f"Memory: {name}" for name in BUDGETS)]
    rows = []
    for comparison in comparisons:
        new = comparison.new_tokens
        sizes = f"{comparison.requests:,}", f"{new:,}", size(comparison.working_set_bytes)
        ratios = (f"{comparison.ours[b] / new:.3f} ({comparison.grid[b] / new:.2f})" for b in BUDGETS)
        rows.append([comparison.trace, *sizes, *ratios])
    title = f"Tokens prefilled for each new one. In brackets: with a {GRID}-token grid and LRU eviction."
    return f"{title}\n\n{reporting.table(header, rows)}"


def _layout(budget: int, units: memory.UnitBytes, options: EngineOptions) -> CacheLayout:
    fits = budget > 4 * units.state
    pages, slots = memory.divide(budget, units, options, request_slots=1) if fits else (0, 0)
    return CacheLayout(pages, options.block_size, slots, DRAFTS)


def prefilled_tokens(trace: Trace, coordinator: Coordinator) -> int:
    """Replays a trace, and counts the tokens prefilled, including those recomputed after a preemption."""
    window = 1 + coordinator.layout.drafts
    scheduler = Scheduler(coordinator, AT_ONCE, CHUNK + AT_ONCE * window)
    arrivals, prefilled = deque(trace.arrivals), 0
    scripts: dict[Sequence, tuple[int, list[int]]] = {}
    unanswered: Counter[int] = Counter()
    while arrivals or scheduler.has_work:
        while arrivals and scheduler.load < AT_ONCE and not unanswered[arrivals[0].conversation]:
            for sequence, script in _sequences(arrival := arrivals.popleft(), coordinator):
                scheduler.add(sequence)
                scripts[sequence] = arrival.conversation, script
                unanswered[arrival.conversation] += 1
        if (step := scheduler.schedule()) is None:
            raise ValueError("The cache is too small for this trace's longest request; replay more requests.")
        prefilled += sum(len(row.tokens) for row in step.batch.prefills)
        result = StepResult({}, {}, {}, {})
        for sequence, advance in step.rows.items():
            replied = len(sequence.tokens) - sequence.sampling.prompt_length
            count = window if advance.verifies else 1
            result.tokens[sequence.request_slot] = scripts[sequence][1][replied : replied + count]
        for sequence in scheduler.complete(step, result):
            if sequence.finish_reason:
                unanswered[scripts.pop(sequence)[0]] -= 1
    coordinator.check_invariants()
    return prefilled


def tokens_of(text: Text) -> list[int]:
    return list(itertools.chain.from_iterable([first] * length for first, length in text))


def _sequences(arrival: Arrival, coordinator: Coordinator) -> list[tuple[Sequence, list[int]]]:
    prompt, made = tokens_of(arrival.call.prompt), []
    for reply in map(tokens_of, arrival.call.replies):
        sampling = Sampling(prompt_length=len(prompt), max_length=len(prompt) + len(reply))
        marks = coordinator.marks_for(len(prompt), arrival.call.hints)
        made.append((Sequence("", list(prompt), sampling, marks), reply))
    return made


class GridCoordinator(Coordinator):
    """The baseline policy: a snapshot every `GRID` tokens, and least-recently-used eviction."""

    def __init__(self, layout: CacheLayout) -> None:
        super().__init__(layout)
        self.recurrent = _GridStates(layout.num_slots, self._rank_leaf)
        self.recurrent.snapshots = _RecentSnapshots(self.recurrent.pool, self._rank_leaf)
        self.groups = [*self.paged, self.recurrent]

    def marks_for(self, prompt_length: int, hints: SnapshotHints) -> Marks:
        return _GridMarks(prompt_length, SnapshotHints(), None)

    def will_publish(self, leader: Allocation, fork: int, beyond: int) -> bool:
        """Requests with a shared prefix still wait for the first, if it will pass a multiple of `GRID`."""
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
