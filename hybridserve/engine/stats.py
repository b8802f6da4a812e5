"""Counts and times what one data-parallel rank does, for `LLM.stats` and the server's metrics.

Only the engine's thread writes here. All values are plain numbers, so any thread may read them during a step.
"""

import bisect
import time
from collections import abc

from hybridserve.engine.request import Sequence
from hybridserve.outputs import FINISH_REASONS, RequestOutput, Stats

# The buckets are vLLM's, so that a query can add up the histograms of both servers.
_FIRST_TOKEN_SECONDS = (
    *(0.001, 0.005, 0.01, 0.02, 0.04, 0.06, 0.08, 0.1, 0.25, 0.5, 0.75),
    *(1, 2.5, 5, 7.5, 10, 20, 40, 80, 160, 640, 2560),
)
_TOKEN_SECONDS = 0.01, 0.025, 0.05, 0.075, 0.1, 0.15, 0.2, 0.3, 0.4, 0.5, 0.75, 1, 2.5, 5, 7.5, 10, 20, 40, 80
_REPLY_SECONDS = 0.3, 0.5, 0.8, 1, 1.5, 2, 2.5, 5, 10, 15, 20, 30, 40, 50, 60, 120, 240, 480, 960, 1920, 7680
_STEP_TOKENS = 1, *(2**power for power in range(3, 15))
LENGTHS = tuple(digit * 10**power for power in range(8) for digit in (1, 2, 5))
"""The buckets for a prompt's or a reply's tokens. Only those within the context are shown."""


class Histogram:
    """Counts values by bucket. Unlike prometheus_client's, it has no lock, and takes many values at once."""

    def __init__(self, bounds: abc.Sequence[float]) -> None:
        self.bounds = bounds
        self.counts = [0] * (len(bounds) + 1)
        """The values in each bucket alone. The last has those above every bound."""
        self.sum = 0.0

    def observe(self, value: float, times: int = 1) -> None:
        self.counts[bisect.bisect_left(self.bounds, value)] += times
        self.sum += value * times


