"""What the matrix asks of a suite."""

import abc
import dataclasses
from pathlib import Path
from typing import Any, ClassVar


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


class Suite(abc.ABC):
    """The constructor reads and checks the suite's input, so that bad input costs no start-up."""

    name: str
    served: ClassVar[bool] = False
    """Whether `run` takes an `AsyncLLM`, to serve over HTTP, in place of an `LLM`."""

    @abc.abstractmethod
    def identity(self) -> dict[str, Any]:
        """JSON that changes whenever the items or their scoring do. A run resumes only where it is equal."""

    @abc.abstractmethod
    def run(self, llm: Any, folder: Path) -> list[Outcome]:
        """Called once for each configuration, with a fresh engine that the caller closes.

        Sampling is greedy or seeded. Any files go in `folder`, which may not exist yet.
        """
