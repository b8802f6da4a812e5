"""Tool calls as a name and pairs of tags: f<arg_key>x</arg_key><arg_value>1</arg_value>."""

import re
from collections.abc import Mapping

from hybridserve.text.grammars.lark import Rules, literal
from hybridserve.text.grammars.schema import Schema, Values
from hybridserve.text.parsers.bare_values import ValueTags, as_object, read_value, write_arguments
from hybridserve.text.parsers.cursor import Cursor, Reading, Sink
from hybridserve.text.parsers.tool_calls import CALL_CLOSE, CALL_OPEN, Call, CallSyntax, read_label

KEY_OPEN, _KEY_CLOSE, _VALUE_OPEN = "<arg_key>", "</arg_key>", "<arg_value>"
_TAGS = ValueTags(KEY_OPEN + "{}" + _KEY_CLOSE + _VALUE_OPEN, "</arg_value>", padding="")
_IDENTIFIER = re.compile(r"[\w.:/-]+")
"""Nothing marks the name, so prose or JSON between the tags would otherwise pass for one."""


def _read(cursor: Cursor, sink: Sink, functions: Mapping[str, Schema]) -> Reading[list[Call]]:
    pieces: list[str] = []
    yield from cursor.space(sink)
    yield from cursor.until(pieces.append, "<", "\n")
    sink(function := "".join(pieces))
    if function not in functions and not _IDENTIFIER.fullmatch(function := function.rstrip()):
        return []
    parameters = functions.get(function, {})
    arguments: dict[str, str] = {}
    while True:
        yield from cursor.space(sink)
        if not (yield from cursor.peek(KEY_OPEN)):
            return [(function, as_object(arguments))]
        name = yield from read_label(cursor, sink, KEY_OPEN, _KEY_CLOSE)
        yield from cursor.space(sink)
        if name is None or not (yield from cursor.take(sink, _VALUE_OPEN)):
            return []
        value = yield from read_value(cursor, sink, _TAGS, Values.of_property(parameters, name))
        if value is None:
            return []
        arguments[name] = value


def _write(rules: Rules, name: str, parameters: Schema) -> str:
    return f"{literal(name)} {write_arguments(rules, _TAGS, parameters)}"


SYNTAX = CallSyntax(
    CALL_OPEN, CALL_CLOSE, _read, _write, inner_markers=(KEY_OPEN, _KEY_CLOSE, _VALUE_OPEN, _TAGS.closing)
)
