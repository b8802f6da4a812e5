"""Tool calls in XML: <function=f><parameter=x>1</parameter></function>, with a line for each part."""

from collections.abc import Mapping

from hybridserve.text.grammars.lark import Rules, literal
from hybridserve.text.grammars.schema import Schema, Values
from hybridserve.text.parsers.bare_values import ValueTags, as_object, read_value, write_arguments
from hybridserve.text.parsers.cursor import Cursor, Reading, Sink
from hybridserve.text.parsers.tool_calls import CALL_CLOSE, CALL_OPEN, Call, CallSyntax, read_label

FUNCTION_OPEN, _FUNCTION_CLOSE = "<function=", "</function>"
_PARAMETER_OPEN = "<parameter="
_TAGS = ValueTags(_PARAMETER_OPEN + "{}>", "</parameter>", padding="\n")


def _read(cursor: Cursor, sink: Sink, functions: Mapping[str, Schema]) -> Reading[list[Call]]:
    function = yield from read_label(cursor, sink, FUNCTION_OPEN, ">")
    if function is None:
        return []
    parameters = functions.get(function, {})
    arguments: dict[str, str] = {}
    while True:
        yield from cursor.space(sink)
        if (yield from cursor.take(sink, _FUNCTION_CLOSE)):
            return [(function, as_object(arguments))]
        name = yield from read_label(cursor, sink, _PARAMETER_OPEN, ">")
        if name is None:
            return []
        value = yield from read_value(cursor, sink, _TAGS, Values.of_property(parameters, name))
        if value is None:
            return []
        arguments[name] = value


def _write(rules: Rules, name: str, parameters: Schema) -> str:
    arguments = write_arguments(rules, _TAGS, parameters)
    return f"{literal(f'{FUNCTION_OPEN}{name}>\n')} {arguments} {literal(_FUNCTION_CLOSE)}"


SYNTAX = CallSyntax(
    CALL_OPEN,
    CALL_CLOSE,
    _read,
    _write,
    padding=("\n", "\n"),
    separator="\n",
    inner_markers=(FUNCTION_OPEN, _FUNCTION_CLOSE, _PARAMETER_OPEN, _TAGS.closing),
)
