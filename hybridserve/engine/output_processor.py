"""Builds the outputs of a request from its sequences."""

import copy
import dataclasses
import itertools
import operator
import time
from collections import abc, defaultdict
from typing import Any

from hybridserve.engine.request import Request, Sequence
from hybridserve.outputs import CacheReport, CompletionOutput, FinishReason, Logprob, RequestOutput
from hybridserve.runner.batch import Scores

_NOT_STARTED = CacheReport({}, None, "the request has not started")


class OutputProcessor:
    """Turns one request's sequences into `RequestOutput`s. It converts each token's logprobs only once."""

    def __init__(self, request: Request) -> None:
        self.request = request
        self.sequences: list[Sequence] = []
        """Those of its samples that have been queued."""
        self.submitted_at = time.perf_counter()
        self._time_to_first_token: float | None = None
        self._unfinished = request.params.n
        self._streamed: list[CompletionOutput] = []
        self._logprobs: dict[int, list[dict[int, Logprob]]] = defaultdict(list)
        self._cumulative_logprobs: dict[int, float] = defaultdict(float)
        self._prompt_logprobs: list[dict[int, Logprob] | None] = []

    def after_step(self, advanced: list[Sequence]) -> RequestOutput | None:
        """Takes the sequences that have new tokens. Returns an output if the request streams or has ended.

        Until the last output, `token_ids` and `logprobs` are views (see `ListView`), and a reply that has not
        changed is the same object as before.
        """
        if self._time_to_first_token is None:
            self._time_to_first_token = time.perf_counter() - self.submitted_at
            if self.request.streams:
                self._streamed = [self._unstarted(index, None) for index in range(self.request.params.n)]
        for sequence in advanced:
            self._unfinished -= sequence.finish_reason is not None
            if self._streamed:
                self._streamed[sequence.sampling.sample] = self._completion(sequence)
        if not self._unfinished:
            return self.last_output()
        return self._output(self._streamed.copy(), False) if self._streamed else None

    def last_output(self) -> RequestOutput:
        """The output of a request that has ended, or was aborted."""
        replies = [_with_lists(self._completion(sequence)) for sequence in self.sequences]
        replies += (self._unstarted(index, "abort") for index in range(len(replies), self.request.params.n))
        return self._output(replies, True)

    def _output(self, replies: list[CompletionOutput], finished: bool) -> RequestOutput:
        request, first = self.request, self.sequences[0] if self.sequences else None
        prompt_logprobs = None
        if first and first.prompt_scores is not None and request.params.prompt_logprobs is not None:
            unscored, known = min(first.first_scored, len(request.tokens)), len(self._prompt_logprobs)
            tokens, scores = request.tokens[unscored + known :], first.prompt_scores[known:]
            self._prompt_logprobs += self._logprob_dicts(tokens, scores, request.params.prompt_logprobs)
            prompt_logprobs = [*[None] * unscored, *self._prompt_logprobs]
        return RequestOutput(  # without keywords, which make the call four times as slow
            request.id,
            request.prompt,
            request.tokens,
            prompt_logprobs,
            replies,
            finished,
            first.cached_tokens if first else 0,
            (first and first.cache) or _NOT_STARTED,
            self._time_to_first_token,
        )

    def _unstarted(self, index: int, finish_reason: FinishReason | None) -> CompletionOutput:
        if self.request.sampling.logprobs is None:
            return CompletionOutput(index, "", [], None, None, finish_reason, None)
        return CompletionOutput(index, "", [], 0.0, [], finish_reason, None)

    def _completion(self, sequence: Sequence) -> CompletionOutput:
        index, params = sequence.sampling.sample, self.request.params
        tokens: Any = ListView(sequence.tokens, len(self.request.tokens))
        logprobs: Any = None
        total, stop = None, sequence.stop_reason
        if (top := sequence.sampling.logprobs) is not None:
            entries = self._logprobs[index]
            fresh = sequence.scores[len(entries) :]
            entries += self._logprob_dicts(
                tokens[len(entries) :], fresh, top, sequence.sampling.logprob_tokens
            )
            for scores in fresh:
                self._cumulative_logprobs[index] += scores.logprob
            total, logprobs = self._cumulative_logprobs[index], ListView(entries)
        asked_for = stop is not None and (isinstance(stop, str) or stop in (params.stop_token_ids or ()))
        stop_reason = stop if asked_for else None  # as in vLLM, the model's end token is not reported
        text = sequence.detokenizer.settled if sequence.detokenizer else ""
        return CompletionOutput(index, text, tokens, total, logprobs, sequence.finish_reason, stop_reason)

    def _logprob_dicts(
        self, tokens: list[int], scored: list[Scores], top: int, listed: tuple[int, ...] = ()
    ) -> list[dict[int, Logprob]]:
        decode, entries = self.request.decode_token, []
        for token, scores in zip(tokens, scored, strict=False):
            entry = {token: Logprob(scores.logprob, scores.rank, decode(token))}
            likeliest = zip(scores.top_tokens[:top], scores.top_logprobs, strict=False)
            for rank, (other, logprob) in enumerate(likeliest, 1):
                entry.setdefault(other, Logprob(logprob, rank, decode(other)))
            if listed:
                ranks = {other: rank for rank, other in enumerate(scores.top_tokens, 1)}
                for other, logprob in zip(
                    listed, scores.top_logprobs[len(scores.top_tokens) :], strict=False
                ):
                    entry.setdefault(other, Logprob(logprob, ranks.get(other), decode(other)))
            entries.append(entry)
        return entries


class ListView[Item](abc.Sequence[Item]):
    """A read-only view of what `items[start:]` holds now. `items` may grow later, but not otherwise change.

    Copying a streamed reply after every token would make the host's step slower as the reply grows.
    """

    __slots__ = "_indices", "_items"

    def __init__(self, items: list[Item], start: int = 0) -> None:
        self._items, self._indices = items, range(start, len(items))

    def __len__(self) -> int:
        return len(self._indices)

    def __getitem__(self, index: Any) -> Any:
        found = self._indices[index]
        if isinstance(found, int):
            return self._items[found]
        if found.step == 1:
            return self._items[found.start : found.stop]
        return [self._items[position] for position in found]


def changed_replies(
    replies: list[CompletionOutput], earlier: list[CompletionOutput]
) -> list[CompletionOutput]:
    """Those that differ from an earlier output's. Of thousands of samples, only a batch's worth advance."""
    return list(itertools.compress(replies, map(operator.is_not, replies, earlier))) if earlier else replies


def with_lists(output: RequestOutput) -> RequestOutput:
    """Copies an output's views into real lists, since users may change, compare or serialise them."""
    return dataclasses.replace(output, outputs=[_with_lists(copy.copy(reply)) for reply in output.outputs])


def _with_lists(reply: CompletionOutput) -> CompletionOutput:
    """Changes the reply itself."""
    reply.token_ids, reply.logprobs = (
        reply.token_ids[:],
        None if reply.logprobs is None else reply.logprobs[:],
    )
    return reply
