"""Every family gives transformers' recorded answers however it is served, and reuses to the token."""

import contextlib
from unittest import mock

import jax
import numpy as np
import pytest

from hybridserve import LLM
from hybridserve.options import EngineOptions
from hybridserve.setup.sharing import SharedPrograms
from hybridserve.tools.audit import run
from tests.engines import (
    SMALL,
    close_all,
    engine,
    fill_pools_with_nan,
    on_worker_of,
    options_for,
    shared_programs,
)
from tests.recorded import FAMILIES, MODELS, cases, greedy, ids, replay, shortened
from tests.tiers.conversations import evict

DRAFTS = 2
QUICK = "llama", "qwen3_5"
INTERPRETED_IN_CI = {("nemotron_h", "gpu"), ("kimi_linear", "tpu")}
"""With the engine's own tests of Qwen3.5, they call every rule's ops. test_contract.py runs every kernel."""
SHARDED_IN_CI = "glm5_next", "nemotron_h", "qwen4_exp"
"""With those same tests, they hold every kind of layer."""

SLOW, EXHAUSTIVE = [pytest.mark.slow], [pytest.mark.slow, pytest.mark.exhaustive]


def on_two_devices(family):
    """With speculation too, which saves compiling a third set of programs."""
    return f"{family}+ngram{DRAFTS}@1x2"


@pytest.fixture(
    scope="module",
    params=[pytest.param(f, marks=[on_worker_of(f), *SLOW * (f not in QUICK)]) for f in FAMILIES],
)
def family(request):
    return request.param


def nan_engine(name, **options):
    llm = engine(name, **options)
    fill_pools_with_nan(llm)
    return llm


def compute(llm, tokens):
    llm.generate(ids(tokens), greedy(1), use_tqdm=False)


@contextlib.contextmanager
def drafts_from(llm, some_cases):
    """Replaces a drafter's guesses, which a random model would hardly ever accept, with recorded answers.

    The first, the second or neither is spoiled, by turns, so that windows stand for each length.
    """
    runner, following = llm._engine.executor.runner, {}
    for case in some_cases:
        tokens = case["prompt_token_ids"] + case["token_ids"]
        for at in range(len(case["prompt_token_ids"]), len(tokens) - DRAFTS):
            drafts = tokens[at + 1 : at + 1 + DRAFTS]
            following[at, tokens[at]] = [token ^ (index == at % 4) for index, token in enumerate(drafts)]
    run_call = runner.run

    def propose_recorded(call):
        drafts, request_slots = run_call(call), runner.state.request_slots
        if call.program != "propose":
            return drafts
        window, counts = np.array(request_slots.verify_window), np.array(request_slots.num_drafts)
        for request_slot, at in enumerate(np.array(request_slots.computed)):
            if recorded := following.get((at, window[request_slot, 0])):
                window[request_slot, 1:], counts[request_slot] = recorded, DRAFTS
        window, counts = jax.device_put((window, counts), request_slots.verify_window.sharding)
        runner.state.request_slots = request_slots._replace(verify_window=window, num_drafts=counts)
        return drafts

    with mock.patch.object(runner, "run", propose_recorded):
        yield


def test_cold(family):
    llm = nan_engine(family, enable_prefix_caching=False)
    for case in cases(family):
        replay(llm, [case])


def test_batched_and_then_warm(family):
    llm = nan_engine(family)
    replay(llm, cases(family))
    for output in replay(llm, cases(family)):
        assert output.num_cached_tokens == len(output.prompt_token_ids) - 1


def test_chunked(family):
    replay(nan_engine(family, step_tokens=13), cases(family))


def test_preempted(family):
    llm = nan_engine(family, pages=9, slots=2)
    replay(llm, cases(family)[3:5])
    assert llm.stats().preemptions > 0


def test_a_hit_is_exact_wherever_it_ends(family):
    """Suffixes of 1 to 4 tokens are shorter than a convolution, and end at each place in an indexed block."""
    llm, case = nan_engine(family), shortened(cases(family)[5], 4)
    prompt = case["prompt_token_ids"]
    for suffix in 1, 2, 3, 4:
        evict(llm)
        compute(llm, prompt[:-suffix])
        assert replay(llm, [case])[0].num_cached_tokens == len(prompt) - suffix


def continued(case, tokens):
    """The case with the start of its reply moved into its prompt."""
    rest = {key: case[key][tokens:] for key in ("token_ids", "logprobs")}
    return rest | {"prompt_token_ids": case["prompt_token_ids"] + case["token_ids"][:tokens]}


@pytest.mark.parametrize("tier", ["host", "storage"])
def test_a_reply_is_continued_from_a_tier(family, tier, tmp_path):
    options = {"hicache_size": 0.1} if tier == "host" else {"hicache_size": 0, "hicache_storage": tmp_path}
    llm, case = nan_engine(family, **options), cases(family)[-1]
    replay(llm, [shortened(case, 7)])
    evict(llm)
    (output,) = replay(llm, [continued(case, 8)])
    assert (output.num_cached_tokens, output.cache.tier) == (len(case["prompt_token_ids"]) + 6, tier)


@pytest.mark.parametrize(
    "name", [pytest.param(f, marks=SLOW if f in SHARDED_IN_CI else EXHAUSTIVE) for f in FAMILIES]
)
def test_with_speculation_on_two_devices(name, tmp_path):
    llm = nan_engine(on_two_devices(name), hicache_size=0, hicache_storage=tmp_path)
    firsts, seconds = [shortened(c, 9) for c in cases(name)], [continued(c, 10) for c in cases(name)]
    with drafts_from(llm, cases(name)):
        replay(llm, firsts)
        assert 0 < llm.stats().accepted_tokens < llm.stats().draft_tokens
        evict(llm)
        hits = [output.num_cached_tokens for output in replay(llm, seconds)]
    assert hits == [len(case["prompt_token_ids"]) - 2 for case in seconds]
    close_all()

    (output,) = replay(nan_engine(name, hicache_size=0, hicache_storage=tmp_path), seconds[-1:])
    assert output.num_cached_tokens == hits[-1] + 1


@pytest.mark.slow
@pytest.mark.exhaustive
def test_the_audit_passes(family, tmp_path):
    options = options_for(on_two_devices(family)) | {"hicache_size": 0.1, "hicache_storage": tmp_path}
    with shared_programs(on_two_devices(family)):
        report = run.audit(options.pop("model"), EngineOptions(**options))
    print(last_line := report.text().splitlines()[-1])
    assert last_line.startswith("PASSED."), report.text()


@pytest.mark.parametrize(
    ("name", "kernels"),
    [
        pytest.param(family, kernels, marks=SLOW if (family, kernels) in INTERPRETED_IN_CI else EXHAUSTIVE)
        for family in FAMILIES
        for kernels in ("gpu", "gpu-mma", "tpu")
    ],
)
def test_on_the_interpreted_kernels(name, kernels):
    options = SMALL | {"max_num_seqs": 2, "max_num_batched_tokens": 16, "max_model_len": 64}
    some = [shortened(case, 3) for case in cases(name)[1:3]]
    options |= {"kernels": kernels, "kv_cache_memory_bytes": 1 << 20}
    one_bucket = SharedPrograms(capacity=EngineOptions(**options), decode_bucket=False)
    with one_bucket.in_use(), LLM(MODELS[name], **options) as llm:
        executor = llm._engine.executor
        assert {str(choice.backend) for choice in executor.kernels.choices} == {f"{kernels} (interpreted)"}
        fill_pools_with_nan(llm)
        replay(llm, some)
        assert replay(llm, some[-1:])[0].num_cached_tokens > 0
