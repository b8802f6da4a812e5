"""Turns a request's outputs into events, and sums events into a parsed reply."""

import dataclasses
import io
from collections import defaultdict
from collections.abc import Iterable
from typing import Any

from hybridserve.engine.request import Request
from hybridserve.outputs import CompletionOutput, FinishReason, RequestOutput, ToolCall
from hybridserve.text.events import CallArguments, CallStart, Finish, ReasoningDelta, ReplyEvent, TextDelta
from hybridserve.text.parsers.parser import ReplyParser
from hybridserve.text.parsers.shape import ReplyShape

_PARSED = "reasoning", "content", "tool_calls", "finish_reason", "num_reasoning_tokens"
_CONTEXT_TOKENS = 8
"""How many tokens before it can change a token's text, as by starting a character that it ends."""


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
            reason = reply.finish_reason
            events += (
                self._finish(reply, reason, parser) if parser else [Finish(reason, reply.stop_reason, 0)]
            )
        return events

    def read(self, output: RequestOutput) -> RequestOutput:
        """Returns the output with a chat's `content`, `reasoning` and `tool_calls` so far filled in."""
        if self._shape is None:
            return output
        replies = []
        for reply in output.outputs:
            parsed = self._parsed[reply.index]
            parsed.add(self.events(reply))
            replies.append(dataclasses.replace(reply, **{name: getattr(parsed, name) for name in _PARSED}))
        return dataclasses.replace(output, outputs=replies)

    def _finish(self, reply: CompletionOutput, reason: FinishReason, parser: ReplyParser) -> list[ReplyEvent]:
        syntax, stop = parser.shape.call_syntax, reply.stop_reason
        # Clients stop at a call's closing marker to get one call, and that cuts nothing off.
        stopped_early = isinstance(stop, str) and not (syntax and stop == syntax.closing)
        events = parser.finish(cut_off=reason != "stop" or stopped_early)
        if reason == "stop" and parser.has_unfinished_call:
            reason = "length"
        return [*events, Finish(reason, stop, self._reasoning_tokens(reply, parser))]

    def _reasoning_tokens(self, reply: CompletionOutput, parser: ReplyParser) -> int:
        """Counts the tokens that come before the reasoning's closing marker."""
        markers, tokens = parser.shape.reasoning_markers, reply.token_ids
        if not (parser.reasoning_end and markers):
            return 0
        length = len(reply.text[: parser.reasoning_end].removesuffix(markers[1]))
        if length == len(reply.text):
            return len(tokens)
        decode, skip = self._tokenizer.backend_tokenizer.decode, self._request.params.skip_special_tokens
        # A bisection that decodes only the half in question, so that it decodes each token about once.
        low, high, characters = 0, len(tokens) if length else 0, 0
        while high - low > 1:
            start, middle = max(low - _CONTEXT_TOKENS, 0), (low + high) // 2
            more = len(decode(tokens[start:middle], skip)) - len(decode(tokens[start:low], skip))
            if characters + more < length:
                low, characters = middle, characters + more
            else:
                high = middle
        return high


class ParsedReply:
    """The sum of a reply's events so far, as the parsed fields of a `CompletionOutput`."""

    def __init__(self) -> None:
        self._reasoning: io.StringIO | None = None
        self._content = io.StringIO()
        self._calls: list[tuple[CallStart, io.StringIO]] = []
        self.finish_reason: FinishReason | None = None
        self.num_reasoning_tokens = 0

    @property
    def reasoning(self) -> str | None:
        return self._reasoning.getvalue() if self._reasoning else None

    @property
    def content(self) -> str:
        return self._content.getvalue()

    @property
    def tool_calls(self) -> list[ToolCall]:
        return [ToolCall(start.id, start.name, arguments.getvalue()) for start, arguments in self._calls]

    def add(self, events: Iterable[ReplyEvent]) -> None:
        for event in events:
            match event:
                case TextDelta(text):
                    self._content.write(text)
                case ReasoningDelta(text):
                    self._reasoning = self._reasoning or io.StringIO()
                    self._reasoning.write(text)
                case CallStart():
                    self._calls.append((event, io.StringIO()))
                case CallArguments(index, text):
                    self._calls[index][1].write(text)
                case Finish():
                    self.finish_reason, self.num_reasoning_tokens = event.reason, event.num_reasoning_tokens
