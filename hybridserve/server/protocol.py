"""What a protocol defines: a `Body` for the fields of a request, and an `Exchange` that answers it.

To add a protocol, write a module with one of each, and list its exchange in `generation.EXCHANGES`.
"""

import abc
import dataclasses
import difflib
import json
import math
import re
import uuid
from collections.abc import Iterable, Sequence
from typing import Any, ClassVar, Literal, NamedTuple, Self

import pydantic
import pydantic_core

from hybridserve import unsupported
from hybridserve.engine.request import Request
from hybridserve.outputs import RequestOutput
from hybridserve.sampling_params import SamplingParams
from hybridserve.server.billing_header import without_billing_header
from hybridserve.server.errors import ApiError
from hybridserve.server.integers import with_integers
from hybridserve.text.events import ReplyEvent
from hybridserve.text.grammars.builder import may_constrain
from hybridserve.text.input_processor import InputProcessor
from hybridserve.utils.console import log

type Json = dict[str, Any]
type Outputs = dict[int, RequestOutput]
"""The engine's outputs, not yet parsed, by the index of their prompt."""
type Effort = Literal["none", "minimal", "low", "medium", "high", "xhigh", "max"]

to_json = json.JSONEncoder(separators=(",", ":"), allow_nan=False).encode
"""Writes ASCII, so that no character of a reply can break a line of a stream or fail to encode."""
_PYDANTIC_WORDS = re.compile(r"^(Input|List|String) | or instance of \w+| after validation")
_LOGPROB_FLOOR = -9999.0
"""OpenAI's logprob for an impossible token."""
_INPUT_FIELDS = {"messages", "input", "system", "chat_template_kwargs", "context_management"}
_MAX_WARNINGS = 1000
_warned: set[str] = set()


def max_entries(limit: int) -> pydantic.BeforeValidator:
    """Limits an object's size. `max_length` would first make an error for each bad value, holding the GIL."""

    def check(value: Any) -> Any:
        if isinstance(value, dict) and len(value) > limit:
            raise pydantic_core.PydanticCustomError("too_long", f"must have at most {limit:,} entries")
        return value

    return pydantic.BeforeValidator(check)


class Strict(pydantic.BaseModel):
    """An object in a request. Its values are never converted to their fields' types."""

    model_config = pydantic.ConfigDict(strict=True)


class Body(Strict):
    """The fields of a request. A field that is null has its default, and 20.0 is an integer."""

    model_config = pydantic.ConfigDict(extra="allow")
    route: ClassVar[str]
    passed_on: ClassVar[frozenset[str]] = frozenset()
    """Further accepted fields, which are passed to `SamplingParams` and checked there."""

    model: str | None = None

    @classmethod
    def parse(cls, values: dict[str, Any]) -> Self:
        # A null max_tokens is no limit, which is not a completion's default.
        given = {name: value for name, value in values.items() if value is not None or name == "max_tokens"}
        known = cls.model_fields.keys() | cls.passed_on
        for name in given.keys() - known - unsupported.HARMLESS:
            cls._refuse_or_ignore(name, given[name], known)
        fields = with_integers({name: value for name, value in given.items() if name in known}, cls)
        fields |= {
            name: with_integers(fields[name], int, list[int]) for name in cls.passed_on & fields.keys()
        }
        try:
            return cls.model_validate(fields)
        except pydantic.ValidationError as error:
            first = error.errors(include_input=False)[0]
            name = ".".join(map(str, first["loc"]))
            problem = "is required" if first["type"] == "missing" else _PYDANTIC_WORDS.sub("", first["msg"])
            raise ApiError(400, f"{name} {problem}.", param=name) from None

    @classmethod
    def _refuse_or_ignore(cls, name: str, value: Any, known: set[str]) -> None:
        """Refuses a misspelt or unsupported field. Others pass, since clients send any server's hints."""
        if name in unsupported.NAMES:
            if message := unsupported.refusal(name, value):
                raise ApiError(400, message, param=name, code="unsupported_parameter")
        elif close := difflib.get_close_matches(name, known, n=1, cutoff=0.85):
            message = f"There is no field {name!r}; did you mean {close[0]!r}?"
            raise ApiError(400, message, param=name, code="unknown_parameter")
        else:
            warn_once(f"Requests have a field {name[:80]!r}, which is unknown here and ignored.")


def warn_once(message: str) -> None:
    """Logs something that requests have. Only so many are logged, since one body can name any number."""
    if message not in _warned and len(_warned) < _MAX_WARNINGS:
        _warned.add(message)
        log.warning(message)


def thinking_variables(thinks: bool | None, effort: Effort | None) -> Json:
    """Returns the template's variables for what a request says about reasoning. None leaves the default."""
    asked = {"enable_thinking": thinks, "reasoning_effort": effort}
    return {name: value for name, value in asked.items() if value is not None}


@dataclasses.dataclass(frozen=True)
class Caller:
    """What the server knows of a call, apart from its body."""

    model: str
    """The served name that it asked for."""
    template_defaults: Json = dataclasses.field(default_factory=dict)
    key: bytes = b""
    """The digest of its API key. It is empty if the server has no keys."""


