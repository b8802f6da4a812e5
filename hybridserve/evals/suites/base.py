"""What the matrix asks of a suite."""

import abc
import dataclasses
from pathlib import Path
from typing import Any, ClassVar

from hybridserve.evals.matrix.journal import Journal


@dataclasses.dataclass(frozen=True)
class Outcome:
    """How one item of a suite went."""

    id: str
    """Unique in its suite, and the same in every configuration, which are compared item by item."""
    score: float
    """Higher is better; from 0 to 1 where the measure has bounds."""
    answer: str
    """Agrees with the cold run's when it is equal, so it holds no timings, random ids or logprobs."""
    output_tokens: int = 0
    """How many tokens the model generated for it."""
    finish_reason: str | None = None
    """The worst of its replies': error, length or stop. None if it has no reply, and in format 1."""
    error: str | None = None
    """Why it could not be answered."""


class Suite(abc.ABC):
    """The constructor reads and checks the suite's input, so that bad input costs no start-up."""

    name: str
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
