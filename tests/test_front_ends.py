"""Streams, aborts, threads, failures and closing."""

import asyncio
import json
import shutil
from concurrent.futures import ThreadPoolExecutor

import pytest

from hybridserve import AsyncLLM, SamplingParams
from hybridserve.models.checkpoint.files import DEMO_FOLDER
from tests.engines import engine, on_worker_of
from tests.recorded import assert_answers, cases, greedy, ids, replay

pytestmark = on_worker_of("recall")
CASE = cases("recall")[0]


async def collect(stream):
    return [output async for output in stream]


def test_a_stream_grows_to_the_whole_answer():
    llm = engine("recall", front=AsyncLLM)
    outputs = asyncio.run(collect(llm.chat(CASE["messages"], greedy(48, ignore_eos=False))))
    assert len(outputs) > 1
    assert [output.finished for output in outputs] == [False] * (len(outputs) - 1) + [True]
    assert all(CASE["text"].startswith(output.outputs[0].text) for output in outputs)
    assert_answers(outputs[-1], CASE)
    (first,), (last,) = outputs[0].outputs, outputs[-1].outputs
    assert 0 < (count := len(first.token_ids)) < len(last.token_ids)
    assert (first.token_ids, first.logprobs) == (last.token_ids[:count], last.logprobs[:count])  # as lists


def test_an_abort_or_a_refusal_ends_one_stream_and_spares_the_others():
    llm = engine("recall", front=AsyncLLM)

    async def scenario():
        doomed = llm.generate("Notes:", greedy(900), "doomed")
        await anext(doomed)
        spared = asyncio.create_task(collect(llm.generate(ids(CASE["prompt_token_ids"]), greedy(19))))
        for prompt, request_id, cause in ("a", "doomed", "already in use"), ("", None, "empty"):
            with pytest.raises(ValueError, match=cause):
                await anext(llm.generate(prompt, greedy(1), request_id))
        assert not (await anext(doomed)).finished
        await llm.abort("doomed")
        return (await collect(doomed))[-1], (await spared)[-1]

    doomed, spared = asyncio.run(scenario())
    assert doomed.outputs[0].finish_reason == "abort"
    assert_answers(spared, CASE)


def test_threads_can_share_one_llm():
    llm = engine("recall")
    with ThreadPoolExecutor(3) as pool:
        assert len(list(pool.map(lambda case: replay(llm, [case]), cases("recall")[:6]))) == 6


def test_a_failed_step_is_an_error_and_not_a_hang(monkeypatch):
    llm = engine("recall")
    monkeypatch.setattr(llm._engine.schedulers[0], "schedule", lambda: 1 / 0)
    for _ in range(2):
        with pytest.raises(RuntimeError, match="stopped: division by zero"):
            llm.generate("a")


def test_a_caller_is_not_left_waiting_when_python_exits():
    llm = engine("recall")
    executor, add = llm._thread._executor, llm._engine.add
    llm._engine.add = lambda request, **_: (executor.shutdown(wait=False), add(request))  # as exiting does
    with pytest.raises(RuntimeError, match="shutdown"):
        llm.generate("a")
    llm._thread._executor = ThreadPoolExecutor(1)
    llm._engine.abort("0")


def test_truncating_with_the_tokenizer_does_not_truncate_prompts():
    llm = engine("recall")
    llm.get_tokenizer()("It is otter 482.", truncation=True, max_length=2)
    assert llm.chat(CASE["messages"], greedy(1))[0].prompt_token_ids == CASE["prompt_token_ids"]


def test_a_closed_engine_says_so():
    with engine("recall") as llm:
        pass
    with pytest.raises(RuntimeError, match="closed"):
        llm.generate("a")


def with_generation_config(folder, **config):
    shutil.copytree(DEMO_FOLDER, folder, dirs_exist_ok=True)
    (folder / "generation_config.json").write_text(json.dumps(config))
    return engine("recall", model=folder)


def test_given_params_inherit_nothing_from_the_checkpoint(tmp_path):
    llm = with_generation_config(
        tmp_path, temperature=0.1, top_k=2, top_p=0.5, min_p=0.9, repetition_penalty=2
    )
    given = [SamplingParams(seed=1, **fields) for fields in ({}, {"temperature": 1.0}, {"temperature": 50})]
    replies = [output.outputs[0].token_ids for output in llm.generate(["Notes:"] * 3, given)]
    llm.close()
    plain = with_generation_config(tmp_path).generate(["Notes:"] * 3, given)
    assert replies == [output.outputs[0].token_ids for output in plain]


def test_the_checkpoints_values_apply_with_no_params_or_when_asked_for_and_the_log_says_so(tmp_path, caplog):
    llm = with_generation_config(tmp_path, temperature=50.0, top_k=1, top_p=1.0)
    assert "sampling defaults (temperature=50.0, top_k=1)" in caplog.text
    assert llm.chat(CASE["messages"])[0].outputs[0].text == CASE["text"]

    defaults = llm.get_default_sampling_params()
    assert defaults == SamplingParams(temperature=50.0, top_k=1)
    for params in defaults, SamplingParams(temperature=50, top_k=None):
        assert llm.chat(CASE["messages"], params)[0].outputs[0].token_ids == CASE["token_ids"][:16]
    defaults.top_k = 0
    assert llm.chat(CASE["messages"], defaults)[0].outputs[0].token_ids != CASE["token_ids"][:16]
    assert llm.get_default_sampling_params().top_k == 1


def test_end_tokens_come_from_every_source(tmp_path):
    full_stop = 20
    llm = with_generation_config(tmp_path, eos_token_id=full_stop, do_sample=False)
    reply = llm.chat(CASE["messages"])[0].outputs[0]
    assert (reply.text, reply.token_ids[-1]) == ("I will read the notes", full_stop)

    for file, old, new in (
        ("config.json", '"eos_token_id": 2', '"eos_token_id": 7'),
        ("generation_config.json", "20", "8"),
    ):
        (tmp_path / file).write_text((tmp_path / file).read_text().replace(old, new))
    assert engine("recall", model=tmp_path)._input_processor.end_tokens == {2, 7, 8}
