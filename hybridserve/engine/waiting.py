"""The waiting queue, and the policy that says which sequence starts next and which gives way.

The order is by priority, then the caller with the fewest running sequences, and then by arrival. Under memory
pressure, a sequence whose prefix is resident may pass one whose prefix is not, and one whose prefix was just
evicted is held back for them. Nothing here reads a clock, so the same arrivals give the same schedule.
"""

import bisect
import dataclasses
import heapq
import itertools
import operator
from collections import Counter
from collections.abc import Collection, Hashable, Iterator

from hybridserve.engine.hits import Hits
from hybridserve.engine.request import Sequence
from hybridserve.engine.thrashing import ThrashGuard

MAX_PASSES = 32
"""How many resident sequences may start ahead of the one whose turn it is."""
WINDOW, _WINDOW_PER_CALLER = 256, 32
"""How far down the queue the search goes, for a sequence that may start out of turn."""

_ARRIVAL = operator.attrgetter("arrival")


@dataclasses.dataclass(eq=False, slots=True)
class _Share:
    """One caller's sequences of one priority."""

    priority: int
    waiting: list[Sequence] = dataclasses.field(default_factory=list)
    """In order of arrival."""
    running: dict[Sequence, None] = dataclasses.field(default_factory=dict)

    def turn(self, place: int = 0) -> "_Turn":
        """The turn of its sequence at `place`. Those before it count as if they ran."""
        return self.priority, len(self.running) + place, self.waiting[place].arrival, self


type _Turn = tuple[int, int, int, _Share]
"""The least goes first. No two arrivals are equal, so shares are never compared."""


