"""What a reply's text is parsed into."""

import dataclasses
import json

import jsonschema
import pytest

from hybridserve import CompletionOutput, SamplingParams
from hybridserve.text.events import CallArguments, CallEnd, CallStart, Finish, ReasoningDelta, TextDelta
from hybridserve.text.parsers.parser import ReplyParser
from hybridserve.text.parsers.reply import ChatRequest, ReplyReader
from hybridserve.text.tokenizer import load_tokenizer
from tests.text.parsers.replies import (
    NOT_THINKING,
    SYNTAXES,
    THINKING,
    UNDECIDED,
    UNQUOTED,
    call,
    calls,
    named,
    parse,
    result,
    shape_of,
    summed,
    tool,
    wrapped,
)
from tests.text.test_chat import DEMO

each_syntax = pytest.mark.parametrize("syntax", SYNTAXES)
OSLO = "weather", {"city": "Oslo"}


@pytest.mark.parametrize(
    ("prompt", "text", "reasoning", "content", "end"),
    [
        (THINKING, "a\n\nb\n</think>\n\n  c\n", "a\n\nb", "  c\n", 13),
        (THINKING, "\n</think>\n\nc", "", "c", 9),
        (THINKING, "a</think>b</think>c", "a", "b</think>c", 9),
        (THINKING, "never </thi", "never </thi", "", 11),
        (NOT_THINKING, "<think>a</think>b", None, "<think>a</think>b", 0),
        (UNDECIDED, "\n<think>\na\n</think>\n\nb", "a", "b", 19),
        (UNDECIDED, "\n b <think>a</think>", None, "\n b <think>a</think>", 0),
        (UNDECIDED, "<thi", None, "<thi", 0),
    ],
)
def test_the_end_of_the_prompt_decides_what_is_reasoning(prompt, text, reasoning, content, end):
    assert parse(shape_of(prompt=prompt), *text) == (reasoning, content, [], end)


def test_without_parsers_the_content_is_the_text():
    shape = shape_of("none", reasoning="none")
    text = f"\n a</think>\n\n{call('hermes', 'now')}\n"
    assert result(shape, text) == (None, text, [])


def test_text_is_held_back_only_while_it_could_be_markup():
    parser = ReplyParser(shape_of(), "")
    assert summed(parser.feed("a <b\n</th")).reasoning == "a <b"
    assert summed(parser.feed("ink>\n\nSee <tool_call> x")).content == "See <tool_call> x"
    assert summed(parser.feed(call("qwen3_coder", "now"))).calls == [("now", "{}")]


def test_a_reply_is_read_as_events_in_the_order_of_its_text():
    shape = shape_of("kimi_k2")
    request = ChatRequest("0", "", [], SamplingParams(), None, None, None, shape=shape)
    reader, text = (
        ReplyReader(request, load_tokenizer(DEMO)),
        f"</think>\n\nSo{call('kimi_k2', 'now')}, then <",
    )
    unfinished = CompletionOutput(0, text, [], None, None, None, None)
    assert reader.events(unfinished) == [
        ReasoningDelta(""),
        TextDelta("So"),
        CallStart(0, "functions.now:0", "now"),
        CallArguments(0, "{}"),
        CallEnd(0),
        TextDelta(", then"),
    ]
    assert reader.events(unfinished) == []
    finished = dataclasses.replace(unfinished, finish_reason="length")
    assert reader.events(finished) == [TextDelta(" <"), Finish("length", None, 0)]
    assert reader.events(finished) == []


@each_syntax
def test_two_calls_cut_at_every_position_keep_every_parameter(syntax):
    tags = ["</parameter>", "</arg_value>", "]</TOOLCALL>", "<|tool_call_end|>"]
    first, second = {"city": "São\n Paulo ", "days": 3}, {"text": '"</tool_call>\\', "tags": tags}
    text = f"r\n</think>\n\nOn it.\n\n{calls(syntax, ('weather', first), ('note', second))}\n"
    shape = shape_of(syntax)
    assert result(shape, text) == ("r", "On it.", [("weather", first), ("note", second)])
    for cut in range(len(text)):
        assert parse(shape, text[:cut], text[cut:]) == parse(shape, text)


