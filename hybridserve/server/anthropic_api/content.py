"""Renders a reply's events as Anthropic's content blocks, and reads those that a client sends back."""

import base64
import hashlib
import string
from collections.abc import Iterable, Iterator
from typing import Any, Literal

from hybridserve.server.protocol import Json, parsed_arguments
from hybridserve.text.events import CallArguments, CallEnd, CallStart, ReasoningDelta, ReplyEvent, TextDelta

type Display = Literal["shown", "omitted", "dropped"]
"""Where the reasoning goes: in a thinking block, only in that block's signature, or nowhere."""

_CARRIES_REASONING = base64.b64encode(b"hybridserve:").decode()
_CUT_OFF = "INVALID_JSON"
"""The only key in the input of a cut-off call. An object of the arguments so far could be run by mistake."""
_DELTAS = {
    "text": ("text_delta", "text"),
    "thinking": ("thinking_delta", "thinking"),
    "tool_use": ("input_json_delta", "partial_json"),
}


class Content:
    """One reply's content blocks. `render` makes a stream's events, and `blocks` is what they add up to."""

    def __init__(self, display: Display) -> None:
        self._display = display
        self._closed: list[tuple[Json, str]] = []
        self._open: Json | None = None
        self._pieces: list[str] = []
        self._held = ""
        self.has_calls = False

    def render(self, events: Iterable[ReplyEvent]) -> Iterator[Json]:
        for event in events:
            match event:
                case ReasoningDelta(text):
                    if text and self._display != "dropped":
                        yield from self._continue({"type": "thinking", "thinking": "", "signature": ""})
                        yield from self._add(text, send=self._display == "shown")
                case TextDelta(text):
                    yield from self._continue({"type": "text", "text": ""})
                    yield from self._add(text)
                case CallStart(_, call_id, name):
                    yield from self._start({"type": "tool_use", "id": call_id, "name": name, "input": {}})
                case CallArguments(_, text):
                    # Claude Code runs any call whose pieces are JSON, so a brace waits for the call's end.
                    text = self._held + text
                    ready = text.rstrip("}" + string.whitespace)
                    self._held = text[len(ready) :]
                    yield from self._add(ready)
                case CallEnd():
                    self.has_calls = True
                    yield from self._add(self._held)
                    yield from self._close()
                case _:
                    yield from self._close()

    def blocks(self) -> list[Json]:
        def filled(block: Json, text: str) -> Json:
            if block["type"] == "tool_use":
                return block | {"input": _input(text)}
            if block["type"] == "text":
                return block | {"text": text}
            return block | {
                "thinking": text if self._display == "shown" else "",
                "signature": self._sign(text),
            }

        return [filled(*each) for each in self._closed]

    def _continue(self, block: Json) -> Iterator[Json]:
        if not (self._open and self._open["type"] == block["type"]):
            yield from self._start(block)

    def _start(self, block: Json) -> Iterator[Json]:
        yield from self._close()
        self._open = block
        yield self._event("content_block_start", content_block=block)

    def _add(self, text: str, *, send: bool = True) -> Iterator[Json]:
        assert self._open
        if text:
            self._pieces.append(text)
        if text and send:
            kind, field = _DELTAS[self._open["type"]]
            yield self._event("content_block_delta", delta={"type": kind, field: text})

    def _close(self) -> Iterator[Json]:
        if not (block := self._open):
            return
        if block["type"] == "tool_use" and not self._pieces:
            yield from self._add("{")  # clients take no pieces for a whole call without arguments
        text = "".join(self._pieces)
        if block["type"] == "thinking":
            delta = {"type": "signature_delta", "signature": self._sign(text)}
            yield self._event("content_block_delta", delta=delta)
        yield self._event("content_block_stop")
        self._closed.append((block, text))
        self._open, self._pieces, self._held = None, [], ""

    def _event(self, kind: str, **fields: Json) -> Json:
        return {"type": kind, "index": len(self._closed), **fields}

    def _sign(self, reasoning: str) -> str:
        """Omitted reasoning travels in the signature, since the next prompt needs it to match the cache."""
        if self._display == "omitted":
            return _CARRIES_REASONING + base64.b64encode(reasoning.encode()).decode()
        return base64.b64encode(hashlib.sha256(reasoning.encode()).digest()).decode()


def _input(arguments: str) -> Json:
    return {_CUT_OFF: arguments} if (value := parsed_arguments(arguments)) is None else value


def reasoning_of(block: Json) -> str:
    """Returns the reasoning of a thinking block. A signature is never checked, so any server's will do."""
    signature = block.get("signature")
    if block["thinking"] or not (isinstance(signature, str) and signature.startswith(_CARRIES_REASONING)):
        return str(block["thinking"])
    try:
        return base64.b64decode(signature.removeprefix(_CARRIES_REASONING)).decode()
    except ValueError:
        return ""


def arguments_of(block: Json) -> Any:
    """Returns the arguments of a tool_use block. Those of a cut-off call are the text that it had."""
    match given := block.get("input"):
        case {"INVALID_JSON": str(text)} | {"__unparsedToolInput": {"raw": str(text)}}:
            return text  # the second form is Claude Code's
    return given
