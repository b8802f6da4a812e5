"""A grammar is compiled once, in bounded memory, and sharing it changes no request's masks."""

import gc
import random
import threading
import types
from concurrent.futures import CancelledError, ThreadPoolExecutor

import pytest

from hybridserve import SamplingParams
from hybridserve.text.grammars import cache, matchers
from hybridserve.text.grammars.builder import ConstraintBuilder, grammar_for
from hybridserve.text.grammars.vocabulary import Vocabulary
from hybridserve.text.parsers.formats import choose_format
from hybridserve.text.parsers.shape import ReplyShape
from hybridserve.text.tokenizer import load_tokenizer
from hybridserve.utils.cancellation import run_until
from scripts.fixtures.corpus import LOOKUP_TOOL
from tests.text.test_chat import DEMO

TOKENIZER = load_tokenizer(DEMO)
A, B = {"a": {"type": "integer"}}, {"b": {"type": "string"}}


@pytest.fixture
def builder():
    return ConstraintBuilder(TOKENIZER, 640, frozenset({2}))


@pytest.fixture
def compiled(monkeypatch):
    """The source of each grammar that has been compiled."""
    sources, compile_it = [], Vocabulary.compile
    monkeypatch.setattr(
        Vocabulary, "compile", lambda self, text: sources.append(text) or compile_it(self, text)
    )
    return sources


def matcher(builder, **structured):
    return builder.build(None, SamplingParams(structured_outputs=structured)).grammar.deep_copy()


def test_requests_that_come_together_or_in_turn_compile_their_grammar_once(builder, compiled):
    with ThreadPoolExecutor(8) as threads:
        list(threads.map(lambda _: matcher(builder, json={"properties": A | B}), range(40)))
    gc.collect()
    matcher(builder, json=types.MappingProxyType({"properties": A | B}))
    assert len(compiled) == 1


def test_whatever_changes_a_grammar_changes_its_key(builder, compiled):
    reply_format = choose_format(TOKENIZER.chat_template, "auto", "auto")
    other_tool = {"type": "function", "function": {"name": "lookup", "parameters": {"properties": A}}}
    asked = [
        (None, None, {"structured_outputs": {"json": {"properties": A | B}}}),
        (None, None, {"structured_outputs": {"json": {"properties": B | A}}}),
        (None, None, {"structured_outputs": {"json": {"const": 1}}}),
        (None, None, {"structured_outputs": {"json": {"const": True}}}),
        ("<think>", None, {"structured_outputs": {"json": {"const": True}}}),
        ("</think>", [LOOKUP_TOOL], {"structured_outputs": {"json": {"const": True}}}),
        ("<think>", [LOOKUP_TOOL], {"tool_choice": "required"}),
        ("<think>", [LOOKUP_TOOL], {"tool_choice": "required", "parallel_tool_calls": False}),
        ("<think>", [other_tool], {"tool_choice": "required"}),
    ]
    for prompt, tools, fields in asked:
        params = SamplingParams(**fields)
        shape = prompt and ReplyShape.of(reply_format, prompt, tools, params)
        builder.build(shape, params)
        assert compiled[-1] == grammar_for(shape, None, params.structured_outputs)
    assert len(set(compiled)) == len(asked)


def test_a_schema_that_its_owner_changes_is_another_grammar(builder):
    schema = {"const": 1}
    first = matcher(builder, json=schema)
    schema["const"] = 2
    assert matcher(builder, json=schema).compute_bitmask() != first.compute_bitmask()


def test_only_the_latest_unused_grammars_are_kept(builder, compiled, monkeypatch):
    monkeypatch.setattr(cache, "MAX_GRAMMARS", 2)
    held = matcher(builder, regex="held")
    for pattern in "abac":
        matcher(builder, regex=pattern)
    gc.collect()
    assert matcher(builder, regex="a") and matcher(builder, regex="held").compiled is held.compiled
    assert len(compiled) == 4
    matcher(builder, regex="b")
    assert len(compiled) == 5


def test_a_grammar_whose_lexer_has_grown_large_is_dropped_and_displaces_no_other(builder, compiled):
    matcher(builder, regex="small")
    matcher(builder, regex="large").compiled.seconds = cache.MAX_SECONDS + 1
    for pattern in "other", "small":
        matcher(builder, regex=pattern)
    gc.collect()
    assert len(compiled) == 3
    matcher(builder, regex="large")
    assert len(compiled) == 4


@pytest.mark.parametrize("slow_seconds", [1000, -1], ids=["fast", "slow"])
def test_matchers_that_share_a_lexer_give_the_masks_of_one_that_is_alone(builder, monkeypatch, slow_seconds):
    monkeypatch.setattr(matchers, "_SLOW_SECONDS", slow_seconds)
    asked, rng = {"grammar": 'start: item+\nitem: "(" item* ")" | /[a-c]{2}/'}, random.Random(0)
    source = grammar_for(None, None, asked)
    walks = [(matcher(builder, **asked), builder._vocabulary().compile(source), []) for _ in range(3)]
    for _ in range(300):
        ours, alone, taken = rng.choice(walks)
        if taken and rng.random() < 0.3:
            count = rng.randint(1, min(len(taken), 3))
            del taken[-count:]
            assert ours.rollback(count) is None and alone.rollback(count)
        mask = alone.compute_bitmask()
        if rng.random() < 0.7:
            assert ours.compute_bitmask() == mask and not ours.is_error()
        taken.append(rng.choice([token for token in range(3, 640) if mask[token // 8] >> token % 8 & 1]))
        ours.consume_token(taken[-1])
        alone.consume_token(taken[-1])


def test_a_request_that_exhausts_the_lexer_changes_nothing_for_those_that_run_or_come_later(
    builder, compiled
):
    pattern, vocabulary = f"x(yes|bb{'a?' * 3000})", builder._vocabulary()

    def after(each, text):
        for token in vocabulary.encode(text):
            each.consume_token(token)
        return each.compute_bitmask()

    running, exhausting = matcher(builder, regex=pattern), matcher(builder, regex=pattern)
    sibling, wanted = running.deep_copy(), after(matcher(builder, regex=pattern), "xyes")
    after(running, "x")
    after(exhausting, "xbba")
    assert "lexer error" in exhausting.get_error()
    assert after(running, "yes") == after(sibling, "xyes") == wanted
    assert running.compiled is sibling.compiled and not running.is_error()
    later = matcher(builder, regex=pattern)
    assert not later.compiled.exhausted and after(later, "xyes") == wanted


def test_a_token_that_the_grammar_refuses_costs_the_others_no_compiling(builder, compiled):
    wrong = matcher(builder, regex="[0-9]+")
    wrong.consume_token(builder._vocabulary().encode("a")[0])
    wrong.compute_bitmask()
    assert wrong.is_error() and matcher(builder, regex="[0-9]+") and len(compiled) == 1


def test_a_grammar_that_nobody_waits_for_is_not_compiled_and_can_be_asked_for_again(builder, compiled):
    (left := threading.Event()).set()
    with pytest.raises(CancelledError):
        run_until(left, lambda: matcher(builder, json={"properties": A}))
    assert not compiled
    assert matcher(builder, json={"properties": A}) and len(compiled) == 1
