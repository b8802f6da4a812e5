"""The step loop, which keeps the device one step ahead of the host."""

import dataclasses
import math

from hybridserve.cache.allocation import Mark
from hybridserve.cache.coordinator import Coordinator
from hybridserve.cache.tree import Namespace
from hybridserve.engine.output_processor import OutputProcessor
from hybridserve.engine.request import Request, Sequence
from hybridserve.engine.scheduler import ScheduledStep, Scheduler
from hybridserve.outputs import RequestOutput, Stats
from hybridserve.runner.batch import IDLE
from hybridserve.runner.executor import Executor, Launched
from hybridserve.tiers.tiers import Tiers

type _InFlight = tuple[list[ScheduledStep | None], Launched]

_RESET_SECONDS = 30
"""The longest that a reset, during which no request runs, waits for a store."""


class Engine:
    """Not thread-safe: `EngineThread` is its only caller.

    Each data-parallel rank has a scheduler and a coordinator of its own, and all of them step together.
    """

    def __init__(
        self,
        executor: Executor,
        coordinators: list[Coordinator],
        tiers: Tiers | None = None,
    ) -> None:
        self.executor, self.coordinators, buckets = executor, coordinators, executor.sizes.buckets
        self.schedulers = [
            Scheduler(own, buckets.max_rows, buckets.max_tokens, tiers) for own in coordinators
        ]
        self.tiers = tiers
        self._requests: dict[str, tuple[OutputProcessor, Scheduler]] = {}
        self._in_flight: _InFlight | None = None

    @property
    def has_work(self) -> bool:
        return any(scheduler.has_work for scheduler in self.schedulers)

    def add(self, request: Request) -> None:
        sequences = [self._sequence(request, sample) for sample in range(request.params.n)]
        scheduler = choose_rank(self.schedulers, sequences[0])
        self._requests[request.id] = OutputProcessor(request, sequences), scheduler
        for sequence in sequences:
            scheduler.add(sequence)

    def abort(self, request_id: str) -> RequestOutput | None:
        """Returns the request's last output, or None if it has finished already."""
        if request_id not in self._requests:
            return None
        progress, scheduler = self._requests.pop(request_id)
        for sequence in progress.sequences:
            scheduler.abort(sequence)
        return progress.output()

    def step(self) -> list[RequestOutput]:
        """Launches the next step, and then waits for the one before it.

        A masked row's masks depend on that step's tokens, so they are made while the forward pass runs.
        """
        steps = [scheduler.schedule() for scheduler in self.schedulers]
        previous, self._in_flight = self._in_flight, None
        if not any(steps):
            if self.tiers and previous is None:
                self.tiers.await_storage()
            return self._complete(previous)
        plans = [step.plan if step else IDLE for step in steps]
        self.executor.commit(plans)
        for rank, step in enumerate(steps):
            if step and self.tiers:
                self.tiers.transfer(rank, step.saves, step.loads)
        forwarded = self.executor.launch(plans)
        masked = [_masked(step) if step else [] for step in steps]
        outputs = self._complete(previous) if any(masked) else []
        masks = [
            {s.request_slot: s.masker.masks(s.drafts) for s in own if s.masker and not s.finish_reason}
            for own in masked
        ]
        self._in_flight = steps, self.executor.finish(plans, forwarded, masks)
        return outputs if any(masked) else self._complete(previous)

    def stats(self) -> Stats:
        by_field = zip(*(dataclasses.astuple(scheduler.stats) for scheduler in self.schedulers), strict=True)
        return dataclasses.replace(
            Stats(*map(sum, by_field)), compilations=self.executor.compiler.compilations
        )

    def warm_up(self) -> None:
        self.executor.warm_up(transfers=self.tiers is not None)

    def reset_prefix_cache(self) -> None:
        """Empties the devices' caches, once the lower tiers have all that was on its way to them."""
        self.finish_saving(_RESET_SECONDS)
        for coordinator in self.coordinators:
            coordinator.reset()

    def finish_saving(self, patience: float = math.inf) -> None:
        if self.tiers:
            self.executor.commit([IDLE._replace(commits=own.take_commits()) for own in self.coordinators])
            for rank, coordinator in enumerate(self.coordinators):
                self.tiers.transfer(rank, coordinator.take_saves(), [])
            self.tiers.flush(patience)

    def close(self) -> None:
        if self.tiers:
            self.tiers.close()
        self.executor.close()

    def _complete(self, in_flight: _InFlight | None) -> list[RequestOutput]:
        if in_flight is None:
            return []
        steps, launched = in_flight
        advanced = [s for rank, step in enumerate(steps) if step for s in self._advance(rank, step, launched)]
        outputs = []
        for request_id in dict.fromkeys(sequence.request_id for sequence in advanced):
            progress, _ = self._requests[request_id]
            progress.note_token()
            if progress.request.streams or progress.finished:
                outputs.append(output := progress.output())
                if output.finished:
                    del self._requests[request_id]
        return outputs

    def _advance(self, rank: int, step: ScheduledStep, launched: Launched) -> list[Sequence]:
        advanced = self.schedulers[rank].complete(step, launched.result(rank))
        if masked := [sequence for sequence in advanced if sequence.masker and sequence.masker.active]:
            drafts = launched.next_drafts(rank)
            for sequence in masked:
                sequence.drafts = drafts.get(sequence.request_slot, [])
        return advanced

    def _sequence(self, request: Request, sample: int) -> Sequence:
        scores_prompt = sample == 0 and request.params.prompt_logprobs is not None
        first_scored = request.params.first_scored
        marks = self.coordinators[0].marks_for(len(request.tokens), request.hints)
        if scores_prompt and first_scored < len(request.tokens):
            marks.add(first_scored - 1, Mark.SHARED)  # other continuations of this context resume there
        if request.images:
            marks.add(request.images[-1].end, Mark.SHARED)  # and other questions about these images, there
        return Sequence(
            request_id=request.id,
            tokens=list(request.tokens),
            sampling=dataclasses.replace(request.sampling, sample=sample),
            marks=marks,
            namespace=Namespace(request.salt),
            text=request.new_detokenizer(request.tokens, request.params) if request.new_detokenizer else None,
            prompt_scores=[] if scores_prompt else None,
            first_scored=first_scored,
            masker=request.new_masker() if request.new_masker else None,
            images=request.images,
        )


def _masked(step: ScheduledStep) -> list[Sequence]:
    """Those that sample in this step under a mask."""
    return [s for s, advance in step.rows if s.masker and s.masker.active and advance.end >= s.prefill_end]


_SHARE, _SLACK = 1.25, 8
"""A rank is overloaded with more than this share of the idlest one's load, plus this many requests."""


def choose_rank(ranks: list[Scheduler], sequence: Sequence) -> Scheduler:
    """The one that holds most of its prefix, unless that one is overloaded. Ties go to the emptiest."""
    if len(ranks) == 1:
        return ranks[0]
    most = _SHARE * min(rank.load for rank in ranks) + _SLACK

    def merit(rank: Scheduler) -> tuple[int, ...]:
        cache = rank.coordinator
        hit = cache.lookup(sequence.namespace, sequence.tokens, sequence.limit()).position
        # Under a page counts for nothing, or the tokens that begin every chat would draw all to one rank.
        return hit * (hit >= cache.layout.page_size), -rank.load, cache.attention.pool.free

    return max((rank for rank in ranks if rank.load <= most), key=merit)
