"""Splits a reply, as it arrives, into reasoning, content and tool calls."""

import io
import string

from hybridserve.text.parsers.cursor import Cursor, Reading, Sink, discard
from hybridserve.text.parsers.formats import ReplyShape
from hybridserve.text.parsers.tool_calls import Call, CallSyntax


class ReplyParser:
    """`reasoning`, `content` and `calls` only ever grow, and do not depend on how the text is split."""

    def __init__(self, shape: ReplyShape) -> None:
        self._shape = shape
        self._reasoning = _Trimmed("\n", "\n") if shape.starts_in_reasoning else None
        self._content = _Trimmed("", "")
        self._calls: list[Call] = []
        self._calls_in_reasoning: set[Call] = set()
        self._length = 0
        self._reasoning_end: int | None = None
        self._cursor = Cursor(self._read_reply)

    def feed(self, text_delta: str) -> None:
        self._length += len(text_delta)
        self._cursor.feed(text_delta)

    def finish(self) -> None:
        """Releases what was held back because it might have become markup."""
        self._cursor.finish()

    @property
    def reasoning(self) -> str | None:
        return None if self._reasoning is None else self._reasoning.text

    @property
    def content(self) -> str:
        return self._content.text

    @property
    def calls(self) -> list[Call]:
        return list(self._calls)

    @property
    def reasoning_end(self) -> int:
        """How many characters of the text belong to the reasoning, with its markers."""
        if self._reasoning is None:
            return 0
        return self._length if self._reasoning_end is None else self._reasoning_end

    def _read_reply(self, cursor: Cursor) -> Reading[None]:
        shape = self._shape
        space: list[str] = []
        if shape.reasoning_markers:
            opening, closing = shape.reasoning_markers
            if not shape.starts_in_reasoning and not shape.has_grammar:
                yield from cursor.space(space.append)
            if shape.starts_in_reasoning or (yield from cursor.take(discard, opening)):
                space.clear()
                yield from self._read_reasoning(cursor, closing)

        syntax = shape.call_syntax
        if shape.constrained and not (syntax and (yield from cursor.peek(syntax.opening))):
            # It is all the content that was asked for, to the letter, whatever it looks like.
            yield from cursor.until(self._content.add)
            return
        self._content = _Trimmed("" if self._reasoning is None else "\n", string.whitespace if syntax else "")
        self._content.add("".join(space))
        yield from self._read_text(cursor, self._content.add, syntax, in_reasoning=False)
        if not self._calls:
            self._content.keep_ending()

    def _read_reasoning(self, cursor: Cursor, closing: str) -> Reading[None]:
        self._reasoning = reasoning = _Trimmed("\n", "\n")
        syntax = None if self._shape.has_grammar else self._shape.call_syntax
        # With a cursor of its own, a call that is left open cannot hide the end of the reasoning.
        inner = Cursor(lambda inner: self._read_text(inner, reasoning.add, syntax, in_reasoning=True))
        yield from cursor.until(inner.feed, closing)
        inner.finish()
        yield from cursor.take(discard, closing)
        self._reasoning_end = cursor.position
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
            # Reasoning may well quote the prompt's example of a call.
            if not calls or (in_reasoning and any(name not in self._shape.functions for name, _ in calls)):
                sink("".join(written))
                continue
            for call in calls:
                self._add_call(call, in_reasoning)

    def _read_calls(self, cursor: Cursor, sink: Sink, syntax: CallSyntax) -> Reading[list[Call]]:
        yield from cursor.take(sink, syntax.opening)
        calls = yield from syntax.read(cursor, sink, self._shape.functions)
        if not calls:
            return []
        yield from cursor.space(sink)
        return calls if (yield from cursor.take(sink, syntax.closing)) else []

    def _add_call(self, call: Call, in_reasoning: bool) -> None:
        rehearsed = call in self._calls_in_reasoning
        if in_reasoning:
            self._calls_in_reasoning.add(call)
        if not rehearsed and (self._shape.parallel_calls or not self._calls):
            self._calls.append(call)


class _Trimmed:
    """Growing text, less some characters at its start and, until other text follows them, at its end."""

    def __init__(self, leading: str, trailing: str) -> None:
        self._leading, self._trailing = leading, trailing
        self._kept = io.StringIO(newline="")
        self._ending: list[str] = []

    @property
    def text(self) -> str:
        return self._kept.getvalue()

    def add(self, text: str) -> None:
        if text := text.lstrip(self._leading):
            self._leading = ""
        if body := text.rstrip(self._trailing):
            self.keep_ending()
            self._kept.write(body)
        self._ending.append(text[len(body) :])

    def keep_ending(self) -> None:
        self._kept.writelines(self._ending)
        self._ending.clear()
