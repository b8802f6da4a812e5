"""The audit's data types: cases, their requests, and the engine's answers."""

import dataclasses
import enum
from typing import Any, NamedTuple, Self

from hybridserve.outputs import RequestOutput
from hybridserve.sampling_params import SamplingParams


class Kind(enum.StrEnum):
    """A kind of case. Each is a row of the report."""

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
"""The kinds that test a tier. Their names match `CacheReport.tier`."""


@dataclasses.dataclass(frozen=True)
class CaseRequest:
    """One request of a case."""

    params: SamplingParams
    tokens: list[int] = dataclasses.field(default_factory=list)
    messages: list[dict[str, Any]] = dataclasses.field(default_factory=list)
    """A chat, in place of `tokens`."""
    continues: int | None = None
    """An earlier request of the case, whose prompt and reply go before these tokens or messages."""
    delay: int | None = None
    """How many steps after the previous request it is sent. None waits until the engine is idle."""
    evicts: bool = False
    """Whether the tiers above the one under test are emptied before it is sent."""


@dataclasses.dataclass(frozen=True)
class Case:
    """A sequence of requests. It starts on an empty cache, so it can be replayed alone."""

    kind: Kind
    name: str
    asks: list[CaseRequest]
    preempt_at: list[int] = dataclasses.field(default_factory=list)
    """The steps, counted from the case's start, at which a request is preempted."""

    def comes_back(self, number: int) -> bool:
        """Whether this request continues or repeats an earlier one."""
        ask = self.asks[number]
        return ask.continues is not None or any(ask.tokens == other.tokens for other in self.asks[:number])


@dataclasses.dataclass(frozen=True)
class Answer:
    tokens: list[int]
    logprobs: list[dict[int, float]]
    """For each position, the logprobs of the sampled token and the top candidates."""
    cached_tokens: int = 0
    tier: str | None = None

    @classmethod
    def of(cls, output: RequestOutput) -> Self:
        reply = output.outputs[0]
        logprobs = [{token: top.logprob for token, top in entry.items()} for entry in reply.logprobs or ()]
        return cls(reply.token_ids, logprobs, output.num_cached_tokens, output.cache.tier)


class Attempt(NamedTuple):
    """A request as it was sent, and the configured engine's answer."""

    number: int
    """The request's index in its case."""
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
