"""Whatever llguidance lets a model write under our grammars, the parser reads as what was asked for."""

import functools
import json
import random
import re

import jsonschema
import llguidance
import pytest

from hybridserve.text.grammars.builder import grammar_for
from tests.text.parsers.replies import (
    NOT_THINKING,
    SYNTAXES,
    THINKING,
    TOOLS,
    UNDECIDED,
    UNQUOTED,
    call,
    calls,
    named,
    parse,
    result,
    shape_of,
    strict,
    tool,
)

each_syntax = pytest.mark.parametrize("syntax", SYNTAXES)
each_way_to_write_values = pytest.mark.parametrize("syntax", [*UNQUOTED, "hermes"])
each_prompt = pytest.mark.parametrize(
    "prompt", [THINKING, NOT_THINKING, UNDECIDED], ids=["open", "closed", "none"]
)

WORDS = [
    *(
        "<think>",
        "</think>",
        "</think>\n\n",
        "<tool_call>",
        "</tool_call>",
        "</parameter>",
        "\n</parameter>\n",
    ),
    *("</arg_value>", "<arg_key>", "<TOOLCALL>", "<|tool_calls_section_begin|>"),
    *("<parameter=", "</function>", "null", "None", "true", "123", "é", "\n\n", *'"[]{},\n'),
]


class Bytes:
    tokens = (*(bytes([byte]) for byte in range(255)), b"\xff<end>", *(word.encode() for word in WORDS))
    eos_token_id, bos_token_id = 255, None

    def __call__(self, text):
        return list(text)


@functools.cache
def matcher_of(grammar):
    return llguidance.LLMatcher(
        llguidance.LLTokenizer(llguidance.TokenizerWrapper(Bytes())), grammar, log_level=0
    )


def accepts(grammar, text):
    matcher = matcher_of(grammar).deep_copy()
    return matcher.consume_tokens(list(text.encode())) and matcher.is_accepting()


def walks(grammar, count):
    """The replies of a model that chooses at random, but loves markup."""
    rng = random.Random(0)
    for _ in range(count):
        matcher, text = matcher_of(grammar).deep_copy(), b""
        while True:
            allowed = [token for token, bias in enumerate(matcher.compute_logit_bias()) if bias]
            assert not matcher.is_error() and len(text) < 20_000, (text, matcher.get_error())
            weights = [40 if token >= 255 else 1 if token < 128 else 0.01 for token in allowed]
            (token,) = rng.choices(allowed, weights)
            if token == Bytes.eos_token_id:
                break
            assert matcher.consume_token(token), (text, matcher.get_error())
            text += Bytes.tokens[token]
        yield text.decode()


PLACE = {
    "type": "object",
    "properties": {"name": {"type": "string"}, "within": {"$ref": "#/$defs/place"}},
    "required": ["name"],
    "additionalProperties": False,
}
VALUES = {
    "string": {"type": "string"},
    "short": {"type": "string", "minLength": 2, "maxLength": 4},
    "code": {"type": "string", "pattern": r"^[A-Z]\d$|^x/y$"},
    "searched": {"type": "string", "pattern": r"[^$a-z]\^?,"},
    "unit": {"enum": ["C", "1", "", "null", 'a"b\n', 2, False]},
    "count": {"type": "integer", "minimum": 1, "maximum": 9},
    "ratio": {"type": "number"},
    "flag": {"type": "boolean"},
    "maybe": {"anyOf": [{"type": "string"}, {"type": "null"}]},
    "big_or_text": {"type": ["integer", "string"], "minimum": 500},
    "one_or_two": {"oneOf": [{"type": "string"}, {"type": "array", "items": {"const": 2}, "maxItems": 2}]},
    "tags": {"type": "array", "items": {"type": "string"}},
    "place": {"$ref": "#/$defs/place"},
    "anything": {},
}
DEFINITIONS = {"$defs": {"place": PLACE}}


def valid_calls(shape, text, *, after_text=False):
    parser = parse(shape, text)
    assert parser.calls and (after_text or not parser.content), text
    assert len(parser.calls) == 1 or shape.parallel_calls
    for name, arguments in parser.calls:
        assert jsonschema.Draft202012Validator(shape.functions[name]).is_valid(json.loads(arguments)), text
    return [name for name, _ in parser.calls]


