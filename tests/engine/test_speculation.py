"""Speculation changes no answer, and its drafts are the published methods' own."""

import contextlib
import random
from unittest import mock

import pytest

from hybridserve import LLM, SamplingParams
from hybridserve.engine.scheduler import Scheduler
from hybridserve.models.checkpoint.files import find_checkpoint
from tests.engines import (
    BLOCK,
    assert_equal_cold,
    close_all,
    engine,
    fill_pools_with_nan,
    for_models,
    on_worker_of,
    options_for,
    random_tokens,
)
from tests.recorded import MODELS, answer_of, assert_answers, cases, greedy, ids, replay, seeded, shortened
from tests.references.drafts import eagle3_drafts, mtp_drafts

RANDOM, RECALL = "qwen3_5+mtp2", "recall+mtp1"
MTP = [
    f"{model}+mtp{k}{cache}"
    for model in ("qwen3_5", "recall")
    for k in (1, 2, 4)
    for cache in ("", "_sidecar")
]
HEADS = ["qwen3_5+eagle2", "recall+eagle2_sidecar", "llama+speculators4"]
SMALL_MODELS = ["qwen3_5+qwen3_52", "recall+recall1", "qwen3_5+llama1", "llama+qwen3_51"]
LOOKUPS = ["qwen3_5+ngram2", "recall+ngram4", "llama+ngram8"]
COVERING = [
    *("recall+mtp4", "recall+mtp2_sidecar"),
    *("qwen3_5+eagle2", "llama+speculators4"),
    *("qwen3_5+qwen3_52", "llama+ngram8"),
]
"""With `RANDOM` and `RECALL`: each method, draft cache and k. test_every_family.py has n-grams on hybrids."""


@contextlib.contextmanager
def recorded_drafts():
    """For one request at a time: the drafts that were verified after each length of its tokens."""
    complete, drafts = Scheduler.complete, {}

    def record(scheduler, step, result):
        for sequence in step.rows:
            if result.drafts.get(sequence.request_slot):
                drafts[len(sequence.tokens)] = result.drafts[sequence.request_slot]
        return complete(scheduler, step, result)

    with mock.patch.object(Scheduler, "complete", record):
        yield drafts


def whole(output):
    return output.prompt_token_ids + output.outputs[0].token_ids


def reference_drafts(name, tokens, lengths):
    model, config = name.partition("+")[0], options_for(name)["speculative_config"]
    folder, k = find_checkpoint(MODELS[model], weights=True), config["num_speculative_tokens"]
    if config["method"] == "mtp":
        return mtp_drafts(folder, tokens, k, lengths)
    return eagle3_drafts(folder, config["model"], tokens, k, lengths)


def check_answers(name):
    some = cases(name)[:8]
    for mode in "align", "all", "none":
        llm = engine(name, mamba_cache_mode=mode)
        fill_pools_with_nan(llm)
        replay(llm, cases(name) if mode == "align" else some)
        reuses = mode != "none" or not llm._engine.coordinators[0].recurrent
        for output in replay(llm, some):
            assert output.num_cached_tokens == (len(output.prompt_token_ids) - 1) * reuses
        assert llm.stats().draft_tokens > 0
        close_all()
    replay(engine(name, step_tokens=23), some[:4])


def check_drafts(name):
    """Cold, in chunks, and after hits that end at, before and after a page's end."""
    llm, case = engine(name, step_tokens=23), cases(name)[4]
    prompt = case["prompt_token_ids"]
    for cached in 0, 2 * BLOCK - 1, 2 * BLOCK, 2 * BLOCK + 1, len(prompt) + 3:
        llm.reset_prefix_cache()
        fill_pools_with_nan(llm)
        done = max(cached - len(prompt) + 2, 0)
        if cached:
            llm.generate(ids(prompt[:cached]), greedy(max(done - 1, 1)))
        with recorded_drafts() as drafts:
            (output,) = llm.generate(ids(prompt + case["token_ids"][:done]), greedy(12))
        expected = reference_drafts(name, whole(output), list(drafts))
        assert output.num_cached_tokens == max(cached - llm._engine.coordinators[0].layout.lookahead, 0)
        assert len(drafts) > 2
        assert drafts == {at: expected[at][: len(whole(output)) - at] for at in drafts}


