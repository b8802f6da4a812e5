"""The fields of a chat or completion request."""

import dataclasses
import re
from typing import Annotated, Any, Literal

import pydantic

from hybridserve.sampling_params import (
    FROM_CHECKPOINT,
    MAX_LOGIT_BIASES,
    MAX_LOGPROBS,
    MAX_SAMPLES,
    SamplingParams,
)
from hybridserve.server.errors import ApiError
from hybridserve.server.protocol import Body, Effort, Strict, max_entries, thinking_variables
from hybridserve.text.content import content_of

type LogitBias = Annotated[dict[str, float], max_entries(MAX_LOGIT_BIASES)]

_SAMPLING_FIELDS = frozenset(field.name for field in dataclasses.fields(SamplingParams))
_TOKEN_ID = re.compile(r"\s*\d{1,20}\s*")
_NEAREST_COMPLETION_FIELD = {
    "max_completion_tokens": "max_tokens",
    "top_logprobs": "logprobs",
    "messages": "prompt",
}


class StreamOptions(Strict):
    include_usage: bool | None = False
    continuous_usage_stats: bool | None = False


class Thinking(Strict):
    """Anthropic's way to ask for reasoning, which DeepSeek, GLM and Kimi use in OpenAI's chats too."""

    type: Literal["enabled", "adaptive", "disabled"] = "enabled"
    effort: Effort | None = None
    budget_tokens: pydantic.NonNegativeInt | None = None


class Reasoning(Strict):
    """OpenRouter's way, which extends that of OpenAI's Responses."""

    enabled: bool | None = None
    effort: Effort | None = None
    max_tokens: pydantic.NonNegativeInt | None = None
    exclude: bool | None = None


class GenerationBody(Body):
    """The fields that both routes have."""

    passed_on = _SAMPLING_FIELDS

    n: int = pydantic.Field(1, ge=1, le=MAX_SAMPLES)
    logit_bias: LogitBias | None = None
    stream: bool = False
    stream_options: StreamOptions = StreamOptions()
    cache_salt: str | None = None
    priority: int = 0
    echo: bool = False
    return_token_ids: bool = False
    return_tokens_as_token_ids: bool = False

    @classmethod
    def _refuse_or_ignore(cls, name: str, value: Any, known: set[str]) -> None:
        """Also refuses a field of the other route, unless it has its default there."""
        other = CompletionBody if issubclass(cls, ChatBody) else ChatBody
        if name not in other.model_fields:
            super()._refuse_or_ignore(name, value, known)
        elif value not in (other.model_fields[name].default, []):
            nearest = _NEAREST_COMPLETION_FIELD.get(name)
            hint = f"; the nearest here is {nearest}" if nearest else ""
            message = f"{name} is a field of {other.route}, not of {cls.route}{hint}."
            raise ApiError(400, message, param=name, code="unsupported_parameter")

    @property
    def lists_logprobs(self) -> bool:
        """Whether it names the tokens whose logprobs it wants, in place of the likeliest."""
        return bool((self.model_extra or {}).get("logprob_token_ids"))

    def sampling(self, **fields: Any) -> SamplingParams:
        values = {**FROM_CHECKPOINT, **(self.model_extra or {}), **fields, "n": self.n}
        if values.get("stop") == "":
            del values["stop"]
        if self.stream and "prompt_logprobs" in (self.model_extra or {}):
            raise ValueError(
                "prompt_logprobs cannot be streamed; a completion can stream echo with logprobs."
            )
        if self.lists_logprobs:
            if values["logprobs"] is None:
                raise ValueError("logprob_token_ids needs logprobs to be set too.")
            values["logprobs"] = 0
        return SamplingParams(**values, logit_bias=biases_by_id(self.logit_bias or {}))


class TemplatedBody(Body):
    """The fields that shape a chat's prompt."""

    tools: list[Any] | None = None
    chat_template_kwargs: dict[str, Any] = pydantic.Field(default={})
    reasoning_effort: Effort | None = None
    reasoning: Reasoning = Reasoning()
    thinking: Thinking | None = None
    enable_thinking: bool | None = None
    add_generation_prompt: bool | None = None
    continue_final_message: bool = False

    @pydantic.field_validator("thinking", "reasoning", mode="before")
    @classmethod
    def _from_flag(cls, value: Any) -> Any:
        """Each may also be just true or false."""
        if isinstance(value, bool):
            return {"type": "enabled" if value else "disabled", "enabled": value}
        return value

    @property
    def thinks(self) -> bool | None:
        """Whether the request asks for reasoning, if it says. An explicit switch outranks an effort."""
        wishes = (
            self.enable_thinking,
            self.thinking and self.thinking.type != "disabled" and self.effort != "none",
            self.reasoning.enabled,
            self.effort and self.effort != "none",
            True if self.reasoning.max_tokens else None,
        )
        return next((bool(wish) for wish in wishes if wish is not None), None)

    @property
    def effort(self) -> Effort | None:
        return (self.thinking and self.thinking.effort) or self.reasoning.effort or self.reasoning_effort

    def template_kwargs(self, defaults: dict[str, Any]) -> dict[str, Any]:
        kwargs = defaults | thinking_variables(self.thinks, self.effort)
        if self.continue_final_message:
            kwargs |= {"continue_final_message": True, "add_generation_prompt": False}
        if self.add_generation_prompt is not None:
            kwargs["add_generation_prompt"] = self.add_generation_prompt
        return kwargs | self.chat_template_kwargs


class ChatBody(GenerationBody, TemplatedBody):
    route = "/v1/chat/completions"

    messages: list[Any]
    max_tokens: int | None = None
    max_completion_tokens: int | None = pydantic.Field(None, ge=1)
    logprobs: bool = False
    top_logprobs: int = pydantic.Field(0, ge=0, le=MAX_LOGPROBS)
    include_reasoning: bool = True
    return_prompt_text: bool = False

    @property
    def shows_reasoning(self) -> bool:
        return self.include_reasoning and not self.reasoning.exclude

    @property
    def reasoning_budget(self) -> int | None:
        """The budget in `thinking` or `reasoning`."""
        budgets = self.thinking and self.thinking.budget_tokens, self.reasoning.max_tokens
        return next((budget for budget in budgets if isinstance(budget, int) and self.thinks), None)

    def echoed(self) -> str:
        """Returns what `echo` puts first: the last message's text, if the reply goes on in its role."""
        last, variables = self.messages[-1], self.template_kwargs({})
        starts_turn = variables.get("add_generation_prompt", not variables.get("continue_final_message"))
        if not self.echo or (starts_turn and last["role"] != "assistant"):
            return ""
        if isinstance(content := content_of(last, len(self.messages) - 1), str):
            return content
        return "\n".join(part["text"] for part in content if "text" in part)


class CompletionBody(GenerationBody):
    route = "/v1/completions"

    prompt: Any
    max_tokens: int | None = 16
    logprobs: int | None = None


def biases_by_id(logit_bias: dict[str, float]) -> dict[int, float] | None:
    """JSON's keys are strings, and `SamplingParams` takes integers."""
    if bad := [key for key in logit_bias if not _TOKEN_ID.fullmatch(key)]:
        raise ValueError(f"The keys of logit_bias must be token ids, not {', '.join(map(repr, bad))}.")
    return {int(token): bias for token, bias in logit_bias.items()} or None
