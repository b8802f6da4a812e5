"""Splits a chat's replies into reasoning, content and tool calls, on the caller's thread."""

import bisect
import dataclasses
from typing import Any

from hybridserve.engine.request import Request
from hybridserve.outputs import CompletionOutput, RequestOutput, ToolCall
from hybridserve.text.parsers import ReplyParser, ReplyShape


@dataclasses.dataclass(frozen=True, kw_only=True)
class ChatRequest(Request):
    """A request with what is needed to parse its reply, which the engine never looks at."""

    shape: ReplyShape


class ReplyReader:
    """Takes one request's outputs in order. It may skip some."""

    def __init__(self, request: Request, tokenizer: Any) -> None:
        self._request, self._tokenizer = request, tokenizer
        self._replies: dict[int, _Reply] = {}

    def read(self, output: RequestOutput) -> RequestOutput:
        if not isinstance(self._request, ChatRequest):
            return output
        shape = self._request.shape
        return dataclasses.replace(output, outputs=[self._parsed(shape, own) for own in output.outputs])

    def _parsed(self, shape: ReplyShape, raw: CompletionOutput) -> CompletionOutput:
        if raw.index not in self._replies:
            self._replies[raw.index] = _Reply(ReplyParser(shape))
        reply = self._replies[raw.index]
        parser = reply.parser
        if reply.reasoning_tokens is None:
            parser.feed(raw.text[reply.fed :])
            reply.fed = len(raw.text)
            if raw.finish_reason:
                parser.finish()
                reply.reasoning_tokens = self._reasoning_tokens(shape, raw, parser.reasoning_end)
        if syntax := shape.call_syntax:
            for name, arguments in parser.calls[len(reply.calls) :]:
                call_id = syntax.call_id(self._request.prompt or "", name, len(reply.calls))
                reply.calls.append(ToolCall(call_id, name, arguments))
        return dataclasses.replace(
            raw,
            content=parser.content,
            reasoning=parser.reasoning,
            tool_calls=list(reply.calls),
            num_reasoning_tokens=reply.reasoning_tokens or 0,
        )

    def _reasoning_tokens(self, shape: ReplyShape, raw: CompletionOutput, end: int) -> int:
        """Those that start the reply and come before the closing marker."""
        if not (end and shape.reasoning_markers):
            return 0
        reasoning, tokens = raw.text[:end].removesuffix(shape.reasoning_markers[1]), raw.token_ids
        if len(reasoning) == len(raw.text):
            return len(tokens)
        decode, skip = self._tokenizer.backend_tokenizer.decode, self._request.params.skip_special_tokens
        return bisect.bisect_left(
            range(len(tokens)), len(reasoning), key=lambda n: len(decode(tokens[:n], skip))
        )


@dataclasses.dataclass
class _Reply:
    parser: ReplyParser
    fed: int = 0
    calls: list[ToolCall] = dataclasses.field(default_factory=list)
    reasoning_tokens: int | None = None
    """Set once it has ended."""
