"""The fields of a request to `/v1/responses`, and the sampling and template variables that they ask for."""

import dataclasses
from typing import Annotated, Any

import pydantic

from hybridserve.sampling_params import FROM_CHECKPOINT, MAX_LOGPROBS, SamplingParams
from hybridserve.server.errors import ApiError
from hybridserve.server.limits import MAX_FIELDS
from hybridserve.server.openai_api.bodies import ChatBody, LogitBias, biases_by_id
from hybridserve.server.protocol import Body, Effort, Json, Strict, max_entries, thinking_variables

_NEAREST = {
    "messages": "input",
    "max_tokens": "max_output_tokens",
    "max_completion_tokens": "max_output_tokens",
    "response_format": "text.format",
    "reasoning_effort": "reasoning.effort",
    "enable_thinking": "reasoning.effort",
    "thinking": "reasoning.effort",
    "logprobs": "top_logprobs",
    "conversation": "previous_response_id",
    "prompt": "instructions",
    "background": "stream",
}
_REFUSED: dict[str, Any] = {
    **{name: field.default for name, field in ChatBody.model_fields.items()},
    **dict.fromkeys((*_NEAREST, "moderation", "prompt_logprobs", "logprob_token_ids")),
    "background": False,
    "logprobs": False,
    "truncation": "disabled",
    "context_management": [],
    "prompt_logprobs_start": 0,
}
"""The fields that cannot be honoured, each with the value that asks for nothing. A body's own come first."""
_HINTS = frozenset(
    (
        *("client_metadata", "stream_options", "prompt_cache_options", "storage_routing", "access_programs"),
        *("background_options", "image", "max_tool_calls"),  # the last counts only built-in tools
    )
)


class Reasoning(Strict):
    effort: Effort | None = None


class Text(Strict):
    format: dict[str, Any] | None = None

    def response_format(self) -> Json | None:
        """Returns the format as a chat would give it."""
        match self.format:
            case None | {"type": "text"}:
                return None
            case {"type": "json_object"}:
                return {"type": "json_object"}
            case {"type": "json_schema", "schema": dict(schema)}:
                return {"type": "json_schema", "json_schema": {"schema": schema}}
        message = (
            'text.format must have the type text or json_object, or json_schema and a "schema" beside it.'
        )
        raise ApiError(400, message, param="text.format")


class ResponsesBody(Body):
    route = "/v1/responses"
    passed_on = frozenset(field.name for field in dataclasses.fields(SamplingParams)).difference(_REFUSED)

    input: Any = pydantic.Field(default=[])
    instructions: str | None = None
    previous_response_id: str | None = None
    store: bool = True
    stream: bool = False
    tools: list[Any] = pydantic.Field(default=[])
    tool_choice: Any = "auto"
    parallel_tool_calls: bool = True
    reasoning: Reasoning = Reasoning()
    text: Text = Text()
    max_output_tokens: int | None = pydantic.Field(None, ge=1)
    include: list[str] = pydantic.Field(default=[], fail_fast=True)
    top_logprobs: int = pydantic.Field(0, ge=0, le=MAX_LOGPROBS)
    metadata: Annotated[dict[str, str], max_entries(MAX_FIELDS)] = pydantic.Field(default={})
    logit_bias: LogitBias = pydantic.Field(default={})
    chat_template_kwargs: dict[str, Any] = pydantic.Field(default={})
    cache_salt: str | None = None
    priority: int = 0

    @classmethod
    def _refuse_or_ignore(cls, name: str, value: Any, known: set[str]) -> None:
        if name in _HINTS:
            return
        if name not in _REFUSED:
            super()._refuse_or_ignore(name, value, known)
        elif value not in (None, _REFUSED[name]):
            setting = f"{name}: {value}" if name == "truncation" else name
            hint = f"; the nearest is {_NEAREST[name]}" if name in _NEAREST else ""
            message = f"{setting} is not supported on {cls.route}{hint}."
            raise ApiError(400, message, param=name, code="unsupported_parameter")

    def updated(self, settings: Json) -> "ResponsesBody":
        """Returns the body with the fields that the conversation's items set."""
        changes = self.parse(settings)
        return self.model_copy(update={name: getattr(changes, name) for name in settings})

    def sampling(self, tool_choice: Any) -> SamplingParams:
        scores = self.top_logprobs or "message.output_text.logprobs" in self.include
        return SamplingParams(
            **{**FROM_CHECKPOINT, **(self.model_extra or {})},
            max_tokens=self.max_output_tokens,
            logprobs=self.top_logprobs if scores else None,
            logit_bias=biases_by_id(self.logit_bias),
            response_format=self.text.response_format(),
            tool_choice=tool_choice,
            parallel_tool_calls=self.parallel_tool_calls,
        )

    def template_kwargs(self, defaults: Json) -> Json:
        effort = self.reasoning.effort
        thinks = None if effort is None else effort != "none"
        return defaults | thinking_variables(thinks, effort) | self.chat_template_kwargs
