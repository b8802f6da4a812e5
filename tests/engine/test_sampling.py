"""Sampling options, end to end."""

import math
from collections import ChainMap, Counter
from itertools import batched

import numpy as np
import pytest
from scipy.special import log_softmax, softmax

from hybridserve import SamplingParams
from tests.engines import engine, on_worker_of, random_tokens, used_engine
from tests.recorded import assert_token_lists_hold, cases, greedy, ids

NAME = "llama"
pytestmark = on_worker_of(NAME)
CASE = cases(NAME)[3]
PROMPT = ids(CASE["prompt_token_ids"])


def tokens_of(outputs):
    return [[reply.token_ids for reply in output.outputs] for output in outputs]


def test_a_seed_gives_the_same_text_in_any_batch():
    seeded = [
        SamplingParams(seed=7, n=2, max_tokens=24, ignore_eos=True, **options)
        for options in (
            {},
            {"top_k": 20, "top_p": 0.9, "presence_penalty": 1.5, "repetition_penalty": 1.3},
            {"top_p": 0.8},
        )
    ]
    llm = engine(NAME)
    alone = [tokens_of(llm.generate(PROMPT, params))[0] for params in seeded]
    assert all(first != second for first, second in alone)

    crowded = engine(NAME, pages=12, slots=2, step_tokens=23, seed=5)
    others = [ids(random_tokens(30, n)) for n in range(3)]
    outputs = crowded.generate(
        others + [PROMPT] * 3, [SamplingParams(max_tokens=40, top_p=0.5, ignore_eos=True)] * 3 + seeded
    )
    assert crowded.stats().preemptions > 0
    assert tokens_of(outputs[3:]) == alone


def test_unseeded_requests_differ_and_follow_the_engine_seed():
    runs = [tokens_of(engine(NAME, seed=seed).generate([PROMPT] * 2, SamplingParams())) for seed in (1, 1, 2)]
    assert runs[0] == runs[1] != runs[2]
    assert runs[0][0] != runs[0][1]


def test_samples_follow_the_reported_distribution():
    params = SamplingParams(n=400, max_tokens=1, temperature=0.5, top_k=3, logprobs=3, seed=0)
    (output,) = engine(NAME).generate(PROMPT, params)
    weights = {token: math.exp(entry.logprob / 0.5) for token, entry in output.outputs[0].logprobs[0].items()}
    counts = Counter(reply.token_ids[0] for reply in output.outputs)
    assert counts.keys() == weights.keys()
    expected = {token: 400 * weight / sum(weights.values()) for token, weight in weights.items()}
    assert sum((counts[token] - count) ** 2 / count for token, count in expected.items()) < 13.8  # p = 0.001


def test_logprobs_are_the_models_own():
    params = SamplingParams(
        max_tokens=1, temperature=3, logprobs=2, logit_bias={77: 100}, repetition_penalty=2
    )
    reply = engine(NAME).generate(PROMPT, params)[0].outputs[0]
    entries = reply.logprobs[0]
    assert reply.token_ids == [77]
    assert entries[CASE["token_ids"][0]].logprob == pytest.approx(CASE["logprobs"][0], abs=1e-3)
    assert sorted(entry.rank for entry in entries.values())[:2] == [1, 2] and entries[77].rank > 2
    assert reply.cumulative_logprob == entries[77].logprob


def test_prompt_logprobs_match_transformers_and_bound_the_hit():
    llm, case = used_engine(NAME), cases(NAME)[-1]
    prompt = case["prompt_token_ids"] + case["token_ids"]
    llm.generate(ids(prompt), greedy(1))
    _, output = llm.generate([ids([5] * 9), ids(prompt)], greedy(2, prompt_logprobs=1))
    scored = zip(output.prompt_logprobs[-16:], case["token_ids"], strict=True)
    assert [entry[token].logprob for entry, token in scored] == pytest.approx(case["logprobs"], abs=1e-3)
    assert (output.prompt_logprobs[0], len(output.prompt_logprobs)) == (None, len(prompt))
    assert output.num_cached_tokens == 0 and "prompt logprobs" in output.cache.reason


