"""What a protocol defines: a `Body` for the fields of a request, and an `Exchange` that answers it.

To add a protocol, write a module with one of each, and list its exchange in `app.EXCHANGES`.
"""

import abc
import difflib
import functools
import json
from collections.abc import Iterable
from typing import Any, ClassVar, Self

import pydantic

from hybridserve import unsupported
from hybridserve.engine.request import Request
from hybridserve.outputs import RequestOutput
from hybridserve.sampling_params import SamplingParams
from hybridserve.server.errors import ApiError
from hybridserve.text.chat import image_parts
from hybridserve.text.input_processor import InputProcessor
from hybridserve.utils.console import log

type Json = dict[str, Any]
type Outputs = dict[int, RequestOutput]
"""The engine's outputs, not yet parsed, by the index of their prompt."""

to_json = json.JSONEncoder(separators=(",", ":"), allow_nan=False).encode
"""Writes ASCII, so that no character of a reply can break a line of a stream or fail to encode."""


class Body(pydantic.BaseModel):
    """The fields of a request. A field that is null has its default."""

    model_config = pydantic.ConfigDict(strict=True, extra="allow")
    route: ClassVar[str]
    passed_on: ClassVar[frozenset[str]] = frozenset()
    """Further accepted fields, which are passed to `SamplingParams` and checked there."""

    model: str | None = None

    @functools.cached_property
    def images(self) -> list[dict[str, Any]]:
        """The parts of its messages that hold an image."""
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
        """Refuses a misspelt or unsupported field. Others pass, since clients send any server's hints."""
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
    constrained: bool
    """Whether it may have a grammar or a thinking budget, which can be slow to build."""

    @abc.abstractmethod
    def __init__(self, body: Any, model: str, template_defaults: dict[str, Any]) -> None: ...

    @abc.abstractmethod
    def requests(self, processor: InputProcessor, params: list[SamplingParams]) -> list[Request]:
        """Makes a request for each prompt. This tokenises, so it runs on a worker thread."""

    @abc.abstractmethod
    def whole(self, outputs: Outputs) -> Json:
        """Returns the reply to a call that does not stream."""

    @abc.abstractmethod
    def chunks(self, outputs: Outputs) -> Iterable[str]:
        """Returns the server-sent events for what is new in these outputs."""

    @abc.abstractmethod
    def closing_chunks(self, error: ApiError | None) -> Iterable[str]:
        """Returns the server-sent events that end the stream."""

    @staticmethod
    @abc.abstractmethod
    def error_body(error: ApiError) -> Json: ...
