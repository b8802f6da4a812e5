"""Lets a parser read streamed text as if all of it had arrived.

A parser is a generator that reads with `yield from cursor.METHOD(...)`. It is suspended wherever the answer
depends on text to come, so how the text is split never changes the result. Nothing is read twice.
"""

import functools
import re
from collections.abc import Callable, Generator

type Reading[T] = Generator[None, None, T]
type Sink = Callable[[str], object]

_SPACE = re.compile(r"[ \t\r\n]*")


class Cursor:
    """A position in streamed text. Each method passes the text that it moves over to a `sink` callback."""

    def __init__(self, parse: Callable[["Cursor"], Reading[None]]) -> None:
        self._text, self._at, self._ended = "", 0, False
        self.position = 0
        self._parser = parse(self)

    def feed(self, text: str) -> None:
        self._text, self._at = self._text[self._at :] + text, 0
        next(self._parser, None)

    def finish(self) -> None:
        self._ended = True
        next(self._parser, None)

    def until(self, sink: Sink, *markers: str) -> Reading[str | None]:
        """Moves up to the first marker and returns it, or else to the end. No marker may contain another."""
        whole, begun = _patterns(markers)
        while not (found := whole.search(self._text, self._at)):
            if self._ended:
                self._move(len(self._text), sink)
                return None
            reach = len(self._text) - max(map(len, markers), default=0)
            unsure = begun.search(self._text, max(self._at, reach))
            self._move(unsure.start() if unsure else len(self._text), sink)
            yield
        self._move(found.start(), sink)
        return found[0]

    def peek(self, *literals: str) -> Reading[str | None]:
        """Returns the one of these literals that comes next, if any, without moving."""
        whole, begun = _patterns(literals)
        while not self._ended and begun.match(self._text, self._at):
            yield
        found = whole.match(self._text, self._at)
        return found[0] if found else None

    def take(self, sink: Sink, *literals: str) -> Reading[str | None]:
        """Like `peek`, but moves over the literal."""
        found = yield from self.peek(*literals)
        if found:
            self._move(self._at + len(found), sink)
        return found

    def space(self, sink: Sink) -> Reading[None]:
        """Moves over whitespace."""
        while True:
            found = _SPACE.match(self._text, self._at)
            self._move(found.end() if found else self._at, sink)
            if self._ended or self._at < len(self._text):
                return
            yield

    def _move(self, to: int, sink: Sink) -> None:
        if passed := self._text[self._at : to]:
            self._at = to
            self.position += len(passed)
            sink(passed)


def discard(text: str) -> None:
    """The sink for text that is only markup."""


@functools.cache
def _patterns(markers: tuple[str, ...]) -> tuple[re.Pattern[str], re.Pattern[str]]:
    """Returns a pattern for a whole marker, and one for the start of a marker at the end of the text."""
    beginnings = (re.escape(marker[:length]) for marker in markers for length in range(len(marker)))
    whole = "|".join(map(re.escape, markers)) or "(?!)"
    return re.compile(whole), re.compile(rf"(?:{'|'.join(beginnings)})\Z")
