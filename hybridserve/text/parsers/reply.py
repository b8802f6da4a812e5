"""Turns a reply's text, as it arrives, into events: reasoning, content, tool calls and the finish."""

import bisect
import dataclasses
import string
from collections import defaultdict
from collections.abc import Iterable, Mapping
from typing import Any

from hybridserve.engine.request import Request
from hybridserve.outputs import CompletionOutput, RequestOutput, ToolCall
from hybridserve.sampling_params import SamplingParams
from hybridserve.text.events import (
    CallArguments,
    CallEnd,
    CallStart,
    Finish,
    ReasoningDelta,
    ReplyEvent,
    TextDelta,
)
from hybridserve.text.grammars.schema import Schema
from hybridserve.text.parsers.cursor import Cursor, Reading, Sink, discard
from hybridserve.text.parsers.formats import ReplyFormat
from hybridserve.text.parsers.tool_calls import NAME, Call, CallSyntax
from hybridserve.utils import checks


@dataclasses.dataclass(frozen=True)
class ReplyShape:
    """What the reply to one chat request may contain. Its parser and its grammar both follow this."""

    reasoning_markers: tuple[str, str] | None
    """What opens and closes the reasoning. None if this reply cannot reason."""
    after_reasoning: str
    starts_in_reasoning: bool
    call_syntax: CallSyntax | None
    """None if this reply makes no calls."""
    functions: Mapping[str, Schema]
    """The parameters of each function that it may call."""
    must_call: bool
    valid_calls: bool
    """Whether a grammar holds its calls to their schemas: they are forced, or a tool is strict."""
    parallel_calls: bool
    constrained: bool
    """Whether its content has a format to follow."""

    @classmethod
    def of(cls, reply_format: ReplyFormat, prompt: str, tools: Any, params: SamplingParams) -> "ReplyShape":
        functions = _chosen(functions_of(tools), params.tool_choice)
        must_call = params.tool_choice not in ("none", "auto")
        if must_call and reply_format.tool_calls is None:
            raise ValueError("tool_choice can force a call only with a tool_call_parser, and there is none.")
        syntax = reply_format.tool_calls if functions else None
        valid = syntax is not None and (must_call or any(map(is_strict, tools)))

        gap, markers = reply_format.reasoning or ("", None)
        ending = prompt.rstrip()
        if markers and ending.endswith(markers[1]):
            markers = None
        opened = markers is not None and ending.endswith(markers[0])
        parallel = params.parallel_tool_calls
        return cls(markers, gap, opened, syntax, functions, must_call, valid, parallel, params.constrained)

    @property
    def has_grammar(self) -> bool:
        return self.constrained or self.valid_calls


def functions_of(tools: Any) -> dict[str, Schema]:
    """Checks a request's tools, and returns the schema of each function's parameters by its name."""
    if not isinstance(tools, list | tuple | None):
        raise ValueError("tools must be a list of tool definitions.")
    functions: dict[str, Schema] = {}
    for index, tool in enumerate(tools or ()):
        name = _function_name(tool)
        if name is None:
            raise ValueError(f'Tool {index} must be {{"type": "function", "function": {{"name": ...}}}}.')
        if not NAME.fullmatch(name):
            raise ValueError(f"The name of tool {index} must be one line of text without < or >.")
        if name in functions:
            raise ValueError(f"Two tools are named {name!r}.")
        parameters = tool["function"].get("parameters")
        if not isinstance(parameters, Mapping | None) or (parameters or {}).get("type", "object") != "object":
            raise ValueError(f"The parameters of tool {name!r} must be the JSON schema of an object.")
        functions[name] = parameters or {}
    return functions


def is_strict(tool: Any) -> bool:
    match tool:
        case {"function": {"strict": True}}:
            return True
    return False


def _chosen(functions: dict[str, Schema], tool_choice: Any) -> dict[str, Schema]:
    """Returns the functions that `tool_choice` allows."""
    if tool_choice == "none":
        return {}
    if tool_choice == "auto":
        return functions
    name = _function_name(tool_choice)
    if name is None and tool_choice != "required":
        raise ValueError(
            'tool_choice must be none, auto, required or {"type": "function", "function": {"name": ...}}.'
        )
    if not functions:
        raise ValueError("tool_choice asks for a call, but there are no tools.")
    if name is None:
        return functions
    checks.known_names("tool", [name], functions)
    return {name: functions[name]}


def _function_name(value: Any) -> str | None:
    match value:
        case {"function": {"name": str(name)}} if value.get("type", "function") == "function":
            return name
    return None


