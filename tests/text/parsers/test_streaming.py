"""Replies cut at every position: split there, ended there, or started there by the prompt."""

import dataclasses
import json
import random

import pytest

from hybridserve import CompletionOutput, RequestOutput, SamplingParams
from hybridserve.text.events import CallStart, Finish
from hybridserve.text.parsers.parser import ReplyParser
from hybridserve.text.parsers.reply import ChatRequest, ReplyReader
from tests.text.parsers.replies import (
    NOT_THINKING,
    SYNTAXES,
    THINKING,
    UNDECIDED,
    UNQUOTED,
    call,
    calls,
    decoded,
    parse,
    result,
    shape_of,
    summed,
    tool,
)

each_syntax = pytest.mark.parametrize("syntax", SYNTAXES)
ENDS = "}", '"}'
WORDS = (
    "word",
    " ",
    "\n",
    "é😀",
    '"',
    "\\",
    "'",
    "<",
    "}",
    "12",
    " </parameter> x",
    " </arg_value> x",
    "</think>",
)


def replies(syntax, count):
    """Yields random replies, each with its text."""
    rng = random.Random(syntax)

    def words():
        return "".join(rng.choices(WORDS, k=rng.randrange(5)))

    for _ in range(count):
        reasoning, content = rng.choice(["", "Hm <b>.\n\nSo."]), rng.choice(["", "On it <", "a\n\nb"])
        choices = [
            ("weather", {"days": rng.randrange(200), "city": words()}),
            ("note", {"text": words(), "tags": [words(), words()]}),
            ("now", {}),
        ]
        made = rng.sample(choices, rng.randint(1, 2))
        text = f"{reasoning}\n</think>\n\n{content}{'\n\n' * bool(content)}{calls(syntax, *made)}"
        yield (reasoning, content, made), text


@each_syntax
def test_wherever_a_reply_is_split_its_events_add_up_to_it(syntax):
    shape = shape_of(syntax)
    for reply, text in replies(syntax, 6):
        assert result(shape, text) == reply
        whole = parse(shape, text)
        for cut in range(len(text)):
            assert parse(shape, text[:cut], text[cut:]) == whole


@each_syntax
def test_wherever_a_reply_is_cut_off_it_keeps_the_start_of_the_whole(syntax):
    shape = shape_of(syntax)
    for _, text in replies(syntax, 6):
        whole, streamed, so_far = parse(shape, text), ReplyParser(shape, ""), []
        for cut in range(1, len(text)):
            so_far += streamed.feed(text[cut - 1])
            reasoning, content, made, _ = parse(shape, text[:cut], cut_off=True)
            sent = summed(so_far).calls  # whose last may wait for what follows its closing tags
            assert made in (
                sent,
                *([*sent[:-1], (name, partial + end)] for name, partial in sent[-1:] for end in ENDS),
            )
            if not made:  # nothing is lost
                assert "".join(f"{reasoning}{content}".split()) == "".join(
                    text[:cut].replace("</think>", "", 1).split()
                )
                continue
            name, arguments = whole.calls[len(made) - 1]
            assert made[:-1] == whole.calls[: len(made) - 1]
            assert made[-1][0] == name and arguments.startswith(made[-1][1])
            # Only the start of a call whose name is not yet known is left in the text.
            assert reasoning == whole.reasoning and text[:cut].rstrip().endswith(
                content.removeprefix(whole.content).strip()
            )


@each_syntax
def test_wherever_the_prompt_ends_the_reply_is_the_rest(syntax):
    for (reasoning, content, made), text in replies(syntax, 3):
        for cut in range(len(text)):
            shape = shape_of(syntax, UNDECIDED, continued=f"<think>\n{text[:cut]}")
            rest = parse(shape, text[cut:])
            assert (rest.reasoning or "").strip() == reasoning[cut:].strip()
            assert rest.content.strip() == content[max(cut - len(reasoning) - 11, 0) :].strip()
            left = [(name, decoded(arguments)) for name, arguments in rest.calls]
            assert left == made[len(made) - len(left) :]
            assert len(left) >= sum(cut <= text.rindex(name) + len(name) for name, _ in made)


@pytest.mark.parametrize(
    ("prompt", "continued", "text", "reasoning", "content"),
    [
        (THINKING, "Let me", " see.\n</think>\n\nYes", " see.", "Yes"),
        (UNDECIDED, "<think>Let me\n", "\nsee</think>Yes", "\nsee", "Yes"),
        (NOT_THINKING, "<think>Let me", " see</think>Yes", " see", "Yes"),
        (UNDECIDED, "<think>a</think>It is", " so</think>", None, " so</think>"),
        (NOT_THINKING, "It is\n", "\n  so", None, "\n  so"),
        (UNDECIDED, "The tag is", "<think>a</think>", None, "<think>a</think>"),
        (NOT_THINKING, "The tag is <think>", " itself", None, " itself"),
    ],
)
def test_a_continued_message_decides_what_is_reasoning(prompt, continued, text, reasoning, content):
    assert result(shape_of(prompt=prompt, continued=continued), text) == (reasoning, content, [])


