"""A slow mask delays only its own row, and no answer depends on how long a mask takes."""

import hashlib
import threading
import time

import pytest

from hybridserve import SamplingParams
from hybridserve.engine import masking
from hybridserve.text.grammars.masks import TokenMasker
from tests.engines import engine, for_models, on_worker_of, used_engine
from tests.recorded import answer_of, assert_answers

pytestmark = on_worker_of("recall")
BOTH = for_models(
    "recall", "recall+mtp1", slow=["recall+mtp1@4x2"], exhaustive=["recall+ngram3", "recall+recall2"]
)
PATIENCE = 60
"""Seconds after which a test that would hang fails."""


def letters(count, **fields):
    """Each count is a grammar of its own."""
    grammar = {"regex": f"[a-z ]{{{count}}}"}
    return SamplingParams(structured_outputs=grammar, max_tokens=200, seed=1, logprobs=0, **fields)


def burn(seconds):
    """Uses CPU time without the GIL, as llguidance does."""
    end = time.thread_time() + seconds
    while time.thread_time() < end:
        hashlib.sha256(bytes(1 << 16))


def before_each_mask(monkeypatch, hook):
    masks = TokenMasker.masks
    monkeypatch.setattr(TokenMasker, "masks", lambda masker, drafts: (hook(masker), masks(masker, drafts))[1])


def add(llm, name, params):
    llm._engine.add(request := llm._input_processor.from_prompt(name, "Notes:", params))
    return request.new_masker().grammar


def finish(llm, count):
    outputs, deadline = {}, time.monotonic() + PATIENCE
    while len(outputs) < count and time.monotonic() < deadline:
        outputs |= {output.request_id: output for output in llm._engine.step()}
    return outputs


@BOTH
def test_masks_that_do_not_end_hold_up_neither_a_quick_grammar_nor_their_own_answers(name, monkeypatch):
    each = {"quick": letters(250), "a": letters(200), "b": letters(201), "c": letters(202)}
    alone = dict(zip(each, used_engine("recall").generate(["Notes:"] * 4, list(each.values())), strict=True))
    llm, release = engine(name), threading.Event()
    quick, *_ = [add(llm, *request) for request in each.items()]
    for _ in range(4):
        llm._engine.step()
    before_each_mask(monkeypatch, lambda masker: masker.grammar is quick or release.wait(PATIENCE))
    try:
        outputs = finish(llm, 1)
        assert list(outputs) == ["quick"] and llm.stats().preemptions > 0
    finally:
        release.set()
    outputs |= finish(llm, 3)
    for request, expected in alone.items():
        assert_answers(outputs[request], answer_of(expected))


@BOTH
def test_a_grammar_known_to_be_slow_sits_out_and_is_not_preempted(name, monkeypatch):
    (alone,) = used_engine("recall").generate("Notes:", letters(40, n=3))
    llm, threads = engine(name), []
    monkeypatch.setattr(masking, "_LATE_SECONDS", PATIENCE)
    before_each_mask(monkeypatch, lambda _: (burn(0.006), threads.append(threading.current_thread().name)))
    (slow,) = llm.generate("Notes:", letters(40, n=3))
    assert [reply.token_ids for reply in slow.outputs] == [reply.token_ids for reply in alone.outputs]
    assert_answers(slow, answer_of(alone))
    assert threads.count("hybridserve-slow-masks") > len(threads) / 2 and llm.stats().preemptions == 0


def test_quick_masks_keep_their_rows_in_every_step(monkeypatch):
    monkeypatch.setattr(masking, "_QUICK_SECONDS", PATIENCE)
    llm = engine("recall")
    outputs = llm.generate(["a", "b", "c"], [letters(90), letters(90), letters(91)])
    longest = max(len(output.outputs[0].token_ids) for output in outputs)
    assert llm._engine.executor.forward_passes <= longest + 1


def test_a_request_that_is_aborted_while_its_mask_is_computed_leaves_at_once(monkeypatch):
    llm, release = engine("recall"), threading.Event()
    before_each_mask(monkeypatch, lambda _: release.wait(PATIENCE))
    add(llm, "stuck", letters(30, n=2))
    try:
        for _ in range(3):
            llm._engine.step()
        llm._engine.abort("stuck")
        llm._engine.step()
        assert not llm._engine.has_work
    finally:
        release.set()


def test_a_panic_in_a_mask_stops_the_engine_and_hangs_nobody(monkeypatch):
    def panic(_):
        raise BaseException("a panic")

    llm = engine("recall")
    before_each_mask(monkeypatch, panic)
    with pytest.raises(RuntimeError, match="a panic"):
        llm.generate("Notes:", letters(30))
    llm._engine.coordinators = []  # its books stopped with it