@each_way_to_write_values
@pytest.mark.parametrize("name", VALUES)
def test_a_forced_call_has_a_valid_value(syntax, name):
    tools = [tool("f", {name: VALUES[name]}, [name], **DEFINITIONS)]
    shape = shape_of(syntax, NOT_THINKING, tools, "required", parallel=False)
    for text in walks(grammar_for(shape, None, None), 15):
        valid_calls(shape, text)


@each_syntax
@each_prompt
def test_forced_calls_follow_free_reasoning_and_the_choice(syntax, prompt):
    shape = shape_of(syntax, prompt, choice="required")
    replies = [valid_calls(shape, text) for text in walks(grammar_for(shape, None, None), 20)]
    assert {name for names in replies for name in names} == {"weather", "note", "now"}
    assert max(map(len, replies)) > 1
    shape = shape_of(syntax, prompt, choice=named("note"), parallel=False)
    assert all(valid_calls(shape, text) == ["note"] for text in walks(grammar_for(shape, None, None), 5))


@each_way_to_write_values
@pytest.mark.parametrize(
    ("name", "value"),
    [
        *(("string", text) for text in ("", "123", "a\n\n<b> </function>\n")),
        *(("maybe", value) for value in (None, "nullable", "None of it", "n", "[x")),
        *(("big_or_text", value) for value in (600, "600 m", "x", "-")),
        *(("one_or_two", value) for value in ([2, 2], "two")),
        *(("anything", value) for value in ({"a": [1]}, 1.5, True, "true story", "3 May")),
        *(("unit", value) for value in ("1", 2, "", False)),
        *(("code", text) for text in ("A1", "x/y")),
        ("searched", "a1,b"),
        ("tags", ["</parameter>", "</arg_value>"]),
        ("place", {"name": "a", "within": {"name": "b"}}),
    ],
)
def test_a_call_as_the_template_writes_it_is_allowed(syntax, name, value):
    shape = shape_of(syntax, tools=[tool("f", VALUES, **DEFINITIONS)], choice="required")
    text = "So.\n</think>\n\n" + call(syntax, "f", **{name: value})
    assert accepts(grammar_for(shape, None, None), text)
    assert result(shape, text) == ("So.", "", [("f", {name: value})])


@each_syntax
def test_a_forced_call_cannot_omit_repeat_or_invent_a_parameter(syntax):
    grammar = grammar_for(shape_of(syntax, NOT_THINKING, choice="required"), None, None)
    right = call(syntax, "weather", city="a", days=1)
    assert accepts(grammar, right)
    for wrong in call(syntax, "weather", days=1), right.replace("days", "city"), right.replace("days", "x"):
        assert not accepts(grammar, wrong)


@pytest.mark.parametrize("arguments", [{"big_or_text": "12"}, {"one_or_two": "[3]"}])
@pytest.mark.parametrize("syntax", UNQUOTED)
def test_a_string_that_would_be_read_as_an_invalid_value_cannot_be_written(syntax, arguments):
    shape = shape_of(syntax, NOT_THINKING, [tool("f", VALUES, **DEFINITIONS)], "required")
    assert not accepts(grammar_for(shape, None, None), call(syntax, "f", **arguments))


@pytest.mark.parametrize("syntax", UNQUOTED)
def test_a_long_string_with_limits_can_come_close_to_its_closing_tag(syntax):
    schema = {"type": ["string", "null"], "minLength": 100, "maxLength": 100_000}
    shape = shape_of(syntax, NOT_THINKING, [tool("f", {"x": schema})], "required")
    matcher = matcher_of(grammar_for(shape, None, None)).deep_copy()
    for byte in call(syntax, "f", x="</p></param></arg_value</parameter\n" * 8 + "<").encode():
        assert matcher.compute_logit_bias()[byte] and matcher.consume_token(byte), matcher.get_error()
    assert matcher.is_accepting()


@each_syntax
@pytest.mark.parametrize("parallel", [True, False])
def test_forced_calls_are_spaced_as_the_template_does_and_a_newline_can_end_them(syntax, parallel):
    tools = [*TOOLS, named("now_and_then")]
    grammar = grammar_for(shape_of(syntax, NOT_THINKING, tools, "required", parallel), None, None)
    made = ("now", {}), ("weather", {"city": "Oslo", "days": 2}), ("now_and_then", {})
    assert accepts(grammar, calls(syntax, *made)) == parallel
    assert accepts(grammar, call(syntax, "now") + "\n") and not accepts(grammar, call(syntax, "now") + "\n\n")