def check_seeded_text(name):
    prompts = [ids(case["prompt_token_ids"]) for case in cases(name)[:4]]
    params = [
        seeded(20, temperature=1),
        seeded(20, top_k=5, presence_penalty=1, frequency_penalty=0.5),
        seeded(20, repetition_penalty=1.5, logit_bias={7: 4, 9: 4}, min_p=0.05),
        seeded(20, logit_bias={7: 12}, stop_token_ids=[7], min_tokens=9),
    ]
    llm = engine(name)
    drafted = llm.generate(prompts, params)
    for output, plain in zip(drafted, engine(name.partition("+")[0]).generate(prompts, params), strict=True):
        assert_answers(output, answer_of(plain))
    return llm.stats()


def marks_of(name):
    if name in (RANDOM, RECALL):
        return [on_worker_of(name)]
    return [pytest.mark.slow] if name in COVERING else [pytest.mark.slow, pytest.mark.exhaustive]


@pytest.mark.parametrize(
    "name", [pytest.param(name, marks=marks_of(name)) for name in MTP + HEADS + SMALL_MODELS + LOOKUPS]
)
def test_every_drafter_gives_the_recorded_answers_and_the_same_seeded_text(name):
    """One test for each, since its programs take far longer to compile than to run."""
    check_answers(name)
    stats = check_seeded_text(name)
    if name in MTP + HEADS:
        check_drafts(name)
    config = options_for(name)
    if config["speculative_config"].get("model") == config["model"]:
        assert stats.accepted_tokens == stats.draft_tokens > 0, (
            "a model that drafts for itself is always right"
        )
    elif name not in LOOKUPS:
        assert 0 < stats.accepted_tokens < stats.draft_tokens


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "kernels"),
    [
        (RANDOM, "tpu"),
        (RECALL, "gpu"),
        pytest.param(RANDOM, "gpu", marks=pytest.mark.exhaustive),
        pytest.param(RECALL, "tpu", marks=pytest.mark.exhaustive),
    ],
)
def test_on_the_interpreted_kernels(name, kernels):
    case = shortened(cases(name)[0 if name == RECALL else 1], 4)
    sizes = {"max_num_seqs": 1, "max_num_batched_tokens": 64 if name == RECALL else 16, "max_model_len": 64}
    with LLM(**options_for(name) | sizes, kernels=kernels, kv_cache_memory_bytes=1 << 20) as llm:
        assert {choice.backend.name for choice in llm._engine.executor.kernels.choices} == {kernels}
        fill_pools_with_nan(llm)
        with recorded_drafts() as drafts:
            (output,) = replay(llm, [case])
        assert drafts == {
            at: drafted[: len(whole(output)) - at]
            for at, drafted in reference_drafts(name, whole(output), list(drafts)).items()
        }
        rest = {key: cases(name)[0 if name == RECALL else 1][key][4:5] for key in ("token_ids", "logprobs")}
        (continued,) = replay(llm, [rest | {"prompt_token_ids": whole(output)}])
        assert continued.num_cached_tokens == len(whole(output)) - 1


@for_models(RECALL)
def test_first_drafts_are_the_recorded_ones_and_a_hit_costs_no_acceptance(name):
    llm = engine(name)
    for case in cases(name):
        llm.reset_prefix_cache()
        accepted = []
        for cached in 0, len(case["prompt_token_ids"]) - 1:
            before = llm.stats()
            with recorded_drafts() as drafts:
                assert replay(llm, [case])[0].num_cached_tokens == cached
            start = len(case["prompt_token_ids"]) + 1
            assert drafts == {at: [case["draft_token_ids"][at - start]] for at in drafts}
            accepted.append(llm.stats().accepted_tokens - before.accepted_tokens)
        assert accepted[0] == accepted[1] == len(case["token_ids"]) // 2
    assert llm.stats().draft_tokens == llm.stats().accepted_tokens


