"""The real scheduler and coordinator, driving a device that stores prefixes in place of numbers.

Each page entry and state slot holds the exact token prefix that it was computed from. So a row that
starts from anything but its own prefix is caught at once, whatever that would do to a real model.
With `state_pages`, a state lies in pages that the device finds in its own table, and needs all of them.
"""

import dataclasses
import zlib
from typing import NamedTuple

from hybridserve.cache.allocation import NULL_SLOT, SnapshotHints
from hybridserve.cache.coordinator import CacheLayout, Coordinator
from hybridserve.cache.pages import PagedSpec
from hybridserve.cache.tree import Namespace
from hybridserve.engine.request import Sequence
from hybridserve.engine.scheduler import Scheduler
from hybridserve.runner.batch import Sampling, Scores, StepResult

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


def drafts_after(tokens, count):
    """Up to `count` guesses, of which about two in three are right."""
    guessed = list(tokens)
    for _ in range(count - (next_token([*tokens, -1]) == 0)):
        guessed.append((next_token(guessed) + (next_token([*guessed, -2]) < 2)) % VOCAB)
    return guessed[len(tokens) :]


@dataclasses.dataclass
class RequestSlot:
    sampling: Sampling
    tokens: list
    tables: list
    drafts: list = dataclasses.field(default_factory=list)
    computed: int = 0
    accepted: int = 0
    ended: bool = False

    def prefix(self, length):
        return self.sampling.seed, *(self.tokens + self.drafts)[:length]  # the seed stands in for the salt


class StatePart(NamedTuple):
    part: int
    state: tuple
    window: tuple


