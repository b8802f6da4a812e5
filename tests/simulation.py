"""The real scheduler and coordinator, driving a device that stores prefixes in place of numbers.

Each page entry and state slot holds the exact token prefix that it was computed from. So a row that
starts from anything but its own prefix is caught at once, whatever that would do to a real model.
"""

import dataclasses
import zlib

from hybridserve.cache.coordinator import CacheLayout, Coordinator
from hybridserve.cache.lease import NULL_SLOT
from hybridserve.cache.marks import Landmarks
from hybridserve.cache.tree import Namespace
from hybridserve.engine.scheduler import Scheduler
from hybridserve.engine.sequence import Sequence
from hybridserve.runner.plan import Sampling, Scores, StepResult

VOCAB = 6


def next_token(prefix):
    return zlib.crc32(repr(list(prefix)).encode()) % VOCAB


def cold_reply(prompt, max_tokens, enders=()):
    tokens = list(prompt)
    while len(tokens) < len(prompt) + max_tokens:
        tokens.append(next_token(tokens))
        if tokens[-1] in enders:
            break
    return tokens[len(prompt) :]


@dataclasses.dataclass
class Seat:
    sampling: Sampling
    tokens: list
    table: dict
    computed: int = 0
    ended: bool = False

    def prefix(self, length):
        return self.sampling.seed, *self.tokens[:length]  # the seed stands in for the salt


class Device:
    def __init__(self, layout):
        self.layout = layout
        self.entries, self.states, self.seats = {}, {}, {}
        self.computed = []

    def run(self, plan):
        size, result = self.layout.page_size, StepResult({}, {}, {})
        for seating in plan.seatings:
            self.seats[seating.seat] = Seat(
                seating.sampling, list(seating.tokens), dict(enumerate(seating.pages))
            )
            if seating.copy:
                source, target = seating.copy
                self.entries |= {(target, at): self.entries.get((source, at)) for at in range(size)}
        self._assert_no_races(plan)
        for row in plan.decodes:
            if not (seat := self.seats[row.seat]).ended:
                seat.table[seat.computed // size] = row.page
                self._compute(seat, seat.computed, seat.computed + 1, row.read, row.write, ())
                result.tokens[row.seat] = self._sample(seat)
        for row in plan.prefills:
            seat, end = self.seats[row.seat], row.start + len(row.tokens)
            assert row.tokens == seat.tokens[row.start : end]
            self._compute(seat, row.start, end, row.read, row.write, row.snapshots)
            if row.targets:
                result.prompt_scores[row.seat] = [
                    Scores(0.0, at, [], []) for at, _ in enumerate(row.targets, row.start)
                ]
            if row.samples:
                result.tokens[row.seat] = self._sample(seat)
        return result

    def _assert_no_races(self, plan):
        rows = [*plan.decodes, *plan.prefills]
        writes = [row.write for row in rows] + [slot for row in plan.prefills for _, slot in row.snapshots]
        if self.layout.num_slots:
            assert len(set(writes)) == len(writes)
            assert all(0 <= slot < self.layout.num_slots for slot in writes)
            assert not any(row.read in writes and row.read != row.write for row in rows)

    def _compute(self, seat, start, end, read, write, snapshots):
        size = self.layout.page_size
        for at in range(end):
            place = seat.table[at // size], at % size
            assert 0 <= place[0] < self.layout.num_pages
            if at < start:
                assert self.entries.get(place) == seat.prefix(at + 1), "attention resumed without its data"
            else:
                self.entries[place] = seat.prefix(at + 1)
                self.computed.append(seat.prefix(at + 1))
        if self.layout.num_slots:
            state = seat.prefix(0) if read == NULL_SLOT else self.states.get(read)
            assert state == seat.prefix(start), "the recurrent group resumed without its data"
            self.states |= {slot: seat.prefix(position) for position, slot in (*snapshots, (end, write))}
        seat.computed = end

    def _sample(self, seat):
        seat.tokens.append(token := next_token(seat.tokens))
        seat.ended = token in seat.sampling.stop_tokens or len(seat.tokens) >= seat.sampling.max_length
        return token


@dataclasses.dataclass
class StopsAt:
    """Stands in for a stop string: the host sees it, and the device does not."""

    token: int
    can_stop, settled = True, ""

    def add(self, token, *, may_stop):
        return "stop" if token == self.token else None

    def finish(self):
        pass


class Simulation:
    def __init__(self, *, pages=200, slots=50, page_size=4, seats=4, step_tokens=16, **cache):
        self.layout = CacheLayout(pages, page_size, slots)
        self.coordinator = Coordinator(self.layout, **cache)
        self.scheduler = Scheduler(self.coordinator, seats, step_tokens)
        self.device = Device(self.layout)
        self._in_flight = None

    def add(self, prompt, max_tokens=3, *, landmarks=None, tenant=0, end=None, stop=None, scored=False):
        sequence = Sequence(
            request_id="",
            tokens=list(prompt),
            sampling=Sampling(
                prompt_length=len(prompt),
                max_length=len(prompt) + max_tokens,
                stop_tokens=frozenset({end} - {None}),
                seed=tenant,
            ),
            marks=self.coordinator.marks_for(len(prompt), landmarks or Landmarks()),
            namespace=Namespace(str(tenant)),
            text=None if stop is None else StopsAt(stop),
            prompt_scores=[] if scored else None,
        )
        self.scheduler.add(sequence)
        return sequence

    def step(self):
        step = self.scheduler.schedule()
        previous, self._in_flight = self._in_flight, step and (step, self.device.run(step.plan))
        assert step or previous or not self.scheduler.has_work, "the scheduler is stuck"
        if previous:
            self.scheduler.complete(*previous)
        self.coordinator.check_invariants()

    def drain(self):
        for _ in range(5000):
            if not self.scheduler.has_work:
                return
            self.step()
        raise AssertionError("the requests never finish")

    def run(self, *args, **kwargs):
        """Returns as `LLM.generate` does, as soon as the request has finished."""
        sequence = self.add(*args, **kwargs)
        while not sequence.finish_reason:
            self.step()
        return sequence

    def assert_nothing_held(self):
        assert all(group.pool.available == group.pool.size for group in self.coordinator.groups)
        self.coordinator.reset()
        assert all(group.pool.free == group.pool.size for group in self.coordinator.groups)
