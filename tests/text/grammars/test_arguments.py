"""A grammar lets a model write every valid call: in any order, and with tags in its values."""

import itertools

import jsonschema
import pytest

from hybridserve.text.grammars.builder import grammar_for
from tests.text.grammars.test_builder import accepts, valid_calls, walks
from tests.text.parsers.replies import (
    NOT_THINKING,
    SYNTAXES,
    TOOLS,
    UNQUOTED,
    call,
    calls,
    result,
    shape_of,
    strict,
    tool,
)
from tests.text.parsers.test_slips import FILES, OSLO, SAVE, SAVED

each_syntax = pytest.mark.parametrize("syntax", SYNTAXES)
TEXT, COUNT = {"type": "string"}, {"type": "integer"}


def forced(syntax, *tools):
    shape = shape_of(syntax, NOT_THINKING, list(tools), "required")
    return shape, grammar_for(shape, None, None)


def subsets_in_every_order(values):
    for size in range(len(values) + 1):
        yield from map(dict, itertools.permutations(values.items(), size))


@each_syntax
def test_parameters_come_in_any_order_and_required_ones_must_come(syntax):
    read = tool("f", {"start": COUNT, "path": TEXT, "count": COUNT, "mode": TEXT}, ["path", "count"])
    shape, grammar = forced(syntax, read)
    for arguments in subsets_in_every_order({"start": 1, "path": "a", "count": 2, "mode": "r"}):
        text = call(syntax, "f", **arguments)
        assert accepts(grammar, text) == (arguments.keys() >= {"path", "count"}), text
        assert result(shape, text)[2] == [("f", arguments)]
    assert not accepts(grammar, call(syntax, "f", path="a", count=1, start=1).replace("start", "count"))


EDIT = {"type": "object", "properties": {"old": TEXT, "new": TEXT, "all": COUNT}, "required": ["new"]}


@pytest.mark.parametrize("syntax", ["hermes", "qwen3_coder"])
@pytest.mark.parametrize(
    ("schema", "around"),
    [
        (EDIT | {"type": ["object", "null"]}, lambda edit: edit),
        (
            {"type": "array", "items": {"$ref": "#/$defs/edit"}, "minItems": 2, "maxItems": 3},
            lambda e: [e, e],
        ),
        ({"anyOf": [{"allOf": [{"$ref": "#/$defs/edit"}]}, {"type": "null"}]}, lambda edit: edit),
        (EDIT | {"additionalProperties": COUNT}, lambda edit: {"more": 1} | edit),
    ],
)
def test_an_inner_objects_keys_come_in_any_order_too(syntax, schema, around):
    shape, grammar = forced(syntax, tool("f", {"x": schema}, ["x"], **{"$defs": {"edit": EDIT}}))
    is_valid = jsonschema.Draft202012Validator(shape.functions["f"]).is_valid
    for value in [*map(around, subsets_in_every_order({"old": "a", "new": "b", "all": 1})), None, []]:
        assert accepts(grammar, call(syntax, "f", x=value)) == is_valid({"x": value}), value
    for text in walks(grammar, 5 * ("additionalProperties" not in schema)):  # which would go on for ever
        valid_calls(shape, text)


@pytest.mark.parametrize("syntax", ["hermes", "qwen3_coder"])
def test_a_grammar_grows_in_proportion_to_the_parameters(syntax):
    def grammar(count, required):
        names = [f"p{index}" for index in range(count)]
        return forced(syntax, tool("f", dict.fromkeys(names, COUNT), names[:required]))[1]

    assert len(grammar(60, 5)) < 2.2 * len(grammar(30, 5))
    backwards = {f"p{index}": 1 for index in reversed(range(100))}
    assert accepts(grammar(100, 5), call(syntax, "f", **backwards))
    in_order = {f"p{index}": 1 for index in range(70)}
    assert accepts(grammar(100, 70), call(syntax, "f", **in_order))
    del in_order["p69"]
    assert not accepts(grammar(100, 70), call(syntax, "f", **in_order))