class Device:
    def __init__(self, layout):
        self.layout = layout
        self.entries, self.state_tables, self.request_slots = {}, {}, {}
        self.computed = []

    def commit(self, commits):
        for read, write, tokens in commits:
            self.write_state(write, self._folded(read, tokens))

    def place(self, placements):
        for slot, pages in placements:
            assert 0 <= slot < self.layout.num_slots and len(set(pages)) == self.layout.state_pages
            assert all(0 <= page < self.layout.num_pages for page in pages)
            self.state_tables[slot] = list(pages)

    def write_state(self, slot, state, window=()):
        for part, place in enumerate(self._state_places(slot)):
            self.entries[place] = StatePart(part, state, window)

    def read_state(self, slot):
        """The state, and the tokens that wait in its window."""
        parts = [self.entries.get(place) for place in self._state_places(slot)]
        assert isinstance(parts[0], StatePart), "a state's page was overwritten"
        assert parts == [parts[0]._replace(part=n) for n in range(len(parts))], "a state is not whole"
        return parts[0][1:]

    def _state_places(self, slot):
        if not self.layout.state_pages:
            return [("slot", slot)]
        return [(0, page, at) for page in self.state_tables[slot] for at in range(self.layout.page_size)]

    def run(self, batch):
        result = StepResult({}, {}, {}, {})
        for new_request in batch.new_requests:
            self._add_requests(new_request)
        assert len(batch.new_pages) <= len(batch.decodes) * self._most_new_pages()
        for group, request_slot, place, page in batch.new_pages:
            self.request_slots[request_slot].tables[group][place] = page
        self._assert_no_races(batch)
        for row in batch.decodes:
            if not (request_slot := self.request_slots[row.request_slot]).ended:
                result.drafts[row.request_slot] = request_slot.drafts
                self._decode(request_slot, row.read, row.write)
                result.tokens[row.request_slot] = self._sample(request_slot)
                request_slot.accepted = len(result.tokens[row.request_slot]) if self.layout.drafts else 0
        for row in batch.prefills:
            request_slot, end = self.request_slots[row.request_slot], row.start + len(row.tokens)
            assert row.tokens == request_slot.tokens[row.start : end]
            self._compute(request_slot, row.start, end, row.read, (*row.snapshots, (end, row.write)))
            if row.targets:
                result.prompt_scores[row.request_slot] = [
                    Scores(0.0, at, [], []) for at, _ in enumerate(row.targets, row.start + row.unscored)
                ]
            if row.samples:
                result.tokens[row.request_slot] = self._sample(request_slot)
        return result

    def _most_new_pages(self):
        return len(self.layout.paged) * -(-(1 + self.layout.drafts) // self.layout.page_size)

    def _add_requests(self, new_request):
        tables = [dict(enumerate(pages)) for pages in new_request.pages]
        self.request_slots[new_request.request_slot] = RequestSlot(
            new_request.sampling, list(new_request.tokens), tables
        )
        for group, copy in enumerate(new_request.copies):
            for at in range(self.layout.page_size if copy else 0):
                self.entries[group, copy[1], at] = self.entries.get((group, copy[0], at))

    def _assert_no_races(self, batch):
        rows = [*batch.decodes, *batch.prefills]
        writes = [row.write for row in rows] + [slot for row in batch.prefills for _, slot in row.snapshots]
        if self.layout.num_slots:
            assert len(set(writes)) == len(writes)
            assert all(0 <= slot < self.layout.num_slots for slot in writes)
            assert not any(row.read in writes and row.read != row.write for row in rows)
        if self.layout.state_pages:
            slots = {*writes, *(row.read for row in rows)} - {NULL_SLOT}
            of_states = [page for slot in slots for page in self.state_tables[slot]]
            of_tokens = {p for row in rows for p in self.request_slots[row.request_slot].tables[0].values()}
            assert len(of_tokens.union(of_states)) == len(of_tokens) + len(of_states), "a page has two uses"

    def _folded(self, slot, tokens):
        state, window = self.read_state(slot)
        assert tokens <= len(window), "a window was overwritten before it was folded in"
        return *state, *window[:tokens]

    def _decode(self, request_slot, read, write):
        start = request_slot.computed
        if not self.layout.drafts:
            self._compute(request_slot, start, start + 1, read, [(start + 1, write)])
            return
        end = min(start + 1 + len(request_slot.drafts), request_slot.sampling.max_length - 1)
        self._compute(request_slot, start, end, read, [(start, write)])
        self.write_state(write, request_slot.prefix(start), request_slot.prefix(end)[1 + start :])

    def _places(self, request_slot, at):
        """Where a token's entry lies in each group. The last group has the drafter's."""
        index, offset = divmod(at, self.layout.page_size)
        assert all(0 <= table[index] < self.layout.num_pages for table in request_slot.tables)
        return [(group, table[index], offset) for group, table in enumerate(request_slot.tables)]

    def _compute(self, request_slot, start, end, read, writes):
        if self.layout.lookahead and request_slot.computed != start:
            entry = self.entries.get(self._places(request_slot, start)[-1])
            assert entry == request_slot.prefix(start + 1), (
                "the draft head lacks the entry that it cannot make"
            )
        for at in range(end):
            for place in self._places(request_slot, at):
                if at < start:
                    assert self.entries.get(place) == request_slot.prefix(at + 1), (
                        "pages resumed without their data"
                    )
                self.entries[place] = request_slot.prefix(at + 1)
        self.computed += [request_slot.prefix(at + 1) for at in range(start, end)]
        if self.layout.num_slots:
            state = request_slot.prefix(0) if read == NULL_SLOT else self._folded(read, request_slot.accepted)
            assert state == request_slot.prefix(start), "the recurrent group resumed without its data"
            for position, slot in writes:
                self.write_state(slot, request_slot.prefix(position))
        request_slot.computed = end

    def _sample(self, request_slot):
        known, sampling = len(request_slot.tokens), request_slot.sampling
        for draft in *request_slot.drafts, None:
            request_slot.tokens.append(token := next_token(request_slot.tokens))
            request_slot.ended = (
                token in sampling.stop_tokens or len(request_slot.tokens) >= sampling.max_length
            )
            if request_slot.ended or token != draft:
                break
        request_slot.computed = len(request_slot.tokens) - 1
        count = (
            0
            if request_slot.ended
            else min(self.layout.drafts, sampling.max_length - len(request_slot.tokens))
        )
        request_slot.drafts = drafts_after(request_slot.tokens, count)
        for at in range(request_slot.computed, request_slot.computed + count):
            self.entries[self._places(request_slot, at)[-1]] = "a draft"
        return request_slot.tokens[known:]


@dataclasses.dataclass
class StopsAt:
    """Stands in for a stop string: the host sees it, and the device does not."""

    token: int
    can_stop, settled = True, ""

    def add(self, token, *, may_stop):
        return "stop" if token == self.token else None

    def finish(self):
        pass


class AnyToken:
    """Stands in for a grammar. The simulated device takes no masks, so it only lets a sequence sit out."""

    active, error = True, None

    def accept(self, token):
        pass


class Simulation:
    def __init__(
        self,
        *,
        pages=200,
        slots=50,
        state_pages=0,
        page_size=4,
        request_slots=4,
        step_tokens=16,
        drafts=0,
        sidecar=False,
        head=True,
        tiers=None,
        edges=None,
        **cache,
    ):
        """`head`: whether the drafter reads hidden vectors. `tiers` makes some, given the device."""
        speculates = drafts > 0
        *others, of_drafter = ("attention", "draft") if speculates and sidecar else ("attention",)
        paged = *map(PagedSpec, others), PagedSpec(of_drafter, int(speculates and head and not slots))
        self.layout = CacheLayout(pages, page_size, slots, drafts, paged, state_pages if slots else 0)
        self.device = Device(self.layout)
        self.tiers = tiers and tiers(self.device)
        self.coordinator = Coordinator(self.layout, tiered=bool(tiers), **cache)
        self.without_masks = set()
        """The sequences that sit out, as if their masks were slow."""
        self.scheduler = Scheduler(
            self.coordinator,
            request_slots,
            step_tokens,
            self.tiers,
            lambda s, _: s not in self.without_masks,
            edges,
        )
        self._in_flight = None

    def add(self, prompt, max_tokens=3, *, hints=None, tenant=0, end=None, stop=None, scored=False, **fields):
        sequence = Sequence(
            request_id="",
            tokens=list(prompt),
            sampling=Sampling(
                prompt_length=len(prompt),
                max_length=len(prompt) + max_tokens,
                stop_tokens=frozenset({end} - {None}),
                seed=tenant,
            ),
            marks=self.coordinator.marks_for(len(prompt), hints or SnapshotHints()),
            namespace=Namespace(str(tenant)),
            detokenizer=None if stop is None else StopsAt(stop),
            prompt_scores=[] if scored else None,
            **fields,
        )
        self.scheduler.add(sequence)
        return sequence

    def step(self):
        step = self.scheduler.schedule()
        if step:
            self.device.commit(step.batch.commits)
            if self.tiers:
                self.tiers.transfer(0, step.saves, [])
            self.device.place(step.placements)
            if self.tiers:
                self.tiers.transfer(0, [], step.loads)
        previous, self._in_flight = self._in_flight, step and (step, self.device.run(step.batch))
        if not (step or previous) and self.scheduler.has_work:
            assert self.without_masks or (self.tiers and self.tiers.store), "the scheduler is stuck"
            if self.tiers:
                self.tiers.await_storage()
        if previous:
            self.scheduler.complete(*previous)
        self.coordinator.check_invariants()

    def sampling(self):
        """The unfinished sequences whose rows in flight sample a token."""
        rows = self._in_flight[0].rows if self._in_flight else {}
        return [s for s, advance in rows.items() if advance.end >= s.prefill_end and not s.finish_reason]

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
