"""Lets a parser read streamed text as if all of it had arrived.

A parser is a generator that reads with `yield from cursor.METHOD(...)`. It is suspended wherever the answer
depends on text to come, so how the text is split never changes the result. Text is read twice only where
a parser looks ahead and goes back.
"""

import functools
import re
from collections.abc import Callable, Generator

type Reading[T] = Generator[None, None, T]
type Sink = Callable[[str], object]

_SPACE = re.compile(r"[ \t\r\n]*")


def discard(text: str) -> None:
    """The sink for text that is only markup."""


class Cursor:
    """A position in streamed text. Each method passes the text that it moves over to a `sink` callback."""

    def __init__(self, parse: Callable[["Cursor"], Reading[None]]) -> None:
        self._text, self._at, self._ended, self._cut_off = "", 0, False, False
        self._earlier: list[str] = []
        """The text before `_text`, while a parser may go back to it."""
        self._holds = 0
        self.position = 0
        self.starved = False
        """Whether a method has needed text that was cut off. What a parser concludes from then is a guess."""
        self._parser = parse(self)

    def feed(self, text: str) -> None:
        if self._holds:
            self._earlier.append(self._text[: self._at])
        else:
            self._earlier.clear()
        self._text, self._at = self._text[self._at :] + text, 0
        next(self._parser, None)

    def finish(self, *, cut_off: bool = False) -> None:
        """Ends the text. With `cut_off`, its writer would have gone on."""
        self._ended, self._cut_off = True, cut_off
        next(self._parser, None)

    def until(self, sink: Sink, *markers: str) -> Reading[str | None]:
        """Moves up to the first marker and returns it, or else to the end. No marker may contain another."""
        whole, begun = _patterns(markers)
        while not (found := whole.search(self._text, self._at)):
            reach = len(self._text) - max(map(len, markers), default=0)
            unsure = begun.search(self._text, max(self._at, reach))
            self._move(unsure.start() if unsure else len(self._text), sink)
            if not self._more_will_come():
                self._move(len(self._text), sink)
                return None
            yield
        self._move(found.start(), sink)
        return found[0]

    def peek(self, *literals: str) -> Reading[str | None]:
        """Returns the one of these literals that comes next, if any, without moving."""
        whole, begun = _patterns(literals)
        while begun.match(self._text, self._at) and self._more_will_come():
            yield
        found = whole.match(self._text, self._at)
        return found[0] if found else None

    def take(self, *literals: str, sink: Sink = discard) -> Reading[str | None]:
        """Like `peek`, but moves over the literal."""
        found = yield from self.peek(*literals)
        if found:
            self._move(self._at + len(found), sink)
        return found

    def over(self, pattern: re.Pattern[str], sink: Sink) -> Reading[None]:
        """Moves over a run of characters. The pattern must have the form `[...]*`."""
        while True:
            found = pattern.match(self._text, self._at)
            self._move(found.end() if found else self._at, sink)
            if self._at < len(self._text) or not self._more_will_come():
                return
            yield

    def run(self, pattern: re.Pattern[str]) -> Reading[str]:
        """Like `over`, but returns the run."""
        pieces: list[str] = []
        yield from self.over(pattern, pieces.append)
        return "".join(pieces)

    def space(self, sink: Sink = discard) -> Reading[None]:
        return self.over(_SPACE, sink)

    def characters(self, count: int, sink: Sink = discard) -> Reading[str]:
        """Moves over a few characters and returns them. There are fewer at the end."""
        while len(self._text) < self._at + count and self._more_will_come():
            yield
        text = self._text[self._at : self._at + count]
        self._move(self._at + count, sink)
        return text

    def at_end(self) -> Reading[bool]:
        while self._at == len(self._text) and self._more_will_come():
            yield
        return self._at == len(self._text)

    def attempt[T](self, reading: Reading[T]) -> Reading[T]:
        """Reads, and goes back if the result is false."""
        start = self.position
        if not (result := (yield from self.holding(reading))):
            self.go_back(start)
        return result

    def look[T](self, reading: Reading[T]) -> Reading[T]:
        """Reads, and goes back."""
        start = self.position
        result = yield from self.holding(reading)
        self.go_back(start)
        return result

    def glance[T](self, reading: Reading[T]) -> Reading[T]:
        """Like `look`, for what is taken not to come if the text is cut off."""
        starved = self.starved
        result = yield from self.look(reading)
        self.starved = starved
        return result

    def holding[T](self, reading: Reading[T]) -> Reading[T]:
        """Reads, and keeps the text. Until the parser next waits, it can use `since` and `go_back`."""
        self._holds += 1
        result = yield from reading
        self._holds -= 1
        return result

    def since(self, position: int) -> str:
        self._recall(position)
        return self._text[self._at - (self.position - position) : self._at]

    def go_back(self, position: int) -> None:
        self._recall(position)
        self._at -= self.position - position
        self.position = position

    def _recall(self, position: int) -> None:
        """Makes `_text` reach back to that position, and no further."""
        pieces, missing = [self._text], self.position - position - self._at
        while missing > 0:
            piece = self._earlier.pop()
            if len(piece) > missing:
                self._earlier.append(piece[:-missing])
                piece = piece[-missing:]
            pieces.append(piece)
            missing -= len(piece)
            self._at += len(piece)
        self._text = "".join(reversed(pieces))

    def _more_will_come(self) -> bool:
        self.starved = self._cut_off
        return not self._ended

    def _move(self, to: int, sink: Sink) -> None:
        if passed := self._text[self._at : to]:
            self._at += len(passed)
            self.position += len(passed)
            sink(passed)


@functools.cache
def _patterns(markers: tuple[str, ...]) -> tuple[re.Pattern[str], re.Pattern[str]]:
    """Returns a pattern for a whole marker, and one for the start of a marker at the end of the text."""
    beginnings = [re.escape(marker[:length]) for marker in markers for length in range(len(marker))]
    whole = "|".join(map(re.escape, markers)) or "(?!)"
    return re.compile(whole), re.compile(rf"(?:{'|'.join(beginnings)})\Z" if beginnings else "(?!)")
