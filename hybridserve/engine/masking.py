"""Computes grammars' masks on other threads, so that a slow mask delays only its own row.

A quick mask is computed while its row's forward pass runs, and the step waits for it. A slow one is computed
first, and its row sits out until it is ready. A grammar's latest masks say which kind its next will be.
"""

import dataclasses
import functools
import heapq
import os
import threading
import time
import weakref
from collections.abc import Callable, Hashable

from hybridserve.engine.request import Sequence
from hybridserve.utils.workers import Workers

_QUICK_SECONDS = 0.25e-3
"""The CPU time that any mask may take. llguidance's usual ones take less."""
_SLACK_SECONDS = 3e-3
"""How much longer than that all the masks of a step may be expected to take."""
_LATE_SECONDS = 20e-3
"""How much longer one grammar's masks may really take, before the step goes on without them."""
_BLOCKED_FACTOR = 10
"""How many times as long a mask may take while it uses no CPU, as on a busy machine."""
_POLL_SECONDS = 2e-3
_SMOOTHING = 0.25
_PATIENCE = 100
"""A slow mask lets quicker ones go first for this many times its own expected time."""
_SLOW_WORKERS = min(max((os.cpu_count() or 1) // 4, 1), 8)


@dataclasses.dataclass(eq=False, slots=True)
class _Lane:
    """One compiled grammar. Its samples share a lexer, so their masks are computed one at a time."""

    excess: float = 0.0
    """By how many seconds a row's masks have lately taken longer than quick ones."""
    busy: bool = False
    queued: dict[Sequence, None] = dataclasses.field(default_factory=dict)
    """The sequences that sit out until a worker has made their masks."""


class MaskWorkers:
    """Gives each masked row its masks. Only the engine's thread calls it."""

    def __init__(self) -> None:
        self._lanes: weakref.WeakKeyDictionary[Hashable, _Lane] = weakref.WeakKeyDictionary()
        self._slack = _SLACK_SECONDS
        self._sitting_out: list[tuple[_Lane, Sequence]] = []
        self._quick_worker: _TimedWorker | None = None
        self._slow_workers: Workers | None = None
        self._slow_lanes: list[tuple[float, int, _Lane]] = []  # a heap, by when each is due
        self._changed = threading.Condition()  # guards the lanes, and is notified when one has made masks
        self._failure: BaseException | None = None

    def may_sample(self, sequence: Sequence, in_flight: bool) -> bool:
        """Whether the step being scheduled may have a row that samples for this masked sequence."""
        if sequence.masks is not None or (lane := self._lane_of(sequence)) is None:
            return True
        if not lane.busy and lane.excess <= self._slack:
            self._slack -= max(lane.excess, 0)
            return True
        if lane.excess > 0 and not in_flight:  # a lane that is quick again is left to run empty
            self._sitting_out.append((lane, sequence))
        return False

    def collect(self, sequences: list[Sequence]) -> dict[Sequence, list[bytes]]:
        """The masks of a step's rows, once their previous tokens are known. A late row has none."""
        lanes: dict[_Lane, list[Sequence]] = {}
        for sequence in sequences:
            if sequence.masks is None and (lane := self._lane_of(sequence)):
                lanes.setdefault(lane, []).append(sequence)
            elif sequence.masks is None and sequence.masker:
                sequence.masks = sequence.masker.masks(sequence.drafts)
        while lanes:
            self._compute_until_late(lanes)
        collected = {sequence: masks for sequence in sequences if (masks := sequence.masks) is not None}
        for sequence in collected:
            sequence.masks = None
        return collected

    def end_step(self) -> None:
        """Starts the masks of the rows that sat out. It raises what any mask has raised."""
        if self._failure:
            raise self._failure
        self._slack = _SLACK_SECONDS
        sitting_out, self._sitting_out = self._sitting_out, []
        for lane, sequence in sitting_out:
            with self._changed:
                if sequence.masks is None:
                    lane.queued[sequence] = None
                    if not lane.busy:
                        self._pass_on(lane)

    def wait(self) -> bool:
        """For an engine with nothing to run: waits briefly for a mask. False if none is being computed."""
        with self._changed:
            if busy := any(lane.busy for lane in self._lanes.values()):
                self._changed.wait(_POLL_SECONDS)
            return busy

    def close(self) -> None:
        for workers in self._quick_worker, self._slow_workers:
            if workers:
                workers.close()

    def _lane_of(self, sequence: Sequence) -> _Lane | None:
        if sequence.masker is None or (grammar := sequence.masker.grammar) is None:
            return None
        return self._lanes.get(grammar) or self._lanes.setdefault(grammar, _Lane())

    def _compute_until_late(self, lanes: dict[_Lane, list[Sequence]]) -> None:
        """Takes lanes out and has them computed. If one is late, it keeps the thread, and the rest remain."""
        worker = self._quick_worker = self._quick_worker or _TimedWorker()

        def claim() -> tuple[_Lane, list[Sequence]] | None:
            with self._changed:
                if not lanes or worker is not self._quick_worker:
                    return None
                lane, rows = lanes.popitem()
                lane.busy = True
                worker.allow(_LATE_SECONDS + _QUICK_SECONDS * sum(1 + len(row.drafts) for row in rows))
                return lane, rows

        def work() -> None:
            for lane, rows in iter(claim, None):
                for sequence in rows:
                    if worker is self._quick_worker:
                        self._compute(lane, sequence)
                with self._changed:
                    self._pass_on(lane)

        done = worker.start(work)
        while not done.wait(_POLL_SECONDS):
            with self._changed:
                if worker.is_late():
                    self._quick_worker = None
                    worker.close()
                    return

    def _compute(self, lane: _Lane, sequence: Sequence) -> None:
        assert sequence.masker is not None
        start = time.thread_time()
        try:
            masks = sequence.masker.masks(sequence.drafts)
        except BaseException as error:  # a panic in a Rust library is not an Exception
            self._failure = error
            return
        excess = time.thread_time() - start - _QUICK_SECONDS * len(masks)
        lane.excess += _SMOOTHING * (excess - lane.excess)
        with self._changed:
            lane.queued.pop(sequence, None)
            sequence.masks = masks

    def _pass_on(self, lane: _Lane) -> None:
        """Hands a lane to the slow workers if it has more to do, or frees it. The lock must be held."""
        lane.busy = bool(lane.queued) and not self._failure
        self._changed.notify()
        if lane.busy:
            heapq.heappush(self._slow_lanes, (time.monotonic() + _PATIENCE * lane.excess, id(lane), lane))
            self._slow_workers = self._slow_workers or Workers("slow-masks", _SLOW_WORKERS)
            self._slow_workers.submit(self._compute_slow)

    def _compute_slow(self) -> None:
        """Makes one sequence's masks, for the lane that is due first."""
        with self._changed:
            *_, lane = heapq.heappop(self._slow_lanes)
            lane.queued = {sequence: None for sequence in lane.queued if not sequence.finish_reason}
            sequence = next(iter(lane.queued), None)
        if sequence:
            self._compute(lane, sequence)
        with self._changed:
            self._pass_on(lane)


class _TimedWorker:
    """A thread whose work is timed by its CPU time, so that a busy machine does not make it late."""

    def __init__(self) -> None:
        self._workers = Workers("masks")
        self._cpu_time: Callable[[], float] = (
            time.process_time
        )  # where a thread has no clock that others read
        if hasattr(time, "pthread_getcpuclockid"):
            clock = self._workers.submit(lambda: time.pthread_getcpuclockid(threading.get_ident())).result()
            self._cpu_time = functools.partial(time.clock_gettime, clock)
        self._allowed = self._started = self._waited = 0.0

    def start(self, work: Callable[[], None]) -> threading.Event:
        """Returns an event that is set when the work has ended. It cannot be late until `allow` is called."""
        done, self._allowed = threading.Event(), float("inf")
        self._workers.submit(work).add_done_callback(lambda _: done.set())
        return done

    def allow(self, seconds: float) -> None:
        self._allowed, self._started, self._waited = seconds, self._cpu_time(), 0.0

    def is_late(self) -> bool:
        """Call it after each poll. Polls are counted, so that a pause of the whole process counts as one."""
        self._waited += _POLL_SECONDS
        used = max(self._cpu_time() - self._started, self._waited / _BLOCKED_FACTOR)
        return min(used, self._waited) > self._allowed

    def close(self) -> None:
        self._workers.close()
