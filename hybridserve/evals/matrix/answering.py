"""Runs a batch, and hands out each answer as it finishes, so that it can be kept at once."""

import dataclasses
import queue
from collections.abc import Callable, Container, Iterator, Sequence
from typing import Any

from hybridserve import console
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
    waiting: dict[str, tuple[int, Request]] = {}
    for index, (item, params) in enumerate(batch):
        if params.seed is None:  # for a skipped one too, or a resume would shift the seeds of the rest
            params = dataclasses.replace(params, seed=llm._intake.seeds.getrandbits(64))
        if index in skip:
            continue
        try:
            request = prepare(str(next(llm._ids)), item, params)
        except ValueError as refusal:
            yield index, refusal
        else:
            waiting[request.id] = index, request

    arrivals: queue.SimpleQueue[RequestOutput | Exception] = queue.SimpleQueue()
    try:
        llm._thread.submit([request for _, request in waiting.values()], arrivals.put).result()
        with console.progress("Generating", len(waiting), show=show_progress and len(waiting) > 1) as bar:
            while waiting:
                if isinstance(output := arrivals.get(), Exception):
                    raise RuntimeError(f"The engine has stopped: {output}") from output
                index, request = waiting.pop(output.request_id)
                yield index, llm._intake.reader(request).read(output)
                bar.update()
    finally:
        llm._thread.abort(list(waiting))
