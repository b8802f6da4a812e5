"""Ways in which engines have resumed from the wrong state. The random model leans on all of its own."""

import asyncio

import jax
import pytest

from hybridserve import LLM, AsyncLLM
from tests.engines import (
    BLOCK,
    MAX_REQUESTS,
    SMALL,
    STEP_TOKENS,
    assert_equal_cold,
    engine,
    fill_pools_with_nan,
    for_models,
    random_tokens,
    used_engine,
)
from tests.recorded import MODELS, assert_answers, cases, greedy, ids, replay, seeded, shortened

NAME = "qwen3_5"
hybrid = for_models(NAME, f"{NAME}+mtp2")


def run(llm, *prompts, tokens=4):
    return llm.generate([ids(prompt) for prompt in prompts], seeded(tokens))


def whole(output):
    return output.prompt_token_ids + output.outputs[0].token_ids


@hybrid
@pytest.mark.parametrize("pools", [{"pages": 8, "slots": 2}, {"slots": 3}], ids=["few_pages", "few_states"])
def test_a_prefix_is_computed_again_once_pages_or_slots_have_run_out(name, pools):
    llm, prompt, outputs = engine(name, **pools), random_tokens(50, 0), []
    for pressure in 0, 0, 1, 3:
        for seed in range(pressure):
            run(llm, random_tokens(150, 10 * pressure + seed))
        outputs += run(llm, prompt)
    assert (outputs[1].num_cached_tokens, outputs[-1].num_cached_tokens) == (49, 0)
    assert_equal_cold(name, outputs, seeded)


@hybrid
def test_every_row_of_a_packed_prefill_gets_its_own_snapshot(name):
    llm, prompts = used_engine(name), [random_tokens(length, length) for length in (7, 13, 17, 23)]
    run(llm, *prompts, tokens=1)
    outputs = [
        output for p in prompts for extended in ([*p[:-1], 1, 2], [*p, 1]) for output in run(llm, extended)
    ]
    assert [output.num_cached_tokens for output in outputs] == [6, 7, 12, 13, 16, 17, 22, 23]
    assert_equal_cold(name, outputs, seeded)


@pytest.mark.slow
@pytest.mark.parametrize("block_size", [32, pytest.param(64, marks=pytest.mark.exhaustive), 128])
def test_pages_may_be_smaller_or_larger_than_the_kernel_chunk(block_size):
    options = SMALL | {"max_num_seqs": 1, "max_num_batched_tokens": 200}
    case = shortened(cases(NAME)[-1], 1)
    prompt = case["prompt_token_ids"]
    with LLM(MODELS[NAME], **options, block_size=block_size, mamba_cache_mode="all") as llm:
        run(llm, prompt[:130] + [1] * 70, tokens=1)
        assert replay(llm, [case])[0].num_cached_tokens == 128


@for_models("qwen3_5", "llama", "recall", slow=["qwen3_5_moe"])
def test_a_hit_can_be_followed_by_fewer_tokens_than_the_convolution_spans(name):
    llm, case = used_engine(name), cases(name)[4]
    prompt = case["prompt_token_ids"]
    for suffix in 1, 2, 3:
        llm.reset_prefix_cache()
        run(llm, prompt[:-suffix], tokens=1)
        assert replay(llm, [case])[0].num_cached_tokens == len(prompt) - suffix


@hybrid
def test_a_new_prompt_ignores_what_the_slot_held_before(name):
    llm = engine(name, slots=1)
    for case in cases(name)[::-1]:
        replay(llm, [case])


@hybrid
def test_with_one_slot_a_continuation_advances_the_snapshot_in_place(name):
    llm = engine(name, slots=1)
    (first,) = run(llm, random_tokens(20, 0))
    (second,) = run(llm, [*whole(first), 5])
    assert second.num_cached_tokens == 23
    assert_equal_cold(name, [second], seeded)


@hybrid
def test_a_short_last_chunk_beside_a_decode_is_still_a_prefill(name):
    llm, outputs = used_engine(name), []
    for last_chunk in range(-3, 4):
        decoding, chunked = (
            random_tokens(1, last_chunk),
            random_tokens(STEP_TOKENS - 1 + last_chunk, last_chunk + 9),
        )
        outputs += run(llm, decoding, chunked)
    assert_equal_cold(name, outputs, seeded)


