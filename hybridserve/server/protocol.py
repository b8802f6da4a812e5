"""The fields of each kind of request. A field that is null has its default."""

import dataclasses
import difflib
import functools
from typing import Any, ClassVar, Literal, Self

import pydantic

from hybridserve import unsupported
from hybridserve.sampling_params import FROM_CHECKPOINT, MAX_LOGPROBS, MAX_SAMPLES, SamplingParams
from hybridserve.server.errors import ApiError
from hybridserve.text.chat import image_parts
from hybridserve.utils.console import log

_SAMPLING = frozenset(field.name for field in dataclasses.fields(SamplingParams))
_ON_COMPLETIONS = {"max_completion_tokens": "max_tokens", "top_logprobs": "logprobs", "messages": "prompt"}


class Body(pydantic.BaseModel):
    model_config = pydantic.ConfigDict(strict=True, extra="allow")
    passed_on: ClassVar[frozenset[str]] = frozenset()
    """Further fields, which the engine checks."""

    model: str | None = None

    @functools.cached_property
    def images(self) -> list[dict[str, Any]]:
        """The parts of its messages that hold one."""
        return list(image_parts(getattr(self, "messages", None) or ()))

    @classmethod
    def parse(cls, values: dict[str, Any]) -> Self:
        # A null max_tokens is no limit, which is not a completion's default.
        given = {name: value for name, value in values.items() if value is not None or name == "max_tokens"}
        known = cls.model_fields.keys() | cls.passed_on
        for name in given.keys() - known - unsupported.HARMLESS:
            cls._refuse_or_ignore(name, given[name], known)
        try:
            return cls.model_validate({name: value for name, value in given.items() if name in known})
        except pydantic.ValidationError as error:
            first = error.errors(include_input=False)[0]
            name = ".".join(map(str, first["loc"]))
            problem = "is required" if first["type"] == "missing" else first["msg"].removeprefix("Input ")
            raise ApiError(400, f"{name} {problem}.", param=name) from None

    @classmethod
    def _refuse_or_ignore(cls, name: str, value: Any, known: set[str]) -> None:
        """Clients send other servers' tuning hints to all, so a name that nobody knows is let pass."""
        if name in unsupported.NAMES:
            if message := unsupported.refusal(name, value):
                raise ApiError(400, message, param=name, code="unsupported_parameter")
        elif close := difflib.get_close_matches(name, known, n=1, cutoff=0.85):
            message = f"There is no field {name!r}; did you mean {close[0]!r}?"
            raise ApiError(400, message, param=name, code="unknown_parameter")
        else:
            _warn_of(name[:80])


@functools.lru_cache(maxsize=1024)
def _warn_of(name: str) -> None:
    log.warning(f"Requests have a field {name!r}, which is unknown here and ignored.")


class StreamOptions(pydantic.BaseModel):
    model_config = pydantic.ConfigDict(strict=True)

    include_usage: bool | None = False
    continuous_usage_stats: bool | None = False


class Generation(Body):
    passed_on = _SAMPLING
    route: ClassVar[str]

    n: int = pydantic.Field(1, ge=1, le=MAX_SAMPLES)
    logit_bias: dict[str, float] | None = None
    stream: bool = False
    stream_options: StreamOptions = StreamOptions()
    cache_salt: str | None = None
    return_token_ids: bool = False
    return_tokens_as_token_ids: bool = False

    @classmethod
    def _refuse_or_ignore(cls, name: str, value: Any, known: set[str]) -> None:
        """A field of the other route is refused too, unless it has its default there."""
        other = CompletionBody if issubclass(cls, ChatBody) else ChatBody
        if name in unsupported.NAMES or name not in other.model_fields:
            super()._refuse_or_ignore(name, value, known)
        elif value not in (other.model_fields[name].default, []):
            hint = f"; the nearest here is {_ON_COMPLETIONS[name]}" if name in _ON_COMPLETIONS else ""
            message = f"{name} is a field of {other.route}, not of {cls.route}{hint}."
            raise ApiError(400, message, param=name, code="unsupported_parameter")

    def sampling(self, **own: Any) -> SamplingParams:
        values = {**FROM_CHECKPOINT, **(self.model_extra or {}), **own, "n": self.n}
        if values.get("stop") == "":
            del values["stop"]
        if self.stream and "prompt_logprobs" in (self.model_extra or {}):
            raise ValueError(
                "prompt_logprobs cannot be streamed; a completion can stream echo with logprobs."
            )
        try:
            biases = {int(token): bias for token, bias in (self.logit_bias or {}).items()}
        except ValueError:
            raise ValueError("The keys of logit_bias must be token ids.") from None
        return SamplingParams(**values, logit_bias=biases or None)


class Templated(Body):
    """The fields that shape a chat's prompt."""

    tools: list[Any] | None = None
    chat_template_kwargs: dict[str, Any] = {}
    reasoning_effort: Literal["none", "minimal", "low", "medium", "high", "xhigh", "max"] | None = None
    add_generation_prompt: bool | None = None
    continue_final_message: bool = False

    def template_kwargs(self, defaults: dict[str, Any]) -> dict[str, Any]:
        kwargs = dict(defaults)
        if self.reasoning_effort:
            thinks = self.reasoning_effort != "none"
            kwargs |= {"reasoning_effort": self.reasoning_effort, "enable_thinking": thinks}
        if self.continue_final_message:
            kwargs |= {"continue_final_message": True, "add_generation_prompt": False}
        if self.add_generation_prompt is not None:
            kwargs["add_generation_prompt"] = self.add_generation_prompt
        return kwargs | self.chat_template_kwargs


class ChatBody(Generation, Templated):
    route = "/v1/chat/completions"

    messages: list[Any]
    max_tokens: int | None = None
    max_completion_tokens: int | None = pydantic.Field(None, ge=1)
    logprobs: bool = False
    top_logprobs: int = pydantic.Field(0, ge=0, le=MAX_LOGPROBS)
    include_reasoning: bool = True


class CompletionBody(Generation):
    route = "/v1/completions"

    prompt: Any
    max_tokens: int | None = 16
    logprobs: int | None = None
    echo: bool = False
    add_special_tokens: bool = True


class TokenizeBody(Templated):
    prompt: str | None = None
    messages: list[Any] | None = None
    add_special_tokens: bool | None = None
    return_token_strs: bool = False


class DetokenizeBody(Body):
    tokens: list[int] = pydantic.Field(fail_fast=True)
    skip_special_tokens: bool = False
