"""Calls as models really write them: what has one meaning is read, and nothing gives wrong arguments."""

import dataclasses
import itertools
import json
import re

import pytest

from tests.text.parsers.replies import (
    NOT_THINKING,
    PARTIAL,
    SYNTAXES,
    THINKING,
    TOOLS,
    UNQUOTED,
    call,
    calls,
    parse,
    result,
    shape_of,
    tool,
    wrapped,
)

each_syntax = pytest.mark.parametrize("syntax", SYNTAXES)
TEXT = {"type": "string"}
SAVE = tool("save", {"path": TEXT, "text": TEXT, "mode": {"type": "integer"}}, ["path", "text"])
OFFERED = [*TOOLS, SAVE]
OSLO, SAVED = ("weather", {"city": "Oslo"}), ("save", {"path": "a.txt", "text": "Hi", "mode": 7})
TAGS = (
    *("</parameter>", "</function>", "</tool_call>", "<tool_call>", "<parameter=other>", "<function=save>"),
    *("</arg_value>", "<arg_value>", "<arg_key>", "</think>", "<think>", "</TOOLCALL>", "<|tool_call_end|>"),
)
FILES = [
    *(
        form.format(tag)
        for tag in TAGS
        for form in ("Close it with {} and move on.", "a\n{}\nb", "{}", "a {}")
    ),
    *("", " ", "\n", "\n\n  indented\n\n", "\ttab \r\n", "null", '"quoted" \\n \\', "<a>&amp;</a>", "é😀"),
    "<parameters>\n  <parameter>x</parameter>\n  <parameter>y</parameter>\n</parameters>",
]


def read(syntax, text, prompt=NOT_THINKING):
    return result(shape_of(syntax, prompt, OFFERED), text)


@each_syntax
@pytest.mark.parametrize("prompt", [NOT_THINKING, THINKING], ids=["content", "reasoning"])
def test_a_value_is_kept_exactly_whatever_tags_it_has(syntax, prompt):
    for text in FILES:
        for arguments in {"path": "a", "text": text}, {"text": text, "path": "a"}:
            assert read(syntax, call(syntax, "save", **arguments), prompt)[2] == [("save", arguments)]


@each_syntax
def test_a_value_can_have_whole_calls_in_it(syntax):
    example = calls(syntax, SAVED, ("now", {}), OSLO)
    for text in example, f"Like this:\n{example}\nSee?", json.dumps(example):
        made = "save", {"text": text, "path": "README"}
        assert read(syntax, calls(syntax, made, OSLO)) == (None, "", [made, OSLO])


def test_closing_tags_within_a_line_of_a_value_are_text():
    for text in (
        "End with </parameter></function></tool_call> now",
        "<parameter=a>1</parameter><parameter=path>2",
    ):
        made = "save", {"text": text, "path": "a"}
        assert read("qwen3_coder", calls("qwen3_coder", made))[2] == [made]


@pytest.mark.parametrize("syntax", UNQUOTED)
def test_the_tags_that_end_a_call_are_text_while_a_required_parameter_is_to_come(syntax):
    ending = call(syntax, "save", text="@").partition("@")[2]
    for text in f"End with{ending} and stop.", "<parameter=mode>":
        made = "save", {"text": text, "path": "a"}
        assert read(syntax, calls(syntax, made))[2] == [made]


@pytest.mark.parametrize("syntax", UNQUOTED)
def test_the_tags_that_end_a_call_are_text_if_their_value_is_closed_again(syntax):
    ending = call(syntax, "save", text="@").partition("@")[2]
    for text in f'1{ending}"""\nassert parse(text)', f"a{ending}\nb{ending}\nc":
        made = "save", {"path": "a", "text": text}
        assert read(syntax, calls(syntax, made, OSLO)) == (None, "", [made, OSLO])
    stutter = calls(syntax, OSLO) + ending
    assert read(syntax, stutter)[2] == [("weather", PARTIAL)]


@each_syntax
@pytest.mark.parametrize("cut_off", [False, True])
def test_text_after_a_call_leaves_the_call_whole(syntax, cut_off):
    after = "\nIt ends with </parameter> or </arg_value>, as ever"
    reply = parse(shape_of(syntax, NOT_THINKING), *calls(syntax, OSLO), after, cut_off=cut_off)
    assert reply[:3] == (None, after, [("weather", '{"city": "Oslo"}')])


