"""Splits a reply's text, as it arrives, into reasoning, content and tool calls."""

import bisect
import functools
import itertools
import string
from collections.abc import Callable, Iterator

from hybridserve.text.events import CallArguments, CallEnd, CallStart, ReasoningDelta, ReplyEvent, TextDelta
from hybridserve.text.parsers.call import Call
from hybridserve.text.parsers.cursor import Cursor, Reading, Sink, discard
from hybridserve.text.parsers.shape import ReplyShape
from hybridserve.text.parsers.tool_calls import CallSyntax

_MAX_REREADS = 8
"""How many times over a reply may be read again after false starts of calls. It keeps the time linear."""


class ReplyParser:
    """Parses one chat reply. The sum of its events does not depend on how the text is split."""

    def __init__(
        self, shape: ReplyShape, prompt: str, on_content: Callable[[range], object] | None = None
    ) -> None:
        """Takes the prompt because some syntaxes continue its numbering in their calls' ids.

        `on_content` is told where in the reply each piece of content stands, before its event is ready.
        """
        self.shape, self._on_content = shape, on_content
        self.reasoning_end = 0
        """How many characters belong to the reasoning, with its markers. It is 0 until that has ended."""
        self._events: list[ReplyEvent] = []
        self._calls = _CallEvents(shape, prompt, self._events)
        self._reread = 0
        self._cursor = Cursor(self._read_reply)
        if shape.prefill:
            self._cursor.feed(shape.prefill)
            self._calls.forget_ended()

    @property
    def has_unfinished_call(self) -> bool:
        return self._calls.any_unfinished

    @property
    def position(self) -> int:
        """How many characters of the reply it has passed. The rest may be the start of a tag."""
        return self._cursor.position - len(self.shape.prefill)

    def feed(self, text: str) -> list[ReplyEvent]:
        self._cursor.feed(text)
        self._calls.release()
        return self._take_events()

    def finish(self, *, cut_off: bool = False) -> list[ReplyEvent]:
        """Releases what was held back. Unless the reply was `cut_off`, a call may lack its closing tags."""
        self._cursor.finish(cut_off=cut_off)
        return self._take_events()

    def _take_events(self) -> list[ReplyEvent]:
        events = list(_merged(self._events))
        self._events.clear()
        return events

    def _read_reply(self, cursor: Cursor) -> Reading[None]:
        """Parses the whole reply. `cursor.py` explains `Reading`, `Sink` and the use of `yield from`."""
        shape, syntax = self.shape, self.shape.call_syntax
        reasons = shape.starts_in_reasoning
        if shape.reasoning_markers:
            opening, closing = shape.reasoning_markers
            if reasons := reasons or bool((yield from cursor.attempt(self._open_reasoning(cursor, opening)))):
                yield from self._read_reasoning(cursor, closing)

        content = self._prose(TextDelta, "\n" if reasons else "", string.whitespace if syntax else "")
        if shape.constrained and not (
            syntax and (yield from cursor.look(self._call_is_next(cursor, syntax)))
        ):
            # A grammar wrote the rest, so all of it is content, whatever it looks like.
            yield from cursor.until(self._prose(TextDelta, "", "").add)
            return
        yield from self._read_text(cursor, content, syntax, ())
        if not self._calls.count:
            content.flush()

    def _open_reasoning(self, cursor: Cursor, opening: str) -> Reading[str | None]:
        if not self.shape.has_grammar:
            yield from cursor.space()
        return (yield from cursor.take(opening))

    def _call_is_next(self, cursor: Cursor, syntax: CallSyntax) -> Reading[bool]:
        """Whether a reply that is either calls or content in a format is calls."""
        prefill = "" if self.shape.starts_in_reasoning or cursor.position else self.shape.prefill
        if syntax.opening in prefill:
            return True
        if not syntax.opening.startswith(prefill):
            yield from cursor.characters(len(prefill))
        return bool((yield from cursor.peek(syntax.opening, self.shape.before_call + syntax.opening)))

    def _read_reasoning(self, cursor: Cursor, closing: str) -> Reading[None]:
        self._events.append(ReasoningDelta(""))
        syntax = None if self.shape.has_grammar else self.shape.call_syntax
        yield from self._read_text(cursor, self._prose(ReasoningDelta, "\n", "\n"), syntax, (closing,))
        yield from cursor.take(closing)
        self.reasoning_end = cursor.position - len(self.shape.prefill)
        self._calls.end_reasoning()
        for character in self.shape.after_reasoning:
            yield from cursor.take(character)

    def _prose(self, kind: type[TextDelta | ReasoningDelta], leading: str, trailing: str) -> "_Prose":
        def emit(text: str) -> None:
            self._events.append(kind(text))

        def note(text: str) -> None:
            if text and kind is TextDelta and self._on_content:
                self._on_content(range(self.position - len(text), self.position))

        return _Prose(emit, note, leading, trailing, self._cursor, len(self.shape.prefill))

    def _read_text(
        self, cursor: Cursor, prose: "_Prose", syntax: CallSyntax | None, ends: tuple[str, ...]
    ) -> Reading[None]:
        """Reads text and the calls in it. In the reasoning, `ends` has its closing marker."""
        openings = syntax.openings if syntax else ()
        while (marker := (yield from cursor.until(prose.add, *openings, *ends))) in openings and syntax:
            bare = marker != syntax.opening
            if self._is_quoted(prose, bare=bare):
                yield from cursor.take(marker, sink=prose.add)
                continue
            opening = "" if bare else marker
            while (yield from self._read_call(cursor, prose, syntax, ends, opening, bare)):
                opening = ""

    def _is_quoted(self, prose: "_Prose", *, bare: bool) -> bool:
        """Whether the marker that comes next is text, whatever follows it."""
        if self.shape.has_grammar:
            return bare and not prose.starts_line  # where the grammar has not held it to its schema
        return prose.in_code if bare else prose.opens_code_span

    def _read_call(
        self,
        cursor: Cursor,
        prose: "_Prose",
        syntax: CallSyntax,
        ends: tuple[str, ...],
        opening: str,
        bare: bool,
    ) -> Reading[bool]:
        """Reads one call, or else text. Returns whether another follows in the same list."""

        def read() -> Reading[bool]:
            yield from cursor.take(opening)
            return (yield from syntax.read(cursor, call))

        start, cursor.starved = cursor.position, False
        # The rest of the reasoning must stream, and a stop string must be seen as soon as it is written.
        may_wait = not ends and self._on_content is None
        call = Call(
            cursor, self.shape.functions, bare=bare, enforced=self.shape.has_grammar, may_wait=may_wait
        )
        self._calls.begin(call, in_reasoning=bool(ends))
        whole = (yield from cursor.holding(read())) and not cursor.starved
        offered = call.name in self.shape.functions
        if ends:
            # Reasoning quotes examples, and drops drafts. A call there counts if it is closed or was cut off.
            _, reasoning_ended, after = cursor.since(start).partition(ends[0])
            if not (offered and whole) or (reasoning_ended and self.shape.budgeted):
                counts = offered and cursor.starved and not reasoning_ended
            else:
                counts = syntax.opening not in after and (
                    yield from cursor.look(_closes(cursor, syntax, ends))
                )
        else:
            counts = offered or (whole and not bare and call.name is not None)
        if not counts:
            self._calls.drop()
            yield from self._read_as_text(cursor, prose, start, ends)
            return False

        self._calls.end(whole=whole, cut_off=not whole and cursor.starved)
        if not whole:
            yield from cursor.until(discard, syntax.opening, syntax.closing)
        another = yield from syntax.close(cursor, syntax.closing)
        if cursor.starved:  # the rest is the start of a tag
            yield from cursor.until(discard)
        return another and not cursor.starved

    def _read_as_text(
        self, cursor: Cursor, prose: "_Prose", start: int, ends: tuple[str, ...]
    ) -> Reading[None]:
        """Goes back after a false start, which may have run into a real call or the reasoning's end."""
        passed = cursor.since(start)
        self._reread += len(passed)
        may_reread = self._reread <= _MAX_REREADS * cursor.position
        skipped = passed.partition(ends[0])[0] if ends else passed
        cursor.go_back(start)
        yield from cursor.characters(1 if may_reread else max(len(skipped), 1), prose.add)