@pytest.mark.parametrize(("reasoning", "gap"), [("qwen3", "\n\n"), ("nemotron_v3", "\n"), ("glm45", "")])
def test_the_reasoning_is_followed_by_the_templates_own_gap_and_content_keeps_its_own(reasoning, gap):
    shape = shape_of(tools=None, constrained=True, reasoning=reasoning)
    grammar = grammar_for(shape, None, {"choice": ["\nyes"]})
    texts = [f"Hm.</think>{'\n' * count}yes" for count in range(5)]
    assert [text for text in texts if accepts(grammar, text)] == [f"Hm.</think>{gap}\nyes"]
    assert parse(shape, f"Hm.</think>{gap}\nyes").content == "\nyes"


@each_syntax
@pytest.mark.parametrize(("prompt", "thought"), [(THINKING, "Hm.</think>\n\n"), (UNDECIDED, "")])
def test_a_strict_tool_leaves_text_free_and_makes_every_call_valid(syntax, prompt, thought):
    shape = shape_of(syntax, prompt, [*strict(TOOLS[:1]), *TOOLS[1:]])
    grammar, right = grammar_for(shape, None, None), call(syntax, "weather", city="Oslo")
    for text in "", "No <tool is <needed>.", right, f"On it.\n\n{right}":
        assert accepts(grammar, thought + text)
    for wrong in call(syntax, "weather", days=1), call(syntax, "wether", city="Oslo"), right[:-1]:
        assert not accepts(grammar, thought + wrong) and not accepts(grammar, f"{thought}On it. {wrong}")
    assert result(shape, f"{thought}On it.\n\n{right}")[1:] == ("On it.", [("weather", {"city": "Oslo"})])
    for text in walks(grammar, 8):
        parser = parse(shape, text)
        assert shape.call_syntax.opening not in parser.content
        assert not parser.calls or valid_calls(shape, text, after_text=True)


def test_parameters_behind_a_reference_or_a_choice_are_enforced():
    forms = [tool("f", {key: VALUES[key]}, [key])["function"]["parameters"] for key in ("count", "short")]
    parameters = {"$ref": "#/$defs/either", "$defs": {"either": {"anyOf": forms}}}
    tools = [{"type": "function", "function": {"name": "f", "parameters": parameters}}]
    shape = shape_of(prompt=NOT_THINKING, tools=tools, choice="required")
    for text in walks(grammar_for(shape, None, None), 10):
        valid_calls(shape, text)


SCHEMA = {"$ref": "#/$defs/place", **DEFINITIONS}
is_place = jsonschema.Draft202012Validator(SCHEMA).is_valid
FORMATS = {
    "json_schema": ({"type": "json_schema", "json_schema": {"name": "p", "schema": SCHEMA}}, None),
    "json_object": ({"type": "json_object"}, None),
    "json": ({"type": "text"}, {"json": json.dumps(SCHEMA), "regex": None}),
    "regex": (None, {"regex": r"\n[<a/]\d* \n"}),
    "choice": (None, {"choice": ["\n\nyes ", "<t", "</think>", '"é\\', ""]}),
    "lark": (None, {"grammar": 'start: "[" start? "]"\n%ignore " "'}),
    "gbnf": (None, {"grammar": 'root ::= "\\n a" [0-9]+'}),
}
FOLLOWS = {
    "json_schema": lambda content: is_place(json.loads(content)),
    "json_object": lambda content: isinstance(json.loads(content), dict),
    "json": lambda content: is_place(json.loads(content)),
    "regex": re.compile(FORMATS["regex"][1]["regex"], re.ASCII).fullmatch,
    "choice": FORMATS["choice"][1]["choice"].__contains__,
    "lark": re.compile(r"[ \[]+[ \]]+").fullmatch,
    "gbnf": re.compile(r"\n a[0-9]+").fullmatch,
}


