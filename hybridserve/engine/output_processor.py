"""Builds the outputs of a request from its sequences."""

import dataclasses
import operator
import time
from collections import abc
from typing import Any

from hybridserve.engine.request import Request, Sequence
from hybridserve.outputs import CacheReport, CompletionOutput, Logprob, RequestOutput
from hybridserve.runner.batch import Scores

_FINISH_REASON = operator.attrgetter("finish_reason")
_NOT_STARTED = CacheReport({}, None, "the request has not started")


class OutputProcessor:
    """Turns one request's sequences into `RequestOutput`s. It converts each token's logprobs only once."""

    def __init__(self, request: Request, sequences: list[Sequence]) -> None:
        self.request, self.sequences = request, sequences
        self._submitted = time.perf_counter()
        self._time_to_first_token: float | None = None
        self._logprobs: list[list[dict[int, Logprob]]] = [[] for _ in sequences]
        self._cumulative_logprobs = [0.0] * len(sequences)
        self._prompt_logprobs: list[dict[int, Logprob] | None] = []

    @property
    def finished(self) -> bool:
        return None not in map(_FINISH_REASON, self.sequences)

    def after_step(self) -> RequestOutput | None:
        """Call it when the request has new tokens. Returns an output if the request streams or has ended."""
        if self._time_to_first_token is None:
            self._time_to_first_token = time.perf_counter() - self._submitted
        return self.output() if self.request.streams or self.finished else None

    def output(self) -> RequestOutput:
        """The output so far. Until it is finished, `token_ids` and `logprobs` are views: see `ListView`."""
        request, first = self.request, self.sequences[0]
        prompt_logprobs = None
        if first.prompt_scores is not None and request.params.prompt_logprobs is not None:
            unscored, known = min(first.first_scored, len(request.tokens)), len(self._prompt_logprobs)
            tokens, scores = request.tokens[unscored + known :], first.prompt_scores[known:]
            self._prompt_logprobs += self._logprob_dicts(tokens, scores, request.params.prompt_logprobs)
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
        tokens: Any = ListView(sequence.tokens, len(self.request.tokens))
        logprobs: Any = None
        total, stop = None, sequence.stop_reason
        if params.logprobs is not None:
            entries = self._logprobs[index]
            fresh = sequence.scores[len(entries) :]
            entries += self._logprob_dicts(tokens[len(entries) :], fresh, params.logprobs)
            for scores in fresh:
                self._cumulative_logprobs[index] += scores.logprob
            total, logprobs = self._cumulative_logprobs[index], ListView(entries)
        asked_for = stop is not None and (isinstance(stop, str) or stop in (params.stop_token_ids or ()))
        stop_reason = stop if asked_for else None  # as in vLLM, the model's end token is not reported
        text = sequence.detokenizer.settled if sequence.detokenizer else ""
        return CompletionOutput(index, text, tokens, total, logprobs, sequence.finish_reason, stop_reason)

    def _logprob_dicts(self, tokens: list[int], scored: list[Scores], top: int) -> list[dict[int, Logprob]]:
        decode, entries = self.request.decode_token, []
        for token, scores in zip(tokens, scored, strict=False):
            entry = {token: Logprob(scores.logprob, scores.rank, decode(token))}
            likeliest = zip(scores.top_tokens[:top], scores.top_logprobs, strict=False)
            for rank, (other, logprob) in enumerate(likeliest, 1):
                entry.setdefault(other, Logprob(logprob, rank, decode(other)))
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


def with_lists(output: RequestOutput) -> RequestOutput:
    """Copies an output's views into real lists, since users may change, compare or serialise them."""
    replies = []
    for reply in output.outputs:
        logprobs = None if reply.logprobs is None else reply.logprobs[:]
        replies.append(dataclasses.replace(reply, token_ids=reply.token_ids[:], logprobs=logprobs))
    return dataclasses.replace(output, outputs=replies)