class ShownImage(NamedTuple):
    """A part of a message that holds an image."""

    part: Json
    required: bool
    """Whether it is an error if it cannot be shown. Otherwise it is replaced by words."""


class Exchange(abc.ABC):
    """One call of a route that generates. It makes the engine's requests, and renders their replies' events.

    It raises ValueError or `ApiError` for a bad call. The app sees to limits, keys, images and sending.
    """

    body_type: ClassVar[type[Body]]
    body: Body
    params: SamplingParams
    num_prompts: int
    streams: bool
    cache_salt: str | None
    model: str
    """The served name that it asked for, which may be an adapter's. The app sets it."""
    messages: Sequence[Any] = ()
    """Its chat, in OpenAI's form."""
    images: Sequence[ShownImage] = ()
    """The app finds them in `messages`, and fetches them in place."""
    template_kwargs: Json
    constrained: bool
    """Whether it may have a grammar or a thinking budget, which can be slow to build."""

    @abc.abstractmethod
    def __init__(self, body: Any, caller: Caller) -> None: ...

    @abc.abstractmethod
    def requests(self, processor: InputProcessor, params: list[SamplingParams]) -> list[Request]:
        """Makes a request for each prompt. This tokenises, so it runs on a worker thread."""

    def drop_input(self) -> None:
        """Frees the messages and their images after `requests`, since a reply can wait and run for long."""
        self.messages, self.images, self.template_kwargs = (), (), {}
        for name in _INPUT_FIELDS & type(self.body).model_fields.keys():
            setattr(self.body, name, None)

    @abc.abstractmethod
    def whole(self, outputs: Outputs) -> Json:
        """Returns the reply to a call that does not stream."""

    def opening_chunks(self) -> Iterable[str]:
        """Returns the server-sent events that start the stream. `requests` may not have run yet."""
        return ()

    def keep_alive(self) -> str:
        """Returns what a silent stream sends, so that its client and any proxy go on waiting."""
        return ": keep-alive\n\n"

    def streams_refusal(self, error: ApiError) -> bool:
        """Whether a stream that is refused so still gets status 200, and the error as its closing chunks."""
        return False

    @abc.abstractmethod
    def chunks(self, outputs: Outputs) -> Iterable[str]:
        """Returns the server-sent events for what is new in these outputs."""

    @abc.abstractmethod
    def closing_chunks(self, error: ApiError | None) -> Iterable[str]:
        """Returns the server-sent events that end the stream."""

    @staticmethod
    @abc.abstractmethod
    def error_body(error: ApiError) -> Json: ...


class ConversationExchange(Exchange):
    """A call for one reply to one chat. Its protocol translates the body, and renders the reply's events."""

    num_prompts = 1
    priority: int
    output: RequestOutput
    """The newest output that `events` has read."""

    def __init__(
        self,
        messages: list[Any],
        tools: list[Any] | None,
        params: SamplingParams,
        template_kwargs: Json,
        callable_tools: list[Any] | None = None,
    ) -> None:
        """The template lists `tools`. Give `callable_tools` too if the messages add or remove some."""
        self.messages, self.params = without_billing_header(messages), params
        self.template_kwargs = template_kwargs
        self.tools, self.callable_tools = tools, tools if callable_tools is None else callable_tools
        self.constrained = may_constrain(params, self.callable_tools)

    def requests(self, processor: InputProcessor, params: list[SamplingParams]) -> list[Request]:
        given = self.messages, params[0], self.tools, self.template_kwargs, self.cache_salt
        request = processor.from_chat(
            uuid.uuid4().hex, *given, clamp=True, callable_tools=self.callable_tools
        )
        self._reader, self.longest = processor.reader(request), processor.limits.longest
        return [prioritised(processor, request, self.priority)]

    def count_tokens(self, processor: InputProcessor) -> int:
        """Counts the prompt's tokens, on a worker thread."""
        return len(processor.chat_tokens(self.messages, self.tools, self.template_kwargs))

    def events(self, outputs: Outputs) -> list[ReplyEvent]:
        """Returns the reply's events since the last call."""
        self.output = outputs[0]
        return self._reader.events(self.output.outputs[0])

    @property
    def filled_context(self) -> bool:
        """Whether the reply ran out of context before it reached its `max_tokens`."""
        written = len(self.output.outputs[0].token_ids)
        return (
            len(self.output.prompt_token_ids) + written >= self.longest and written != self.params.max_tokens
        )


def prioritised(processor: InputProcessor, request: Request, priority: int) -> Request:
    try:
        return processor.with_priority(request, priority)
    except ValueError as error:
        raise ApiError(400, str(error), param="priority") from None


def parsed_arguments(text: str) -> Json | None:
    """Returns a call's arguments as an object that can be sent, or None."""
    try:
        to_json(arguments := json.loads(text))  # Python cannot write all that it reads, such as 1e999
    except (ValueError, RecursionError):
        return None
    return arguments


def named_event(data: Json) -> str:
    """Returns a server-sent event that is named after its data's type."""
    return f"event: {data['type']}\ndata: {to_json(data)}\n\n"


def finite(logprob: float) -> float:
    """Returns a logprob that JSON can hold, since it has no infinity."""
    return max(logprob, _LOGPROB_FLOOR) if math.isfinite(logprob) else _LOGPROB_FLOOR
