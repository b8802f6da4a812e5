"""Runs a trace through a scheduler whose device only recites the trace's replies."""

from collections import Counter, deque

from hybridserve.cache.coordinator import Coordinator
from hybridserve.engine.request import Sequence
from hybridserve.engine.scheduler import Scheduler
from hybridserve.runner.batch import Sampling, StepResult
from hybridserve.tools.bench.traces.conversations import Text
from hybridserve.tools.bench.traces.trace import Arrival, Trace

AT_ONCE, CHUNK = 16, 8192
DRAFTS = 255
"""All are accepted, so that a reply takes a few steps. Snapshots still land on the same tokens."""


def prefilled_tokens(trace: Trace, coordinator: Coordinator) -> int:
    """Counts those that are computed again after a preemption too."""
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
        prefilled += sum(len(row.tokens) for row in step.plan.prefills)
        result = StepResult({}, {}, {}, {})
        for sequence, advance in step.rows:
            replied = len(sequence.tokens) - sequence.sampling.prompt_length
            count = window if advance.verifies else 1
            result.tokens[sequence.request_slot] = scripts[sequence][1][replied : replied + count]
        for sequence in scheduler.complete(step, result):
            if sequence.finish_reason:
                unanswered[scripts.pop(sequence)[0]] -= 1
    coordinator.check_invariants()
    return prefilled


def tokens_of(text: Text) -> list[int]:
    tokens: list[int] = []
    for first, length in text:
        tokens += [first] * length
    return tokens


def _sequences(arrival: Arrival, coordinator: Coordinator) -> list[tuple[Sequence, list[int]]]:
    prompt, made = tokens_of(arrival.call.prompt), []
    for reply in map(tokens_of, arrival.call.replies):
        sampling = Sampling(prompt_length=len(prompt), max_length=len(prompt) + len(reply))
        marks = coordinator.marks_for(len(prompt), arrival.call.hints)
        made.append((Sequence("", list(prompt), sampling, marks), reply))
    return made
