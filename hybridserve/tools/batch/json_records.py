"""Reads JSON values one after another, on any number of lines each. An array stands for its items."""

import json
import re
from collections.abc import Iterator
from typing import Any

from hybridserve.tools.batch.source import Source

_CONTENT = re.compile(r"[^\s\ufeff]")
_LONGEST_TOKEN = 16
"""An error this near the end of what was read may be a literal or an escape that was cut in two."""


def json_records(source: Source) -> Iterator[tuple[str, Any]]:
    """Each value and its place. Only one is in memory at a time, even within an array."""
    text = _Text(source)
    while first := text.next_character():
        if first != "[":
            yield text.place, text.value()
            continue
        text.skip()
        items = 0
        while (following := text.next_character()) != "]":
            if not following or (items and following != ","):
                cause = "Expecting ',' or ']'" if following else "the file ends inside an array"
                raise ValueError(f"{text.place}: this is not valid JSON ({cause}).")
            if items:
                text.skip()
                text.next_character()
            items += 1
            yield f"{text.place}, item {items}", text.value()
        text.skip()


class _Text:
    """The part of a source that has been read and not yet parsed."""

    def __init__(self, source: Source) -> None:
        self._name, self._pieces = source.name, source.pieces()
        self._text, self._at, self._line = "", 0, 1
        self._decode = json.JSONDecoder().raw_decode

    @property
    def place(self) -> str:
        return f"{self._name}, line {self._line}"

    def next_character(self) -> str:
        """Moves up to it, past any space. It is empty at the end."""
        while not (found := _CONTENT.search(self._text, self._at)):
            self._move_to(len(self._text))
            if not self._read_more():
                return ""
        self._move_to(found.start())
        return found[0]

    def skip(self) -> None:
        self._at += 1

    def value(self) -> Any:
        while True:
            try:
                value, end = self._decode(self._text, self._at)
            except json.JSONDecodeError as error:
                noticed = self._line + self._text.count("\n", self._at, error.pos)
                cut = error.msg.startswith("Unterminated") or error.pos + _LONGEST_TOKEN > len(self._text)
                if not (cut and self._read_more()):
                    place = self.place + f" (noticed on line {noticed})" * (noticed != self._line)
                    raise ValueError(f"{place}: this is not valid JSON ({error.msg}).") from None
            except RecursionError:
                raise ValueError(f"{self.place}: this JSON nests too deeply.") from None
            else:
                self._move_to(end)
                return value

    def _move_to(self, position: int) -> None:
        self._line += self._text.count("\n", self._at, position)
        self._at = position

    def _read_more(self) -> bool:
        """At least doubles the unparsed text, so that a long value is parsed only a few times."""
        parts, added = [self._text[self._at :]], 0
        for piece in self._pieces:
            parts.append(piece)
            if (added := added + len(piece)) > len(parts[0]):
                break
        self._text, self._at = "".join(parts), 0
        return added > 0