def _closes(cursor: Cursor, syntax: CallSyntax, ends: tuple[str, ...]) -> Reading[bool]:
    """Whether a call is followed by its closing marker, or by another, or by the end of the reasoning."""
    start = cursor.position
    if (yield from syntax.close(cursor, syntax.closing)) or cursor.since(start).endswith(syntax.closing):
        return True
    yield from cursor.space()
    return bool((yield from cursor.peek(*ends))) or cursor.starved or (yield from cursor.at_end())


class _CallEvents:
    """Turns calls into events while they are read, unless they may yet turn out to be text or repeats."""

    def __init__(self, shape: ReplyShape, prompt: str, events: list[ReplyEvent]) -> None:
        self._shape, self._prompt, self._events = shape, prompt, events
        self.count = 0
        self.any_unfinished = False
        self._forgotten = 0
        self._in_reasoning: set[str] = set()
        """The calls that the reasoning has made, each as its name, a newline and its arguments."""
        self._sorted: list[str] = []
        # Of the call that is being read:
        self._call: Call | None = None
        self._tentative = self._started = False
        self._compared = self._sent = self._length = 0
        self._alike = range(0)
        """Those of `_sorted` that start as it does."""

    def begin(self, call: Call, *, in_reasoning: bool) -> None:
        self._call, self._tentative, self._started = call, in_reasoning, False
        self._compared = self._sent = self._length = 0
        self._alike = range(len(self._sorted))

    def release(self) -> None:
        call = self._call
        if call and call.name in call.functions and not self._tentative and not self._may_repeat(call):
            self._emit(call)

    def end(self, *, whole: bool, cut_off: bool) -> None:
        call, self._call = self._call, None
        assert call is not None
        written = f"{call.name}\n{''.join(call.pieces)}"
        if (whole and written in self._in_reasoning) or (cut_off and self._may_repeat(call)):
            return
        if self._tentative:
            self._in_reasoning.add(written)
        self._emit(call)
        if self._started and whole:
            self._events += CallArguments(self.count - 1, "}"), CallEnd(self.count - 1)
        self.any_unfinished = self.any_unfinished or (self._started and not whole)

    def drop(self) -> None:
        self._call = None

    def end_reasoning(self) -> None:
        self._sorted = sorted(self._in_reasoning)

    def forget_ended(self) -> None:
        """Forgets the calls that the prompt has ended. The one that it leaves open is reported in full."""
        self._events[:] = [event for event in self._events if isinstance(event, ReasoningDelta)]
        self._forgotten, self.count, self.any_unfinished = self.count, 0, False

    def _may_repeat(self, call: Call) -> bool:
        if self._alike:
            text = ("" if self._length else f"{call.name}\n") + "".join(call.pieces[self._compared :])
            part = slice(self._length, self._length + len(text))
            bounds = self._alike.start, self._alike.stop
            first = bisect.bisect_left(self._sorted, text, *bounds, key=lambda made: made[part])
            last = bisect.bisect_right(self._sorted, text, *bounds, key=lambda made: made[part])
            self._alike, self._compared, self._length = range(first, last), len(call.pieces), part.stop
        return bool(self._alike)

    def _emit(self, call: Call) -> None:
        syntax = self._shape.call_syntax
        assert syntax is not None and call.name is not None
        if not self._started:
            if self.count and not self._shape.parallel_calls:
                return
            call_id = syntax.call_id(call.name, self._earlier_calls + self._forgotten + self.count)
            self._events += CallStart(self.count, call_id, call.name), CallArguments(self.count, "{")
            self.count, self._started = self.count + 1, True
        if text := "".join(call.pieces[self._sent :]):
            self._events.append(CallArguments(self.count - 1, text))
        self._sent = len(call.pieces)

    @functools.cached_property
    def _earlier_calls(self) -> int:
        syntax = self._shape.call_syntax
        marker = syntax.openings[-1] if syntax else ""
        return self._prompt.count(marker) - self._shape.prefill.count(marker)


