"""The scheduler: continuous batching with chunked prefill, prefix reuse and preemption.

`Scheduler.schedule` chooses a step's rows, and `Scheduler.complete` takes its results. Step n+1 is scheduled
while step n is in flight on the device, so `schedule` does not know each sequence's latest tokens.
"""

import dataclasses
import math
from collections import deque
from collections.abc import Callable, Iterator
from typing import NamedTuple

from hybridserve.cache.allocation import Advance, Allocation
from hybridserve.cache.coordinator import Coordinator, Match
from hybridserve.cache.pool import Placement
from hybridserve.cache.transfers import Load, LowerTiers, Save
from hybridserve.cache.tree import common_length
from hybridserve.engine.adapters import AdapterSlots
from hybridserve.engine.budget import TokenBudget
from hybridserve.engine.hits import Hits
from hybridserve.engine.padding import BucketEdges, Chunks, cut_to
from hybridserve.engine.request import Sequence
from hybridserve.engine.restoring import MAX_FETCHES, Restorer, RestoreStatus
from hybridserve.engine.stats import RankStats
from hybridserve.engine.thrashing import ThrashGuard
from hybridserve.engine.waiting import WINDOW, WaitingQueue
from hybridserve.runner.batch import DecodeRow, NewPage, NewRequest, PrefillRow, ScheduledBatch, StepResult

_OVERLOAD_FACTOR, _OVERLOAD_SLACK = 1.25, 8
"""A rank is overloaded if it has more sequences than the factor times the idlest rank's, plus the slack."""


class ScheduledStep(NamedTuple):
    """One rank's batch for a step, with the tiers' copies and what `complete` needs to know of its rows."""

    batch: ScheduledBatch
    rows: dict[Sequence, Advance]
    """The sequence of each row in the batch, and the positions that the row computes."""
    saves: list[Save]
    loads: list[Load]
    """Copies to and from the lower tiers."""
    placements: list[Placement]
    """State slots that have new pages. The order is: the batch's commits, saves, these, loads, its rows."""


class _Choice(NamedTuple):
    """The sequences that a step will run, before its chunks are cut to a bucket."""

    decodes: list[Sequence]
    chunks: Chunks
    new_requests: list[NewRequest]
    saves: list[Save]


