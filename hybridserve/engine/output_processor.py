"""Builds the outputs of a request from its sequences."""

import dataclasses
import operator
import time
from collections import abc
from typing import Any, cast

from hybridserve.engine.request import Request, Sequence
from hybridserve.outputs import CacheReport, CompletionOutput, Logprob, RequestOutput
from hybridserve.runner.batch import Scores

_FINISH_REASON = operator.attrgetter("finish_reason")
_NOT_STARTED = CacheReport({}, None, "the request has not started")


class OutputProcessor:
    """A request in the engine."""

    def __init__(self, request: Request, sequences: list[Sequence]) -> None:
        self.request, self.sequences = request, sequences
        self._decoded: dict[int, str] = {}
        self._submitted = time.perf_counter()
        self._time_to_first_token: float | None = None
        self._logprobs: list[list[dict[int, Logprob]]] = [[] for _ in sequences]
        self._sums = [0.0] * len(sequences)
        self._prompt_logprobs: list[dict[int, Logprob] | None] = []

    @property
    def finished(self) -> bool:
        return None not in map(_FINISH_REASON, self.sequences)

    def note_token(self) -> None:
        if self._time_to_first_token is None:
            self._time_to_first_token = time.perf_counter() - self._submitted

    def output(self) -> RequestOutput:
        """Until it is finished, its replies' lists are views."""
        request, first = self.request, self.sequences[0]
        prompt_logprobs = None
        if first.prompt_scores is not None and request.params.prompt_logprobs is not None:
            unscored, known = min(first.first_scored, len(request.tokens)), len(self._prompt_logprobs)
            self._prompt_logprobs += self._entries(
                request.tokens[unscored + known :],
                first.prompt_scores[known:],
                request.params.prompt_logprobs,
            )
            prompt_logprobs = [*[None] * unscored, *self._prompt_logprobs]
        output = RequestOutput(  # without keywords, which make the call four times as slow
            request.id,
            request.prompt,
            request.tokens,
            prompt_logprobs,
            list(map(self._completion, range(len(self.sequences)))),
            self.finished,
            first.cached_tokens,
            first.cache or _NOT_STARTED,
            self._time_to_first_token,
        )
        return with_lists(output) if output.finished else output

    def _completion(self, index: int) -> CompletionOutput:
        sequence, params = self.sequences[index], self.request.params
        tokens = so_far(sequence.tokens, len(self.request.tokens))
        logprobs, stop = self._logprobs[index], sequence.stopped_by
        if wanted := params.logprobs is not None:
            fresh = sequence.scores[len(logprobs) :]
            logprobs += self._entries(tokens[len(logprobs) :], fresh, params.logprobs or 0)
            for scores in fresh:
                self._sums[index] += scores.logprob
        asked_for = stop is not None and (isinstance(stop, str) or stop in (params.stop_token_ids or ()))
        text, stop_reason = sequence.text.settled if sequence.text else "", stop if asked_for else None
        total, entries = (self._sums[index], so_far(logprobs)) if wanted else (None, None)
        return CompletionOutput(index, text, tokens, total, entries, sequence.finish_reason, stop_reason)

    def _entries(self, tokens: list[int], scored: list[Scores], top: int) -> list[dict[int, Logprob]]:
        entries = []
        for token, scores in zip(tokens, scored, strict=False):
            entry = {token: self._logprob(token, scores.logprob, scores.rank)}
            likeliest = zip(scores.top_tokens[:top], scores.top_logprobs, strict=False)
            for rank, (other, logprob) in enumerate(likeliest, 1):
                entry.setdefault(other, self._logprob(other, logprob, rank))
            entries.append(entry)
        return entries

    def _logprob(self, token: int, logprob: float, rank: int) -> Logprob:
        if self.request.decode_token and token not in self._decoded:
            self._decoded[token] = self.request.decode_token(token)
        return Logprob(logprob, rank, self._decoded.get(token))


class _View[Item](abc.Sequence[Item]):
    __slots__ = "_items", "_places"

    def __init__(self, items: list[Item], start: int) -> None:
        self._items, self._places = items, range(start, len(items))

    def __len__(self) -> int:
        return len(self._places)

    def __getitem__(self, index: Any) -> Any:
        found = self._places[index]
        if isinstance(found, int):
            return self._items[found]
        if found.step == 1:
            return self._items[found.start : found.stop]
        return [self._items[place] for place in found]


def so_far[Item](items: list[Item], start: int = 0) -> list[Item]:
    """Reads as `items[start:]` does now, provided that `items` only grows. Its slices are real lists."""
    return cast(list, _View(items, start))


def with_lists(output: RequestOutput) -> RequestOutput:
    """For users, who may change, compare or serialise what they get."""
    replies = [
        dataclasses.replace(
            reply,
            token_ids=reply.token_ids[:],
            logprobs=None if reply.logprobs is None else reply.logprobs[:],
        )
        for reply in output.outputs
    ]
    return dataclasses.replace(output, outputs=replies)
