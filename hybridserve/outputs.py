"""What the engine returns."""

import dataclasses
import json
from typing import Any, Literal, get_args

type FinishReason = Literal["stop", "length", "abort", "error"]
FINISH_REASONS: tuple[FinishReason, ...] = get_args(FinishReason.__value__)


@dataclasses.dataclass(frozen=True)
class Logprob:
    """A token's raw log-probability, before temperature, penalties and bias."""

    logprob: float
    rank: int | None
    """1 is the likeliest. It is None for one of `logprob_token_ids` that is not among the 20 likeliest."""
    decoded_token: str | None


@dataclasses.dataclass(frozen=True)
class ToolCall:
    """A function call that was parsed from a chat reply."""

    id: str
    name: str
    arguments: str
    """The text of a JSON object. If the reply finished with "length", it may be only the start of one."""

    @property
    def parsed_arguments(self) -> dict[str, Any] | None:
        """The arguments as a dict, or None if the call is unfinished."""
        try:
            return json.loads(self.arguments)
        except ValueError:
            return None


@dataclasses.dataclass(frozen=True)
class CacheReport:
    """What the prefix cache did for one request."""

    group_hits: dict[str, int]
    """The length of each cache group's hit, taken alone. The request resumes where all groups can."""
    tier: str | None
    """The slowest tier that was read, or None on a miss."""
    reason: str
    """Why the hit was not longer."""


# Neither output is frozen: a stream makes one of each for every token, and a frozen one is slow to make.
@dataclasses.dataclass
class CompletionOutput:
    """One of a request's `n` replies."""

    index: int
    text: str
    """The reply's text, without the end token or the stop string."""
    token_ids: list[int]
    """The reply's tokens, including the end token."""
    cumulative_logprob: float | None
    logprobs: list[dict[int, Logprob]] | None
    finish_reason: FinishReason | None
    stop_reason: int | str | None
    """The stop string, or the one of `stop_token_ids`, that ended the reply. After an error, its cause."""
    content: str | None = None
    """A chat reply's text without its reasoning and tool calls. None for a raw prompt."""
    reasoning: str | None = None
    tool_calls: list[ToolCall] = dataclasses.field(default_factory=list)
    num_reasoning_tokens: int = 0
    """How many of the tokens are reasoning. It is set once the reply has ended."""

    @property
    def message(self) -> dict[str, Any]:
        """A chat reply as an assistant's message, to append to the chat."""
        message: dict[str, Any] = {"role": "assistant", "content": self.content}
        if self.reasoning is not None:
            message["reasoning_content"] = self.reasoning
        if self.tool_calls:
            message["tool_calls"] = [
                {"id": c.id, "type": "function", "function": {"name": c.name, "arguments": c.arguments}}
                for c in self.tool_calls
            ]
        return message


@dataclasses.dataclass
class RequestOutput:
    """A request's prompt and its replies, as in vLLM."""

    request_id: str
    prompt: str | None
    prompt_token_ids: list[int]
    prompt_logprobs: list[dict[int, Logprob] | None] | None
    outputs: list[CompletionOutput]
    finished: bool
    num_cached_tokens: int
    cache: CacheReport
    time_to_first_token: float | None
    """The seconds from submission to the first token."""


@dataclasses.dataclass
class Stats:
    """Totals since start-up. Each of a request's `n` samples counts its prompt."""

    prompt_tokens: int = 0
    cached_tokens: int = 0
    draft_tokens: int = 0
    accepted_tokens: int = 0
    preemptions: int = 0
    compilations: int = 0
    generation_tokens: int = 0
