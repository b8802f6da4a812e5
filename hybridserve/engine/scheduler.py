"""Chooses each step's rows: continuous batching, chunked prefill, bursts and preemption.

It plans step n+1 while step n runs, so between calls at most one step is in flight.
"""

import dataclasses
from collections import Counter, deque
from typing import NamedTuple

from hybridserve.cache.allocation import Advance, Allocation
from hybridserve.cache.coordinator import Coordinator, Match
from hybridserve.cache.transfers import Load, LowerTiers, Save
from hybridserve.cache.tree import common_length
from hybridserve.engine.request import Sequence
from hybridserve.engine.restoring import AT_ONCE, Restorer, RestoreStatus
from hybridserve.outputs import Stats
from hybridserve.runner.batch import DecodeRow, NewPage, NewRequest, PrefillRow, ScheduledBatch, StepResult


class ScheduledStep(NamedTuple):
    plan: ScheduledBatch
    rows: list[tuple[Sequence, Advance]]
    saves: list[Save]
    loads: list[Load]
    """Saves and then loads come between the plan's commits and its new_requests."""


class Scheduler:
    def __init__(
        self, coordinator: Coordinator, max_sequences: int, max_tokens: int, tiers: LowerTiers | None = None
    ) -> None:
        self.coordinator = coordinator
        self._restorer = tiers and Restorer(coordinator, tiers)
        self.waiting: deque[Sequence] = deque()
        self.running: dict[Sequence, Allocation] = {}  # in order of admission
        self.stats = Stats()
        self._max_tokens = max_tokens
        self._page_size, self._drafts = coordinator.layout.page_size, coordinator.layout.drafts
        self._window = 1 + self._drafts
        self._free_request_slots = list(reversed(range(min(max_sequences, max_tokens // self._window))))
        self._must_preempt = False
        self._rows_in_flight: Counter[Sequence] = Counter()
        self._steps_in_flight = 0

    @property
    def has_work(self) -> bool:
        recurrent = self.coordinator.recurrent
        busy = self.waiting or self.running or self._steps_in_flight or self.coordinator.saves
        return bool(busy or (recurrent and recurrent.commits))

    @property
    def load(self) -> int:
        return len(self.waiting) + len(self.running)

    def add(self, sequence: Sequence) -> None:
        self.waiting.append(sequence)

    def abort(self, sequence: Sequence) -> None:
        if sequence.finish_reason:
            return
        sequence.finish("abort")
        if sequence not in self.running:
            self.waiting.remove(sequence)
            if self._restorer:
                self._restorer.forget(sequence)
        elif sequence not in self._rows_in_flight:
            self._release(sequence)

    def force_preemption(self) -> None:
        """Acts once as if the pages had run out, so that an audit can try a preemption on any pool."""
        self._must_preempt = True

    def schedule(self) -> ScheduledStep | None:
        """None means that nothing can be planned until the step in flight or a read from storage ends."""
        preemptions = self.stats.preemptions
        while (decodes := self._reserve_decodes()) is None:
            if self._rows_in_flight:
                return None
            self._preempt(next(reversed(self.running)))
        self._must_preempt = False

        budget = self._max_tokens - len(decodes) * self._window
        chunks: dict[Sequence, int] = {}
        for sequence, allocation in self.running.items():
            if budget and not sequence.finish_reason and allocation.planned < sequence.prefill_end:
                chunks[sequence] = min(budget, sequence.prefill_end - allocation.planned)
                budget -= chunks[sequence]
        crowded = self.stats.preemptions > preemptions and self.running
        saves, loads = self.coordinator.take_saves(), []
        new_requests = [] if crowded else self._admit(budget, chunks)
        if self._restorer:
            self._restorer.prefetch(self.waiting)
            loads = self._restorer.take_loads()
        step = ScheduledStep(
            ScheduledBatch(self.coordinator.take_commits(), new_requests, [], [], []), [], saves, loads
        )
        if not (decodes or chunks or step.plan.commits or saves or loads):
            return None
        self._plan_rows(step, decodes, chunks)
        self._steps_in_flight += 1
        return step

    def complete(self, step: ScheduledStep, result: StepResult) -> list[Sequence]:
        """Takes a step's results, and returns the sequences that have a new token."""
        advanced = []
        self._steps_in_flight -= 1
        self._rows_in_flight -= Counter(sequence for sequence, _ in step.rows)
        for sequence, advance in step.rows:
            if (allocation := self.running.get(sequence)) is None:
                continue  # it had ended on the device, which skipped this row
            if sequence.finish_reason:
                self._complete_unwanted(sequence, allocation, advance)
                continue
            if sequence.prompt_scores is not None and sequence.request_slot in result.prompt_scores:
                sequence.prompt_scores += result.prompt_scores[sequence.request_slot]
            taken = 0
            if advance.end >= sequence.prefill_end:
                taken = self._take_tokens(sequence, result)
                advanced.append(sequence)
            ended, prefills = sequence.finish_reason is not None, advance.end <= sequence.prefill_end
            self.coordinator.settle(allocation, advance, publish=prefills, ended=ended, accepted=taken)
            by_stop_string = sequence.finish_reason == "stop" and isinstance(sequence.stopped_by, str)
            if ended and not (by_stop_string and sequence in self._rows_in_flight):
                self._release(sequence)
        return advanced

    def _take_tokens(self, sequence: Sequence, result: StepResult) -> int:
        """Returns how many it took. A stop string cuts off the rest."""
        tokens, scores = result.tokens[sequence.request_slot], result.scores.get(sequence.request_slot)
        taken = 0
        while taken < len(tokens) and not sequence.finish_reason:
            sequence.accept(tokens[taken], scores[taken] if scores else None)
            taken += 1
        if drafts := result.drafts.get(sequence.request_slot):
            self.stats.draft_tokens += min(len(drafts), taken) if sequence.finish_reason else len(drafts)
            self.stats.accepted_tokens += common_length(drafts, tokens[:taken])
        return taken

    def _complete_unwanted(self, sequence: Sequence, allocation: Allocation, advance: Advance) -> None:
        """The row ran after an abort or a stop string."""
        if sequence.finish_reason == "abort":
            self.coordinator.settle(allocation, advance, publish=False, ended=False)
        else:
            self.coordinator.settle_overrun(allocation, advance)
        self._release(sequence)

    def _reserve_decodes(self) -> list[Sequence] | None:
        """The sequences that decode next, or None if there are not pages for them all."""
        if self._must_preempt and self.running:
            return None
        decodes = []
        for sequence, allocation in self.running.items():
            # A sequence's last token is sampled, but never computed.
            if (
                not sequence.finish_reason
                and sequence.prefill_end <= allocation.planned < sequence.sampling.max_length - 1
            ):
                length = self._with_drafts(sequence, allocation.planned + self._window)
                if length > allocation.capacity and not self.coordinator.reserve(allocation, length):
                    return None
                decodes.append(sequence)
        return decodes

    def _with_drafts(self, sequence: Sequence, length: int) -> int:
        """The pages must also hold what the drafter writes after a row that ends at `length`."""
        return min(length + self._drafts, sequence.sampling.max_length)

    def _admit(self, budget: int, chunks: dict[Sequence, int]) -> list[NewRequest]:
        """First come, first served. Those who wait for a shared prefix or storage keep their places."""
        new_requests, followers, fetching = [], [], 0
        while self.waiting and budget and self._free_request_slots and fetching < AT_ONCE:
            sequence = self.waiting.popleft()
            if self._still_follows(sequence):
                followers.append(sequence)
                continue
            limit = sequence.limit()
            match = self.coordinator.lookup(sequence.namespace, sequence.tokens, limit)
            if self._find_leader(sequence, match.position, limit.position):
                followers.append(sequence)
                continue
            # A page is left for each running sequence, or the newcomer would soon be preempted.
            room = {
                "length": self._with_drafts(sequence, len(sequence.tokens)),
                "headroom": len(self.running),
            }
            outcome = (
                self._restorer.restore(sequence, match, **room) if self._restorer else RestoreStatus.NOTHING
            )
            if outcome is RestoreStatus.FETCHING:
                followers.append(sequence)
                fetching += 1
                continue
            if outcome is RestoreStatus.RESTORED:
                match = self.coordinator.lookup(sequence.namespace, sequence.tokens, limit)
            new_request = (
                None if outcome is RestoreStatus.UNFINISHED else self._add_requests(sequence, match, **room)
            )
            if new_request is None:
                self.waiting.appendleft(sequence)
                break
            chunks[sequence] = min(budget, sequence.prefill_end - match.position)
            budget -= chunks[sequence]
            new_requests.append(new_request)
        self.waiting.extendleft(reversed(followers))
        return new_requests

    def _add_requests(
        self, sequence: Sequence, match: Match, *, length: int, headroom: int
    ) -> NewRequest | None:
        """None if there is no room."""
        admitted = self.coordinator.admit(
            sequence.namespace, sequence.tokens, match, sequence.marks, length=length, headroom=headroom
        )
        if admitted is None:
            return None
        if self._restorer:
            self._restorer.forget(sequence)
        self.running[sequence], resume = admitted
        sequence.request_slot, sequence.prefill_end = self._free_request_slots.pop(), len(sequence.tokens)
        sequence.scores_from, sequence.drafts = sequence.next_to_score(), []
        if sequence.cache is None:
            tier = match.report.tier and (sequence.restored_from or match.report.tier)
            sequence.cache, sequence.cached_tokens = (
                dataclasses.replace(match.report, tier=tier),
                resume.position,
            )
            self.stats.prompt_tokens += len(sequence.tokens)
            self.stats.cached_tokens += resume.position
        tables, copies = [pages.table for pages in resume.pages], [pages.copy for pages in resume.pages]
        tokens, shift = sequence.ids(0, sequence.prefill_end), sum(image.shift for image in sequence.images)
        return NewRequest(sequence.request_slot, sequence.sampling, tokens, tables, copies, shift)

    def _still_follows(self, sequence: Sequence) -> bool:
        if sequence.waits_for:
            leader, fork = sequence.waits_for
            if leader.tip and leader.planned < fork:
                return True
        sequence.waits_for = None
        return False

    def _find_leader(self, sequence: Sequence, hit: int, limit: int) -> bool:
        """Whether a prefill under way will extend this sequence's hit by a page or more."""
        tokens, worthwhile = sequence.tokens, hit + self._page_size
        for other, allocation in self.running.items():
            reach = min(limit, other.prefill_end)
            if allocation.written >= reach or reach < worthwhile or other.namespace != sequence.namespace:
                continue
            if tokens[worthwhile - 1] != other.tokens[worthwhile - 1]:  # rules most out at once
                continue
            if (fork := min(common_length(tokens, other.tokens), reach)) < worthwhile:
                continue
            if self.coordinator.will_publish(allocation, fork, beyond=hit):
                sequence.waits_for = allocation, fork
                return True
            sequence.marks.add_fork(fork, hit, self._page_size)
        return False

    def _plan_rows(self, step: ScheduledStep, decodes: list[Sequence], chunks: dict[Sequence, int]) -> None:
        for sequence in decodes:
            allocation = self.running[sequence]
            may_have_ended = (
                bool(sequence.text and sequence.text.can_stop) and allocation.written < allocation.planned
            )
            advance = self.coordinator.plan_decode(allocation, may_have_ended=may_have_ended)
            for index, group in enumerate(self.coordinator.paged):
                for place, page in group.announce(allocation):
                    step.plan.new_pages.append(NewPage(index, sequence.request_slot, place, page))
            step.plan.decodes.append(DecodeRow(sequence.request_slot, advance.read, advance.write))
            step.rows.append((sequence, advance))
        for sequence, length in chunks.items():
            allocation = self.running[sequence]
            advance = self.coordinator.plan_prefill(allocation, allocation.planned + length)
            step.plan.prefills.append(_prefill_row(sequence, advance))
            step.rows.append((sequence, advance))
        self._rows_in_flight.update(sequence for sequence, _ in step.rows)

    def _preempt(self, sequence: Sequence) -> None:
        self._must_preempt = False
        self._release(sequence, preempted=True)
        self.waiting.appendleft(sequence)
        self.stats.preemptions += 1

    def _release(self, sequence: Sequence, *, preempted: bool = False) -> None:
        self.coordinator.release(self.running.pop(sequence), preempted=preempted)
        self._free_request_slots.append(sequence.request_slot)


def _prefill_row(sequence: Sequence, advance: Advance) -> PrefillRow:
    start, end, read, write, snapshots, _ = advance
    first = end if sequence.scores_from is None else max(start, sequence.scores_from)
    tokens, targets = sequence.ids(start, end), sequence.ids(first + 1, end + 1)
    samples = end == sequence.prefill_end
    return PrefillRow(
        sequence.request_slot,
        start,
        tokens,
        read,
        write,
        snapshots,
        samples,
        targets,
        first - start,
        sequence.images,
    )
