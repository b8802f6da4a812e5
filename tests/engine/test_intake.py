"""A call for more samples than one step takes in, and priorities through the front ends."""

import asyncio
import dataclasses

import numpy as np
import pytest

from hybridserve import AsyncLLM, SamplingParams
from tests.engines import engine, on_worker_of, used_engine
from tests.recorded import answer_of, assert_answers, cases, greedy, ids

pytestmark = on_worker_of("recall")


def request_for(llm, name, params):
    request = llm._input_processor.from_prompt(name, "Notes:", params)
    return dataclasses.replace(request, streams=True)


def test_thousands_of_samples_are_taken_in_by_degrees_and_can_all_be_aborted():
    llm = engine("recall")
    core, params = llm._engine, SamplingParams(n=2000, max_tokens=500, ignore_eos=True, logprobs=0)
    core.add(request_for(llm, "many", params))
    assert core.num_waiting == 2000 and core.schedulers[0].load < 100
    before, after = [output for _ in range(4) for output in core.step()][-2:]
    changed = [new.index for old, new in zip(before.outputs, after.outputs, strict=True) if old is not new]
    assert changed == [0, 1, 2, 3]
    replies = core.abort("many").outputs
    assert [(reply.index, reply.finish_reason) for reply in replies] == [(n, "abort") for n in range(2000)]
    assert all(len(reply.logprobs) == len(reply.token_ids) for reply in replies) and core.num_waiting == 0


def test_a_request_can_be_aborted_before_it_has_a_sequence():
    llm = engine("recall")
    for name, n in ("first", 100), ("second", 1):
        llm._engine.add(request_for(llm, name, SamplingParams(n=n, max_tokens=1)), caller="both")
    assert [reply.finish_reason for reply in llm._engine.abort("second").outputs] == ["abort"]


@pytest.mark.parametrize("name", ["recall", "recall+mtp1"])
def test_a_plain_request_passes_a_greedy_one_and_no_answer_changes(name):
    many, case = SamplingParams(n=70, max_tokens=12, ignore_eos=True, seed=1, logprobs=0), cases(name)[0]
    (alone,) = used_engine("recall").generate("Notes:", many)
    llm = engine(name)
    core, finished = llm._engine, []
    core.add(llm._input_processor.from_prompt("greedy", "Notes:", many))
    core.step()
    plain = ids(case["prompt_token_ids"]), greedy(len(case["token_ids"]))
    core.add(llm._input_processor.from_prompt("plain", *plain))
    while core.has_work:
        finished += core.step()
    assert llm.stats().preemptions == 1
    assert_answers(finished[0], case)
    for reply, expected in zip(finished[1].outputs, alone.outputs, strict=True):
        only = dataclasses.replace(alone, outputs=[reply]), dataclasses.replace(alone, outputs=[expected])
        assert_answers(only[0], answer_of(only[1]))


@pytest.mark.parametrize("container", [list, np.array])
def test_a_batch_starts_in_the_order_of_its_priorities(container):
    llm = engine("recall", scheduling_policy="priority", max_num_seqs=1)
    outputs = llm.generate(["Notes: otter"] * 3, greedy(1), priority=container([3, -2, 0]))
    assert [output.num_cached_tokens == 0 for output in outputs] == [False, True, False]
    for priority, message in ([1], "3 prompts but 1 priorities"), (0.5, "priority must be an integer"):
        with pytest.raises(ValueError, match=message):
            llm.generate(["Notes:"] * 3, greedy(1), priority=priority)


def test_a_priority_needs_the_policy():
    chat, streaming = [{"role": "user", "content": "Hello"}], engine("recall", front=AsyncLLM)
    for call in (
        lambda: used_engine("recall").generate("Notes:", priority=1),
        lambda: used_engine("recall").chat(chat, priority=[-1]),
        lambda: asyncio.run(anext(streaming.generate("Notes:", priority=1))),
        lambda: asyncio.run(anext(streaming.chat(chat, priority=1))),
    ):
        with pytest.raises(ValueError, match="priority scheduling is not enabled"):
            call()


def test_each_output_of_a_stream_has_all_its_samples_whole():
    chat, params = cases("recall")[0]["messages"], SamplingParams(n=7, max_tokens=30, seed=1)
    (whole,) = used_engine("recall").chat(chat, params)

    async def collect():
        return [output async for output in engine("recall", front=AsyncLLM).chat(chat, params)]

    outputs = asyncio.run(collect())
    assert outputs[-1].outputs == whole.outputs
    for output in outputs:
        for reply, ended in zip(output.outputs, whole.outputs, strict=True):
            assert reply.token_ids == ended.token_ids[: len(reply.token_ids)]
