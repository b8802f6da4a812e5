"""What an audit sends to the engine, and what comes back, as plain values."""

import dataclasses
import enum
from typing import Any, NamedTuple, Self

from hybridserve.outputs import RequestOutput
from hybridserve.sampling_params import SamplingParams


class Kind(enum.StrEnum):
    """A row of the report."""

    WINDOWS = "windows"
    PAGES = "pages"
    KERNEL_CHUNKS = "kernel-chunks"
    STEP_CHUNKS = "step-chunks"
    REPLY_ENDS = "reply-ends"
    CHATS = "chats"
    BURSTS = "bursts"
    PREEMPTIONS = "preemptions"
    HOST = "host"
    STORAGE = "storage"


TIERS = Kind.HOST, Kind.STORAGE
"""Their names are those in `CacheReport.tier`."""


@dataclasses.dataclass(frozen=True)
class Ask:
    """One request of a case."""

    params: SamplingParams
    tokens: list[int] = dataclasses.field(default_factory=list)
    messages: list[dict[str, Any]] = dataclasses.field(default_factory=list)
    """In place of `tokens`, for the chat template."""
    continues: int | None = None
    """An earlier request of the case, whose prompt and reply go before these tokens or messages."""
    delay: int | None = None
    """Steps after the request before it. None waits until the engine is idle."""
    evicts: bool = False
    """Whether the tiers above the case's own are emptied before it is sent."""


@dataclasses.dataclass(frozen=True)
class Case:
    """It starts on an empty cache, so it needs no other case."""

    kind: Kind
    name: str
    asks: list[Ask]
    preempt_at: list[int] = dataclasses.field(default_factory=list)
    """Steps from the case's start."""

    def comes_back(self, number: int) -> bool:
        """Whether this request continues or repeats an earlier one."""
        ask = self.asks[number]
        return ask.continues is not None or any(ask.tokens == other.tokens for other in self.asks[:number])


@dataclasses.dataclass(frozen=True)
class Answer:
    tokens: list[int]
    logprobs: list[dict[int, float]]
    """For each token: its own, and those of the likeliest in its place."""
    cached_tokens: int = 0
    tier: str | None = None

    @classmethod
    def of(cls, output: RequestOutput) -> Self:
        reply = output.outputs[0]
        logprobs = [{token: own.logprob for token, own in entry.items()} for entry in reply.logprobs or ()]
        return cls(reply.token_ids, logprobs, output.num_cached_tokens, output.cache.tier)


class Attempt(NamedTuple):
    """A request as it was sent, and the configured engine's answer."""

    number: int
    """Its place among the case's requests."""
    prompt: list[int]
    params: SamplingParams
    answer: Answer
    sent_by_its_end: int
    """How many of the case's requests had been sent when it finished. Later ones cannot have affected it."""


class EngineFailure(Exception):
    """The engine raised, hung or lost track of its pools. It cannot be used again."""

    @classmethod
    def caused_by(cls, error: Exception) -> "EngineFailure":
        if isinstance(error, EngineFailure):
            return error
        first_line = next(iter(str(error).splitlines()), "")
        return cls(f"raised {type(error).__name__}: {first_line}".rstrip(".: "))