@hybrid
@pytest.mark.parametrize("length", [2 * BLOCK - 1, 2 * BLOCK, 2 * BLOCK + 1])
def test_hits_around_a_page_boundary_are_exact(name, length):
    llm, prompt = used_engine(name), random_tokens(length, length)
    outputs = run(llm, prompt) + run(llm, prompt)
    outputs += run(llm, [*whole(outputs[0]), 7])
    assert [output.num_cached_tokens for output in outputs] == [0, length - 1, length + 3]
    assert_equal_cold(name, outputs, seeded)


@hybrid
@pytest.mark.parametrize("short_by", [1, 2, 3])
def test_a_boundary_crossed_while_decoding_is_saved(name, short_by):
    llm = used_engine(name, mamba_cache_mode="all")
    (first,) = run(llm, random_tokens(BLOCK - short_by, 0), tokens=6)
    outputs = run(llm, [*whole(first)[: BLOCK + 1], 1, 1]) + run(llm, [*whole(first), 1])
    assert [output.num_cached_tokens for output in outputs] == [BLOCK, len(whole(first)) - 1]
    assert_equal_cold(name, outputs, seeded)


@hybrid
def test_pools_full_of_nan_harm_no_later_request(name):
    llm = engine(name)
    fill_pools_with_nan(llm)
    replay(llm, cases(name))
    assert all(output.num_cached_tokens for output in replay(llm, cases(name)[1:]))


@hybrid
def test_a_canary_stays_right_through_a_soak(name):
    llm, canary = engine(name, pages=24, slots=9, mamba_cache_mode="all"), cases(name)[5]
    for batch in range(4):
        run(
            llm,
            *(random_tokens(20, n % 3) + random_tokens(n % 17, 50 * batch + n) for n in range(50)),
            tokens=3,
        )
        replay(llm, [canary])
    assert llm.stats().cached_tokens > 2000


@hybrid
@pytest.mark.parametrize("steps", range(1, 7))
def test_a_retry_just_after_an_abort_resumes_from_written_data(name, steps):
    llm, case = used_engine(name), cases(name)[-1]
    core, prompt = llm._engine, case["prompt_token_ids"]
    core.add(llm._input_processor.from_prompt("aborted", ids(prompt), greedy(16)))
    for _ in range(steps):
        core.step()
    assert core.abort("aborted").outputs[0].finish_reason == "abort"
    assert replay(llm, [case])[0].num_cached_tokens >= min(steps, 3) * STEP_TOKENS


@hybrid
def test_a_burst_on_a_cold_prefix_computes_it_once(name):
    llm, shared = used_engine(name), random_tokens(75, 0)
    outputs = run(llm, *([*shared, 10 + n, 3] for n in range(16)), tokens=2)
    assert [output.num_cached_tokens for output in outputs] == [0] + [75] * 15
    assert_equal_cold(name, outputs, seeded)


@hybrid
def test_after_many_cancellations_nothing_is_held_and_a_full_batch_runs(name):
    llm = engine(name, slots=MAX_REQUESTS, front=AsyncLLM)

    async def read(prompt, params, request_id=None):
        return [output async for output in llm.generate(ids(prompt), params, request_id)][-1]

    async def cancel_at_every_stage():
        for steps in range(5):
            readers = [
                asyncio.create_task(read(random_tokens(90, n % 3), greedy(900)))
                for n in range(2 * MAX_REQUESTS)
            ]
            await asyncio.sleep(0)
            for _ in range(steps):
                await llm.abort("none such")  # returns after the engine's next step
            for reader in readers:
                reader.cancel()
            await asyncio.gather(*readers, return_exceptions=True)
        return await asyncio.gather(*(read(case["prompt_token_ids"], greedy(16)) for case in cases(name)))

    for output, case in zip(asyncio.run(cancel_at_every_stage()), cases(name), strict=True):
        assert_answers(output, case)
    assert not llm._engine.schedulers[0].running


def test_the_pools_stay_within_a_byte_budget():
    with LLM(MODELS[NAME], **SMALL, kv_cache_memory_bytes=480_000) as llm:
        pools = jax.tree.leaves(llm._engine.executor.runner.state.pools)
        assert 450_000 < sum(pool.nbytes for pool in pools) <= 480_000
