"""What the syntaxes of tool calls have in common."""

import json
import re
import uuid
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

from hybridserve.text.grammars.lark import Rules
from hybridserve.text.grammars.schema import Schema
from hybridserve.text.parsers.cursor import Cursor, Reading, Sink

type Call = tuple[str, str]
"""A function's name, and its arguments in JSON."""

CALL_OPEN, CALL_CLOSE = "<tool_call>", "</tool_call>"
NAME = re.compile(r"[^<>\x00-\x1f\ud800-\udfff]+")
"""The name of a function or a parameter, such that it can stand in a tag."""


def _random_id(prompt: str, name: str, index: int) -> str:
    return f"call_{uuid.uuid4().hex[:24]}"


class CallSyntax(NamedTuple):
    """How calls are written between two markers. The reader takes any spacing; a grammar, the template's."""

    opening: str
    closing: str
    read: Callable[[Cursor, Sink, Mapping[str, Schema]], Reading[list[Call]]]
    """Reads from one marker to the other. Where the text stops being calls, it stays and gives none."""
    write: Callable[[Rules, str, Schema], str]
    """The Lark expression for a valid call of one function."""
    padding: tuple[str, str] = "", ""
    """Just inside each marker."""
    separator: str = ""
    grouped: bool = False
    """Whether a reply's calls share one pair of markers."""
    inner_markers: tuple[str, ...] = ()
    call_id: Callable[[str, str, int], str] = _random_id
    """From the prompt, the function's name and the call's place in the reply."""


def read_label(cursor: Cursor, sink: Sink, opening: str, closing: str) -> Reading[str | None]:
    """The name between two pieces of markup, if they come next."""
    yield from cursor.space(sink)
    if not (yield from cursor.take(sink, opening)):
        return None
    pieces: list[str] = []
    yield from cursor.until(pieces.append, ">", "<", "\n")
    sink(name := "".join(pieces))
    return name if (yield from cursor.take(sink, closing)) and NAME.fullmatch(name) else None


def read_json(cursor: Cursor, sink: Sink, *brackets: str) -> Reading[str]:
    """The text up to the next tag, unchecked. Empty unless it starts with one of the brackets."""
    pieces: list[str] = []
    yield from cursor.space(sink)
    if (yield from cursor.peek(*brackets)):
        yield from pass_json(cursor, pieces.append)
    sink(text := "".join(pieces))
    return text


def pass_json(cursor: Cursor, sink: Sink) -> Reading[None]:
    """Moves over JSON to the tag that follows it. Its strings can hold anything, tags too."""
    while (yield from cursor.until(sink, '"', "<")) == '"':
        yield from cursor.take(sink, '"')
        while (yield from cursor.until(sink, '"', "\\", "\n")) == "\\":
            yield from cursor.take(sink, "\\\\", '\\"', "\\")
        if not (yield from cursor.take(sink, '"')):
            return


def strict_json(text: str) -> Any:
    """Raises ValueError for all that is not JSON, NaN included."""
    try:
        return json.loads(text, parse_constant=_refuse)
    except RecursionError as error:
        raise ValueError("The JSON is nested too deeply.") from error


def _refuse(constant: str) -> None:
    raise ValueError(f"{constant} is not JSON.")
