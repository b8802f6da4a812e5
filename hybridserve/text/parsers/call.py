"""A tool call while it is being read, and the markup that several syntaxes share."""

import re
from collections.abc import Mapping

from hybridserve.text.grammars.schema import Schema
from hybridserve.text.parsers.cursor import Cursor, Reading

CALL_OPEN, CALL_CLOSE = "<tool_call>", "</tool_call>"
NAME = re.compile(r"[^<>\x00-\x1f\ud800-\udfff]+")
"""The name of a function or a parameter, such that it can stand in a tag."""


class Call:
    """What a syntax has read of one call. It ignores whatever is concluded from the end of a cut-off text."""

    def __init__(
        self, cursor: Cursor, functions: Mapping[str, Schema], *, bare: bool, enforced: bool, may_wait: bool
    ) -> None:
        self._cursor, self.functions = cursor, functions
        self.bare = bare
        """Whether its opening marker is missing."""
        self.enforced = enforced
        """Whether a grammar wrote it, so that no closing tag can be missing."""
        self.may_wait = may_wait
        """Whether the text after it may be held back, to see if that is still part of its last value."""
        self.name: str | None = None
        self.pieces: list[str] = []
        """The JSON of its arguments so far, without the outer braces."""

    def start(self, name: str) -> None:
        if not self._cursor.starved:
            self.name = name

    def write(self, text: str) -> None:
        if not self._cursor.starved:
            self.pieces.append(text)


def take_spaced(cursor: Cursor, *literals: str) -> Reading[str | None]:
    """Moves over whitespace and one of the literals, or else stays."""

    def read() -> Reading[str | None]:
        yield from cursor.space()
        return (yield from cursor.take(*literals))

    return cursor.attempt(read())


def skip_all(cursor: Cursor, *literals: str) -> Reading[None]:
    """Moves over any number of the literals, in any order."""
    while (yield from take_spaced(cursor, *literals)):
        pass