def test_penalties_see_the_reply_and_do_not_outlive_their_request():
    llm = used_engine(NAME)
    biased = {"logit_bias": {9: 100, 8: 100}, "logprobs": 0}
    penalised = llm.generate(PROMPT, greedy(16, frequency_penalty=2, **biased))[0].outputs[0].token_ids
    assert abs(penalised.count(9) - penalised.count(8)) <= 2
    assert llm.generate(PROMPT, greedy(16))[0].outputs[0].token_ids == CASE["token_ids"]


def test_stop_tokens_end_a_reply_but_not_before_min_tokens():
    llm, stop = used_engine(NAME), CASE["token_ids"][2]
    at = CASE["token_ids"].index(stop)
    stopped = llm.generate(PROMPT, greedy(16, stop_token_ids=[stop], logprobs=None))[0].outputs[0]
    assert (stopped.token_ids, stopped.finish_reason, stopped.stop_reason) == (
        CASE["token_ids"][: at + 1],
        "stop",
        stop,
    )
    forced = llm.generate(PROMPT, greedy(16, stop_token_ids=[stop], logit_bias={stop: 100}, min_tokens=5))[
        0
    ].outputs[0]
    assert forced.token_ids.index(stop) == 5 == len(forced.token_ids) - 1


def test_a_reply_ends_with_the_context():
    reply = used_engine(NAME).generate(ids(random_tokens(1020, 0)), greedy(50))[0].outputs[0]
    assert (len(reply.token_ids), reply.finish_reason) == (4, "length")


def test_listed_tokens_have_the_logprobs_that_they_would_have_if_sampled():
    llm, listed = used_engine(NAME), [77, CASE["token_ids"][0], *range(100, 250)]
    forced = [greedy(1, logit_bias={token: 100}) for token in listed[:8]]
    each = [greedy(1, logprob_token_ids=listed, logprobs=None), greedy(1, logprobs=20), *forced]
    named, top, *alone = (out.outputs[0].logprobs[0] for out in llm.generate([PROMPT] * len(each), each))
    assert named.keys() == {*listed} and len(top) == 20
    for entry in alone:
        ((token, expected),) = entry.items()
        assert named[token].logprob == pytest.approx(expected.logprob, abs=1e-4)
    assert all(named[token].rank == (top[token].rank if token in top else None) for token in listed)


def test_allowed_and_listed_tokens_need_no_tokenizer():
    assert_token_lists_hold(used_engine(NAME), CASE)


@pytest.mark.slow
@pytest.mark.parametrize("name", [NAME, "qwen3_5+mtp2"])
@pytest.mark.parametrize("cut", [{}, {"top_k": 5}, {"top_p": 0.6}, {"top_k": 9, "min_p": 0.2}])
def test_processed_logprobs_are_those_of_the_distribution_that_was_drawn_from(name, cut):
    params = SamplingParams(temperature=0.7, seed=3, max_tokens=5, logprobs=8, ignore_eos=True, **cut)
    reply = used_engine(name, logprobs_mode="processed_logprobs").generate(PROMPT, params)[0].outputs[0]
    raw, vocabulary = used_engine(name), range(256)
    assert reply.token_ids == raw.generate(PROMPT, params)[0].outputs[0].token_ids
    prompt = ids(CASE["prompt_token_ids"] + reply.token_ids[:-1])
    listing = [greedy(1, logprobs=None, logprob_token_ids=list(some)) for some in batched(vocabulary, 64)]
    entries = [output.outputs[0].logprobs[0] for output in raw.generate([prompt] * len(listing), listing)]
    logits = np.array([ChainMap(*entries)[token].logprob for token in vocabulary]) / 0.7

    order = np.argsort(-logits)[: cut.get("top_k")]
    shares = softmax(logits[order])
    kept = order[
        (np.cumsum(shares) - shares < cut.get("top_p", 2)) & (shares >= cut.get("min_p", 0) * shares[0])
    ]
    expected = dict(zip(kept.tolist(), log_softmax(logits[kept]), strict=True))
    last = {token: entry for token, entry in reply.logprobs[-1].items() if entry.logprob > -math.inf}
    assert last.keys() == {*kept[:8].tolist(), reply.token_ids[-1]}
    assert all(entry.logprob == pytest.approx(expected[token], abs=1e-4) for token, entry in last.items())