@for_models(RANDOM)
def test_a_prompt_as_short_as_a_window_is_still_a_prefill(name):
    llm, outputs = engine(name), []
    for length in range(1, 5):
        for batch in 1, 3:
            outputs += llm.generate(
                [ids(random_tokens(length, 9 * batch + n + 50 * length)) for n in range(batch)], seeded(6)
            )
    assert_equal_cold(name, outputs, seeded)


@for_models(RANDOM)
def test_a_reply_can_end_and_be_continued_at_any_place_in_a_window(name):
    llm, prompt, outputs = engine(name), random_tokens(BLOCK - 4, 0), []
    reply = llm.generate(ids(prompt), seeded(12))[0].outputs[0].token_ids
    for count, token in enumerate(reply, 1):
        for ending in seeded(count), seeded(99, stop_token_ids=[token]):
            llm.reset_prefix_cache()
            (first,) = llm.generate(ids(prompt), ending)
            outputs += llm.generate(ids([*whole(first), 5]), seeded(2))
            assert outputs[-1].num_cached_tokens == len(whole(first)) - 1
    assert llm.stats().accepted_tokens > 50
    assert_equal_cold(name, outputs, seeded)


@pytest.mark.parametrize(
    "name",
    [pytest.param(RECALL, marks=on_worker_of(RECALL)), pytest.param("recall+mtp4", marks=pytest.mark.slow)],
)
def test_a_stop_string_ends_a_reply_wherever_it_falls_in_a_window(name):
    case = cases(name)[0]
    text, prompt = case["text"], ids(case["prompt_token_ids"])
    stops = sorted({text[start : start + (1, 2, 7)[start % 3]] for start in range(len(text))})

    def outcomes(llm):
        for stop in stops:
            llm.reset_prefix_cache()
            (output,) = llm.generate(prompt, greedy(48, stop=stop))
            (continued,) = llm.generate(ids([*whole(output), 205]), greedy(2))
            yield output, continued

    drafted = list(outcomes(engine(name)))
    for pair, plain_pair in zip(drafted, outcomes(engine("recall")), strict=True):
        for output, plain in zip(pair, plain_pair, strict=True):
            assert_answers(output, answer_of(plain))
            assert (output.outputs[0].text, output.num_cached_tokens) == (
                plain.outputs[0].text,
                plain.num_cached_tokens,
            )
        assert pair[1].num_cached_tokens == len(whole(pair[0])) - 1


@for_models(RANDOM)
def test_under_churn_no_request_gets_anothers_accepted_count(name):
    llm, rng, outputs = engine(name, pages=4, slots=2), random.Random(0), []
    core, kinds = llm._engine, [(random_tokens(rng.randint(1, 30), n), rng.randint(1, 24)) for n in range(24)]
    for number in range(120):
        prompt, tokens = rng.choice(kinds)
        core.add(llm._input_processor.from_prompt(str(number), ids(prompt), seeded(tokens)))
        for _ in range(rng.randint(0, 4)):
            outputs += core.step()
    while core.has_work:
        outputs += core.step()
    stats = llm.stats()
    assert len(outputs) == 120 and stats.preemptions > 0 and 0 < stats.accepted_tokens < stats.draft_tokens
    firsts = {tuple(output.prompt_token_ids): output for output in reversed(outputs)}
    for output in outputs:
        assert_answers(output, answer_of(firsts[tuple(output.prompt_token_ids)]))
    assert_equal_cold(name, firsts.values(), seeded)


@for_models(RANDOM)
def test_prompt_logprobs_beside_windows_are_the_plain_ones(name):
    prompts = [ids(random_tokens(length, length)) for length in (3, 100)]
    params = SamplingParams(temperature=0, max_tokens=8, prompt_logprobs=0)
    drafted, plain = (engine(model).generate(prompts, params)[1] for model in (name, "qwen3_5"))
    for token, *entries in zip(
        plain.prompt_token_ids[1:], drafted.prompt_logprobs[1:], plain.prompt_logprobs[1:], strict=True
    ):
        assert entries[0][token].logprob == pytest.approx(entries[1][token].logprob, abs=1e-3)
