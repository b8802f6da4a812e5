"""Runs a batch, and hands out each answer as it finishes, so that it can be kept at once."""

import dataclasses
from collections.abc import Callable, Container, Iterator, Sequence
from typing import Any

from hybridserve.engine.request import Request
from hybridserve.llm import LLM
from hybridserve.outputs import RequestOutput
from hybridserve.sampling_params import SamplingParams


def as_they_finish(
    llm: LLM,
    prepare: Callable[[str, Any, SamplingParams], Request],
    batch: Sequence[tuple[Any, SamplingParams]],
    *,
    skip: Container[int] = (),
    show_progress: bool = True,
) -> Iterator[tuple[int, RequestOutput | ValueError]]:
    """Yields each index with its output. Those that are refused come first, with the reason."""
    requests: dict[int, Request] = {}
    for index, (item, params) in enumerate(batch):
        if params.seed is None:  # for a skipped one too, or a resume would shift the seeds of the rest
            params = dataclasses.replace(params, seed=llm._input_processor.seeds.getrandbits(64))
        if index in skip:
            continue
        try:
            requests[index] = prepare(str(next(llm._ids)), item, params)
        except ValueError as refusal:
            yield index, refusal

    indices = list(requests)
    for place, output in llm._as_they_finish(list(requests.values()), show_progress):
        yield indices[place], output
