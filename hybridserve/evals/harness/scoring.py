"""Scores continuations from where their context ends, so that a question's choices share it."""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

from hybridserve.console import log
from hybridserve.llm import LLM
from hybridserve.outputs import RequestOutput
from hybridserve.sampling_params import SamplingParams

REQUESTS_AT_ONCE = 2048
"""Enough to fill any batch. A task can have 100,000, which would all be held in memory."""

type Pair = tuple[list[int], list[int]]
"""A context and its continuation."""


class Likelihood(NamedTuple):
    logprob: float
    is_greedy: bool


def score(
    llm: LLM, pairs: Sequence[Pair], max_length: int, *, show_progress: bool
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
    for batch in batches(order):
        prompts = [{"prompt_token_ids": contexts[index] + pairs[index][1]} for index in batch]
        starts = [len(contexts[index]) for index in batch]
        params = [
            SamplingParams(temperature=0, max_tokens=1, prompt_logprobs=1, prompt_logprobs_start=start)
            for start in starts
        ]
        outputs = llm.generate(prompts, params, use_tqdm=show_progress)
        yield from zip(batch, map(_likelihood, outputs, starts), strict=True)


def truncated(contexts: Sequence[tuple[list[int], int]], max_length: int) -> list[list[int]]:
    """The end of each context, as much as there is room for. Warns once if any was cut."""
    if lost := [len(context) - room for context, room in contexts if len(context) > room]:
        log.warning(
            f"{len(lost):,} of {len(contexts):,} requests do not fit in {max_length:,} tokens, "
            f"so up to {max(lost):,} tokens were cut from the start of their contexts."
        )
    return [context[-room:] for context, room in contexts]


def batches(indices: Sequence[int]) -> Iterator[Sequence[int]]:
    for start in range(0, len(indices), REQUESTS_AT_ONCE):
        if start:
            log.info(f"{start:,} of {len(indices):,} requests are done.")
        yield indices[start : start + REQUESTS_AT_ONCE]


def _likelihood(output: RequestOutput, start: int) -> Likelihood:
    assert output.prompt_logprobs is not None
    scores = []
    for token, entry in zip(output.prompt_token_ids[start:], output.prompt_logprobs[start:], strict=True):
        assert entry is not None
        scores.append(entry[token])
    return Likelihood(sum(score.logprob for score in scores), all(score.rank == 1 for score in scores))
