"""The fields of a request to `/v1/messages`, and the sampling and template variables that they ask for."""

import dataclasses
from typing import Annotated, Any, Literal

import pydantic

from hybridserve.sampling_params import FROM_CHECKPOINT, SamplingParams
from hybridserve.server.errors import ApiError
from hybridserve.server.limits import MAX_STOP_STRINGS
from hybridserve.server.protocol import Body, Effort, Json, Strict, thinking_variables

_NO_EFFECT = frozenset(
    (
        *("anthropic_version", "anthropic_beta", "betas", "cache_control", "container", "diagnostics"),
        *("fallbacks", "inference_geo", "speed"),
    )
)
_NEUTRAL = {field.name: field.default for field in dataclasses.fields(SamplingParams)} | {"logprobs": False}
"""A chat's sampling fields that this route lacks are refused, unless they have these values."""
_NEAREST = {
    "stop": "stop_sequences",
    "thinking_token_budget": "thinking.budget_tokens",
    "parallel_tool_calls": "tool_choice.disable_parallel_tool_use",
    **dict.fromkeys(("response_format", "structured_outputs"), "output_config.format"),
}
NO_THREADS = "thread_unsupported_request"
"""On this code, the tool runner of Anthropic's client goes on without a thread."""
_KEEP_ALL_THINKING = {"preserve_thinking": True, "truncate_history_thinking": False, "clear_thinking": False}
"""How Qwen's, Nemotron's and GLM's templates are told to keep the reasoning of earlier turns."""


class Thinking(Strict):
    type: Literal["enabled", "adaptive", "disabled", "between_tools"]
    budget_tokens: int | None = pydantic.Field(None, ge=0)
    display: str | None = None

    @property
    def on(self) -> bool:
        return self.type in ("enabled", "adaptive")


class ToolChoice(Strict):
    type: Literal["auto", "any", "tool", "none"] = "auto"
    name: str | None = None
    disable_parallel_tool_use: bool | None = None

    def in_chat_form(self) -> str | Json:
        if self.type == "tool":
            return {"type": "function", "function": {"name": self.name}}
        return "required" if self.type == "any" else self.type


class OutputFormat(Strict):
    type: Literal["json_schema"]
    json_schema: Json = pydantic.Field(alias="schema")


class OutputConfig(Strict):
    effort: Literal["low", "medium", "high", "xhigh", "max"] | None = None
    format: OutputFormat | None = None


class Message(Strict):
    role: Literal["user", "assistant", "system"]
    content: Any = None
    output_config: OutputConfig | None = None


class CountBody(Body):
    route = "/v1/messages/count_tokens"
    passed_on = frozenset(FROM_CHECKPOINT) | {
        *("seed", "min_tokens", "ignore_eos", "stop_token_ids", "allowed_token_ids", "bad_words"),
        *("truncate_prompt_tokens", "truncation_side"),
    }

    messages: list[Message] = pydantic.Field(min_length=1, fail_fast=True)
    system: Any = None
    tools: list[Any] = pydantic.Field(default=[])
    tool_choice: ToolChoice = ToolChoice()
    thinking: Thinking | None = None
    output_config: OutputConfig = OutputConfig()
    output_format: OutputFormat | None = None
    """Where `output_config.format` was during its beta."""
    context_management: Json = pydantic.Field(default={})
    max_tokens: int | None = pydantic.Field(None, ge=0)
    stop_sequences: list[Annotated[str, pydantic.Field(min_length=1)]] = pydantic.Field(
        default=[], max_length=MAX_STOP_STRINGS, fail_fast=True
    )
    stream: bool = False
    chat_template_kwargs: Json = pydantic.Field(default={})
    cache_salt: str | None = None
    priority: int = 0

    @classmethod
    def _refuse_or_ignore(cls, name: str, value: Any, known: set[str]) -> None:
        if name == "thread":
            message = "This server holds no thread; send the whole conversation in messages."
            raise ApiError(400, message, code=NO_THREADS)
        if name == "compaction":
            raise ApiError(400, "compaction is not supported here; ask the model for a summary instead.")
        if name in _NEUTRAL:
            if value not in (_NEUTRAL[name], [], {}):
                hint = f"; the nearest is {_NEAREST[name]}" if name in _NEAREST else ""
                raise ApiError(400, f"{name} is not supported on {cls.route}{hint}.")
        elif name not in _NO_EFFECT:
            super()._refuse_or_ignore(name, value, known)

    def sampling(self) -> SamplingParams:
        values: Json = {**FROM_CHECKPOINT, **(self.model_extra or {})}
        if wanted := self.output_config.format or self.output_format:
            values["response_format"] = {"type": "json_schema", "json_schema": {"schema": wanted.json_schema}}
        max_tokens = self.max_tokens or 1  # the engine samples a token even when it only fills the cache
        budget = self.thinking.budget_tokens if self.thinking and self.thinking.on else None
        # A budget costs a mask for every token, and Claude Code's is often one that max_tokens makes moot.
        if budget is not None and budget < max_tokens - 1:
            values["thinking_token_budget"] = budget
        return SamplingParams(
            **values,
            max_tokens=max_tokens,
            stop=self.stop_sequences or None,
            tool_choice=self.tool_choice.in_chat_form(),
            parallel_tool_calls=not self.tool_choice.disable_parallel_tool_use,
        )

    @property
    def effort(self) -> Effort | None:
        """The newest that a message sets, or else the request's."""
        configs = *(message.output_config for message in reversed(self.messages)), self.output_config
        return next((config.effort for config in configs if config and config.effort), None)

    def template_kwargs(self, defaults: Json) -> Json:
        thinks = self.thinking.on if self.thinking else None
        kwargs = defaults | thinking_variables(thinks, "none" if thinks is False else self.effort)
        edits = self.context_management.get("edits")
        for edit in edits if isinstance(edits, list) else ():
            match edit:
                case {"type": "clear_thinking_20251015", "keep": "all" | {"type": "all"}}:
                    kwargs |= _KEEP_ALL_THINKING
        return kwargs | self.chat_template_kwargs


class MessagesBody(CountBody):
    route = "/v1/messages"

    max_tokens: int = pydantic.Field(ge=0)