@each_syntax
@pytest.mark.parametrize(
    "rest", ["", "\n</think>\n\n", "</think>\n\nCALL"], ids=["open", "closed", "repeated"]
)
def test_a_call_inside_the_reasoning_is_returned_once(syntax, rest):
    text = f"I look.\nCALL{rest}".replace("CALL", call(syntax, "weather", city="Oslo"))
    assert result(shape_of(syntax), text) == ("I look.", "", [OSLO])


@each_syntax
def test_reasoning_that_only_speaks_of_calls_stays_reasoning(syntax):
    thought = f"As in {call(syntax, 'example')}, so {call(syntax, 'weather', city='Rome')[:-35]}."
    text = f"{thought}</think>{call(syntax, 'weather', city='Oslo')}"
    assert result(shape_of(syntax), text) == (thought, "", [OSLO])


@pytest.mark.parametrize(
    ("syntax", "inside"),
    [
        ("hermes", '\n[\n{"arguments": {"city": "Oslo"}, "name": "weather"}\n]\n'),
        ("nemotron_json", '{"name": "weather", "arguments": {"city": "Oslo"}}'),
        ("nemotron_json", ' [{"name": "weather", "arguments": "{\\"city\\": \\"Oslo\\"}"}] '),
        ("glm47", "weather\n<arg_key>city</arg_key>\n<arg_value>Oslo</arg_value>\n"),
        (
            "kimi_k2",
            " <|tool_call_begin|> weather:12 <|tool_call_argument_begin|>"
            ' {"city": "Oslo"} <|tool_call_end|> ',
        ),
    ],
)
def test_a_call_may_be_spelt_more_loosely_than_its_template_does(syntax, inside):
    assert result(shape_of(syntax, NOT_THINKING), wrapped(syntax, inside)) == (None, "", [OSLO])


@each_syntax
def test_a_name_may_have_the_punctuation_of_an_id(syntax):
    name = "functions.files-v2.read:all"
    assert result(shape_of(syntax, NOT_THINKING), call(syntax, name))[2] == [(name, {})]


@pytest.mark.parametrize(
    ("inside", "arguments"),
    [
        ('{"name":"now"}', "{}"),
        ('{"arguments" : {"x":1e999,"y":1.10} , "name":"now"}', '{"x":1e999,"y":1.10}'),
        ('{"name": "now", "arguments": "{\\"x\\": 1}"}', '{"x": 1}'),
    ],
)
def test_json_arguments_come_as_they_were_written(inside, arguments):
    parser = parse(shape_of("hermes", NOT_THINKING), f"<tool_call>{inside}</tool_call>")
    assert parser.calls == [("now", arguments)]


def optional(kind):
    return {"anyOf": [{"type": kind}, {"type": "null"}]}


def read_as(schema, written, syntax="qwen3_coder", **more):
    tools = [tool("f", {"x": schema}, **more)]
    ((_, arguments),) = result(shape_of(syntax, NOT_THINKING, tools), call(syntax, "f", x=written))[2]
    return arguments, tools[0]["function"]["parameters"]


@pytest.mark.parametrize(
    ("schema", "written", "value"),
    [
        (optional("integer"), "5", 5),
        (optional("integer"), "None", None),
        (optional("string"), "123", "123"),
        (optional("string"), "null", None),
        (optional("array"), '[1, "a"]', [1, "a"]),
        ({"$ref": "#/$defs/a~1b"}, '{"y": 1}', {"y": 1}),
        ({"allOf": [{"$ref": "#/$defs/code"}], "description": "d"}, "007", "007"),
        ({"oneOf": [{"$ref": "#/$defs/code"}, {"type": "boolean"}]}, "7", "7"),
        ({"type": ["number", "null"]}, " 1.5 ", 1.5),
        ({"type": ["string", "integer"]}, "12", 12),
        ({"type": ["string", "integer"]}, "1.10", "1.10"),
        ({"type": ["string", "integer"]}, "12e4567", "12e4567"),
        ({"anyOf": [{"type": "string"}, {"const": False}]}, "true", "true"),
        ({"anyOf": [{"type": "string"}, {"enum": [0, True]}]}, "1", "1"),
        ({"type": "string"}, '{"a": true', '{"a": true'),
        ({"type": "string"}, "\n true\n", "\n true\n"),
        ({"type": "string"}, "", ""),
        ({"type": "boolean"}, "True", True),
        ({"enum": ["1", 2]}, "1", "1"),
        ({"enum": ["1", 2]}, "2", 2),
        ({}, "[2]", [2]),
        ({}, "NaN", "NaN"),
    ],
)
@pytest.mark.parametrize("syntax", UNQUOTED)
def test_a_parameter_has_its_schemas_type(syntax, schema, written, value):
    definitions = {"a/b": {"type": "object"}, "code": {"type": "string"}}
    arguments, parameters = read_as(schema, written, syntax, **{"$defs": definitions})
    assert json.dumps(arguments) == json.dumps({"x": value})
    jsonschema.validate(arguments, parameters)


