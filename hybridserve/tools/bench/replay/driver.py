"""Runs a trace through the real scheduler, cache and host tier, and stands in for the device."""

import dataclasses
from collections import Counter, deque
from collections.abc import Callable
from concurrent.futures import Future
from typing import Any, NamedTuple

from hybridserve.cache.coordinator import CacheLayout, Coordinator
from hybridserve.engine.request import Sequence
from hybridserve.engine.scheduler import Scheduler
from hybridserve.runner.batch import Sampling, StepResult
from hybridserve.setup.memory import UnitBytes
from hybridserve.tiers.tiers import Pages, Tiers
from hybridserve.tools.bench.replay.trace import Arrival, Trace, tokens_of
from hybridserve.utils.buffers import Arrays, Form

CHUNK = 8192
"""The tokens that a step prefills on an accelerator."""
DRAFTS = 255
"""All drafts are accepted, so that a reply takes few steps. Snapshots still land on the same tokens."""


class Cache(NamedTuple):
    """A device's cache, and the host tier behind it."""

    layout: CacheLayout
    host_bytes: int = 0
    host_units: UnitBytes = UnitBytes(0, 0)
    """What a page and a state take in host memory."""


class Counts(NamedTuple):
    prefilled: int
    """With the tokens that are computed again after a preemption."""
    restored: int
    """The tokens whose pages were copied back from the host tier."""


def replay(
    trace: Trace, cache: Cache, *, drafts: int = DRAFTS, on_arrival: Callable[[], object] = lambda: None
) -> Counts:
    drafts *= any(reply for arrival in trace.arrivals for reply in arrival.replies)
    coordinator = Coordinator(dataclasses.replace(cache.layout, drafts=drafts), tiered=cache.host_bytes > 0)
    tiers = _host_tier(cache) if cache.host_bytes else None
    scheduler = Scheduler(coordinator, trace.at_once, CHUNK + trace.at_once * (1 + drafts), tiers)
    arrivals, prefilled, restored = deque(trace.arrivals), 0, 0
    scripts: dict[Sequence, tuple[int, list[int]]] = {}
    unanswered: Counter[int] = Counter()
    while arrivals or scheduler.has_work:
        while arrivals and scheduler.load < trace.at_once and not unanswered[arrivals[0].conversation]:
            for sequence, script in _sequences(arrival := arrivals.popleft(), coordinator):
                scheduler.add(sequence)
                scripts[sequence] = arrival.conversation, script
                unanswered[arrival.conversation] += 1
            on_arrival()
        if (step := scheduler.schedule()) is None:
            raise ValueError(f"The cache is too small for the longest request of {trace.name}.")
        if tiers:
            tiers.transfer(0, step.saves, step.loads)
        prefilled += sum(len(row.tokens) for row in step.batch.prefills)
        restored += sum(load.end - load.start for load in step.loads)
        result = StepResult({}, {}, {}, {})
        for sequence, advance in step.rows.items():
            replied = len(sequence.tokens) - sequence.sampling.prompt_length
            count = 1 + drafts * advance.verifies
            result.tokens[sequence.request_slot] = scripts[sequence][1][replied : replied + count]
        for sequence in scheduler.complete(step, result):
            if sequence.finish_reason:
                unanswered[scripts.pop(sequence)[0]] -= 1
    coordinator.check_invariants()
    return Counts(prefilled, restored)


def _sequences(arrival: Arrival, coordinator: Coordinator) -> list[tuple[Sequence, list[int]]]:
    """Returns each sample, with the reply that the device will give it."""
    made = []
    for text in arrival.replies:
        prompt, reply = tokens_of(arrival.prompt), tokens_of(text) or [0]  # a last token is never computed
        sampling = Sampling(prompt_length=len(prompt), max_length=len(prompt) + len(reply))
        marks = coordinator.marks_for(len(prompt), arrival.hints)
        made.append((Sequence("", prompt, sampling, marks), reply))
    return made


def _host_tier(cache: Cache) -> Tiers:
    layout = cache.layout
    return Tiers(
        _NoDevice(cache.host_units, layout.page_size),
        [b"target"],
        None,
        host_bytes=cache.host_bytes,
        page_size=layout.page_size,
        stateless=not layout.num_slots,
        tokens_per_step=layout.num_pages * layout.page_size,  # a replay counts tokens, and not steps
        timeout=0,
    )


class _NoDevice:
    """A `Mover` whose entries have a model's sizes, and no data."""

    def __init__(self, units: UnitBytes, page_size: int) -> None:
        self._units, self._page_size = units, page_size
        self._nothing: Future[Arrays] = Future()
        self._nothing.set_result(())

    def forms(self, tokens: int, *, state: bool) -> list[list[Form]]:
        return [[((tokens * self._units.page // self._page_size + state * self._units.state,), "uint8")]]

    def read(self, rank: int, pages: Pages, tokens: int, slot: Any) -> list[Future[Arrays]]:
        return [self._nothing]

    def _ignore(self, *arguments: Any, **keywords: Any) -> None:
        pass

    prepare_to_keep = write = keep = flush = close = _ignore
