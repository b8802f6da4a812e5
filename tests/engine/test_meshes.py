"""Sharding and data-parallel ranks change no answer, and nor does holding weights in one byte."""

import dataclasses

import numpy as np
import pytest

from hybridserve import LLM, SamplingParams
from tests.chats import answered_by, hold_chats
from tests.engine.test_speculation import recorded_drafts, whole
from tests.engines import (
    BLOCK,
    SMALL,
    engine,
    fill_pools_with_nan,
    for_models,
    fp8_copy,
    on_worker_of,
    options_for,
)
from tests.recorded import (
    LOGPROB_TOLERANCE,
    MODELS,
    answer_of,
    assert_answers,
    cases,
    greedy,
    ids,
    model_in,
    replay,
    seeded,
    shortened,
)
from tests.references.drafts import mtp_drafts
from tests.references.layers import log_softmax
from tests.references.targets import Target

ON_RANKS = "recall+mtp1@4x2"


def check_drafts(llm, folder, prompt):
    """A wrong head changes no answer, so its drafts are held to the reference."""
    llm.reset_prefix_cache()
    with recorded_drafts() as drafts:
        (output,) = llm.generate(ids(prompt), greedy(8))
    assert len(drafts) > 2
    assert drafts == mtp_drafts(folder, whole(output), 1, list(drafts))


@for_models(
    "qwen3_5_moe+mtp1@4x2ep",
    slow=["qwen3_5_moe+mtp1@1x8", "qwen3_5+mtp1@1x4"],
    exhaustive=[
        *(f"qwen3_5_moe+mtp1@{mesh}" for mesh in ("1x1", "1x2", "1x4", "4x2", "1x8ep")),
        *(f"qwen3_5+mtp1@{mesh}" for mesh in ("1x2", "1x8", "4x2")),
        *("llama+speculators2@2x2", "qwen3_5+llama1@2x2"),
    ],
)
def test_every_mesh_gives_the_recorded_answers_cold_and_warm(name):
    llm = engine(name)
    fill_pools_with_nan(llm)
    replay(llm, cases(name))
    for output in replay(llm, [shortened(case, 3) for case in cases(name)]):
        if len(output.prompt_token_ids) > BLOCK:
            assert output.num_cached_tokens == len(output.prompt_token_ids) - 1
    assert all(rank.stats.draft_tokens for rank in llm._engine.schedulers)
    if "mtp" in name:
        check_drafts(llm, MODELS[model_in(name)], cases(name)[2]["prompt_token_ids"])


def assert_as_the_dequantised_twin(outputs):
    twin = Target(fp8_copy()[1])
    for output in outputs:
        logprobs = log_softmax(twin.forward(whole(output)).logits[len(output.prompt_token_ids) - 1 : -1])
        expected = {"token_ids": logprobs.argmax(axis=1).tolist(), "logprobs": logprobs.max(axis=1)}
        assert_answers(output, expected)


@for_models(slow=["fp8+mtp1@1x8", "fp8@1x2"], exhaustive=["fp8@1x1", "fp8@1x4", "fp8+mtp1@4x2ep"])
def test_an_fp8_checkpoint_answers_as_its_dequantised_twin(name):
    """Most shares are narrower than a block: 4 channels of the shared expert on 8 devices."""
    llm, prompts = engine(name), [case["prompt_token_ids"] for case in cases("qwen3_5_moe")]
    assert_as_the_dequantised_twin(llm.generate(list(map(ids, prompts)), greedy(8)))
    if "mtp" in name:
        check_drafts(llm, fp8_copy()[1], prompts[2])


@pytest.mark.slow
@pytest.mark.parametrize(
    ("kernels", "name"), [("gpu", "fp8@2x1ep"), pytest.param("tpu", "fp8@1x2", marks=pytest.mark.exhaustive)]
)
def test_sharded_on_the_interpreted_kernels(kernels, name):
    sizes = {"max_num_seqs": 1, "max_num_batched_tokens": 16, "max_model_len": 64}
    with LLM(**options_for(name) | sizes, kernels=kernels, kv_cache_memory_bytes=1 << 20) as llm:
        assert {str(choice.backend) for choice in llm._engine.executor.kernels.choices} == {
            f"{kernels} (interpreted)"
        }
        fill_pools_with_nan(llm)
        assert_as_the_dequantised_twin(
            llm.generate(ids(cases("qwen3_5_moe")[2]["prompt_token_ids"]), greedy(2))
        )


@pytest.mark.slow
def test_with_everything_narrow_the_recall_model_recalls_the_same_codes():
    narrow = {"quantization": "int8", "kv_cache_dtype": "fp8", "mamba_ssm_cache_dtype": "bfloat16"}
    with LLM("demo", **SMALL | narrow | {"dtype": "bfloat16"}, kv_cache_memory_bytes=1 << 20) as llm:
        pools = llm._engine.executor.runner.state.pools
        assert (pools[0].state("ssm").dtype, pools[1]["kv"].dtype.name) == ("bfloat16", "float8_e4m3fn")
        some = [case for case in cases("recall") if not case["tools"]][:4]
        outputs = llm.chat([case["messages"] for case in some], SamplingParams(temperature=0, max_tokens=48))
        for output, case in zip(outputs, some, strict=True):
            assert output.outputs[0].text.split("</think>")[1] == case["text"].split("</think>")[1]


@pytest.mark.slow
def test_chats_on_four_ranks_keep_one_engines_hit_rate():
    alone = hold_chats(answered_by(engine("recall+mtp1")))
    llm = engine(ON_RANKS)
    spread = hold_chats(answered_by(llm))
    print(f"hit rate: {alone.hit_rate:.3f} on one engine, {spread.hit_rate:.3f} on four ranks")
    assert spread.answers == alone.answers
    assert spread.hit_rate >= 0.9 * alone.hit_rate > 0.4
    assert all(rank.stats.prompt_tokens for rank in llm._engine.schedulers)
    assert llm.stats().prompt_tokens == sum(rank.stats.prompt_tokens for rank in llm._engine.schedulers)


@pytest.mark.slow
def test_each_rank_keeps_its_own_requests_settings():
    """In one step, some ranks admit, penalise, mask, score or commit, and others do not."""
    kinds = [
        seeded(12, presence_penalty=1, repetition_penalty=1.5),
        greedy(12, prompt_logprobs=1),
        seeded(12, structured_outputs={"regex": "[0-9]{3}( [a-z]+)+"}, ignore_eos=False),
        greedy(30, stop=["notes"]),
        seeded(5, top_k=5),
    ]
    prompts = [ids(case["prompt_token_ids"]) for case in cases("recall")[:10]]
    params = [dataclasses.replace(kinds[n % len(kinds)], seed=n) for n in range(len(prompts))]
    expected = engine("recall+mtp1").generate(prompts, params)
    for output, alone in zip(engine(ON_RANKS).generate(prompts, params), expected, strict=True):
        assert_answers(output, answer_of(alone))
        np.testing.assert_allclose(scores_of(output), scores_of(alone), rtol=0, atol=LOGPROB_TOLERANCE)


def scores_of(output):
    scored = zip(output.prompt_token_ids, output.prompt_logprobs or (), strict=False)
    return [entry[token].logprob for token, entry in scored if entry]


@on_worker_of("qwen3_5_moe")
def test_a_rank_preempts_while_others_go_on():
    name = "qwen3_5_moe+mtp1@4x2ep"
    llm, (short, long) = engine(name, pages=6, slots=2), cases(name)[2:4]
    replay(llm, [short] * 4 + [long])
    assert [rank.stats.preemptions > 0 for rank in llm._engine.schedulers].count(True) == 1