@pytest.mark.parametrize(("kind", "value"), [("str", "1"), ("STRING", "1"), ("int", 1), ("bool", "1")])
def test_a_type_may_have_pythons_name_or_geminis(kind, value):
    assert read_as({"type": kind}, "1")[0] == {"x": value}


@pytest.mark.parametrize("written", ["null", "None"])
def test_null_is_text_only_where_text_is_allowed(written):
    assert read_as({"type": "integer"}, written)[0] == {"x": None}
    assert read_as({"type": ["integer", "string"]}, written)[0] == {"x": written}


@pytest.mark.parametrize("written", ["NaN", "-Infinity", "[NaN]", "three"])
def test_a_value_that_does_not_fit_its_type_is_a_string(written):
    assert read_as({"type": ["number", "array"]}, written)[0] == {"x": written}


@pytest.mark.parametrize(
    "schema",
    [
        {"$ref": "#/properties/x"},
        {"$ref": "#/no"},
        {"$ref": 1},
        {"type": "whole"},
        {"anyOf": 1},
        {"enum": 1},
        1,
    ],
)
def test_a_faulty_schema_does_not_lose_the_call(schema):
    assert read_as(schema, "1")[0] == {"x": 1}


@each_syntax
def test_tool_choice_none_parses_no_calls(syntax):
    text = call(syntax, "now")
    assert result(shape_of(syntax, choice="none"), f"{text}</think>{text}") == (text, text, [])


@each_syntax
def test_without_parallel_calls_the_first_is_kept(syntax):
    text = f"</think>{calls(syntax, OSLO, ('now', {}))}"
    assert result(shape_of(syntax, parallel=False), text) == ("", "", [OSLO])


@each_syntax
def test_under_a_grammar_a_call_is_only_where_the_grammar_puts_one(syntax):
    written = call(syntax, "weather", city="Oslo")
    shape, content = shape_of(syntax, constrained=True), f"\n {written}\n"
    assert result(shape, f"{written}</think>\n\n{content}") == (written, content, [])
    assert result(shape, f"{written}</think>\n\n{written}") == (written, "", [OSLO])


@pytest.mark.parametrize(
    ("request_", "cause"),
    [
        ({"tools": "now"}, "must be a list"),
        ({"tools": [{"name": "f"}]}, "Tool 0 must be"),
        ({"tools": [{"type": "custom", "function": {"name": "f"}}]}, "Tool 0 must be"),
        ({"tools": [named("a>b")]}, "name of tool 0"),
        ({"tools": [named("f"), named("f")]}, "Two tools are named 'f'"),
        ({"tools": [tool("f", {}, type="array")]}, "schema of an object"),
        ({"choice": "always"}, "tool_choice must be"),
        ({"choice": named("wether")}, "did you mean 'weather'"),
        ({"choice": "required", "tools": []}, "no tools"),
        ({"choice": "required", "syntax": "none"}, "only with a tool_call_parser"),
        ({"parallel": "no"}, "parallel_tool_calls"),
    ],
)
def test_bad_tools_and_choices_are_refused(request_, cause):
    with pytest.raises(ValueError, match=cause):
        shape_of(**request_)
