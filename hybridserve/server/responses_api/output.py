"""Renders a reply's events as a response's output items, and as the stream events that build them."""

import abc
import itertools
import json
import re
from collections.abc import Iterable, Iterator
from typing import Any, ClassVar

from hybridserve.server.protocol import Json, parsed_arguments
from hybridserve.server.responses_api.history import packed
from hybridserve.server.responses_api.store import item_id
from hybridserve.server.responses_api.tools import Tool, Toolset
from hybridserve.text.events import (
    CallArguments,
    CallEnd,
    CallStart,
    Finish,
    ReasoningDelta,
    ReplyEvent,
    TextDelta,
)

_INPUT_OPENING = re.compile(r'\s*\{\s*"input"\s*:\s*"')
_MAX_OPENING_LENGTH = 64
_WHOLE_CHARACTERS = re.compile(r'(?:[^"\\]+|\\u(?i:d[89ab])..\\u....|\\u(?!(?i:d[89ab]))....|\\[^u])*+')
"""As much of a JSON string as can be decoded, without half of an escape or of a surrogate pair."""


class OutputWriter:
    """Builds a response's `output`. Its events have no sequence numbers yet."""

    def __init__(self, response_id: str, tools: Toolset, *, packs_reasoning: bool) -> None:
        self._response_id, self._tools, self._packs_reasoning = response_id, tools, packs_reasoning
        self._items: list[_Item] = []
        self._open: _Item | None = None
        self.finish: Finish | None = None

    def output(self, *, with_logprobs: bool = False) -> list[Json]:
        """Returns the items so far."""
        return [item.rendered(with_logprobs) for item in self._items]

    @property
    def in_text(self) -> bool:
        return isinstance(self._open, _Message)

    def write(self, events: Iterable[ReplyEvent], logprobs: Iterable[Json] = ()) -> Iterator[Json]:
        """Yields the stream's events. `logprobs` are those of the text in `events`."""
        logprobs = iter(logprobs)
        for kind, run in itertools.groupby(events, type):
            if kind in (ReasoningDelta, TextDelta, CallArguments):  # a slow reader gets fewer, larger deltas
                text = "".join(event.text for event in run)  # type: ignore[union-attr]
                yield from self._extend(kind, text, list(logprobs) if kind is TextDelta else [])
            else:
                for event in run:
                    yield from self._mark(event)

    def cut_off(self) -> None:
        """Marks the open item as incomplete, when the reply has failed."""
        if self._open:
            self._open.status, self._open = "incomplete", None

    def _extend(self, kind: type, text: str, logprobs: list[Json]) -> Iterator[Json]:
        if not text:
            return
        if kind is ReasoningDelta and not isinstance(self._open, _Reasoning):
            yield from self._start(_Reasoning(self._packs_reasoning))
        elif kind is TextDelta and not self.in_text:
            yield from self._start(_Message())
        assert self._open
        yield from self._open.extend(text, logprobs)

    def _mark(self, event: ReplyEvent) -> Iterator[Json]:
        match event:
            case CallStart(_, call_id, name):
                tool = self._tools.called(name)
                yield from self._start(_CALLS[tool.kind](call_id, tool))
            case CallEnd():
                yield from self._close("completed")
            case Finish(reason):
                self.finish = event
                if not self._items:  # agents take a response with no items as a reason to ask again
                    yield from self._start(_Message())
                yield from self._end_item("completed" if reason == "stop" else "incomplete")

    def _start(self, item: "_Item") -> Iterator[Json]:
        yield from self._end_item("completed")
        item.index = len(self._items)
        item.id = item_id(item.id_prefix, self._response_id, item.index)
        self._items.append(item)
        self._open = item
        yield from item.opening()

    def _end_item(self, status: str) -> Iterator[Json]:
        if isinstance(self._open, _Call):
            # It was cut off. It gets no "done" event, since Codex runs a call on that, whatever its status.
            self.cut_off()
        yield from self._close(status)

    def _close(self, status: str) -> Iterator[Json]:
        if item := self._open:
            item.status, self._open = status, None
            yield from item.closing()
            yield {"type": "response.output_item.done", "output_index": item.index, "item": item.rendered()}


class _Item(abc.ABC):
    """An output item, whose text grows."""

    type: ClassVar[str]
    id_prefix: ClassVar[str]
    id: str
    index: int

    def __init__(self) -> None:
        self.status = "in_progress"
        self._pieces: list[str] = []

    @property
    def text(self) -> str:
        return "".join(self._pieces)

    def rendered(self, with_logprobs: bool = False) -> Json:
        return {"type": self.type, "id": self.id, "status": self.status, **self._fields(with_logprobs)}

    def opening(self) -> Iterator[Json]:
        yield {"type": "response.output_item.added", "output_index": self.index, "item": self._empty()}

    @abc.abstractmethod
    def extend(self, text: str, logprobs: list[Json]) -> Iterator[Json]: ...

    @abc.abstractmethod
    def closing(self) -> Iterator[Json]: ...

    @abc.abstractmethod
    def _fields(self, with_logprobs: bool) -> Json: ...

    def _empty(self) -> Json:
        return self.rendered()

    def _event(self, name: str, **fields: Any) -> Json:
        return {"type": f"response.{name}", "item_id": self.id, "output_index": self.index, **fields}