class _Prose:
    """Passes on reasoning or content, less the prompt's part of it, and follows its Markdown code marks.

    It drops `leading` characters, and holds `trailing` ones until more follows. `note` gets the text at once.
    """

    def __init__(
        self, sink: Sink, note: Sink, leading: str, trailing: str, cursor: Cursor, prefilled: int
    ) -> None:
        self._sink, self._note, self._leading, self._trailing = sink, note, leading, trailing
        self._cursor, self._prefilled = cursor, prefilled
        self._held: list[str] = []
        self._tail, self._backticks = "\n", 0

    @property
    def starts_line(self) -> bool:
        return self._tail.endswith("\n")

    @property
    def in_code(self) -> bool:
        return self._backticks % 2 == 1

    @property
    def opens_code_span(self) -> bool:
        return self.in_code and self._tail.endswith("`") and self._tail != "``"

    def add(self, text: str) -> None:
        """Takes the text that the cursor has just passed."""
        self._tail, self._backticks = (self._tail + text[-2:])[-2:], self._backticks + text.count("`")
        if text := text.lstrip(self._leading):
            self._leading = ""
        text = text[max(self._prefilled - (self._cursor.position - len(text)), 0) :]
        self._note(text)
        if body := text.rstrip(self._trailing):
            self._held.append(body)
            self.flush()
        self._held.append(text[len(body) :])

    def flush(self) -> None:
        if text := "".join(self._held):
            self._sink(text)
        self._held.clear()


def _merged(events: list[ReplyEvent]) -> Iterator[ReplyEvent]:
    """Joins each run of text, so that a renderer gets few events however finely the parser read."""
    # The empty delta that opens the reasoning stays apart.
    for _, run in itertools.groupby(events, lambda event: (type(event), event == ReasoningDelta(""))):
        first, *rest = run
        if rest and isinstance(first, TextDelta | ReasoningDelta | CallArguments):
            first.text += "".join(event.text for event in rest if isinstance(event, type(first)))
            rest = []
        yield from (first, *rest)
