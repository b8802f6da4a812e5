"""The scheduler: continuous batching with chunked prefill, prefix reuse and preemption.

`Scheduler.schedule` chooses a step's rows, and `Scheduler.complete` takes its results. Step n+1 is scheduled
while step n is in flight on the device, so `schedule` does not know each sequence's latest tokens.
"""

import dataclasses
from collections import deque
from typing import NamedTuple

from hybridserve.cache.allocation import Advance, Allocation
from hybridserve.cache.coordinator import Coordinator, Match
from hybridserve.cache.pool import Placement
from hybridserve.cache.transfers import Load, LowerTiers, Save
from hybridserve.cache.tree import common_length
from hybridserve.engine.request import Sequence
from hybridserve.engine.restoring import MAX_FETCHES, Restorer, RestoreStatus
from hybridserve.outputs import Stats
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


class Scheduler:
    """Schedules one data-parallel rank, first come, first served. The coordinator manages its cache."""

    def __init__(
        self, coordinator: Coordinator, max_sequences: int, max_tokens: int, tiers: LowerTiers | None = None
    ) -> None:
        self.coordinator = coordinator
        self.waiting: deque[Sequence] = deque()
        self.running: dict[Sequence, Allocation] = {}  # in order of admission
        self.stats = Stats()
        self._restorer = tiers and Restorer(coordinator, tiers)
        self._token_budget = max_tokens
        self._page_size, self._drafts = coordinator.layout.page_size, coordinator.layout.drafts
        self._verify_window = 1 + self._drafts  # the tokens in a decode row
        self._free_request_slots = list(range(min(max_sequences, max_tokens // self._verify_window)))[::-1]
        self._preemption_forced = False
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
        self.waiting.append(sequence)

    def abort(self, sequence: Sequence) -> None:
        """Ends a sequence. If it has a row in flight, `complete` frees it once that row has run."""
        if sequence.finish_reason:
            return
        sequence.finish("abort")
        if sequence not in self.running:
            self.waiting.remove(sequence)
            if self._restorer:
                self._restorer.forget(sequence)
        elif not self._has_row_in_flight(sequence):
            self._release(sequence)

    def force_preemption(self) -> None:
        """Makes the next step act as if the pages had run out, so that `audit` can test a preemption."""
        self._preemption_forced = True

    def schedule(self) -> ScheduledStep | None:
        """Chooses the next step. None if nothing can run until the step in flight or a storage read ends."""
        # 1. Decodes. While there are not enough pages for them, preempt the newest running sequence.
        preempted = False
        while (decodes := self._reserve_decodes()) is None:
            if any(step.rows for step in self._in_flight):
                return None  # wait: the step in flight may free pages, and its rows cannot be preempted
            self._preempt(next(reversed(self.running)))
            preempted = True
        self._preemption_forced = False

        # 2. The next chunk of each prefill that is under way.
        budget = self._token_budget - len(decodes) * self._verify_window
        chunks: dict[Sequence, int] = {}  # how many tokens each sequence prefills in this step
        for sequence, allocation in self.running.items():
            if budget and not sequence.finish_reason and allocation.planned < sequence.prefill_end:
                chunks[sequence] = min(budget, sequence.prefill_end - allocation.planned)
                budget -= chunks[sequence]

        # 3. Waiting sequences, unless a preemption has just shown that the running ones need all the pages.
        saves, loads = self.coordinator.take_saves(), []
        new_requests = [] if preempted and self.running else self._admit(budget, chunks)
        if self._restorer:
            self._restorer.prefetch(self.waiting)
            loads = self._restorer.take_loads()

        # 4. The batch.
        commits = self.coordinator.take_commits()
        if not (decodes or chunks or commits or saves or loads):
            return None
        step = ScheduledStep(ScheduledBatch(commits, new_requests, [], [], []), {}, saves, loads, [])
        self._add_decode_rows(step, decodes)
        self._add_prefill_rows(step, chunks)
        step.placements.extend(self.coordinator.take_placements())
        self._in_flight.append(step)
        return step

    def _reserve_decodes(self) -> list[Sequence] | None:
        """Reserves pages for the sequences that decode next, and returns those. None if the pages run out."""
        if self._preemption_forced and self.running:
            return None
        decodes = []
        for sequence, allocation in self.running.items():
            last = sequence.sampling.max_length - 1  # the last token is sampled, but never computed
            # It decodes if its whole prefill has been scheduled, and its reply is not yet at full length.
            if not sequence.finish_reason and sequence.prefill_end <= allocation.planned < last:
                length = self._with_drafts(sequence, allocation.planned + self._verify_window)
                if length > allocation.capacity and not self.coordinator.reserve(allocation, length):
                    return None
                decodes.append(sequence)
        return decodes

    def _with_drafts(self, sequence: Sequence, length: int) -> int:
        """The tokens that need pages if a row ends at `length`, counting the drafts written after it."""
        return min(length + self._drafts, sequence.sampling.max_length)

    def _preempt(self, sequence: Sequence) -> None:
        """Frees a running sequence's pages and slots, and puts it at the front of the waiting queue.

        What it computed stays in the prefix cache until evicted, so it resumes like any other hit.
        """
        self._preemption_forced = False
        self._release(sequence, preempted=True)
        self.waiting.appendleft(sequence)
        self.stats.preemptions += 1

    def _admit(self, budget: int, chunks: dict[Sequence, int]) -> list[NewRequest]:
        """Starts waiting sequences in order while there is room, and adds their first chunks to `chunks`.

        One whose prefix is still being computed, or fetched from storage, is skipped and keeps its place.
        """
        new_requests, skipped, fetching = [], [], 0
        while self.waiting and budget and self._free_request_slots and fetching < MAX_FETCHES:
            sequence = self.waiting.popleft()
            if self._still_waits_for_leader(sequence):
                skipped.append(sequence)
                continue

            # The prefix cache decides how long the hit is.
            limit = sequence.hit_limit()
            match = self.coordinator.lookup(sequence.namespace, sequence.tokens, limit)
            if self._follow_a_leader(sequence, match.position, limit.position):
                skipped.append(sequence)
                continue

            # One page is left free for each running sequence, or this one would soon be preempted.
            length, headroom = self._with_drafts(sequence, len(sequence.tokens)), len(self.running)

            # If host memory or storage has a longer prefix, it is copied to the device first.
            status = self._restorer and self._restorer.restore(sequence, match, length, headroom)
            if status is RestoreStatus.FETCHING:
                skipped.append(sequence)
                fetching += 1
                continue
            if status is RestoreStatus.RESTORED:
                match = self.coordinator.lookup(sequence.namespace, sequence.tokens, limit)

            if status is RestoreStatus.BLOCKED or not (new := self._start(sequence, match, length, headroom)):
                self.waiting.appendleft(sequence)
                break
            new_requests.append(new)
            chunks[sequence] = min(budget, sequence.prefill_end - match.position)
            budget -= chunks[sequence]
        self.waiting.extendleft(reversed(skipped))
        return new_requests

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
        if sequence.cache is None:  # resuming after a preemption does not count as a hit
            tier = match.report.tier and (sequence.restored_from or match.report.tier)
            sequence.cache = dataclasses.replace(match.report, tier=tier)
            sequence.cached_tokens = resume.position
            self.stats.prompt_tokens += len(sequence.tokens)
            self.stats.cached_tokens += resume.position
        tables, copies = [pages.table for pages in resume.pages], [pages.copy for pages in resume.pages]
        tokens = sequence.input_ids(0, sequence.prefill_end)
        shift = sum(image.shift for image in sequence.images)
        return NewRequest(sequence.request_slot, sequence.sampling, tokens, tables, copies, shift)

    def _add_decode_rows(self, step: ScheduledStep, decodes: list[Sequence]) -> None:
        for sequence in decodes:
            allocation, slot = self.running[sequence], sequence.request_slot
            # The device cannot see stop strings, so a token in flight may have ended the reply unknown to it.
            can_stop = sequence.detokenizer is not None and sequence.detokenizer.can_stop
            may_have_ended = can_stop and allocation.written < allocation.planned
            advance = self.coordinator.plan_decode(allocation, may_have_ended=may_have_ended)
            for index, group in enumerate(self.coordinator.paged):
                for place, page in group.announce(allocation):
                    step.batch.new_pages.append(NewPage(index, slot, place, page))
            step.batch.decodes.append(DecodeRow(slot, advance.read, advance.write))
            step.rows[sequence] = advance

    def _add_prefill_rows(self, step: ScheduledStep, chunks: dict[Sequence, int]) -> None:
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
        advanced = []
        self._in_flight.popleft()
        for sequence, advance in step.rows.items():
            if (allocation := self.running.get(sequence)) is None:
                continue  # it ended in the step before, and the device skipped this row
            if sequence.finish_reason:
                self._discard_row(sequence, allocation, advance)
                continue
            if sequence.prompt_scores is not None and sequence.request_slot in result.prompt_scores:
                sequence.prompt_scores += result.prompt_scores[sequence.request_slot]
            appended = 0
            if advance.end >= sequence.prefill_end:
                appended = self._append_tokens(sequence, result)
                advanced.append(sequence)
            ended, is_prefill = sequence.finish_reason is not None, advance.end <= sequence.prefill_end
            self.coordinator.settle(allocation, advance, publish=is_prefill, ended=ended, accepted=appended)
            # After a stop string the device still runs the next row, which needs the sequence's memory.
            by_stop_string = sequence.finish_reason == "stop" and isinstance(sequence.stop_reason, str)
            if ended and not (by_stop_string and self._has_row_in_flight(sequence)):
                self._release(sequence)
        return advanced

    def _append_tokens(self, sequence: Sequence, result: StepResult) -> int:
        """Appends a row's sampled tokens, up to the one that ends the sequence. Returns how many."""
        tokens, scores = result.tokens[sequence.request_slot], result.scores.get(sequence.request_slot)
        count = 0
        while count < len(tokens) and not sequence.finish_reason:
            sequence.append_token(tokens[count], scores[count] if scores else None)
            count += 1
        if drafts := result.drafts.get(sequence.request_slot):
            self.stats.draft_tokens += min(len(drafts), count) if sequence.finish_reason else len(drafts)
            self.stats.accepted_tokens += common_length(drafts, tokens[:count])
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
        return hit if hit >= cache.layout.page_size else 0, -rank.load, cache.attention.pool.free

    return max((rank for rank in ranks if rank.load <= max_load), key=score)
