"""Tool calls in JSON: {"name": "f", "arguments": {"x": 1}}, alone or in a list."""

import itertools
import json
import re
from collections.abc import Iterator, Mapping

from hybridserve.text.grammars.lark import Rules, literal
from hybridserve.text.grammars.schema import Schema, as_arguments
from hybridserve.text.parsers.cursor import Cursor, Reading, Sink
from hybridserve.text.parsers.tool_calls import (
    CALL_CLOSE,
    CALL_OPEN,
    NAME,
    Call,
    CallSyntax,
    read_json,
    strict_json,
)

_BETWEEN_VALUES = re.compile(r"[^\s:,]")


def _read(cursor: Cursor, sink: Sink, functions: Mapping[str, Schema]) -> Reading[list[Call]]:
    text = yield from read_json(cursor, sink, "{", "[")
    try:
        listed = isinstance(strict_json(text), list)
        return [_call(item) for item in (_parts(text) if listed else [text])]
    except (ValueError, RecursionError):
        return []


def _call(text: str) -> Call:
    pairs = itertools.batched(_parts(text), 2) if text.startswith("{") else ()
    members = {json.loads(key): value for key, value in pairs}
    name, arguments = json.loads(members.get("name", "null")), members.get("arguments", "{}")
    # Some models quote the arguments, as OpenAI's protocol does.
    if arguments.startswith('"'):
        arguments = strict_json(arguments).encode().decode()
    named = isinstance(name, str) and NAME.fullmatch(name)
    lost = "arguments" not in members and len(members) > 1
    if not named or lost or not isinstance(strict_json(arguments), dict):
        raise ValueError("This JSON is not a call.")
    return name, arguments


def _parts(text: str) -> Iterator[str]:
    """A valid list's items, or an object's keys and values, as written: a float could change a number."""
    decoder, at = json.JSONDecoder(), 1
    while (found := _BETWEEN_VALUES.search(text, at)) and found[0] not in "}]":
        _, at = decoder.raw_decode(text, found.start())
        yield text[found.start() : at]


def _write(rules: Rules, name: str, parameters: Schema) -> str:
    opening = f'{{"name": {json.dumps(name, ensure_ascii=False)}, "arguments": '
    return f"{literal(opening)} {rules.json(as_arguments(parameters))} {literal('}')}"


OBJECTS = CallSyntax(CALL_OPEN, CALL_CLOSE, _read, _write, padding=("\n", "\n"), separator="\n")
LIST = CallSyntax(
    "<TOOLCALL>", "</TOOLCALL>", _read, _write, padding=("[", "]"), separator=", ", grouped=True
)
