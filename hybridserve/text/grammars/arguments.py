"""Writes the grammar of a tool call's arguments."""

import re
from collections.abc import Iterator

from hybridserve.text.grammars.lark import ANYTHING, LarkWriter, literal, regex, text_without
from hybridserve.text.grammars.schema import AllowedValues, Schema, branches, property_of, standalone
from hybridserve.text.parsers.call import NAME
from hybridserve.text.parsers.loose_json import PYTHON_WORDS
from hybridserve.text.parsers.tagged_calls import Tags

_LOOKALIKES = {
    "null": r"/(null|None)(END(?s:.*))?/",
    "boolean": r"/(true|false|True|False)(END(?s:.*))?/",
    "number": r"/-?[0-9]+(\.[0-9]+)?([eE][-+]?[0-9]+)?(END(?s:.*))?/",
    "array": r"/\[(?s:.*)/",
    "object": r"/\{(?s:.*)/",
}
"""The strings that start as another type does. llguidance's lexer would never give them up for that type.

END stands for the character that follows a value.
"""


def tagged_arguments(lark: LarkWriter, tags: Tags, parameters: Schema) -> str:
    forms = branches(parameters, parameters)
    return lark.either([" ".join(_parameter_rules(lark, tags, form, parameters)) or '""' for form in forms])


def _parameter_rules(lark: LarkWriter, tags: Tags, form: Schema, root: Schema) -> Iterator[str]:
    """Yields each parameter's rule, in the schema's order, so that none can come twice."""
    if beyond := sorted(form.keys() & {"minProperties", "maxProperties", "enum"}):
        raise ValueError(f"A call in XML cannot follow {beyond[0]}.")
    required = form.get("required", [])
    for name in dict.fromkeys([*form.get("properties", {}), *required]):
        if not NAME.fullmatch(name):
            raise ValueError(f"The parameter name {name!r} cannot be written in XML.")
        schema = property_of(form, name)
        options = list(_value_rules(lark, tags, schema, root, AllowedValues.of_property(root, name)))
        if options or name in required:
            tag = literal(tags.key[0] + name + tags.key[1] + tags.value[0] + tags.padding)
            yield f"({tag} {lark.either(options)})" + "?" * (name not in required)


def _value_rules(
    lark: LarkWriter, tags: Tags, schema: Schema, root: Schema, as_read: AllowedValues
) -> Iterator[str]:
    """Yields a rule for each form of a value and its closing tag. The parser reads each back unchanged."""
    closing = tags.padding + tags.value[1] + tags.padding
    end = rf"\x{ord(closing[0]):02x}"
    values = AllowedValues.of(schema, root)
    words = [word for word, bare in PYTHON_WORDS.items() if bare in values.words]
    for text in (*values.listed_strings, *words):
        if tags.value[1] not in text:
            yield literal(text + closing)
    if values.other_types:
        typed = {"allOf": [schema, {"type": sorted(values.other_types)}]}
        yield f"{lark.json(standalone(typed, root))} {literal(closing)}"
    for string in values.other_strings:
        excluded = [f"~{_LOOKALIKES[kind].replace('END', end)}" for kind in sorted(as_read.other_types)]
        if limits := [*_string_limits(string), *excluded]:
            text = " & ".join([text_without(tags.value[1]), *limits])
            yield lark.lazy(f"({text}) {literal(closing)}")
        else:
            yield f"{lark.lazy(f'{ANYTHING} {literal(tags.value[1])}')} {literal(tags.padding)}"


def _string_limits(schema: Schema) -> Iterator[str]:
    if "minLength" in schema or "maxLength" in schema:
        yield f"/(?s:.){{{schema.get('minLength', 0)},{schema.get('maxLength', '')}}}/"
    if (pattern := schema.get("pattern")) is not None:
        # A schema's pattern is searched for, where a grammar's must match the whole.
        bare = re.sub(r"\[(\\.|[^]\\])*]|\\[^Az]", "", pattern)
        before = "" if "^" in bare or r"\A" in bare else ANYTHING
        after = "" if "$" in bare or r"\z" in bare else ANYTHING
        yield f"({before} {regex(pattern)} {after})"