class WaitingQueue:
    """Orders one rank's waiting sequences. It is told which ones run, so that callers get equal shares."""

    def __init__(self, hits: Hits, guard: ThrashGuard | None) -> None:
        self._hits, self._guard = hits, guard
        self._shares: dict[tuple[Hashable, int], _Share] = {}
        self._turns: list[_Turn] = []  # sorted, with one for each share that has a waiting sequence
        self._crowded: dict[_Share, None] = {}  # the shares with several running sequences
        self._arrivals = itertools.count()
        self._length = self._running = 0
        self._passed: Sequence | None = None  # the one that the latest candidate would start ahead of

    def __len__(self) -> int:
        return self._length

    def __iter__(self) -> Iterator[Sequence]:
        """Each caller's sequences in turn. The queue must not change meanwhile."""
        return itertools.chain.from_iterable(share.waiting for *_, share in self._turns)

    @property
    def has_one_caller(self) -> bool:
        return len(self._turns) == 1

    def add(self, sequence: Sequence) -> None:
        """Queues a sequence. One that was preempted gets its old place."""
        if sequence.arrival < 0:
            sequence.arrival = next(self._arrivals)
            if self._guard:
                self._guard.note_arrival(sequence)
        self._shares.setdefault((sequence.caller, sequence.priority), _Share(sequence.priority))
        share = self._before_change(sequence)
        bisect.insort(share.waiting, sequence, key=_ARRIVAL)
        self._length += 1
        self._after_change(share, sequence)

    def remove(self, sequence: Sequence, *, starts: bool = False) -> None:
        """Takes a waiting sequence out. If it `starts`, it counts as running until `note_stop`."""
        share = self._before_change(sequence)
        del share.waiting[bisect.bisect_left(share.waiting, sequence.arrival, key=_ARRIVAL)]
        self._length -= 1
        if starts:
            share.running[sequence] = None
            self._running += 1
            if self._passed:
                self._passed.passes += 1
        self._hits.forget(sequence)
        self._after_change(share, sequence)

    def note_stop(self, sequence: Sequence) -> None:
        """Stops counting a sequence as running."""
        share = self._before_change(sequence)
        del share.running[sequence]
        self._running -= 1
        if self._guard:
            self._guard.note_stop(sequence)
        self._after_change(share, sequence)

    def candidates(self, slots: int, *, prefer_resident: bool) -> Iterator[Sequence]:
        """Yields the sequences to try for `slots` request slots. The scheduler starts or skips each."""
        skipped: set[_Share] = set()
        self._passed = None
        for sequence in self._resident_first() if prefer_resident else self._in_turn():
            share = self._share_of(sequence)
            # A caller that was skipped keeps a slot, or one that gave way to it would take that slot back.
            if share.running and slots <= len(skipped) - (share in skipped):
                return
            yield sequence
            if sequence not in share.running:
                skipped.add(share)
            elif not (slots := slots - 1):
                return

    def worst(self) -> Sequence:
        """The running sequence to preempt when pages run out: the last in the queue's own order."""
        shares = (share for share in self._shares.values() if share.running)
        return _latest(max(shares, key=lambda s: (s.priority, len(s.running), _latest(s).arrival)))

    def displaced_for_slots(self, free: int, leaving: Collection[Sequence]) -> list[Sequence]:
        """The running sequences that must give way, so that each caller with less than its share gets a slot.

        `leaving` are about to be preempted already.
        """
        if not self._crowded:
            return []
        displaced = list(leaving)
        for *_, share in itertools.islice(self._turns, free + len(leaving), None):
            gone = Counter(map(self._share_of, displaced))
            richer = [other for other in self._crowded if _has_more(other, share, gone[other])]
            if not richer:
                break
            richest = max(richer, key=lambda other: (other.priority, len(other.running) - gone[other]))
            displaced.append(max(richest.running.keys() - displaced, key=_ARRIVAL))
        return displaced[len(leaving) :]

    def displaced_for_memory(self, blocked: Sequence) -> list[Sequence]:
        """The running sequence, if any, that must give way to one for which there were too few pages."""
        share = self._share_of(blocked)
        if not (richer := [other for other in self._crowded if _has_more(other, share)]):
            return []
        wanted = self._hits.footprint([*share.running, blocked])
        sizes = {other: self._hits.footprint(other.running) for other in richer}
        larger = [other for other in sizes if sizes[other] > wanted]
        return [_latest(max(larger, key=lambda other: (other.priority, sizes[other])))] if larger else []

    def _in_turn(self) -> Iterator[Sequence]:
        """Yields each waiting sequence once. A caller whose sequence starts moves back for its next."""
        heap, places = self._turns.copy(), Counter[_Share]()
        while heap:
            *_, share = heapq.heappop(heap)
            if places[share] < len(share.waiting):  # its last may have started out of turn
                yield (sequence := share.waiting[places[share]])
                places[share] += sequence not in share.running
            if places[share] < len(share.waiting):
                heapq.heappush(heap, share.turn(places[share]))

    def _resident_first(self) -> Iterator[Sequence]:
        """As `_in_turn`, but resident sequences go before one that would evict to compute its prefix."""
        searched = False
        for sequence in self._in_turn():
            is_contested = self._length > 1 or sequence.computed_before
            if is_contested and sequence.passes < MAX_PASSES and self._hits.is_cold_and_evicts(sequence):
                held = self._is_held(sequence)
                sequence.held_steps += held
                if held or not searched:
                    searched, self._passed = True, sequence
                    yield from self._passing(sequence, held)
                    self._passed = None
                if held:
                    return
            yield sequence

    def _is_held(self, cold: Sequence) -> bool:
        """It is not held while its own caller's sequences run, as in a batch, or any of worse priority."""
        if not (self._guard and cold.computed_before) or self._share_of(cold).running:
            return False
        holds = self._guard.holds(cold, self._hits.lookup(cold).position, self._running)
        return holds and all(s.priority <= cold.priority for s in self._shares.values() if s.running)

    def _passing(self, cold: Sequence, held: bool) -> Iterator[Sequence]:
        """Yields the later sequences that may pass `cold`: they compute far less, and are mostly cached.

        While it is `held`, new prompts need not be cached.
        """
        own, most = self._share_of(cold), self._hits.to_prefill(cold) // 2
        firsts = (sequence for *_, share in self._turns for sequence in share.waiting[:_WINDOW_PER_CALLER])
        for sequence in list(itertools.islice(firsts, WINDOW)):
            share = self._share_of(sequence)
            is_equal = share.priority == own.priority and len(share.running) <= len(own.running)
            if not is_equal or sequence.arrival <= cold.arrival:
                continue
            is_exempt = held and not sequence.computed_before
            if self._hits.prefills_at_most(
                sequence, most if is_exempt else min(most, len(sequence.tokens) // 2)
            ):
                yield sequence
                if cold.passes == MAX_PASSES:
                    return

    def _share_of(self, sequence: Sequence) -> _Share:
        return self._shares[sequence.caller, sequence.priority]

    def _before_change(self, sequence: Sequence) -> _Share:
        if (share := self._share_of(sequence)).waiting:
            del self._turns[bisect.bisect_left(self._turns, share.turn()[:3])]
        return share

    def _after_change(self, share: _Share, sequence: Sequence) -> None:
        if share.waiting:
            bisect.insort(self._turns, share.turn())
        elif not share.running:
            del self._shares[sequence.caller, sequence.priority]
        if len(share.running) > 1:
            self._crowded[share] = None
        else:
            self._crowded.pop(share, None)


def _latest(share: _Share) -> Sequence:
    return max(share.running, key=_ARRIVAL)


def _has_more(share: _Share, than: _Share, gone: int = 0) -> bool:
    """Whether `share` could give a sequence up, and still run as many. A better priority never gives way."""
    return share.priority >= than.priority and len(share.running) - gone > len(than.running) + 1
