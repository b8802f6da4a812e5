"""Our snapshot policy beside a grid with LRU eviction, at a model's sizes and several budgets."""

import dataclasses

from hybridserve.cache.coordinator import CacheLayout, Coordinator
from hybridserve.options import EngineOptions
from hybridserve.setup import memory
from hybridserve.tools import tables
from hybridserve.tools.bench.traces.conversations import length_of
from hybridserve.tools.bench.traces.grid import GRID, GridCoordinator
from hybridserve.tools.bench.traces.replay import DRAFTS, prefilled_tokens
from hybridserve.tools.bench.traces.trace import make_trace
from hybridserve.utils.console import size

BUDGETS = {"ample": 10.0, "a half": 0.5, "a tenth": 0.1}
"""As multiples of the working set."""


@dataclasses.dataclass(frozen=True)
class Comparison:
    trace: str
    requests: int
    prompt_tokens: int
    new_tokens: int
    working_set_bytes: int
    ours: dict[str, int]
    """The tokens prefilled, by budget."""
    grid: dict[str, int]


class Replay:
    """Making one checks its sizes, so that a run of several fails before the first has taken its minutes."""

    def __init__(self, kind: str, requests: int, units: memory.UnitBytes, options: EngineOptions) -> None:
        self.kind = kind
        self._trace = trace = make_trace(kind, requests, options.seed)
        self._working_set = (
            trace.live_tokens * units.page // options.block_size + trace.live_conversations * units.state
        )
        self._layouts = {
            name: _layout(int(share * self._working_set), units, options) for name, share in BUDGETS.items()
        }
        longest = max(
            length_of(call.prompt + reply) for _, call, _ in trace.arrivals for reply in call.replies
        )
        if any(layout.longest_sequence < longest for layout in self._layouts.values()):
            raise ValueError(
                f"A tenth of the working set of {trace.requests:,} requests of {kind} cannot hold the "
                "longest of them; raise --num-requests, to 1,000 or so."
            )

    def compare(self) -> Comparison:
        trace = self._trace
        ours, grid = (
            {name: prefilled_tokens(trace, policy(layout)) for name, layout in self._layouts.items()}
            for policy in (Coordinator, GridCoordinator)
        )
        sizes = trace.requests, trace.prompt_tokens, trace.new_tokens, self._working_set
        return Comparison(self.kind, *sizes, ours, grid)


def table(comparisons: list[Comparison]) -> str:
    header = ["Trace", "Requests", "New tokens", "Working set", *(f"Memory: {name}" for name in BUDGETS)]
    rows = []
    for own in comparisons:
        sizes = f"{own.requests:,}", f"{own.new_tokens:,}", size(own.working_set_bytes)
        ratios = (f"{own.ours[b] / own.new_tokens:.3f} ({own.grid[b] / own.new_tokens:.2f})" for b in BUDGETS)
        rows.append([own.trace, *sizes, *ratios])
    title = f"Tokens prefilled for each new one. In brackets: with a {GRID}-token grid and LRU eviction."
    return f"{title}\n\n{tables.table(header, rows)}"


def _layout(budget: int, units: memory.UnitBytes, options: EngineOptions) -> CacheLayout:
    pages, slots = (
        memory.divide(budget, units, options, request_slots=1) if budget > 4 * units.state else (0, 0)
    )
    return CacheLayout(pages, options.block_size, slots, DRAFTS)