@pytest.mark.parametrize(
    ("syntax", "right", "slip"),
    [
        *(
            ("qwen3_coder", f"{value}\n</parameter>", f"{value}\n{closer}")
            for value in ("Dear", "Sam")
            for closer in ("</param>", "<parameter>", "</invoke>")
        ),
        ("qwen3_coder", "Sam\n</parameter>", "Sam\n</to>"),
        *(
            ("qwen3_coder", "<parameter=to>", key)
            for key in ('<parameter name="to">', "<to>", "to>", "<parameter=to=Sam>")
        ),
        ("qwen3_coder", "<parameter=to>", "</function>\n<parameter=to>"),
        ("qwen3_coder", "<parameter=text>", "</function>\n<parameter=text>"),
        ("qwen3_coder", "7\n", "7\n</parameter>\n"),
        ("qwen3_coder", "Sam\n</parameter>\n", ""),
        ("glm47", "Dear</arg_value>", "Dear</arg_key>"),
        ("glm47", "<arg_key>to", "to"),
        ("glm47", "<arg_key>to", "</tool_call><arg_key>to"),
        ("glm47", "<arg_value>Sam</arg_value>", ""),
        ("hermes", ', "to"', '}}\n, "to"'),
        ("hermes", ', "to"', '}\n"to"'),
        ("hermes", ', "arguments": ', "}\n"),
        ("hermes", "Dear", 'x = "}}\nDear'),
        ("kimi_k2", '{"text"', '{}{"text"'),
    ],
)
def test_no_slip_loses_an_optional_argument_or_puts_markup_in_one(syntax, right, slip):
    shape = shape_of(syntax, NOT_THINKING, [tool("f", {"text": TEXT, "n": {"type": "integer"}, "to": TEXT})])
    text = call(syntax, "f", text="Dear", n=7, to="Sam").replace(right, slip)
    assert result(shape, text)[2] == [("f", PARTIAL)]


def test_a_parameter_on_one_line_ends_a_value_that_lacks_its_closing_tag():
    text = call("qwen3_coder", "weather", city="Oslo").replace(
        "</parameter>", "<parameter=days>2</parameter>"
    )
    assert read("qwen3_coder", text)[2] == [("weather", {"city": "Oslo", "days": 2})]


CLOSERS = r"</parameter>\n|</function>\n|</tool_call>|</arg_value>|</TOOLCALL>|<\|tool_call\w*_end\|>"


@each_syntax
def test_a_call_may_lack_any_one_or_two_of_its_closing_tags(syntax):
    text = calls(syntax, SAVED, OSLO)
    spans = [found.span() for found in re.finditer(CLOSERS, text)]
    for (a, b), (c, d) in itertools.combinations_with_replacement(spans, 2):
        made = read(syntax, text[:a] + text[b:c] + text[d:])[2]
        if a == c or syntax != "glm47":
            assert made == [SAVED, OSLO], text[:a] + text[b:c] + text[d:]
        assert all(each in (SAVED, OSLO) or each[1] == PARTIAL for each in made)


