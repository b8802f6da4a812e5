"""What holds for every text, however it is split."""

import re

from hypothesis import given, settings
from hypothesis import strategies as st

from tests.text.parsers.replies import (
    NOT_THINKING,
    SYNTAXES,
    THINKING,
    UNDECIDED,
    call,
    parse,
    shape_of,
)

MARKUP = [
    *("<think>", "</think>", "<tool_call>", "</tool_call>", "<function=note>", "</function>", "</parameter>"),
    *(
        "<parameter=tags>",
        "<parameter=x>",
        '{"name": "note", "arguments": ',
        "NaN",
        "\n\n",
        *'<>{}[]"\\\n `,',
    ),
    *("<TOOLCALL>[", "]</TOOLCALL>", "<arg_key>tags</arg_key>", "<arg_value>", "</arg_value>", "note"),
    *(
        "<|tool_calls_section_begin|>",
        "<|tool_call_begin|>",
        "<|tool_call_end|>",
        "<|tool_calls_section_end|>",
    ),
]
FRAGMENTS = st.sampled_from(MARKUP) | st.text(max_size=3)


@st.composite
def cases(draw):
    syntax = draw(st.sampled_from(SYNTAXES))
    shape = shape_of(
        syntax,
        draw(st.sampled_from([THINKING, NOT_THINKING, UNDECIDED])),
        choice=draw(st.sampled_from(["auto", "auto", "auto", "none", "required"])),
        parallel=draw(st.booleans()),
        constrained=draw(st.sampled_from([False, False, True])),
        reasoning=draw(st.sampled_from(["qwen3", "nemotron_v3", "glm45"])),
    )
    values = st.lists(FRAGMENTS, max_size=3).map("".join)
    calls = st.builds(lambda a, b: call(syntax, "note", text=a, tags=b), values, values | st.lists(values))
    cut_calls = st.builds(lambda text, cut: text[:cut], calls, st.integers(0, 160))
    text = "".join(draw(st.lists(st.just("</think>\n\n") | FRAGMENTS | calls | cut_calls, max_size=8)))
    cuts = sorted(draw(st.lists(st.integers(0, len(text)), max_size=10)))
    return shape, [text[start:end] for start, end in zip([0, *cuts], [*cuts, len(text)], strict=True)]


@settings(max_examples=300, derandomize=True, deadline=None, database=None)
@given(cases())
def test_results_ignore_the_split_and_lose_no_text(case):
    shape, pieces = case
    text = "".join(pieces)
    final = reasoning, content, calls, end = parse(shape, text)
    assert parse(shape, *pieces) == parse(shape, *text) == final
    assert parse(shape, *pieces, cut_off=True) == parse(shape, text, cut_off=True)
    assert shape.parallel_calls or len(calls) <= 1
    assert (reasoning is None) == (end == 0) or not text
    if not calls:
        opening = "" if shape.starts_in_reasoning else r"\s*<think>"
        thought = "" if reasoning is None else rf"{opening}\n*{re.escape(reasoning)}\n*(</think>\n*|\Z)"
        assert re.fullmatch(thought + re.escape(content), text)
