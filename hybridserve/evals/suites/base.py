"""The `Suite` interface, and the helpers that the suites share."""

import abc
import dataclasses
import hashlib
import json
from collections.abc import Callable, Container, Iterator, Sequence
from pathlib import Path
from typing import Any, ClassVar

from hybridserve.engine.request import Request
from hybridserve.evals.journal import Journal
from hybridserve.llm import LLM
from hybridserve.outputs import CompletionOutput, RequestOutput
from hybridserve.sampling_params import SamplingParams


@dataclasses.dataclass(frozen=True)
class Outcome:
    """The result of one item of a suite."""

    id: str
    """Unique in its suite, and the same in every configuration, which are compared item by item."""
    score: float
    """Higher is better; from 0 to 1 where the measure has bounds."""
    answer: str
    """Compared with the cold run's for equality, so it holds no timings, random ids or logprobs."""
    output_tokens: int = 0
    """How many tokens the model generated for it."""
    finish_reason: str | None = None
    """The worst among its replies: error, length or stop. None if it has no reply, and in format 1."""
    error: str | None = None
    """Why it could not be answered."""


class Suite(abc.ABC):
    """A set of scored items. The constructor checks its input, so bad input fails before an engine starts."""

    name: str
    default_max_tokens: ClassVar[int] = 2048
    """Room for a reasoning model to think first."""
    served: ClassVar[bool] = False
    """Whether `run` takes an `AsyncLLM`, to serve over HTTP, in place of an `LLM`."""

    @abc.abstractmethod
    def identity(self) -> dict[str, Any]:
        """JSON that changes whenever the items or their scoring do. A run resumes only where it is equal."""

    @abc.abstractmethod
    def run(self, llm: Any, folder: Path, journal: Journal) -> list[Outcome]:
        """Called once for each configuration, with a fresh engine that the caller closes.

        Sampling is greedy or seeded. Any files go in `folder`, which may not exist yet. Each answer
        goes in `journal` as it finishes, and those that it already has are not asked for again.
        """


def outcome_of(
    name: str, score: float, replies: Sequence[CompletionOutput], refusal: ValueError | None = None
) -> Outcome:
    """Builds an `Outcome` whose answer is the raw generated text, with its reasoning and tool calls."""
    failures = (f"A reply failed: {reply.stop_reason}" for reply in replies if reply.finish_reason == "error")
    error = str(refusal) if refusal else next(failures, None)
    return Outcome(
        name,
        0.0 if error else score,
        "\n---\n".join(reply.text for reply in replies),
        sum(len(reply.token_ids) for reply in replies),
        "error" if error else worst_ending({reply.finish_reason for reply in replies}),
        error,
    )


def worst_ending(finish_reasons: Container[str | None]) -> str | None:
    return next((reason for reason in ("error", "length", "stop") if reason in finish_reasons), None)


def digest(value: Any) -> str:
    return hashlib.sha256(json.dumps(value).encode()).hexdigest()


def as_they_finish(
    llm: LLM,
    prepare: Callable[[str, Any, SamplingParams], Request],
    batch: Sequence[tuple[Any, SamplingParams]],
    *,
    skip: Container[int] = (),
    show_progress: bool = True,
) -> Iterator[tuple[int, RequestOutput | ValueError]]:
    """Runs a batch, and yields each index with its output. Refused requests come first, with their error."""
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