class Scheduler:
    """Schedules one data-parallel rank. The coordinator manages its cache, and `waiting` the order."""

    def __init__(
        self,
        coordinator: Coordinator,
        max_sequences: int,
        max_tokens: int,
        tiers: LowerTiers | None = None,
        may_sample: Callable[[Sequence, bool], bool] = lambda sequence, in_flight: True,
        edges: BucketEdges | None = None,
        adapter_slots: int = 0,
    ) -> None:
        """`may_sample` says whether a sequence's mask will be in time. Its flag is for a row in flight.

        With no `edges`, a step can have any size, so only `max_tokens` ends a chunk.
        """
        self.coordinator = coordinator
        self._hits = Hits(coordinator)
        # With tiers, an evicted prefix is copied back, which costs too little to hold a request for.
        self.waiting = WaitingQueue(self._hits, None if tiers else ThrashGuard(coordinator))
        self.running: dict[Sequence, Allocation] = {}  # in order of admission
        self.recorded = RankStats((group.name for group in coordinator.groups), coordinator.layout.drafts)
        self.stats = self.recorded.totals
        self._restorer = tiers and Restorer(coordinator, tiers)
        self._token_budget = max_tokens
        self._page_size, self._drafts = coordinator.layout.page_size, coordinator.layout.drafts
        self._verify_window = 1 + self._drafts  # the tokens in a decode row
        self._free_request_slots = list(range(min(max_sequences, max_tokens // self._verify_window)))[::-1]
        self._may_sample, self._edges = may_sample, edges
        self._adapters = AdapterSlots(adapter_slots)
        self._preemption_forced = False
        self._blocked: Sequence | None = None  # the one that the last step had too few pages to start
        self._leaving: dict[Sequence, bool] = {}
        """Those to preempt once their rows in flight have run, each with whether its row's token counts."""
        self._in_flight: deque[ScheduledStep] = deque()  # scheduled but not completed, oldest first

    @property
    def has_work(self) -> bool:
        recurrent = self.coordinator.recurrent
        busy = self.waiting or self.running or self._in_flight or self.coordinator.saves
        return bool(busy or (recurrent and recurrent.commits))

    @property
    def load(self) -> int:
        """The number of unfinished sequences."""
        return len(self.waiting) + len(self.running)

    def add(self, sequence: Sequence) -> None:
        self.waiting.add(sequence)

    def abort(self, sequence: Sequence) -> None:
        """Ends a sequence. If it has a row in flight, `complete` frees it once that row has run."""
        if sequence.finish_reason:
            return
        sequence.finish("abort")
        self.recorded.note_abort(sequence)
        if sequence not in self.running:
            self.waiting.remove(sequence)
            if self._restorer:
                self._restorer.forget(sequence)
        elif not self._has_row_in_flight(sequence):
            self._release(sequence)

    def force_preemption(self) -> None:
        """Makes the next step act as if the pages had run out, so that `audit` can test a preemption."""
        self._preemption_forced = True

    def drop_sample(self, sequence: Sequence) -> None:
        """Ignores what the sequence's row in flight samples, and preempts it, so that it samples again."""
        self._leaving[sequence] = False

    def schedule(self) -> ScheduledStep | None:
        """Chooses the next step. None if all must wait for the step in flight, a mask or a storage read."""
        if (choice := self._choose()) is None:
            return None
        return self._build(choice, self._size_for(choice) if choice.chunks else 0)

    @staticmethod
    def schedule_ranks(ranks: "list[Scheduler]") -> list[ScheduledStep | None]:
        """`schedule` for each rank. They share a bucket, so none ends a chunk short of the largest."""
        if len(ranks) == 1:
            return [ranks[0].schedule()]
        choices = [(rank, rank._choose()) for rank in ranks]
        mixed = any(choice and choice.chunks for _, choice in choices)
        size = max(rank._size_for(choice) for rank, choice in choices if choice) if mixed else 0
        return [choice and rank._build(choice, size) for rank, choice in choices]

    def _choose(self) -> _Choice | None:
        self._hits.start_step()
        if self.waiting or self._leaving:
            self._make_way()

        # 1. Decodes. While there are not enough pages for them, preempt.
        preempted = False
        while (decodes := self._reserve_decodes()) is None:
            if any(step.rows for step in self._in_flight):
                return None  # wait: the step in flight may free pages, and its rows cannot be preempted
            self._preempt(self.waiting.worst())
            preempted, self._preemption_forced = True, False
        self._preemption_forced = False

        # 2. The next chunk of each prefill that is under way.
        budget = TokenBudget(self._token_budget - len(decodes) * self._verify_window)
        for sequence, allocation in self.running.items() if len(decodes) < len(self.running) else ():
            left = sequence.prefill_end - allocation.planned
            if left > 0 and not (sequence.finish_reason or self._sits_out(sequence)):
                budget.take(sequence, left)

        # 3. Waiting sequences, unless a preemption has just shown that the running ones need all the pages.
        saves = self.coordinator.take_saves()
        may_admit = self._free_request_slots and self.waiting and not (preempted and self.running)
        new_requests = self._admit(budget) if may_admit else []
        if self._restorer:
            self._restorer.prefetch(self.waiting)
        return _Choice(decodes, budget.chunks, new_requests, saves)

    def _size_for(self, choice: _Choice) -> int:
        if self._edges is None:
            return self._token_budget
        return self._edges.size_for(len(choice.decodes) * self._verify_window, choice.chunks, self.load - 1)

    def _build(self, choice: _Choice, size: int) -> ScheduledStep | None:
        """Makes the batch. If it has prefills, it ends at `size` tokens."""
        decodes, chunks, new_requests, saves = choice
        loads = self._restorer.take_loads() if self._restorer else []
        commits = self.coordinator.take_commits()
        if not (decodes or chunks or commits or saves or loads):
            return None
        step = ScheduledStep(ScheduledBatch(commits, new_requests, [], [], []), {}, saves, loads, [])
        self._add_decode_rows(step, decodes)
        if chunks:
            cut_to(size - len(decodes) * self._verify_window, chunks)
            self._add_prefill_rows(step, chunks)
        step.placements.extend(self.coordinator.take_placements())
        self._in_flight.append(step)
        return step

    def _make_way(self) -> None:
        """Preempts sequences of callers that hold more than their share, while another caller waits."""
        displaced = self.waiting.displaced_for_slots(len(self._free_request_slots), self._leaving)
        blocked, self._blocked = self._blocked, None
        if blocked and not (blocked.finish_reason or displaced or self._leaving):
            displaced = self.waiting.displaced_for_memory(blocked)
        self._leaving |= dict.fromkeys(displaced, True)
        for sequence in [sequence for sequence in self._leaving if not self._has_row_in_flight(sequence)]:
            self._preempt(sequence)

    def _sits_out(self, sequence: Sequence) -> bool:
        if sequence in self._leaving:
            return True
        masked = sequence.masker is not None and sequence.masker.active
        return masked and not self._may_sample(sequence, self._has_row_in_flight(sequence))

    def _reserve_decodes(self) -> list[Sequence] | None:
        """Reserves pages for the sequences that decode next, and returns those. None if the pages run out."""
        if self._preemption_forced and self.running:
            return None
        decodes, reach = [], self._verify_window + self._drafts
        for sequence, allocation in self.running.items():
            last = sequence.sampling.max_length - 1  # the last token is sampled, but never computed
            # It decodes if its whole prefill has been scheduled, and its reply is not yet at full length.
            if not sequence.finish_reason and sequence.prefill_end <= allocation.planned < last:
                if (sequence.masker or self._leaving) and self._sits_out(sequence):
                    continue
                if allocation.planned + reach > allocation.capacity and not self._grow(sequence, allocation):
                    return None
                decodes.append(sequence)
        return decodes

    def _grow(self, sequence: Sequence, allocation: Allocation) -> bool:
        """Reserves the pages for a sequence's next decode. False if there are too few."""
        length = self._with_drafts(sequence, allocation.planned + self._verify_window)
        sequence.has_new_pages = True
        return length <= allocation.capacity or self.coordinator.reserve(allocation, length)

    def _with_drafts(self, sequence: Sequence, length: int) -> int:
        """The tokens that need pages if a row ends at `length`, counting the drafts written after it."""
        return min(length + self._drafts, sequence.sampling.max_length)

    def _preempt(self, sequence: Sequence) -> None:
        """Frees a running sequence's pages and slots, and puts it back in its place in the waiting queue.

        What it computed stays in the prefix cache until evicted, so it resumes like any other hit.
        """
        self._release(sequence, preempted=True)
        self.waiting.add(sequence)
        self.stats.preemptions += 1
        sequence.preemptions += 1

    def _admit(self, budget: TokenBudget) -> list[NewRequest]:
        """Starts waiting sequences while there is room, and gives them their first chunks.

        One whose prefix is still being computed, or fetched from storage, is skipped and keeps its place.
        """
        new_requests, fetching = [], 0
        self._adapters.start_step()
        for sequence in self._candidates(budget):
            # The prefix cache decides how long the hit is.
            match = self._hits.lookup(sequence)
            if self._follow_a_leader(sequence, match.position, sequence.hit_limit().position):
                continue

            # One page is left free for each running sequence, or this one would soon be preempted.
            length, headroom = self._with_drafts(sequence, len(sequence.tokens)), len(self.running)

            # If host memory or storage has a longer prefix, it is copied to the device first.
            status = self._restorer and self._restorer.restore(sequence, match, length, headroom)
            if status is RestoreStatus.FETCHING:
                if (fetching := fetching + 1) == MAX_FETCHES:
                    break
                continue
            if status is RestoreStatus.RESTORED:
                self._hits.forget(sequence)
                match = self._hits.lookup(sequence)

            if status is RestoreStatus.BLOCKED or not (new := self._start(sequence, match, length, headroom)):
                # A copy that needs another step is no reason to preempt.
                self._blocked = None if self._restorer and self._restorer.is_loading else sequence
                break
            new_requests.append(new)
            budget.take(sequence, sequence.prefill_end - match.position)
        return new_requests

    def _candidates(self, budget: TokenBudget) -> Iterator[Sequence]:
        """Yields, in the queue's order, the waiting sequences that would get a chunk in this step."""
        skipped, priority = 0, math.inf
        queue = self.waiting.candidates(len(self._free_request_slots), prefer_resident=budget.free > 0)
        while skipped < WINDOW and not (budget.is_spent or self._hits.exhausted):
            if (sequence := next(queue, None)) is None or sequence.priority > priority:
                return
            if self._still_waits_for_leader(sequence):
                continue
            # Once prefills have taken the whole budget, only a much shorter one can start beside them.
            most = 0 if budget.free else budget.longest_borrower(sequence)
            if not (budget.free or self._hits.prefills_at_most(sequence, most)):
                if not most and self.waiting.has_one_caller:
                    return
                skipped, priority = skipped + 1, sequence.priority
            elif self._sits_out(sequence) or not self._adapters.admits(sequence):
                skipped += 1
            else:
                yield sequence

    def _still_waits_for_leader(self, sequence: Sequence) -> bool:
        if sequence.waits_for:
            leader, fork = sequence.waits_for
            if leader.tip and leader.planned < fork:
                return True
        sequence.waits_for = None
        return False

    def _follow_a_leader(self, sequence: Sequence, hit: int, limit: int) -> bool:
        """Looks for a leader: a running prefill that will lengthen this sequence's hit by a page or more.

        Returns whether the sequence should wait for one, so that a burst computes its shared prefix once.
        """
        tokens, worthwhile = sequence.tokens, hit + self._page_size
        for other, allocation in self.running.items():
            if allocation.written >= other.prefill_end:  # it decodes, as most do
                continue
            reach = min(limit, other.prefill_end)
            if allocation.written >= reach or reach < worthwhile or other.namespace != sequence.namespace:
                continue
            if tokens[worthwhile - 1] != other.tokens[worthwhile - 1]:  # a cheap test that rules most out
                continue
            if (fork := min(common_length(tokens, other.tokens), reach)) < worthwhile:
                continue
            if self.coordinator.will_publish(allocation, fork, beyond=hit):
                sequence.waits_for = allocation, fork
                return True
            sequence.marks.add_fork(fork, hit, self._page_size)  # too late for the other to snapshot it
        return False

    def _start(self, sequence: Sequence, match: Match, length: int, headroom: int) -> NewRequest | None:
        """Gives a sequence its pages and slots, and moves it to `running`. None if there is no room."""
        sequence.own_tokens()
        admitted = self.coordinator.admit(
            sequence.namespace, sequence.tokens, match, sequence.marks, length=length, headroom=headroom
        )
        if admitted is None:
            return None
        if self._restorer:
            self._restorer.forget(sequence)
        self.waiting.remove(sequence, starts=True)
        self.running[sequence], resume = admitted
        sequence.request_slot, sequence.prefill_end = self._free_request_slots.pop(), len(sequence.tokens)
        sequence.scores_from, sequence.drafts = sequence.next_to_score(), []
        if sequence.cache is None:  # resuming after a preemption does not count as a hit
            tier = match.report.tier and (sequence.restored_from or match.report.tier)
            sequence.cache = dataclasses.replace(match.report, tier=tier)
            sequence.cached_tokens = resume.position
            self.recorded.note_start(sequence)
        tables, copies = [pages.table for pages in resume.pages], [pages.copy for pages in resume.pages]
        tokens = sequence.input_ids(0, sequence.prefill_end)
        shift = sum(image.shift for image in sequence.images)
        adapter = sequence.adapter, self._adapters.take(sequence)
        return NewRequest(sequence.request_slot, sequence.sampling, tokens, tables, copies, shift, *adapter)

    def _add_decode_rows(self, step: ScheduledStep, decodes: list[Sequence]) -> None:
        for sequence in decodes:
            allocation, slot = self.running[sequence], sequence.request_slot
            # The device cannot see stop strings, so a token in flight may have ended the reply unknown to it.
            can_stop = sequence.detokenizer is not None and sequence.detokenizer.can_stop
            may_have_ended = can_stop and allocation.written < allocation.planned
            advance = self.coordinator.plan_decode(allocation, may_have_ended=may_have_ended)
            if sequence.has_new_pages:
                sequence.has_new_pages = False
                for index, group in enumerate(self.coordinator.paged):
                    step.batch.new_pages.extend(
                        NewPage(index, slot, *new) for new in group.announce(allocation)
                    )
            step.batch.decodes.append(DecodeRow(slot, advance.read, advance.write))
            step.rows[sequence] = advance

    def _add_prefill_rows(self, step: ScheduledStep, chunks: Chunks) -> None:
        for sequence, length in chunks.items():
            allocation = self.running[sequence]
            advance = self.coordinator.plan_prefill(allocation, allocation.planned + length)
            start, end = advance.start, advance.end
            scores_from = end if sequence.scores_from is None else max(start, sequence.scores_from)
            row = PrefillRow(
                sequence.request_slot,
                start,
                sequence.input_ids(start, end),
                advance.read,
                advance.write,
                advance.snapshots,
                samples=end == sequence.prefill_end,
                targets=sequence.input_ids(scores_from + 1, end + 1),
                unscored=scores_from - start,
                images=sequence.images,
            )
            step.batch.prefills.append(row)
            step.rows[sequence] = advance

    def complete(self, step: ScheduledStep, result: StepResult) -> list[Sequence]:
        """Takes a step's results, like vLLM's `update_from_output`. Returns the sequences with new tokens."""
        advanced, finished = [], []
        self._in_flight.popleft()
        for sequence, advance in step.rows.items():
            if (allocation := self.running.get(sequence)) is None:
                continue  # it ended in the step before, and the device skipped this row
            if sequence.finish_reason:
                self._discard_row(sequence, allocation, advance)
                continue
            if sequence.prompt_scores is not None and sequence.request_slot in result.prompt_scores:
                sequence.prompt_scores += result.prompt_scores[sequence.request_slot]
            if self._leaving and self._leaving.get(sequence) is False:
                self.coordinator.settle(allocation, advance, publish=False, ended=False)
                continue
            appended = 0
            if advance.end >= sequence.prefill_end:
                appended = self._append_tokens(sequence, result)
                advanced.append(sequence)
            ended, is_prefill = sequence.finish_reason is not None, advance.end <= sequence.prefill_end
            self.coordinator.settle(allocation, advance, publish=is_prefill, ended=ended, accepted=appended)
            if ended:
                finished.append(sequence)
                # After a stop string the device still runs the next row, which needs the sequence's memory.
                by_stop_string = sequence.finish_reason == "stop" and isinstance(sequence.stop_reason, str)
                if not (by_stop_string and self._has_row_in_flight(sequence)):
                    self._release(sequence)
        if (prefills := step.batch.prefills) or advanced:
            prefilled = sum(len(row.tokens) for row in prefills) if prefills else 0
            self.recorded.note_step(advanced, finished, prefilled)
        return advanced

    def _append_tokens(self, sequence: Sequence, result: StepResult) -> int:
        """Appends a row's sampled tokens, up to the one that ends the sequence. Returns how many."""
        slot, count = sequence.request_slot, 0
        tokens, scores = result.tokens[slot], result.scores.get(slot)
        for token in tokens:
            sequence.append_token(token, scores[count] if scores else None)
            count += 1
            if sequence.finish_reason:
                break
        if drafts := result.drafts.get(slot):
            drafted = min(len(drafts), count) if sequence.finish_reason else len(drafts)
            self.recorded.note_drafts(drafted, common_length(drafts, tokens[:count]), count)
        return count

    def _discard_row(self, sequence: Sequence, allocation: Allocation, advance: Advance) -> None:
        """Frees a sequence whose row was in flight when an abort or a stop string ended it."""
        if sequence.finish_reason == "abort":
            self.coordinator.settle(allocation, advance, publish=False, ended=False)
        else:
            self.coordinator.settle_overrun(allocation, advance)
        self._release(sequence)

    def _has_row_in_flight(self, sequence: Sequence) -> bool:
        return any(sequence in step.rows for step in self._in_flight)

    def _release(self, sequence: Sequence, *, preempted: bool = False) -> None:
        self.coordinator.release(self.running.pop(sequence), preempted=preempted)
        self._free_request_slots.append(sequence.request_slot)
        self._adapters.release(sequence)
        self._leaving.pop(sequence, None)
        self.waiting.note_stop(sequence)


def choose_rank(ranks: list[Scheduler], sequence: Sequence) -> Scheduler:
    """Routes a sequence to the data-parallel rank with its longest hit, among those not overloaded.

    Ties go to the rank with the fewest sequences, and then to the one with the most free pages.
    """
    if len(ranks) == 1:
        return ranks[0]
    max_load = _OVERLOAD_FACTOR * min(rank.load for rank in ranks) + _OVERLOAD_SLACK

    def score(rank: Scheduler) -> tuple[int, ...]:
        cache = rank.coordinator
        hit = cache.lookup(sequence.namespace, sequence.tokens, sequence.hit_limit()).position
        # A hit under a page is ignored, or the tokens that open every chat would send all chats to one rank.
        return hit if hit >= cache.layout.page_size else 0, -rank.load, cache.free_pages

    return max((rank for rank in ranks if rank.load <= max_load), key=score)
