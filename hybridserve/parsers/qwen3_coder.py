"""Tool calls in XML: <function=f><parameter=x>1</parameter></function>, with a line for each part.

Strings are not quoted, so only the schema can tell 123 from "123".
"""

import json
import re
from collections.abc import Iterator, Mapping

from hybridserve.parsers.calls import NAME, Call, pass_json, strict_json
from hybridserve.parsers.cursor import Cursor, Reading, Sink
from hybridserve.parsers.lark import ANYTHING, Rules, literal, regex, text_without
from hybridserve.parsers.schema import Schema, Values, branches, property_of, standalone, type_of

FUNCTION_OPEN, _FUNCTION_CLOSE = "<function=", "</function>"
_PARAMETER_OPEN, _PARAMETER_CLOSE = "<parameter=", "</parameter>"
_PYTHON_WORDS = {"True": "true", "False": "false", "None": "null"}
"""The templates print these values with Jinja's `string`, and so the models have learnt both spellings."""
_LOOKALIKES = {
    "null": r"/(null|None)(\n(?s:.*))?/",
    "boolean": r"/(true|false|True|False)(\n(?s:.*))?/",
    "number": r"/-?[0-9]+(\.[0-9]+)?([eE][-+]?[0-9]+)?(\n(?s:.*))?/",
    "array": r"/\[(?s:.*)/",
    "object": r"/\{(?s:.*)/",
}
"""The strings that start as another type does. llguidance's lexer would never give them up for that type."""


def read(cursor: Cursor, sink: Sink, functions: Mapping[str, Schema]) -> Reading[Call | None]:
    function = yield from _read_tag(cursor, sink, FUNCTION_OPEN)
    if function is None:
        return None
    parameters = functions.get(function, {})
    arguments: dict[str, str] = {}
    while True:
        yield from cursor.space(sink)
        if (yield from cursor.take(sink, _FUNCTION_CLOSE)):
            members = (f"{_quoted(name)}: {value}" for name, value in arguments.items())
            return function, "{" + ", ".join(members) + "}"
        name = yield from _read_tag(cursor, sink, _PARAMETER_OPEN)
        if name is None:
            return None
        arguments[name] = yield from _read_value(cursor, sink, Values.of_property(parameters, name))
        if not (yield from cursor.take(sink, _PARAMETER_CLOSE)):
            return None


def _read_tag(cursor: Cursor, sink: Sink, opening: str) -> Reading[str | None]:
    yield from cursor.space(sink)
    if not (yield from cursor.take(sink, opening)):
        return None
    pieces: list[str] = []
    yield from cursor.until(pieces.append, ">", "<", "\n")
    sink(name := "".join(pieces))
    return name if (yield from cursor.take(sink, ">")) and NAME.fullmatch(name) else None


def _read_value(cursor: Cursor, sink: Sink, values: Values) -> Reading[str]:
    pieces: list[str] = []
    yield from cursor.take(sink, "\n")
    bracket = yield from cursor.peek("[", "{")
    if bracket and {"[": "array", "{": "object"}[bracket] in values.other_types:
        yield from pass_json(cursor, pieces.append)
    yield from cursor.until(pieces.append, _PARAMETER_CLOSE)
    sink(text := "".join(pieces))
    return _as_json(text.removesuffix("\n"), values)


def _as_json(text: str, values: Values) -> str:
    if text in values.listed_strings:
        return _quoted(text)
    bare = text if values.other_strings else text.strip()
    bare = _PYTHON_WORDS.get(bare, bare)
    try:
        kind = type_of(strict_json(bare))
    except ValueError:
        return _quoted(text)
    return bare if kind in values.other_types and bare == bare.strip() else _quoted(text)


def _quoted(text: str) -> str:
    return json.dumps(text, ensure_ascii=False)


def write(rules: Rules, name: str, parameters: Schema) -> str:
    forms = [
        " ".join(_write_parameters(rules, form, parameters)) for form in branches(parameters, parameters)
    ]
    body = rules.either(form or '""' for form in forms)
    return f"{literal(f'{FUNCTION_OPEN}{name}>\n')} {body} {literal(_FUNCTION_CLOSE)}"


def _write_parameters(rules: Rules, form: Schema, root: Schema) -> Iterator[str]:
    """In the schema's order, which is what keeps any from coming twice."""
    if beyond := sorted(form.keys() & {"minProperties", "maxProperties", "enum"}):
        raise ValueError(f"A call in XML cannot follow {beyond[0]}.")
    required = form.get("required", [])
    for name in dict.fromkeys([*form.get("properties", {}), *required]):
        if not NAME.fullmatch(name):
            raise ValueError(f"The parameter name {name!r} cannot be written in XML.")
        schema = property_of(form, name)
        options = list(_write_values(rules, schema, root, Values.of_property(root, name)))
        if options or name in required:
            tag = literal(f"{_PARAMETER_OPEN}{name}>\n")
            yield f"({tag} {rules.either(options)})" + "?" * (name not in required)


def _write_values(rules: Rules, schema: Schema, root: Schema, as_read: Values) -> Iterator[str]:
    """Each way to write a value and its closing tag, such that `_as_json` gets the same value back."""
    closing = f"\n{_PARAMETER_CLOSE}\n"
    values = Values.of(schema, root)
    words = [word for word, bare in _PYTHON_WORDS.items() if bare in values.words]
    for text in (*values.listed_strings, *words):
        if _PARAMETER_CLOSE not in text:
            yield literal(text + closing)
    if values.other_types:
        typed = {"allOf": [schema, {"type": sorted(values.other_types)}]}
        yield f"{rules.json(standalone(typed, root))} {literal(closing)}"
    for string in values.other_strings:
        limits = [
            *_string_limits(string),
            *(f"~{_LOOKALIKES[kind]}" for kind in sorted(as_read.other_types)),
        ]
        if limits:
            text = " & ".join([text_without(_PARAMETER_CLOSE), *limits])
            yield rules.lazy(f"({text}) {literal(closing)}")
        else:
            yield f"{rules.lazy(f'{ANYTHING} {literal(_PARAMETER_CLOSE)}')} {literal('\n')}"


def _string_limits(schema: Schema) -> Iterator[str]:
    if "minLength" in schema or "maxLength" in schema:
        yield f"/(?s:.){{{schema.get('minLength', 0)},{schema.get('maxLength', '')}}}/"
    if (pattern := schema.get("pattern")) is not None:
        # A schema's pattern is searched for, where a grammar's must match the whole.
        bare = re.sub(r"\[(\\.|[^]\\])*]|\\[^Az]", "", pattern)
        before = "" if "^" in bare or r"\A" in bare else ANYTHING
        after = "" if "$" in bare or r"\z" in bare else ANYTHING
        yield f"({before} {regex(pattern)} {after})"