class _TextItem(_Item):
    """An item whose content is one part."""

    part_type: ClassVar[str]

    def opening(self) -> Iterator[Json]:
        yield from super().opening()
        yield self._event("content_part.added", content_index=0, part=self._part())

    def extend(self, text: str, logprobs: list[Json]) -> Iterator[Json]:
        self._pieces.append(text)
        yield self._text_event("delta", logprobs, delta=text)

    def closing(self) -> Iterator[Json]:
        yield self._text_event("done", [], text=self.text)
        yield self._event("content_part.done", content_index=0, part=self._part())

    def _text_event(self, name: str, logprobs: list[Json], **fields: Any) -> Json:
        return self._event(f"{self.part_type}.{name}", content_index=0, **fields)

    def _part(self) -> Json:
        return {"type": self.part_type, "text": self.text}

    def _empty(self) -> Json:
        return self.rendered() | {"content": []}


class _Reasoning(_TextItem):
    type, id_prefix, part_type = "reasoning", "rs", "reasoning_text"

    def __init__(self, packs: bool) -> None:
        super().__init__()
        self._packs = packs

    def _fields(self, with_logprobs: bool) -> Json:
        encoded = packed(self.text) if self._packs and self.status != "in_progress" else None
        return {"summary": [], "content": [self._part()], "encrypted_content": encoded}


class _Message(_TextItem):
    type, id_prefix, part_type = "message", "msg", "output_text"

    def __init__(self) -> None:
        super().__init__()
        self._logprobs: list[Json] = []

    def extend(self, text: str, logprobs: list[Json]) -> Iterator[Json]:
        self._logprobs += logprobs
        return super().extend(text, logprobs)

    def _text_event(self, name: str, logprobs: list[Json], **fields: Any) -> Json:
        return super()._text_event(name, logprobs, **fields) | {"logprobs": list(map(_brief, logprobs))}

    def _part(self) -> Json:
        return super()._part() | {"annotations": [], "logprobs": []}

    def _fields(self, with_logprobs: bool) -> Json:
        part = self._part() | ({"logprobs": self._logprobs} if with_logprobs else {})
        return {"role": "assistant", "content": [part]}


class _Call(_Item):
    field: ClassVar[str]
    event_name: ClassVar[str]

    def __init__(self, call_id: str, tool: Tool) -> None:
        super().__init__()
        self._call_id, self._tool = call_id, tool

    def extend(self, text: str, logprobs: list[Json]) -> Iterator[Json]:
        if text:
            self._pieces.append(text)
            yield self._event(f"{self.event_name}.delta", delta=text)

    def closing(self) -> Iterator[Json]:
        yield self._event(f"{self.event_name}.done", **{self.field: self.text})

    def _fields(self, with_logprobs: bool) -> Json:
        namespace = {"namespace": self._tool.namespace} if self._tool.namespace else {}
        return {"call_id": self._call_id, "name": self._tool.name, **namespace, self.field: self.text}


class _FunctionCall(_Call):
    type, id_prefix, field, event_name = "function_call", "fc", "arguments", "function_call_arguments"


class _CustomCall(_Call):
    """A custom tool's call. Its input is decoded from the arguments `{"input": "..."}` as they arrive."""

    type, id_prefix, field, event_name = "custom_tool_call", "ctc", "input", "custom_tool_call_input"

    def __init__(self, call_id: str, tool: Tool) -> None:
        super().__init__(call_id, tool)
        self._arguments: list[str] = []
        self._unread, self._in_input, self._decoding = "", False, True

    def extend(self, text: str, logprobs: list[Json]) -> Iterator[Json]:
        self._arguments.append(text)
        return super().extend(self._decoded(text) if self._decoding else "", logprobs)

    def closing(self) -> Iterator[Json]:
        whole, sent = _input_of("".join(self._arguments)), self.text
        if whole.startswith(sent):
            yield from super().extend(whole.removeprefix(sent), [])
        self._pieces = [whole]
        yield from super().closing()

    def _decoded(self, text: str) -> str:
        self._unread += text
        if not self._in_input and (opening := _INPUT_OPENING.match(self._unread)):
            self._unread, self._in_input = self._unread[opening.end() :], True
        ready = _WHOLE_CHARACTERS.match(self._unread) if self._in_input else None
        try:
            decoded = json.loads(f'"{ready[0]}"', strict=False) if ready else ""
        except ValueError:  # a bad escape, in a call that is beyond repair
            decoded, self._decoding = "", False
        self._unread = self._unread[ready.end() if ready else 0 :]
        if len(self._unread) > _MAX_OPENING_LENGTH:  # the input has ended, or is not the first parameter
            self._decoding = False
        return decoded


class _ToolSearchCall(_Call):
    """A search that the client runs among its deferred tools. It has no events of its own."""

    type, id_prefix = "tool_search_call", "tsc"

    def extend(self, text: str, logprobs: list[Json]) -> Iterator[Json]:
        self._pieces.append(text)
        return iter(())

    def closing(self) -> Iterator[Json]:
        return iter(())

    def _fields(self, with_logprobs: bool) -> Json:
        arguments = parsed_arguments(self.text) if self.status == "completed" else None
        shown = self.text if arguments is None else arguments
        return {"call_id": self._call_id, "execution": "client", "arguments": shown}


_CALLS = {"function": _FunctionCall, "custom": _CustomCall, "tool_search": _ToolSearchCall}


def _brief(entry: Json) -> Json:
    """Returns a token's logprobs as an event has them, with no bytes."""
    top = {"top_logprobs": list(map(_brief, entry["top_logprobs"]))} if "top_logprobs" in entry else {}
    return {"token": entry["token"], "logprob": entry["logprob"], **top}


def _input_of(arguments: str) -> str:
    """Returns a custom tool's input. If the model wrote anything but one string, the tool gets it all."""
    values = parsed_arguments(arguments) or {}
    match [values["input"]] if "input" in values else list(values.values()):
        case [str(text)]:
            return text
    return arguments
