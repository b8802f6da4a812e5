"""Turns requests into sequences for the schedulers, a batch's worth in each step."""

import dataclasses
from collections import Counter, deque
from collections.abc import Hashable

from hybridserve.cache.allocation import Mark
from hybridserve.cache.coordinator import Coordinator
from hybridserve.cache.tree import Namespace
from hybridserve.engine.output_processor import OutputProcessor
from hybridserve.engine.request import Request, Sequence
from hybridserve.engine.scheduler import Scheduler, choose_rank

_LEAST_PER_STEP = 64

type _Source = tuple[Hashable, int]
"""A caller and a priority."""


@dataclasses.dataclass(slots=True)
class Accepted:
    """A request that the engine has, from its arrival until its last output."""

    outputs: OutputProcessor
    tokens: list[int]
    """The prompt that its samples share until they start."""
    unqueued: int
    """How many of its samples have yet to become sequences."""
    scheduler: Scheduler | None = None
    """The rank that runs them all."""


class Intake:
    """Makes only so many sequences for each caller in a step, so that thousands do not hold the step up.

    It makes as many as can start in one step, so no request slot stays empty for want of one.
    """

    def __init__(self, request_slots: int) -> None:
        self.unqueued = 0
        """How many samples have yet to become sequences."""
        self._per_step = max(request_slots, _LEAST_PER_STEP)
        self._backlogs: dict[_Source, deque[Accepted]] = {}
        self._made: Counter[_Source] = Counter()

    def add(self, request: Request, caller: Hashable, ranks: list[Scheduler]) -> Accepted:
        accepted = Accepted(OutputProcessor(request), request.cache_tokens(), request.params.n)
        self.unqueued += accepted.unqueued
        self._backlogs.setdefault((caller, request.priority), deque()).append(accepted)
        self._queue((caller, request.priority), ranks)
        return accepted

    def abort(self, accepted: Accepted) -> None:
        self.unqueued, accepted.unqueued = self.unqueued - accepted.unqueued, 0
        for sequence in accepted.outputs.sequences:
            assert accepted.scheduler is not None
            accepted.scheduler.abort(sequence)

    def step(self, ranks: list[Scheduler]) -> None:
        """Queues each caller's next sequences."""
        for source in list(self._backlogs):
            self._queue(source, ranks)
        self._made.clear()

    def _queue(self, source: _Source, ranks: list[Scheduler]) -> None:
        backlog = self._backlogs[source]
        while backlog and self._made[source] < self._per_step:
            if (accepted := backlog[0]).unqueued:
                sequence = _next_sequence(accepted, source[0], ranks[0].coordinator)
                accepted.scheduler = accepted.scheduler or choose_rank(ranks, sequence)
                accepted.scheduler.add(sequence)
                accepted.outputs.sequences.append(sequence)
                accepted.unqueued, self.unqueued = accepted.unqueued - 1, self.unqueued - 1
                self._made[source] += 1
            if not accepted.unqueued:
                backlog.popleft()
        if not backlog:
            del self._backlogs[source]


def _next_sequence(accepted: Accepted, caller: Hashable, coordinator: Coordinator) -> Sequence:
    request, sample = accepted.outputs.request, len(accepted.outputs.sequences)
    params, tokens = request.params, request.tokens
    scores_prompt = sample == 0 and params.prompt_logprobs is not None
    marks = coordinator.marks_for(len(tokens), request.hints)
    # Ask for snapshots where other requests will diverge: before a scored continuation, and after images.
    if scores_prompt and params.first_scored < len(tokens):
        marks.add(params.first_scored - 1, Mark.SHARED)
    if request.images:
        marks.add(request.images[-1].end, Mark.SHARED)
    return Sequence(
        request_id=request.id,
        tokens=accepted.tokens,
        sampling=dataclasses.replace(request.sampling, sample=sample),
        marks=marks,
        namespace=Namespace(request.salt, request.adapter.digest if request.adapter else None),
        detokenizer=request.new_detokenizer(tokens, params) if request.new_detokenizer else None,
        prompt_scores=[] if scores_prompt else None,
        first_scored=params.first_scored,
        masker=request.new_masker() if request.new_masker else None,
        images=request.images,
        adapter=request.adapter,
        priority=request.priority,
        caller=caller,
        arrived_at=request.arrived_at or accepted.outputs.submitted_at,
        queued_at=accepted.outputs.submitted_at,
    )
