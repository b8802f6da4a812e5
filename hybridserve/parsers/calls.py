"""What the syntaxes of tool calls have in common."""

import json
import re
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

from hybridserve.parsers.cursor import Cursor, Reading, Sink
from hybridserve.parsers.lark import Rules
from hybridserve.parsers.schema import Schema

type Call = tuple[str, str]
"""A function's name, and its arguments in JSON."""

CALL_OPEN, CALL_CLOSE = "<tool_call>", "</tool_call>"
NAME = re.compile(r"[^<>\x00-\x1f\ud800-\udfff]+")
"""The name of a function or a parameter, such that it can stand in a tag."""


class CallSyntax(NamedTuple):
    """The text between CALL_OPEN and CALL_CLOSE."""

    read: Callable[[Cursor, Sink, Mapping[str, Schema]], Reading[Call | None]]
    """Reads one call. Where it stops being one, the cursor stays and the result is None."""
    write: Callable[[Rules, str, Schema], str]
    """The Lark expression for a valid call of one function."""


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
