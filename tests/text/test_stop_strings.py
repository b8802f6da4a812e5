"""In a chat, stop strings end the answer, and leave the reasoning and the calls alone."""

import dataclasses

import pytest

from hybridserve import SamplingParams
from hybridserve.text.detokenizer import IncrementalDetokenizer
from tests.engines import on_worker_of, used_engine
from tests.recorded import greedy
from tests.server.talk import ASK, CHAT, answer, comparable, joined_stream
from tests.servers import serving
from tests.text.parsers.replies import NOT_THINKING, SYNTAXES, THINKING, UNDECIDED, calls, shape_of
from tests.text.test_detokenizer import TOKENIZER

pytestmark = on_worker_of("recall")
REASONING = "Q: why?\nSo.\n</think>\n\n"


def stopped(shape, reply, stop, **params):
    """The text at which the reply ends, which is the same by tokens and by characters."""
    results = set()
    for pieces in [reply], reply:
        text = IncrementalDetokenizer(TOKENIZER, [47], SamplingParams(stop=stop, **params), shape)
        seen = []
        for token in (token for piece in pieces for token in TOKENIZER.encode(piece).ids):
            found = text.add(token, may_stop=True)
            seen.append(text.settled)
            if found:
                break
        text.finish()
        assert all(text.settled.startswith(earlier) for earlier in seen)
        results.add(text.settled)
    (result,) = results
    return result


@pytest.mark.parametrize("keep", [False, True])
@pytest.mark.parametrize(
    ("prompt", "before"), [(THINKING, REASONING), (UNDECIDED, f"<think>\n{REASONING}"), (NOT_THINKING, "")]
)
def test_every_substring_stops_where_the_answer_has_it_and_nowhere_else(prompt, before, keep):
    content, shape = "So <b>.\n\nQ: <tool why?", shape_of(prompt=prompt)
    reply = before + content
    for stop in {reply[start : start + length] for start in range(len(reply)) for length in (1, 2, 4)}:
        at = content.find(stop)
        wanted = reply if at < 0 else before + content[: at + keep * len(stop)]
        assert stopped(shape, reply, [stop], include_stop_str_in_output=keep) == wanted


@pytest.mark.parametrize("syntax", SYNTAXES)
@pytest.mark.parametrize("stop", ["Q:", "\n", "<", "note"])
def test_calls_are_never_cut_and_the_text_after_them_is(syntax, stop):
    made = calls(syntax, ("note", {"text": "Q: one\ntwo"}), ("now", {}))
    whole = f"{REASONING}{made}\nDone"
    assert stopped(shape_of(syntax), f"{whole}{stop} more", [stop]) == whole


@pytest.mark.parametrize("tag", ["</think>", "<tool_call>", "\n</tool_call>"])
def test_a_stop_string_with_a_tag_matches_there(tag):
    reply = REASONING + calls("qwen3_coder", ("now", {}), ("now", {}))
    assert stopped(shape_of(), reply, ["Q:", tag]) == reply.partition(tag)[0]


def test_an_answer_that_the_prompt_began_can_stop_at_once():
    shape = dataclasses.replace(shape_of(prompt=NOT_THINKING), prefill="It is")
    assert stopped(shape, "\nso", ["\n"]) == ""


def test_python_and_the_server_answer_despite_a_stop_string_in_the_reasoning():
    llm = used_engine("recall")
    (whole,) = llm.chat(ASK["messages"], greedy(64, ignore_eos=False))[0].outputs
    stops = [whole.reasoning[:5], "\n", "907"]
    (output,) = llm.chat(ASK["messages"], greedy(64, stop=stops))
    (reply,) = output.outputs
    assert (reply.reasoning, reply.content, reply.stop_reason) == (whole.reasoning, "It is heron ", "907")
    assert llm.generate(output.prompt, greedy(64, stop=stops))[0].outputs[0].stop_reason == stops[0]
    with serving("recall") as url:
        served = answer(url, CHAT, ASK | {"stop": stops})
        assert served["choices"][0]["message"]["content"] == reply.content
        assert comparable(joined_stream(url, CHAT, ASK | {"stop": stops})) == comparable(served)
