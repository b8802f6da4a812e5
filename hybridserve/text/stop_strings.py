"""Finds a request's stop strings in its reply. In a chat, they apply only to the answer."""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

from hybridserve.text.parsers.parser import ReplyParser
from hybridserve.text.parsers.shape import ReplyShape


class StopMatch(NamedTuple):
    """Ordered by its end, so the least is the one that was completed first."""

    end: int
    start: int
    stop: str


class StopFinder:
    """Follows one reply's text as it grows."""

    def __init__(self, stops: Sequence[str], shape: ReplyShape | None) -> None:
        """`shape` is None for a raw prompt."""
        tags = _tags_of(shape) if shape else []
        # Whoever stops at a tag means the end of the reasoning, or a call.
        self._anywhere = [stop for stop in stops if not tags or any(tag in stop for tag in tags)]
        self._in_answer = [stop for stop in stops if stop not in self._anywhere]
        self._held_back = max(map(len, stops), default=1) - 1
        self._content: list[range] = []
        self._parser = ReplyParser(shape, "", self._content.append) if shape and self._in_answer else None
        self._run = range(0)
        """The latest stretch of the answer that has no call in it."""
        self._length = 0
        self.settled = 0
        """How many characters no stop string can cut any more. It only ever grows."""

    def find(self, text: str, *, may_stop: bool) -> StopMatch | None:
        """Takes the whole text so far, and returns the first stop string that its new part completes."""
        new, self._length = range(self._length, len(text)), len(text)
        matches = list(self._matches(self._anywhere, text, 0, new))
        decided = len(text)
        if self._parser:
            self._parser.feed(text[new.start :])
            decided = self._parser.position
            for piece in self._content:
                self._extend_run(text, piece, self._parser.shape)
                matches += self._matches(self._in_answer, text, self._run.start, piece)
            self._content.clear()
        if may_stop and matches:
            return min(matches)
        self.settled = max(self.settled, decided - self._held_back)
        return None

    def _extend_run(self, text: str, piece: range, shape: ReplyShape) -> None:
        start = self._run.start if piece.start == self._run.stop else piece.start
        # Whitespace before the first word may only set a call apart, unless the prompt has begun the answer.
        if start == piece.start and shape.call_syntax and (start or not shape.prefill):
            start = piece.stop - len(text[start : piece.stop].lstrip())
        self._run = range(start, piece.stop)

    def _matches(self, stops: list[str], text: str, earliest: int, new: range) -> Iterator[StopMatch]:
        """Yields the stop strings that end in the new text."""
        for stop in stops:
            start = text.find(stop, max(new.start - len(stop) + 1, earliest, self.settled), new.stop)
            if start >= 0:
                yield StopMatch(start + len(stop), start, stop)


def _tags_of(shape: ReplyShape) -> list[str]:
    reasoning_end = shape.reasoning_markers[1:] if shape.reasoning_markers else ()
    calls = shape.call_syntax
    return [*reasoning_end, *((calls.opening, calls.closing) if calls else ())]
