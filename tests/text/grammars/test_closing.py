"""Objects take the keys that their schemas name, and no others. jsonschema says what is valid."""

import json
import random

import jsonschema
import pytest

from hybridserve.text.grammars.builder import grammar_for
from hybridserve.text.grammars.closing import closed
from tests.text.grammars.test_builder import accepts, walks
from tests.text.parsers.replies import NOT_THINKING, SYNTAXES, call, shape_of, tool

BIT = {"enum": [0, 1]}


def having(*names, required=(), **children):
    properties = dict.fromkeys(names, BIT) | children
    return {"type": "object", "properties": properties} | ({"required": list(required)} if required else {})


def ref(name):
    return {"$ref": f"#/$defs/{name}"}


def grammar_of(schema):
    return grammar_for(None, {"type": "json_schema", "json_schema": {"schema": schema}}, None)


BASE = {"$defs": {"base": having("a", required="a")}}
A, B, AB, AX = {"a": 1}, {"b": 1}, {"a": 1, "b": 1}, {"a": 1, "x": 1}
ABX = AB | {"x": 1}

# Each has a schema, values to allow, and valid values with a key that the schema does not name there.
CLOSED = {
    "plain": (having("a", "b"), [{}, A, AB], [AX]),
    "nested": (having(p=having("a")), [{"p": A}], [{"p": AX}]),
    "items": (
        {"type": "array", "prefixItems": [having("a")], "items": having("b")},
        [[A, B]],
        [[AX], [A, A]],
    ),
    "values": ({"type": "object", "additionalProperties": having("a")}, [{"p": A}], [{"p": AX}]),
    "undeclared": (having("a", required="b"), [AB, B], [ABX]),
    "keywords as names": (having(const=having("a"), properties=BIT), [{"const": A}], [{"const": AX}]),
    "recursive": (having("a", p={"$ref": "#"}), [{"p": {"p": A}}], [{"p": {"p": AX}}]),
    "components": (
        {"$ref": "#/components/schemas/A", "components": {"schemas": {"A": having("a")}}},
        [A],
        [AX],
    ),
    "anyOf": ({"anyOf": [having("a"), having("b")]}, [A, B], [AB]),
    "allOf": ({"allOf": [having("a", required="a"), having("b", required="b")]}, [AB], [ABX]),
    "allOf within": (
        {"allOf": [having(p=having("a")), having(p=having("b"))]},
        [{"p": AB}],
        [{"p": ABX}],
    ),
    "inherited": (
        having(p=ref("base"), q={"allOf": [ref("base"), having("b")]}, r=ref("base") | having("b")) | BASE,
        [{"p": A, "q": AB, "r": AB}],
        [{"p": AB}, {"q": ABX}, {"r": ABX}],
    ),
    "anchored": (
        {"allOf": [{"$ref": "#base"}, having("b")], "$defs": {"base": having("a") | {"$anchor": "base"}}},
        [AB],
        [ABX],
    ),
    "shared and own": (
        having("a") | {"anyOf": [having("b"), having("c")]},
        [AB, A | {"c": 1}],
        [ABX, AB | {"c": 1}],
    ),
    "either required": (having("a") | {"anyOf": [{"required": ["a"]}, {"required": ["b"]}]}, [A, B], [AX]),
    "tagged": (
        {"oneOf": [having(name, required="k", k={"const": name}) for name in "ab"]},
        [A | {"k": "a"}, B | {"k": "b"}],
        [A | {"k": "b"}],
    ),
    "patterns": (having("a") | {"patternProperties": {"^b$": BIT}}, [AB], [AX]),
}
OPEN = {
    "no properties": ({"type": "object"}, AX),
    "empty properties": (having(), AX),
    "expressly": (having("a") | {"additionalProperties": True}, AX),
    "by another part": ({"allOf": [having("a"), {"additionalProperties": BIT}]}, AX),
    "a fixed value": ({"allOf": [having(p=having("a")), {"const": {"p": AX}}]}, {"p": AX}),
    "more are needed": (having("a", required="a") | {"minProperties": 2}, AX),
    "data like a schema": ({"const": having("a")}, having("a")),
}


@pytest.mark.parametrize("name", CLOSED)
def test_an_object_takes_only_the_keys_that_its_schemas_name(name):
    schema, allowed, invented = CLOSED[name]
    grammar, validator = grammar_of(schema), jsonschema.Draft202012Validator(schema)
    for value in allowed + invented:
        validator.validate(value)
        assert accepts(grammar, json.dumps(value)) == (value in allowed), value
    for text in walks(grammar, 4):
        validator.validate(json.loads(text))


@pytest.mark.parametrize("name", OPEN)
def test_an_object_that_names_no_key_or_asks_for_more_stays_open(name):
    schema, value = OPEN[name]
    assert accepts(grammar_of(schema), json.dumps(value))


@pytest.mark.parametrize("syntax", SYNTAXES)
def test_the_objects_within_a_tools_arguments_are_closed(syntax):
    tools = [tool("f", {"p": having("a"), "q": {"allOf": [ref("base"), having("b")]}}, **BASE)]
    grammar = grammar_for(shape_of(syntax, NOT_THINKING, tools, "required"), None, None)
    assert accepts(grammar, call(syntax, "f", p=A, q=AB))
    for invented in {"p": AX}, {"q": ABX}, {"x": 1}:
        assert not accepts(grammar, call(syntax, "f", **invented))


def test_options_of_a_one_of_that_only_closing_would_set_apart_are_refused():
    schema = {"oneOf": [having("a", required="a"), having("b")]}
    assert not jsonschema.Draft202012Validator(schema).is_valid(A)
    with pytest.raises(ValueError, match="oneOf"):
        grammar_of(schema)


def test_a_small_schema_that_would_close_into_a_huge_one_is_refused():
    twice = {str(at): having("a") | {"anyOf": [ref(at + 1), ref(at + 1)]} for at in range(60)}
    with pytest.raises(ValueError, match="combines too many"):
        closed(ref(0) | {"$defs": twice | {"60": {}}})


def random_schema(rng, depth, definitions):
    schema = {"type": "object"}
    for keyword in rng.sample(["properties", "required", "allOf", "anyOf", "$ref"], rng.randint(1, 2)):
        if keyword == "required":
            schema[keyword] = [rng.choice("abc")]
        elif keyword == "$ref" and definitions:
            schema |= ref(rng.choice(definitions))
        elif keyword in ("allOf", "anyOf") and depth:
            schema[keyword] = [random_schema(rng, depth - 1, definitions) for _ in range(2)]
        else:
            inner = {"p": random_schema(rng, depth - 1, definitions)} if depth else {}
            schema |= having(rng.choice("abc"), **inner)
    return schema


def test_closing_leaves_a_satisfiable_schema_and_only_valid_values():
    rng = random.Random(0)
    for _ in range(25):
        schema = random_schema(rng, 2, ["d"]) | {"$defs": {"d": random_schema(rng, 1, [])}}
        for text in walks(grammar_of(schema), 2):
            jsonschema.Draft202012Validator(schema).validate(json.loads(text))