@pytest.mark.parametrize(
    ("syntax", "text"),
    [
        ("qwen3_coder", "<function=weather>\n<parameter=city>\nOslo\n</parameter>\n</function>"),
        (
            "qwen3_coder",
            "<function=weather>\n<parameter=city>\nOslo\n</parameter>\n</function>\n</tool_call>",
        ),
        ("qwen3_coder", "<function=weather><parameter=city>Oslo</parameter></function>"),
        (
            "qwen3_coder",
            "<tool_call><function=weather><parameter=city>\nOslo</parameter></function></tool_call>",
        ),
        (
            "qwen3_coder",
            "<tool_call>\n<function=weather>\n<parameter=city>\nOslo\n</parameter/>\n</function>",
        ),
        ("qwen3_coder", "<tool_call>\n<function=weather>\n<parameter=city>\nOslo\n</parameter\n</function>"),
        ("qwen3_coder", "<function=weather>" + "<parameter=city>Oslo</parameter>" * 2 + "</function>"),
        ("qwen3_coder", call("qwen3_coder", '"weather"', **{'"city"': "Oslo"})),
        ("glm47", call("glm47", "weather ", **{" city": "Oslo"})),
        ("qwen3_coder", call("hermes", "weather", city="Oslo")),
        ("glm47", call("hermes", "weather", city="Oslo")),
        ("glm47", "<tool_call>weather<arg_key>city</arg_key>Oslo</arg_value></tool_call></tool_call>"),
        ("hermes", "<tool_call>\n[\n{'arguments': {'city': 'Oslo'}, 'name': 'weather'}\n]\n</tool_call>"),
        ("hermes", '<tool_call>{"type": "function", "name": "weather", "parameters": {"city": "Oslo"}}'),
        (
            "hermes",
            '<tool_call>\n```json\n{"name": "weather", "arguments": {"city": "Oslo"}}\n```\n</tool_call>',
        ),
        ("hermes", '<tool_call>{name: "weather", arguments: {city: "Oslo",},}</tool_call>'),
        ("hermes", '<tool_call>{"name": "weather", "arguments": {"city": "Oslo"}\n</tool_call>'),
        ("hermes", '<tool_call>{"name": "weather", "arguments": {"city": "Oslo"}}}\n</tool_call>'),
        ("hermes", """<tool_call>{"name": "weather", "arguments": "{'city': 'Oslo'}"}</tool_call>"""),
        ("nemotron_json", '<TOOLCALL>[{"name": "weather", "arguments": {"city": "Oslo"}},</TOOLCALL>'),
        ("kimi_k2", '<|tool_call_begin|>functions.weather<|tool_call_argument_begin|>{"city": "Oslo"}'),
        ("kimi_k2", wrapped("kimi_k2", "<|tool_call_begin|>weather:0 {'city': 'Oslo'}<|tool_call_end|>")),
    ],
)
def test_a_slip_with_one_meaning_is_read(syntax, text):
    assert read(syntax, f"So. {text}") == (None, "So.", [OSLO])


@pytest.mark.parametrize(
    "value",
    [
        True,
        None,
        -1.5e-7,
        "it's",
        'a "b"',
        "both ' and \"",
        "\\ \n\t\x00\x7f",
        "é\u200b\U000e0001",
        [{"a": [False]}],
    ],
)
@each_syntax
def test_pythons_literals_are_read_as_python_reads_them(syntax, value):
    arguments = {"tags": [value]}
    text = call(syntax, "note", **arguments).replace(json.dumps([value]), repr([value]))
    assert read(syntax, text)[2] == [("note", arguments)]


@pytest.mark.parametrize(
    ("written", "text"),
    [('"a\n\tb"', "a\n\tb"), (r'"\d+\.py"', r"\d+\.py"), (r'"it\'s"', "it's"), (r'"\ud83d\ude00"', "😀")],
)
@pytest.mark.parametrize("quote", [str, json.dumps], ids=["object", "string"])
def test_a_json_string_may_have_raw_newlines_and_stray_backslashes(written, text, quote):
    inside = f'{{"name": "note", "arguments": {quote(f"""{{"text": {written}}}""")}}}'
    assert read("hermes", wrapped("hermes", inside))[2] == [("note", {"text": text})]


@pytest.mark.parametrize(
    ("syntax", "inside"),
    [
        ("hermes", '{"name": "now", "arguments": {"x": NaN}}'),
        ("hermes", '{"name": "now", "arguments": [1]}'),
        ("hermes", '{"name": "now", "argument": {"x": 1}}'),
        ("hermes", '{"name": "now", "arguments": {"x": 1}, "y": 2}'),
        ("hermes", '{"name": "now", "arguments": {"x": 1}}, "y": 2}'),
        ("hermes", '{"name": "now", "arguments": {"x": "say "hi" now"}}'),
        ("hermes", '{"name": "now", "arguments": {"x": "print("}}")"}}'),
        ("hermes", r'{"name": "now", "arguments": {"x": "C:\users\new"}}'),
        ("hermes", '{"name": "now", "arguments": {"x": 1}, "name": "note"}'),
        ("hermes", '{"name": "now", "arguments": "{} {}"}'),
        ("hermes", '{"name": "now", "arguments": {"x": [1'),
        pytest.param(
            "hermes", '{"name": "now", "arguments": {"x": ' + "[" * 2000 + "]" * 2000 + "}}", id="deep"
        ),
        pytest.param("hermes", '{"name": "now", "arguments": {"x": ' + "1" * 5000 + "}}", id="long number"),
        ("qwen3_coder", "<function=now>\nx=1\n</function>"),
        ("qwen3_coder", "<function=now>\n<parameter=x>1</parameter><parameter=x>2</parameter></function>"),
        (
            "qwen3_coder",
            "<function=now>\n<parameter=x>1</parameter>\n<parameter=y: 2\n</parameter></function>",
        ),
        ("qwen3_coder", '<function=note>\n<parameter=tags>\n["a", b]\n</parameter>\n</function>'),
        *(
            ("qwen3_coder", f"<function=save>\n<parameter=path>\na\n{slip}\nHi\n</parameter>\n</function>")
            for slip in (
                *("</path>\n<parameter=text>", "</parameter1>\n<parameter=text>"),
                *("</parameter>\nand\n<parameter=text>", '</parameter>\n<parameter name="text">'),
            )
        ),
        ("glm47", "now<arg_key></arg_key><arg_value>1</arg_value>"),
        ("kimi_k2", "<|tool_call_begin|>functions.now:0<|tool_call_argument_begin|>[]<|tool_call_end|>"),
        ("kimi_k2", "<|tool_call_begin|>functions.now:0<|tool_call_argument_begin|>{x}<|tool_call_end|>"),
    ],
)
def test_a_call_beyond_repair_is_never_whole_and_spares_the_next(syntax, inside):
    _, content, made = read(syntax, f"{wrapped(syntax, f'\n{inside}\n')}\n{calls(syntax, OSLO)}")
    assert (content, [arguments for _, arguments in made]) == ("", [PARTIAL, OSLO[1]])