@dataclasses.dataclass(frozen=True, kw_only=True)
class ChatRequest(Request):
    """A request with what is needed to parse its reply, which the engine never looks at."""

    shape: ReplyShape


class ReplyReader:
    """Turns one request's outputs into events, or with `read`, into parsed outputs. Use one or the other.

    The engine's outputs are cumulative, so a slow reader may skip some.
    """

    def __init__(self, request: Request, tokenizer: Any) -> None:
        self._request, self._tokenizer = request, tokenizer
        self._shape = shape = request.shape if isinstance(request, ChatRequest) else None
        samples = range(request.params.n)
        self._parsers = [ReplyParser(shape, request.prompt or "") for _ in samples] if shape else []
        self._characters_read = [0 for _ in samples]
        self._finished: set[int] = set()
        self._parsed: dict[int, ParsedReply] = defaultdict(ParsedReply)

    def events(self, reply: CompletionOutput) -> list[ReplyEvent]:
        """Returns the events of one sample since it was last read."""
        index = reply.index
        if index in self._finished:
            return []
        text = reply.text[self._characters_read[index] :]
        self._characters_read[index] = len(reply.text)
        parser = self._parsers[index] if self._shape else None
        events: list[ReplyEvent] = parser.feed(text) if parser else [TextDelta(text)] if text else []
        if reply.finish_reason:
            self._finished.add(index)
            events += parser.finish() if parser else ()
            reasoning_tokens = self._reasoning_tokens(reply, parser.reasoning_end) if parser else 0
            events.append(Finish(reply.finish_reason, reply.stop_reason, reasoning_tokens))
        return events

    def read(self, output: RequestOutput) -> RequestOutput:
        """Returns the output with a chat's `content`, `reasoning` and `tool_calls` so far filled in."""
        if self._shape is None:
            return output
        replies = []
        for reply in output.outputs:
            parsed = self._parsed[reply.index]
            parsed.add(self.events(reply))
            replies.append(copied := dataclasses.replace(reply, **vars(parsed)))
            copied.tool_calls = list(parsed.tool_calls)  # or later calls would appear in this output
        return dataclasses.replace(output, outputs=replies)

    def _reasoning_tokens(self, reply: CompletionOutput, reasoning_end: int) -> int:
        """Counts the tokens that come before the reasoning's closing marker."""
        markers, tokens = self._shape and self._shape.reasoning_markers, reply.token_ids
        if not (reasoning_end and markers):
            return 0
        reasoning = reply.text[:reasoning_end].removesuffix(markers[1])
        if len(reasoning) == len(reply.text):
            return len(tokens)
        decode, skip = self._tokenizer.backend_tokenizer.decode, self._request.params.skip_special_tokens
        counts = range(len(tokens))
        return bisect.bisect_left(counts, len(reasoning), key=lambda count: len(decode(tokens[:count], skip)))


class ParsedReply:
    """The sum of a reply's events so far, as the parsed fields of a `CompletionOutput`."""

    def __init__(self) -> None:
        self.reasoning: str | None = None
        self.content = ""
        self.tool_calls: list[ToolCall] = []
        self.num_reasoning_tokens = 0

    def add(self, events: Iterable[ReplyEvent]) -> None:
        for event in events:
            match event:
                case TextDelta(text):
                    self.content += text
                case ReasoningDelta(text):
                    self.reasoning = (self.reasoning or "") + text
                case CallStart(_, call_id, name):
                    self.tool_calls.append(ToolCall(call_id, name, ""))
                case CallArguments(index, text):
                    call = self.tool_calls[index]
                    self.tool_calls[index] = ToolCall(call.id, call.name, call.arguments + text)
                case Finish():
                    self.num_reasoning_tokens = event.num_reasoning_tokens


