"""The fields of each kind of request. A field that is null has its default."""

import dataclasses
import difflib
import functools
from typing import Any, ClassVar, Literal, Self

import pydantic

from hybridserve.console import log
from hybridserve.engine.content import image_parts
from hybridserve.sampling_params import MAX_LOGPROBS, MAX_SAMPLES, SamplingParams
from hybridserve.server.errors import ApiError, encode

_SAMPLING = frozenset(field.name for field in dataclasses.fields(SamplingParams))

_HARMLESS = {
    *("user", "metadata", "store", "service_tier", "safety_identifier", "prediction"),
    *("prompt_cache_key", "prompt_cache_retention", "request_id", "rid", "priority", "stream_reasoning"),
}
_GRAMMARS = (
    *("guided_json", "guided_regex", "guided_choice", "guided_grammar", "guided_whitespace_pattern"),
    *("structural_tag", "json_schema", "regex", "ebnf", "grammar"),
)
_NOTHING_LIKE = (
    *("audio", "web_search_options", "truncate_prompt_tokens", "prompt_embeds", "logits_processors"),
    *("lora_path", "custom_logit_processor", "mm_processor_kwargs", "kv_transfer_params", "typical_p"),
)

# What OpenAI, vLLM or SGLang would act on: the value that asks for nothing, and the nearest field we have.
_LACKING: dict[str, tuple[Any, str | None]] = {
    "best_of": (1, "n"),
    "use_beam_search": (False, "n"),
    "length_penalty": (1, None),
    "echo": (False, None),
    "suffix": ("", None),
    "functions": ([], "tools"),
    "function_call": ("none", "tool_choice"),
    "modalities": (["text"], None),
    "verbosity": ("medium", "max_tokens"),
    "chat_template": (None, "the flag --chat-template"),
    "add_special_tokens": (False, None),
    "spaces_between_special_tokens": (True, None),
    "separate_reasoning": (True, "the flag --reasoning-parser none"),
    "no_stop_trim": (False, "include_stop_str_in_output"),
    "stop_regex": (None, "stop"),
    "max_new_tokens": (None, "max_tokens"),
    "min_new_tokens": (0, "min_tokens"),
    "sampling_params": ({}, "each of its fields, at the top level"),
    "thinking_budget": (None, "thinking_token_budget"),
    "documents": ([], "chat_template_kwargs"),
    "bad_words": ([], "logit_bias"),
    "allowed_token_ids": (None, "logit_bias"),
    "return_hidden_states": (False, None),
    **dict.fromkeys(("enable_thinking", "thinking", "reasoning"), (None, "reasoning_effort")),
    **dict.fromkeys(_GRAMMARS, (None, "structured_outputs")),
    **dict.fromkeys(_NOTHING_LIKE, (None, None)),
}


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
        for name in given.keys() - known - _HARMLESS:
            _refuse_or_ignore(name, given[name], known)
        try:
            return cls.model_validate({name: value for name, value in given.items() if name in known})
        except pydantic.ValidationError as error:
            first = error.errors(include_input=False)[0]
            name = ".".join(map(str, first["loc"]))
            problem = "is required" if first["type"] == "missing" else first["msg"].removeprefix("Input ")
            raise ApiError(400, f"{name} {problem}.", param=name) from None


def _refuse_or_ignore(name: str, value: Any, known: set[str]) -> None:
    """Clients send other servers' tuning hints to every server, so a name that nobody knows is let pass."""
    if name in _LACKING:
        neutral, nearest = _LACKING[name]
        if value != neutral:
            only = "" if neutral is None else f" except as {encode(neutral)}"
            hint = f"; the nearest is {nearest}" if nearest else ""
            message = f"{name} is not supported here{only}{hint}."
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

    n: int = pydantic.Field(1, ge=1, le=MAX_SAMPLES)
    logit_bias: dict[str, float] | None = None
    stream: bool = False
    stream_options: StreamOptions = StreamOptions()
    cache_salt: str | None = None
    return_token_ids: bool = False
    return_tokens_as_token_ids: bool = False

    def sampling(self, **own: Any) -> SamplingParams:
        values = {**(self.model_extra or {}), **own, "n": self.n}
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
    messages: list[Any]
    max_tokens: int | None = None
    max_completion_tokens: int | None = pydantic.Field(None, ge=1)
    logprobs: bool = False
    top_logprobs: int = pydantic.Field(0, ge=0, le=MAX_LOGPROBS)
    include_reasoning: bool = True


class CompletionBody(Generation):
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
