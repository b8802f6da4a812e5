"""A reply's events as content blocks."""

import json

import pytest

from hybridserve.server.anthropic_api.content import Content, arguments_of, reasoning_of
from hybridserve.text.events import CallArguments, CallEnd, CallStart, Finish, ReasoningDelta, TextDelta
from tests.server.anthropic_api.talk import streamed_blocks

STOP, LENGTH = Finish("stop", None, 0), Finish("length", None, 0)
ARGUMENTS = '{"path": "a}.txt", "options": {"lines": [1, 2]} }'


def rendered(events, display="shown"):
    content = Content(display)
    streamed = streamed_blocks([each for event in events for each in content.render([event])])
    return content.blocks(), streamed


def call(arguments):
    return [CallStart(0, "c0", "save"), *(CallArguments(0, character) for character in arguments)]


def test_blocks_keep_the_order_of_the_reply():
    opening = (
        ReasoningDelta(""),
        ReasoningDelta("So"),
        ReasoningDelta(" then"),
        TextDelta("A"),
        TextDelta("B"),
    )
    whole, streamed = rendered([*opening, *call(ARGUMENTS), CallEnd(0), TextDelta("C"), STOP])
    use = {"type": "tool_use", "id": "c0", "name": "save"}
    thinking = {"type": "thinking", "thinking": "So then", "signature": whole[0]["signature"]}
    before, after = {"type": "text", "text": "AB"}, {"type": "text", "text": "C"}
    assert thinking["signature"]
    assert whole == [thinking, before, use | {"input": json.loads(ARGUMENTS)}, after]
    assert streamed == [thinking, before, use | {"partial_json": ARGUMENTS}, after]


def test_empty_reasoning_makes_no_block():
    assert rendered([ReasoningDelta(""), TextDelta("A"), STOP])[0] == [{"type": "text", "text": "A"}]


@pytest.mark.parametrize("after", [[], [TextDelta("Oh.")], [CallStart(1, "c1", "save")]])
def test_a_call_that_is_cut_anywhere_is_not_json(after):
    for end in range(len(ARGUMENTS) + 1):
        (whole, *_), (streamed, *_) = rendered([*call(ARGUMENTS[:end]), *after, LENGTH])
        partial = streamed["partial_json"]
        assert partial == (ARGUMENTS[:end].rstrip("} ") or "{")
        with pytest.raises(json.JSONDecodeError):
            json.loads(partial)
        assert whole["input"] == {"INVALID_JSON": partial}
        assert arguments_of(whole) == partial


@pytest.mark.parametrize("number", ["1e999", "9" * 5000], ids=["infinite", "long"])
def test_a_number_that_python_cannot_write_fails_only_its_call(number):
    arguments = f'{{"n": {number}}}'
    (whole,), _ = rendered([CallStart(0, "c0", "f"), CallArguments(0, arguments), CallEnd(0), STOP])
    assert whole["input"] == {"INVALID_JSON": arguments}


def test_omitted_reasoning_comes_back_in_its_signature():
    whole, streamed = rendered([ReasoningDelta("Héron"), ReasoningDelta(" 鷺"), STOP], "omitted")
    assert whole == streamed
    assert (whole[0]["thinking"], reasoning_of(whole[0])) == ("", "Héron 鷺")
    for signature in whole[0]["signature"][:-3], "EqQBCkYIBBgC", None:  # damaged, another server's, and none
        assert reasoning_of(whole[0] | {"signature": signature}) == ""