class ReplyParser:
    """Parses one chat reply. The sum of its events does not depend on how the text is split."""

    def __init__(self, shape: ReplyShape, prompt: str) -> None:
        """Takes the prompt because some syntaxes continue its numbering in their calls' ids."""
        self._shape, self._prompt = shape, prompt
        self._events: list[ReplyEvent] = []
        self._num_calls = 0
        self._calls_in_reasoning: set[Call] = set()
        self.reasoning_end = 0
        """How many characters belong to the reasoning, with its markers. It is 0 until that has ended."""
        self._cursor = Cursor(self._read_reply)

    def feed(self, text: str) -> list[ReplyEvent]:
        self._cursor.feed(text)
        return self._take_events()

    def finish(self) -> list[ReplyEvent]:
        """Releases what was held back because it might have become markup."""
        self._cursor.finish()
        return self._take_events()

    def _take_events(self) -> list[ReplyEvent]:
        events, self._events = self._events, []
        return events

    def _emit_text(self, text: str) -> None:
        self._events.append(TextDelta(text))

    def _emit_reasoning(self, text: str) -> None:
        self._events.append(ReasoningDelta(text))

    def _read_reply(self, cursor: Cursor) -> Reading[None]:
        """Parses the whole reply. `cursor.py` explains `Reading`, `Sink` and the use of `yield from`."""
        shape = self._shape
        space: list[str] = []
        reasoned = False
        if shape.reasoning_markers:
            opening, closing = shape.reasoning_markers
            if not shape.starts_in_reasoning and not shape.has_grammar:
                yield from cursor.space(space.append)
            if shape.starts_in_reasoning or (yield from cursor.take(discard, opening)):
                space.clear()
                reasoned = True
                yield from self._read_reasoning(cursor, closing)

        syntax = shape.call_syntax
        if shape.constrained and not (syntax and (yield from cursor.peek(syntax.opening))):
            # A grammar wrote the rest, so all of it is content, whatever it looks like.
            yield from cursor.until(self._emit_text)
            return
        content = _Trimmer(self._emit_text, "\n" if reasoned else "", string.whitespace if syntax else "")
        content.add("".join(space))
        yield from self._read_text(cursor, content.add, syntax, in_reasoning=False)
        if not self._num_calls:
            content.flush()

    def _read_reasoning(self, cursor: Cursor, closing: str) -> Reading[None]:
        self._emit_reasoning("")
        reasoning = _Trimmer(self._emit_reasoning, "\n", "\n")
        syntax = None if self._shape.has_grammar else self._shape.call_syntax
        # With a cursor of its own, a call that is left open cannot hide the end of the reasoning.
        inner = Cursor(lambda inner: self._read_text(inner, reasoning.add, syntax, in_reasoning=True))
        yield from cursor.until(inner.feed, closing)
        inner.finish()
        yield from cursor.take(discard, closing)
        self.reasoning_end = cursor.position
        for character in self._shape.after_reasoning:
            yield from cursor.take(discard, character)

    def _read_text(
        self, cursor: Cursor, sink: Sink, syntax: CallSyntax | None, *, in_reasoning: bool
    ) -> Reading[None]:
        if syntax is None:
            yield from cursor.until(sink)
            return
        while (yield from cursor.until(sink, syntax.opening)):
            written: list[str] = []
            calls = yield from self._read_calls(cursor, written.append, syntax)
            # Reasoning may quote the prompt's example of a call, so there an unknown function stays text.
            if not calls or (in_reasoning and any(name not in self._shape.functions for name, _ in calls)):
                sink("".join(written))
                continue
            for call in calls:
                self._emit_call(call, syntax, in_reasoning)

    def _read_calls(self, cursor: Cursor, sink: Sink, syntax: CallSyntax) -> Reading[list[Call]]:
        """Parses the tool calls at an opening marker. The list is empty if they are malformed or cut off."""
        yield from cursor.take(sink, syntax.opening)
        calls = yield from syntax.read(cursor, sink, self._shape.functions)
        if not calls:
            return []
        yield from cursor.space(sink)
        return calls if (yield from cursor.take(sink, syntax.closing)) else []

    def _emit_call(self, call: Call, syntax: CallSyntax, in_reasoning: bool) -> None:
        """Emits a call's events, unless the reasoning has already made the same call."""
        repeated = call in self._calls_in_reasoning
        if in_reasoning:
            self._calls_in_reasoning.add(call)
        if not repeated and (self._shape.parallel_calls or not self._num_calls):
            index, (name, arguments) = self._num_calls, call
            start = CallStart(index, syntax.call_id(self._prompt, name, index), name)
            self._events += start, CallArguments(index, arguments), CallEnd(index)
            self._num_calls += 1


class _Trimmer:
    """Strips streamed text: drops `leading` characters, and holds `trailing` ones until more follows."""

    def __init__(self, sink: Sink, leading: str, trailing: str) -> None:
        self._sink, self._leading, self._trailing = sink, leading, trailing
        self._held: list[str] = []

    def add(self, text: str) -> None:
        if text := text.lstrip(self._leading):
            self._leading = ""
        if body := text.rstrip(self._trailing):
            self._held.append(body)
            self.flush()
        self._held.append(text[len(body) :])

    def flush(self) -> None:
        if text := "".join(self._held):
            self._sink(text)
        self._held.clear()