@each_prompt
@pytest.mark.parametrize("name", FORMATS)
def test_content_follows_its_format_after_free_reasoning(prompt, name):
    shape = shape_of(prompt=prompt, tools=None, constrained=True)
    parsers = [parse(shape, text) for text in walks(grammar_for(shape, *FORMATS[name]), 12)]
    assert all(FOLLOWS[name](parser.content) for parser in parsers)
    expected = {THINKING: {True}, NOT_THINKING: {False}, UNDECIDED: {True, False}}[prompt]
    assert {parser.reasoning is not None for parser in parsers} == expected


@pytest.mark.parametrize("name", FORMATS)
def test_a_raw_prompts_whole_text_follows_the_format(name):
    assert all(map(FOLLOWS[name], walks(grammar_for(None, *FORMATS[name]), 5)))


@each_syntax
@each_prompt
@pytest.mark.parametrize("name", ["json", "lark"])
def test_with_tools_and_a_format_a_reply_is_one_or_the_other(syntax, prompt, name):
    shape, kinds = shape_of(syntax, prompt, constrained=True), set()
    for text in walks(grammar_for(shape, *FORMATS[name]), 16):
        parser = parse(shape, text)
        assert valid_calls(shape, text) if parser.calls else FOLLOWS[name](parser.content)
        kinds.add(bool(parser.calls))
    assert kinds == {True, False}


@pytest.mark.parametrize("text", ['  {"a": 1}', '{  "a": 1}', '{"a":  1}', '{"a": 1}\n'])
def test_there_is_no_whitespace_to_loop_on(text):
    grammar = grammar_for(shape_of(constrained=True, tools=None), {"type": "json_object"}, None)
    assert accepts(grammar, '</think>\n\n{"a": 1, "b":2}')
    assert not accepts(grammar, "</think>\n\n" + text)


def test_a_free_reply_has_no_grammar():
    for unparsed in {"choice": "none"}, {"syntax": "none"}:
        assert grammar_for(shape_of(tools=strict(TOOLS), **unparsed), None, None) is None
    assert grammar_for(shape_of(), {"type": "text"}, None) is grammar_for(None, None, None) is None


@pytest.mark.parametrize(
    ("response_format", "structured_outputs", "cause"),
    [
        ({"type": "yaml"}, None, "one of text, json_object, json_schema"),
        ({"type": "json_schema", "json_schema": {"type": "object"}}, None, '"schema"'),
        ({"type": "json_object", "schema": SCHEMA}, None, "takes no schema"),
        ({"type": "json_object"}, {"regex": "a"}, "not both"),
        (None, {}, "exactly one"),
        (None, {"regex": "a", "choice": ["a"]}, "exactly one"),
        (None, {"choices": ["a"]}, "did you mean 'choice'"),
        (None, {"choice": []}, "non-empty list"),
        (None, {"choice": "ab"}, "non-empty list"),
        (None, {"json": "{"}, "a JSON schema"),
        (None, {"json": {"type": "array", "uniqueItems": True}}, "uniqueItems"),
        (None, {"json": {"$ref": "#/nowhere"}}, "nowhere"),
        (None, {"json": {"const": float("nan")}}, "cannot be enforced"),
        (None, {"regex": "("}, "unclosed group"),
        (None, {"regex": "a\\"}, "lone backslash"),
        (None, {"choice": ["\ud800"]}, "cannot be enforced"),
        (None, {"grammar": "start: missing"}, "missing"),
        (None, {"grammar": "nonsense"}, "no Lark rule named start"),
    ],
)
def test_a_bad_format_is_refused_in_one_line(response_format, structured_outputs, cause):
    with pytest.raises(ValueError, match=cause) as refusal:
        grammar_for(None, response_format, structured_outputs)
    assert "\n" not in str(refusal.value)


@pytest.mark.parametrize(
    ("properties", "more", "cause"),
    [
        ({"x": {"type": "string", "not": {"const": "a"}}}, {}, "not"),
        ({"x": {"$ref": "#/properties/x"}}, {}, "circular"),
        ({"a>b": {}}, {}, "a>b"),
        ({}, {"minProperties": 1}, "minProperties"),
    ],
)
def test_a_tool_that_cannot_be_enforced_is_named(properties, more, cause):
    shape = shape_of(tools=[*TOOLS, *strict([tool("odd", properties, **more)])], choice="required")
    with pytest.raises(ValueError, match=f"tool 'odd' cannot be enforced.*{cause}"):
        grammar_for(shape, None, None)