class RankStats:
    """One rank's totals and histograms. Its scheduler reports to it, and decides nothing by it."""

    def __init__(self, groups: abc.Iterable[str], drafts: int) -> None:
        self.totals = Stats()
        self.computed_tokens = 0
        """The prompt tokens that missed. A difference of two totals could seem to fall, if read in a step."""
        self.endings: dict[str, int] = dict.fromkeys(FINISH_REASONS, 0)
        self.drafts_by_accepted = [0] * (drafts + 1)
        """How many rows with drafts had none of them accepted, how many had one, and so on."""
        self.hits_by_source = {"device": 0, "host": 0, "storage": 0}
        """The cached tokens that were on the device, and those that each lower tier added."""
        self.hits_by_tier = dict.fromkeys(self.hits_by_source, 0)
        """The cached tokens of each request's first sample, all under the slowest tier that was read."""
        self.hits_by_group = dict.fromkeys(groups, 0)

        self.step_tokens = Histogram(_STEP_TOKENS)
        self.time_to_first_token = Histogram(_FIRST_TOKEN_SECONDS)
        self.inter_token_latency = Histogram(_TOKEN_SECONDS)

        # For each reply that ends without an abort.
        self.time_per_output_token = Histogram(_TOKEN_SECONDS)
        self.e2e_latency = Histogram(_REPLY_SECONDS)
        self.queue_time = Histogram(_REPLY_SECONDS)
        self.prefill_time = Histogram(_REPLY_SECONDS)
        self.decode_time = Histogram(_REPLY_SECONDS)
        self.inference_time = Histogram(_REPLY_SECONDS)
        self.prompt_length = Histogram(LENGTHS)
        self.computed_length = Histogram(LENGTHS)
        self.reply_length = Histogram(LENGTHS)
        self.max_tokens = Histogram(LENGTHS)
        self.preemptions = Histogram((1, 2, 3, 4, 5, 10, 20))

        # For each such request.
        self.samples = Histogram((1, 2, 5, 10, 20))
        self.longest_reply = Histogram(LENGTHS)

        self._advanced: list[Sequence] = []  # those that got a token in the latest step, and go on
        self._step_ended_at = 0.0
        self._generated_before = 0

    def note_start(self, sequence: Sequence) -> None:
        """Records a sequence's first admission, and its cache hit."""
        assert sequence.cache is not None
        sequence.started_at, cached, tier = time.perf_counter(), sequence.cached_tokens, sequence.cache.tier
        self.totals.prompt_tokens += len(sequence.tokens)
        self.totals.cached_tokens += cached
        self.computed_tokens += len(sequence.tokens) - cached
        if tier:
            resident = min(sequence.resident_tokens, cached)
            self.hits_by_source["device"] += resident
            self.hits_by_source[tier] += cached - resident
        if sequence.sampling.sample == 0:
            for group, tokens in sequence.cache.group_hits.items():
                self.hits_by_group[group] += tokens
            if tier:
                self.hits_by_tier[tier] += cached

    def note_drafts(self, drafted: int, accepted: int, appended: int) -> None:
        """Records a row with drafts. `note_step` counts the first of the tokens that it appended."""
        totals = self.totals
        totals.draft_tokens += drafted
        totals.accepted_tokens += accepted
        totals.generation_tokens += appended - 1
        self.drafts_by_accepted[accepted] += 1

    def note_step(self, advanced: list[Sequence], ended: list[Sequence], prefilled: int) -> None:
        """Records a step that gave tokens to `advanced`, of which `ended` got their last.

        Most steps advance the same sequences as the step before. They all waited equally long, so such a step
        costs nothing for each of them.
        """
        now, steady = time.perf_counter(), len(advanced)
        self.totals.generation_tokens = generated = self.totals.generation_tokens + steady
        if advanced != self._advanced:
            steady -= self._note_newcomers(advanced, now)
        self.inter_token_latency.observe(now - self._step_ended_at, steady)
        self.step_tokens.observe(prefilled + generated - self._generated_before)
        self._step_ended_at, self._generated_before = now, generated
        if ended:
            self._advanced = [sequence for sequence in advanced if not sequence.finish_reason]
            for sequence in ended:
                self._note_end(sequence, now)

    def note_abort(self, sequence: Sequence) -> None:
        self.endings["abort"] += 1
        if sequence.first_token_at and sequence in self._advanced:
            self._advanced.remove(sequence)

    def note_request(self, output: RequestOutput) -> None:
        """Records a request whose replies have all ended."""
        self.samples.observe(len(output.outputs))
        self.longest_reply.observe(max(len(reply.token_ids) for reply in output.outputs))

    def _note_newcomers(self, advanced: list[Sequence], now: float) -> int:
        """Times the sequences that got no token in the step before, and returns how many they are."""
        before, after = set(self._advanced), set(advanced)
        for sequence in before - after:
            sequence.paused_at = self._step_ended_at
        for sequence in (newcomers := after - before):
            if sequence.first_token_at:
                self.inter_token_latency.observe(now - sequence.paused_at)
            else:
                sequence.first_token_at = now
                self.time_to_first_token.observe(now - sequence.arrived_at)
        self._advanced = advanced.copy()
        return len(newcomers)

    def _note_end(self, sequence: Sequence, now: float) -> None:
        assert sequence.finish_reason is not None
        prompt, decoding = sequence.sampling.prompt_length, now - sequence.first_token_at
        reply = len(sequence.tokens) - prompt
        self.endings[sequence.finish_reason] += 1
        self.time_per_output_token.observe(decoding / max(reply - 1, 1))
        self.e2e_latency.observe(now - sequence.arrived_at)
        self.queue_time.observe(sequence.started_at - sequence.queued_at)
        self.prefill_time.observe(sequence.first_token_at - sequence.started_at)
        self.decode_time.observe(decoding)
        self.inference_time.observe(now - sequence.started_at)
        self.prompt_length.observe(prompt)
        self.computed_length.observe(prompt - sequence.cached_tokens)
        self.reply_length.observe(reply)
        self.max_tokens.observe(sequence.sampling.max_length - prompt)
        self.preemptions.observe(sequence.preemptions)