@pytest.mark.parametrize("syntax", UNQUOTED)
def test_a_value_that_the_model_never_closes_is_not_whole(syntax):
    text = call(syntax, "note", text="Dear Sam")
    assert read(syntax, text[: text.index("Sam")])[2] == [("note", PARTIAL)]


@pytest.mark.parametrize(
    ("syntax", "text"),
    [
        *((syntax, f"Write `{calls(syntax, OSLO)}` for that.") for syntax in SYNTAXES),
        *(
            (syntax, f"Calls go {wrapped(syntax, inside)}.")
            for syntax in SYNTAXES
            for inside in (" and ", "...")
        ),
        ("hermes", wrapped("hermes", '{"name": <function-name>, "arguments": <args>}')),
        ("hermes", wrapped("hermes", '{"name": "example", "arguments": {...}}')),
        *(
            ("hermes", wrapped("hermes", inside))
            for inside in ('{"name": "\\ud800"}', '{"name": "now}', "{}")
        ),
        ("qwen3_coder", "It starts with <tool_call><function=now> and goes on."),
        ("qwen3_coder", "The <function=now> tag, or <function=now>"),
        ("qwen3_coder", "<function=other>\n</function>"),
        ("qwen3_coder", "```\n<function=now>\n</function>\n```"),
        ("qwen3_coder", wrapped("qwen3_coder", "<function=now\n</function>")),
        ("nemotron_json", wrapped("nemotron_json", '[["name", "now"]]')),
        ("glm47", wrapped("glm47", "now<arg_value>1</arg_value>")),
        ("kimi_k2", wrapped("kimi_k2", "<|tool_call_begin|>call_12<|tool_call_argument_begin|>{}")),
    ],
)
def test_what_only_speaks_of_calls_is_text_and_spares_the_next(syntax, text):
    assert read(syntax, text) == (None, text, [])
    assert read(syntax, f"{text}\n{calls(syntax, OSLO)}") == (None, text, [OSLO])


@each_syntax
def test_a_call_may_follow_code_or_lie_in_a_fence(syntax):
    for before in "Run `ls`", "```\nls\n```", "```xml\n":
        assert read(syntax, before + calls(syntax, OSLO))[2] == [OSLO]


@each_syntax
def test_a_draft_that_the_reasoning_drops_is_reasoning(syntax):
    draft = calls(syntax, SAVED)
    for cut in range(draft.index("Hi") + 2):
        thought = f"Say {draft[:cut]}."
        for answer, made in (calls(syntax, OSLO), [OSLO]), (call(syntax, "now"), [("now", {})]), ("No.", []):
            content = "" if made else answer
            assert read(syntax, f"{thought}</think>\n\n{answer}", THINKING) == (thought, content, made)


@each_syntax
def test_the_end_of_the_reasoning_that_a_budget_forces_is_never_an_argument(syntax):
    shape = dataclasses.replace(shape_of(syntax), budgeted=True)
    assert result(shape, call(syntax, "note", text="Dear</think>Sam"))[2] == []


@each_syntax
def test_a_whole_call_of_an_unknown_function_is_reported(syntax):
    assert read(syntax, calls(syntax, ("other", {"x": 1}), OSLO)) == (None, "", [("other", {"x": 1}), OSLO])
