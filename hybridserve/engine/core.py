"""The step loop. `Engine.step` is its body, and `EngineThread` runs it while there are requests."""

import atexit
import contextlib
import dataclasses
import itertools
import math
from collections.abc import Callable, Hashable, Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor

from hybridserve.cache.coordinator import Coordinator
from hybridserve.engine.intake import Accepted, Intake
from hybridserve.engine.masking import MaskWorkers
from hybridserve.engine.padding import BucketEdges
from hybridserve.engine.request import Request, Sequence
from hybridserve.engine.scheduler import ScheduledStep, Scheduler
from hybridserve.errors import EngineDeadError, engine_stopped
from hybridserve.outputs import RequestOutput, Stats
from hybridserve.runner.batch import IDLE, Masks
from hybridserve.runner.executor import Executor, Launched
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
        self.schedulers = [
            Scheduler(cache, max_rows, max_tokens, tiers, self._masks.may_sample, edges)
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
        """For measurements: resets the cache so that nothing hits, not even in host memory or storage."""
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


type Listener = Callable[[RequestOutput | Exception], None]
"""A callback, run on the engine's thread, that gets each output or the error that stopped the engine."""


class EngineThread:
    """Runs an engine on its own thread, so that callers can share it and Ctrl-C cannot interrupt a step.

    Steps and commands share one queue. Each step queues the next, so a command runs between two steps.
    """

    def __init__(self, engine: Engine) -> None:
        self.engine = engine
        self.failure: Exception | None = None  # the error that stopped the engine for good
        self._executor = ThreadPoolExecutor(1, thread_name_prefix="hybridserve")
        self._listeners: dict[str, Listener] = {}  # by request id
        self._deferred: list[Callable[[], None]] = []
        self._stepping = False
        self._closed = False
        self._unfinished_at_exit: list[str] | None = None
        if engine.tiers:
            atexit.register(self._save_at_exit)

    def call[Result](self, command: Callable[[], Result]) -> Future[Result]:
        """Runs `command` on the engine's thread, between two steps."""
        if self._closed:
            raise EngineDeadError("This engine has been closed.")
        return self._executor.submit(command)

    def submit(self, requests: list[Request], listener: Listener) -> Future[None]:
        """Adds the requests in one command, so that a batch is scheduled the same way on every run.

        All the requests with one listener count as one caller's, and get one share of the batch.
        """
        return self.call(lambda: self._add(requests, listener))

    def abort(self, request_ids: Iterable[str], listener: Listener | None = None) -> Future[None]:
        """Aborts requests. Given a listener, it spares another caller's request that has reused an id."""
        if self._closed:
            done: Future[None] = Future()
            done.set_result(None)
            return done
        return self.call(lambda: self._abort(request_ids, listener))

    def defer(self, callback: Callable[[], None]) -> None:
        """Lets a listener run `callback` once all of the current step's outputs have been delivered."""
        self._deferred.append(callback)

    def close(self) -> None:
        """Aborts every request, closes the engine and ends the thread."""
        if not self._closed:
            closing = self.call(self._close)
            self._closed = True
            self._executor.shutdown()
            closing.result()

    # The rest runs on the engine's thread, except for `_save_at_exit`.

    def _add(self, requests: list[Request], listener: Listener) -> None:
        if self.failure:
            raise engine_stopped(self.failure) from self.failure
        if taken := [request.id for request in requests if request.id in self._listeners]:
            raise ValueError(f"The request id {taken[0]!r} is already in use.")
        if any(request.images for request in requests):
            self.engine.executor.load_tower()  # here, since a failure inside a step would stop the engine
        for request in requests:
            self.engine.add(request, caller=listener)
            self._listeners[request.id] = listener
        if not self._stepping:
            self._queue_next_step()

    def _queue_next_step(self) -> None:
        self._stepping = self.engine.has_work and not self.failure
        if self._stepping:
            try:
                self._executor.submit(self._step)
            except RuntimeError as error:
                if not self._closed:  # Python is exiting, and would hang on a thread that awaits an output
                    self._unfinished_at_exit = list(self._listeners)
                    self._fail(error)

    def _step(self) -> None:
        with self._delivering():
            for output in [] if self.failure else self.engine.step():
                self._deliver(output)
        self._queue_next_step()

    def _abort(self, request_ids: Iterable[str], listener: Listener | None) -> None:
        with self._delivering():
            for request_id in request_ids:
                current = self._listeners.get(request_id)
                if current and listener in (None, current) and (output := self.engine.abort(request_id)):
                    self._deliver(output)

    def _deliver(self, output: RequestOutput) -> None:
        listener = self._listeners[output.request_id]
        if output.finished:
            del self._listeners[output.request_id]
        listener(output)

    @contextlib.contextmanager
    def _delivering(self) -> Iterator[None]:
        """Stops the engine if the body raises, and afterwards runs what the listeners deferred."""
        try:
            yield
        except Exception as error:  # the cache's arrays were donated to the failed step, and are lost
            self._fail(error)
        except BaseException as error:  # a panic in a Rust library is not an Exception
            self._fail(RuntimeError(repr(error)))
        self._run_deferred()

    def _run_deferred(self) -> None:
        while self._deferred:
            self._deferred.pop()()

    def _fail(self, error: Exception) -> None:
        self.failure = error
        for listener in self._listeners.values():
            listener(error)
        self._listeners.clear()
        self._run_deferred()

    def _close(self) -> None:
        self._abort(list(self._listeners), None)
        while not self.failure and self.engine.has_work:
            self.engine.step()
        self.failure = self.failure or RuntimeError("it was closed")
        atexit.unregister(self._save_at_exit)
        self.engine.close()

    def _save_at_exit(self) -> None:
        """Finishes saving to the tiers, if a script never calls `close`. The engine's thread has ended."""
        if self.failure and self._unfinished_at_exit is None:
            return
        for request_id in self._unfinished_at_exit or ():
            self.engine.abort(request_id)
        while self.engine.has_work:  # a reply is delivered a step before its last snapshot is taken
            self.engine.step()
        self.engine.finish_saving()
