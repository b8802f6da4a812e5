"""Runs lm-eval's requests. Only a continuation is scored, so that a question's choices share a cache hit."""

import itertools
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any, NamedTuple

from hybridserve.evals.journal import Journal
from hybridserve.evals.suites.base import as_they_finish, digest
from hybridserve.llm import LLM
from hybridserve.outputs import RequestOutput
from hybridserve.sampling_params import SamplingParams
from hybridserve.utils.console import log

REQUESTS_AT_ONCE = 2048
"""Enough to fill any batch. A task can have 100,000, which would all be held in memory."""

type Pair = tuple[list[int], list[int]]
"""A context and its continuation."""


class Likelihood(NamedTuple):
    logprob: float
    is_greedy: bool


def score(
    llm: LLM, pairs: Sequence[Pair], max_length: int, journal: Journal | None, *, show_progress: bool
) -> Iterator[tuple[int, Likelihood]]:
    """Yields each pair's index with its result, in no fixed order. No context may be empty."""
    room = max_length - 1  # a request also samples one token
    if (longest := max((len(continuation) for _, continuation in pairs), default=0)) >= room:
        raise ValueError(
            f"A continuation has {longest:,} tokens, too many to score in a context of {max_length:,}."
        )
    contexts = truncated([(context, room - len(continuation)) for context, continuation in pairs], max_length)
    yield from ((index, Likelihood(0.0, True)) for index, pair in enumerate(pairs) if not pair[1])

    # Sorted, requests with a prefix in common run close together, before it can be evicted.
    order = sorted((index for index, pair in enumerate(pairs) if pair[1]), key=contexts.__getitem__)
    requests = ((contexts[index] + pairs[index][1], _scoring_from(len(contexts[index]))) for index in order)
    for place, scores in answers(llm, requests, _scores, journal, show_progress=show_progress):
        yield order[place], Likelihood(*scores)


def answers(
    llm: LLM,
    requests: Iterable[tuple[list[int], SamplingParams]],
    summary: Callable[[RequestOutput, SamplingParams], list[Any]],
    journal: Journal | None,
    *,
    show_progress: bool,
) -> Iterator[tuple[int, list[Any]]]:
    """Yields each request's index and its output's summary: from the journal, or as it finishes."""
    kept = journal.kept if journal else {}
    for number, batch in enumerate(itertools.batched(requests, REQUESTS_AT_ONCE)):
        if start := number * REQUESTS_AT_ONCE:
            log.info(f"{start:,} requests are done.")
        # With its index, since the repeats of a sampled request differ.
        keys = [digest([index, tokens, repr(params)]) for index, (tokens, params) in enumerate(batch, start)]
        known = {index: kept[key] for index, key in enumerate(keys) if key in kept}
        yield from ((start + index, answer) for index, answer in known.items())
        prompts = [({"prompt_token_ids": tokens}, params) for tokens, params in batch]
        for index, output in as_they_finish(
            llm, llm._input_processor.from_prompt, prompts, skip=known, show_progress=show_progress
        ):
            if isinstance(output, ValueError):
                raise output
            if (reply := output.outputs[0]).finish_reason == "error":
                raise ValueError(f"A reply failed, and lm-eval would score it: {reply.stop_reason}")
            answer = summary(output, batch[index][1])
            if journal:
                journal.keep(keys[index], answer)
            yield start + index, answer


def truncated(contexts: Sequence[tuple[list[int], int]], max_length: int) -> list[list[int]]:
    """Truncates each context from the left to fit its room. Warns once if any was cut."""
    if lost := [len(context) - room for context, room in contexts if len(context) > room]:
        log.warning(
            f"{len(lost):,} of {len(contexts):,} requests do not fit in {max_length:,} tokens, "
            f"so up to {max(lost):,} tokens were cut from the start of their contexts."
        )
    return [context[-room:] for context, room in contexts]


def _scoring_from(start: int) -> SamplingParams:
    return SamplingParams(temperature=0, max_tokens=1, prompt_logprobs=1, prompt_logprobs_start=start)


def _scores(output: RequestOutput, params: SamplingParams) -> list[Any]:
    """Returns the fields of a `Likelihood` as a list, which the journal can store."""
    assert output.prompt_logprobs is not None
    start, scores = params.prompt_logprobs_start, []
    for token, entry in zip(output.prompt_token_ids[start:], output.prompt_logprobs[start:], strict=True):
        assert entry is not None
        scores.append(entry[token])
    return [sum(score.logprob for score in scores), all(score.rank == 1 for score in scores)]