@each_syntax
def test_a_call_that_the_prompt_leaves_open_is_reported_in_full(syntax):
    first, second = ("now", {}), ("weather", {"city": "Oslo", "days": 2})
    written, _, rest = calls(syntax, first, second).partition("Os")
    assert result(shape_of(syntax, NOT_THINKING, continued=written + "Os"), rest) == (None, "", [second])


def arguments_so_far(shape, text):
    return [arguments for _, arguments in summed(ReplyParser(shape, "").feed(text)).calls]


@each_syntax
@pytest.mark.parametrize(
    "arguments", [{"text": "Dear Sam"}, {"tags": ["a", "Dear Sam"]}, {"other": "Dear Sam"}]
)
def test_arguments_are_sent_as_they_are_written(syntax, arguments):
    written = call(syntax, "note", **arguments).partition("Sam")[0]
    expected = json.dumps(arguments).partition("Sam")[0]
    assert arguments_so_far(shape_of(syntax, NOT_THINKING), written) == [expected]


@pytest.mark.parametrize("syntax", UNQUOTED)
@pytest.mark.parametrize(("written", "sent"), [("12", ""), ("12 m", '"12 m'), ("[1", ""), ("[x]", '"[x]')])
def test_a_value_waits_only_while_its_type_is_open(syntax, written, sent):
    shape = shape_of(syntax, NOT_THINKING, [tool("f", {"x": {}})])
    assert arguments_so_far(shape, call(syntax, "f", x=written + "@").partition("@")[0]) == [f'{{"x": {sent}']


@each_syntax
def test_a_call_waits_only_while_it_repeats_one_in_the_reasoning(syntax):
    drafted = f"{call(syntax, 'note', text='Dear Sam')}</think>"
    shape, written = shape_of(syntax), call(syntax, "note", text="Dear Sue")
    assert arguments_so_far(shape, drafted + written[: written.index("Sue") + 1])[1:] == []
    assert arguments_so_far(shape, drafted + written[: written.index("Sue") + 2])[1:] == ['{"text": "Dear Su']


@each_syntax
def test_a_call_that_is_cut_off_in_the_reasoning_keeps_its_arguments(syntax):
    text = "So.\n" + call(syntax, "note", text="Dear Sam").partition("Sam")[0]
    assert parse(shape_of(syntax), text, cut_off=True)[:3] == ("So.", "", [("note", '{"text": "Dear ')])


@pytest.mark.parametrize(
    ("ending", "reason", "stop", "finish", "arguments"),
    [
        ("Os", "length", None, "length", '{"city": "Os'),
        ("Os", "stop", None, "length", '{"city": "Os'),
        ("Os", "abort", None, "abort", '{"city": "Os'),
        ("Oslo</arg_value>", "length", None, "length", '{"city": "Oslo'),
        ("Oslo</arg_value>", "stop", "<arg_key>", "length", '{"city": "Oslo'),
        ("Oslo</arg_value>", "stop", "</tool_call>", "stop", '{"city": "Oslo"}'),
        ("Oslo</arg_value>", "stop", None, "stop", '{"city": "Oslo"}'),
    ],
)
def test_an_unfinished_call_finishes_with_length_in_events_and_outputs(
    ending, reason, stop, finish, arguments
):
    request = ChatRequest(
        "0", "", [], SamplingParams(), None, None, None, shape=shape_of("glm47", NOT_THINKING)
    )
    text = f"<tool_call>weather<arg_key>city</arg_key><arg_value>{ending}"
    reply = CompletionOutput(0, text, [], None, None, reason, stop)
    events = ReplyReader(request, None).events(reply)
    assert isinstance(events[0], CallStart) and events[-1] == Finish(finish, stop, 0)

    output, reader = (
        RequestOutput("0", "", [], None, [reply], True, 0, None, None),
        ReplyReader(request, None),
    )
    earlier = dataclasses.replace(reply, text=text[:-1], finish_reason=None)
    assert reader.read(dataclasses.replace(output, outputs=[earlier])).outputs[0].finish_reason is None
    (read,) = reader.read(output).outputs
    assert (read.finish_reason, [made.arguments for made in read.tool_calls]) == (finish, [arguments])
