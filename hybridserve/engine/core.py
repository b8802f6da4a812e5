"""The engine. `Engine.step` is the body of the step loop, which `thread.py` runs."""

import dataclasses
import itertools
import math
from collections.abc import Hashable, Mapping
from typing import Any

from hybridserve.cache.coordinator import Coordinator
from hybridserve.engine.intake import Accepted, Intake
from hybridserve.engine.masking import MaskWorkers
from hybridserve.engine.padding import BucketEdges
from hybridserve.engine.request import Request, Sequence
from hybridserve.engine.scheduler import ScheduledStep, Scheduler
from hybridserve.errors import EngineAsleepError
from hybridserve.models.checkpoint.loading import listed
from hybridserve.outputs import RequestOutput, Stats
from hybridserve.runner.batch import IDLE, Masks
from hybridserve.runner.executor import Executor, Launched
from hybridserve.runner.weights import LiveWeights
from hybridserve.tiers.tiers import Tiers

type _InFlight = tuple[list[ScheduledStep | None], Launched]
"""The step that the devices are running: what each rank scheduled, and the results to come."""

_RESET_SECONDS = 30
"""The longest that `reset_prefix_cache` waits for writes to a store. No request runs meanwhile."""


class Engine:
    """Schedules requests, runs them on the devices and builds their outputs, like vLLM's `EngineCore`.

    Each data-parallel rank has its own scheduler and cache coordinator, and all ranks step together.
    It is not thread-safe, so the front ends call it through an `EngineThread`.
    """

    def __init__(
        self, executor: Executor, coordinators: list[Coordinator], tiers: Tiers | None = None
    ) -> None:
        self.executor, self.coordinators, self.tiers = executor, coordinators, tiers
        max_rows, max_tokens = executor.sizes.buckets.max_rows, executor.sizes.buckets.max_tokens
        self._masks, self._intake = MaskWorkers(), Intake(max_rows * len(coordinators))
        edges = BucketEdges(executor.ready_sizes, executor.sizes.buckets.expert_ratio)
        adapter_slots = executor.model.lora.slots if executor.model.lora else 0
        self.schedulers = [
            Scheduler(cache, max_rows, max_tokens, tiers, self._masks.may_sample, edges, adapter_slots)
            for cache in coordinators
        ]
        self._requests: dict[str, Accepted] = {}
        self._masked: set[str] = set()  # the requests that have maskers. With none, no row is searched.
        self._in_flight: _InFlight | None = None

    @property
    def has_work(self) -> bool:
        return self._intake.unqueued > 0 or any(scheduler.has_work for scheduler in self.schedulers)

    @property
    def num_waiting(self) -> int:
        """How many samples have yet to start, or were preempted."""
        return sum(self.waiting_by_rank())

    def waiting_by_rank(self) -> list[int]:
        """`num_waiting` for each rank. The samples that no scheduler has yet are shared out evenly."""
        each, left = divmod(self._intake.unqueued, len(self.schedulers))
        return [len(rank.waiting) + each + (index < left) for index, rank in enumerate(self.schedulers)]

    def add(self, request: Request, caller: Hashable | None = None) -> None:
        """Queues the request's `n` samples, all on one rank. Requests with one `caller` have one share."""
        caller = object() if caller is None else caller
        self._requests[request.id] = self._intake.add(request, caller, self.schedulers)
        if request.new_masker:
            self._masked.add(request.id)

    def abort(self, request_id: str) -> RequestOutput | None:
        """Ends a request and returns its last output, or None if it has finished already."""
        if (accepted := self._requests.pop(request_id, None)) is None:
            return None
        self._masked.discard(request_id)
        (accepted.scheduler or self.schedulers[0]).recorded.endings["abort"] += accepted.unqueued
        self._intake.abort(accepted)
        return accepted.outputs.last_output()

    def step(self) -> list[RequestOutput]:
        """Schedules and launches a step, then waits for the previous step and returns its outputs.

        So the devices always have their next step queued, as with vLLM's async scheduling.
        """
        self._intake.step(self.schedulers)
        steps = Scheduler.schedule_ranks(self.schedulers)
        previous, self._in_flight = self._in_flight, None
        if not any(steps):
            self._masks.end_step()
            # Only a mask or a read from storage can let a request go on.
            if previous is None and not self._masks.wait() and self.tiers:
                self.tiers.await_storage()
            return self._complete(previous)

        # Bring the cache up to date for this step, and start its forward pass. None of this waits.
        batches = [step.batch if step else IDLE for step in steps]
        self.executor.commit(batches)
        self._move_data(steps)
        forwarded = self.executor.launch(batches)

        # A grammar's mask depends on the previous step's tokens, so with one, wait for those before sampling.
        outputs: list[RequestOutput] = []
        masks: list[Masks] = [{}] * len(steps)
        if self._masked and any(masked := [_masked_sequences(step) if step else [] for step in steps]):
            outputs, previous = self._complete(previous), None
            masks = self._collect_masks(masked)
        self._in_flight = steps, self.executor.finish(batches, forwarded, masks)
        self._masks.end_step()
        return outputs or self._complete(previous)

    def _collect_masks(self, masked: list[list[Sequence]]) -> list[Masks]:
        """Each rank's masks. A row whose mask is late samples with none, and its token is dropped."""
        live = [[sequence for sequence in of_rank if not sequence.finish_reason] for of_rank in masked]
        masks = self._masks.collect(list(itertools.chain(*live)))
        for scheduler, sequences in zip(self.schedulers, live, strict=True):
            for sequence in sequences:
                if sequence not in masks:
                    scheduler.drop_sample(sequence)
        return [{s.request_slot: masks[s] for s in sequences if s in masks} for sequences in live]

    def _move_data(self, steps: list[ScheduledStep | None]) -> None:
        """Saves read a state slot's old pages, and loads write its new ones."""
        if self.tiers:
            for rank, step in enumerate(steps):
                if step:
                    self.tiers.transfer(rank, step.saves, [])
        if any(placements := [step.placements if step else [] for step in steps]):
            self.executor.place_states(placements)
        if self.tiers:
            for rank, step in enumerate(steps):
                if step:
                    self.tiers.transfer(rank, [], step.loads)

    def _complete(self, in_flight: _InFlight | None) -> list[RequestOutput]:
        """Waits for a step. Returns the outputs of the streams that it advanced and the requests it ended."""
        if in_flight is None:
            return []
        steps, launched = in_flight
        advanced = []
        for rank, step in enumerate(steps):
            if step:
                advanced += self._complete_rank(rank, step, launched)
        by_request: dict[str, list[Sequence]] = {}
        for sequence in advanced:
            by_request.setdefault(sequence.request_id, []).append(sequence)
        outputs = []
        for request_id, sequences in by_request.items():
            if output := self._requests[request_id].outputs.after_step(sequences):
                outputs.append(output)
                if output.finished:
                    scheduler = self._requests.pop(request_id).scheduler
                    assert scheduler is not None
                    scheduler.recorded.note_request(output)
                    self._masked.discard(request_id)
        return outputs

    def _complete_rank(self, rank: int, step: ScheduledStep, launched: Launched) -> list[Sequence]:
        """Gives a rank's results to its scheduler, and returns the sequences that have new tokens."""
        advanced = self.schedulers[rank].complete(step, launched.result(rank))
        if self._masked and (masked := [s for s in advanced if s.masker and s.masker.active]):
            drafts = launched.next_drafts(rank)
            for sequence in masked:
                sequence.drafts = drafts.get(sequence.request_slot, [])
        return advanced

    def stats(self) -> Stats:
        """The totals of all ranks."""
        by_field = zip(*(dataclasses.astuple(scheduler.stats) for scheduler in self.schedulers), strict=True)
        totals = Stats(*map(sum, by_field))
        return dataclasses.replace(totals, compilations=self.executor.compiler.compilations)

    def reset_prefix_cache(self) -> None:
        """Finishes the pending saves to the lower tiers, and then empties the devices' caches."""
        self.finish_saving(_RESET_SECONDS)
        for coordinator in self.coordinators:
            coordinator.reset()

    def forget_every_prefix(self) -> None:
        """Resets the cache so that nothing hits, not even in host memory or storage."""
        self.reset_prefix_cache()
        if self.tiers:
            self.tiers.start_afresh()

    def finish_saving(self, timeout: float = math.inf) -> None:
        """Sends the pending saves to the lower tiers, and waits up to `timeout` seconds for the store."""
        if self.tiers:
            commits = [IDLE._replace(commits=coordinator.take_commits()) for coordinator in self.coordinators]
            self.executor.commit(commits)
            for rank, coordinator in enumerate(self.coordinators):
                self.tiers.transfer(rank, coordinator.take_saves(), [])
            self.tiers.flush(timeout)

    @property
    def weights(self) -> LiveWeights:
        if self.executor.runner.mesh.is_multi_process:
            raise ValueError("An engine on several hosts cannot sleep, or take new weights.")
        assert self.executor.weights
        return self.executor.weights

    @property
    def is_sleeping(self) -> bool:
        return not self.executor.has_pools or bool(self.executor.weights and self.executor.weights.are_away)

    def require_awake(self) -> None:
        if self.is_sleeping:
            raise EngineAsleepError("The engine is asleep; call wake_up() first.")
        if self.executor.weights and (missing := self.executor.weights.missing):
            raise EngineAsleepError(
                f"The engine lacks {listed(missing, 2)}, after sleep(level=2) or an update that failed; "
                "give them to update_weights()."
            )

    # The next three need an idle engine, so that no reply is made with two sets of weights.

    def update_weights(self, arrays: Mapping[str, Any]) -> None:
        update = self.weights.check(arrays)
        if update.has_tower:
            self.executor.load_tower()
        self.weights.restore()
        self.forget_every_prefix()
        self.executor.forget_images()
        self.weights.apply(update)

    def sleep(self, *, drop_weights: bool) -> None:
        weights = self.weights
        self.reset_prefix_cache()
        self.executor.free_pools()
        weights.offload(drop=drop_weights)

    def wake_up(self, *, weights: bool, pools: bool) -> None:
        if weights:
            self.weights.restore()
        if pools:
            self.executor.allocate_pools()

    def close(self) -> None:
        self._masks.close()
        if self.tiers:
            self.tiers.close()
        self.executor.close()


def _masked_sequences(step: ScheduledStep) -> list[Sequence]:
    """The sequences that sample in this step under a mask."""
    return [
        sequence
        for sequence, advance in step.rows.items()
        if sequence.masker and sequence.masker.active and advance.end >= sequence.prefill_end
    ]