@each_syntax
@pytest.mark.parametrize("schema", [TEXT, {"type": ["string", "array"]}], ids=["string", "string_or_list"])
def test_a_value_can_have_any_tag_and_whole_calls(syntax, schema):
    shape, grammar = forced(syntax, tool("save", {"path": TEXT, "text": schema}, ["path", "text"]))
    example = calls(syntax, SAVED, ("now", {}), OSLO)
    for text in *filter(str.isascii, FILES), example, f"Like this:\n{example}\nSee?":
        for arguments in {"path": "a", "text": text}, {"text": text, "path": "a"}:
            written = call(syntax, "save", **arguments)
            if (syntax, text) == ("qwen3_coder", "</parameter>") and next(iter(arguments)) == "text":
                # That would be the call's end, which the model must not get instead of writing the path.
                assert not accepts(grammar, written)
                continue
            assert accepts(grammar, written), written
            assert result(shape, written)[2] == [("save", arguments)]


@pytest.mark.parametrize(("syntax", "tag"), [("qwen3_coder", "</parameter>"), ("glm47", "</arg_value>")])
def test_a_value_with_limits_can_have_its_closing_tag(syntax, tag):
    shape, grammar = forced(syntax, tool("f", {"x": TEXT | {"minLength": 1, "maxLength": 50}}))
    for text in f"Close it with {tag} and move on.", f"a\n{tag}\nb":
        assert accepts(grammar, call(syntax, "f", x=text))
        assert result(shape, call(syntax, "f", x=text))[2] == [("f", {"x": text})]


@pytest.mark.parametrize("syntax", UNQUOTED)
def test_a_closing_tag_still_ends_a_value_when_it_is_spaced_otherwise(syntax):
    shape, grammar = forced(syntax, SAVE)
    right = call(syntax, "save", path="a", text="b")
    for text in right.replace("\n</param", "</param"), right.replace("</arg_value>", "</arg_value>\n"):
        assert accepts(grammar, text) and result(shape, text)[2] == [("save", {"path": "a", "text": "b"})]


def test_a_value_does_not_swallow_the_next_where_its_closing_tag_is_missing():
    shape, grammar = forced("qwen3_coder", tool("save", {"path": TEXT, "text": TEXT}))
    text = call("qwen3_coder", "save", path="a", text="b").replace("</parameter>\n", "", 1)
    assert accepts(grammar, text) and result(shape, text)[2] == [("save", {"path": "a", "text": "b"})]


@pytest.mark.parametrize("syntax", ["qwen3_coder", "kimi_k2"])
def test_a_call_without_its_opening_marker_is_held_to_its_schema(syntax):
    shape = shape_of(syntax, NOT_THINKING, strict(TOOLS))
    grammar, opening = grammar_for(shape, None, None), shape.call_syntax.opening
    right, wrong = (call(syntax, "weather", **each).removeprefix(opening).lstrip() for each in (OSLO[1], {}))
    assert accepts(grammar, f"So.\n{right}") and result(shape, f"So.\n{right}") == (None, "So.", [OSLO])
    assert not accepts(grammar, f"So.\n{wrong}") and not accepts(grammar, wrong)
    assert accepts(grammar, f"So: {wrong}") and result(shape, f"So: {wrong}")[2] == []


@each_syntax
@pytest.mark.parametrize(
    ("schema", "value"),
    [
        ({"type": "array", "items": COUNT, "uniqueItems": True}, [1, 2]),
        ({"type": "string", "pattern": "^(?!-).*$"}, "a"),
        ({"oneOf": [TEXT, TEXT | {"maxLength": 1}], "not": {"const": "b"}}, "aa"),
        ({"type": "object", "patternProperties": {"(?=a)": COUNT}, "properties": {"b": COUNT}}, {"a": 1}),
        ({"$ref": "#/nowhere"}, 1),
        ({"type": "int"}, 1),
    ],
)
def test_only_a_strict_tool_is_refused_for_a_schema_that_cannot_be_enforced(syntax, schema, value):
    odd = tool("odd", {"x": schema, "n": COUNT}, ["n"])
    with pytest.raises(ValueError, match="tool 'odd' cannot be enforced"):
        forced(syntax, *strict([odd]))
    shape = shape_of(syntax, NOT_THINKING, [*strict(TOOLS[:1]), odd])
    grammar, text = grammar_for(shape, None, None), call(syntax, "odd", x=value, n=1)
    assert accepts(grammar, text) and result(shape, text)[2] == [("odd", {"x": value, "n": 1})]
    for wrong in call(syntax, "odd", x=value), call(syntax, "odd", n="a"), call(syntax, "weather", days=1):
        assert not accepts(grammar, wrong)
