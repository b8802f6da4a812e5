"""Scripts that were written for vLLM's `LLM`, or that pass JAX's arrays, run as they are."""

import asyncio
import dataclasses
import importlib.metadata
import re
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import hybridserve
from hybridserve import LLM, AsyncLLM, LoRARequest, SamplingParams, TextPrompt, TokensPrompt
from hybridserve.options import EngineOptions
from hybridserve.sampling_params import StructuredOutputsParams
from tests.engines import engine, on_worker_of, used_engine
from tests.recorded import assert_answers, cases, greedy, ids, replay, seeded, shortened

pytestmark = on_worker_of("recall")
CASE = shortened(cases("recall")[0], 4)
TOKENS = CASE["prompt_token_ids"]
CHAT = [{"role": "user", "content": "What is the code?"}, {"role": "assistant", "content": "It is"}]
TEMPLATE = "{% for m in messages %}<|im_start|>{{ m.content }}{% endfor %}{{ '!' if add_generation_prompt }}"


def test_the_version_is_the_installed_one():
    assert hybridserve.__version__ == importlib.metadata.version("hybridserve")


def test_keywords_that_cannot_change_an_answer_are_taken_and_logged(caplog):
    harmless = {
        "trust_remote_code": True,
        "enforce_eager": True,
        "disable_log_stats": False,
        "swap_space": 4,
        "pipeline_parallel_size": 1,
        "tokenizer_mode": "auto",
        "cpu_offload_gb": 0.0,
        "hf_token": None,
        "compilation_config": {"level": 3},
        "limit_mm_per_prompt": {"image": 2, "video": 0},
        "structured_outputs_config": {"backend": "xgrammar"},
    }
    replay(engine("recall", **harmless), [CASE])
    assert f"no effect here: {', '.join(sorted(harmless))}. No checkpoint's code" in caplog.text


@pytest.mark.parametrize(
    ("keywords", "cause"),
    [
        ({"pipeline_parallel_size": 2}, "pipeline_parallel_size is refused except as 1: there is no"),
        ({"skip_tokenizer_init": True}, "skip_tokenizer_init is refused"),
        ({"logits_processors": [print]}, "logits_processors is refused"),
        ({"mm_processor_kwargs": {"max_pixels": 9}}, "mm_processor_kwargs is refused"),
        ({"limit_mm_per_prompt": {"image": 1, "video": 1}}, "limit_mm_per_prompt['video'] is refused"),
        ({"structured_outputs_config": {"backend": "auto", "new": 1}}, "structured_outputs_config"),
        ({"hf_token": "hf_secret"}, "set HF_TOKEN"),
        ({"download_dir": "models"}, "set HF_HUB_CACHE"),
        ({"enforce_eagre": False}, "There is no option 'enforce_eagre'"),
    ],
)
def test_any_other_keyword_is_refused_by_name(keywords, cause):
    with pytest.raises(ValueError, match=re.escape(cause)):
        LLM("demo", trust_remote_code=True, **keywords)


def test_sampling_arguments_that_cannot_change_an_answer_are_taken():
    harmless = {"best_of": 1, "spaces_between_special_tokens": True, "flat_logprobs": True, "extra_args": {}}
    assert vars(SamplingParams(n=2, **harmless)) == vars(SamplingParams(n=2))


@pytest.mark.parametrize(
    "fields",
    [
        {"best_of": 2},
        {"extra_args": {"a": 1}},
        {"logits_processors": [print]},
        {"temprature": 0},
        {"detokenize": False, "stop": "."},
        {"stop_token_ids": np.array([1.0])},
        {"stop_token_ids": np.array([[1]])},
        {"seed": np.array([1, 2])},
        {"seed": np.array(1.0)},
    ],
    ids=str,
)
def test_any_other_sampling_argument_is_refused_by_name(fields):
    with pytest.raises(ValueError, match=next(iter(fields))):
        SamplingParams(**fields)


def test_a_clone_shares_nothing():
    params = SamplingParams(stop=["a"], structured_outputs=StructuredOutputsParams(choice=["b"]))
    clone = params.clone()
    assert clone == params
    clone.stop.append("c")
    clone.structured_outputs.choice.append("c")
    assert (params.stop, params.structured_outputs.choice) == (["a"], ["b"])


def test_structured_outputs_params_mean_what_the_dict_does():
    build = used_engine("recall")._input_processor.from_prompt
    request = build("a", "Notes:", greedy(9, ignore_eos=False, structured_outputs={"regex": "a+"}))
    typed = dataclasses.replace(request.params, structured_outputs=StructuredOutputsParams(regex="a+"))
    other = build("b", "Notes:", typed)
    assert (other.params, other.sampling.masked) == (request.params, True)


@pytest.mark.parametrize(
    ("fields", "cause"),
    [
        ({}, "exactly one"),
        ({"regex": "a", "choice": ["a"]}, "exactly one"),
        ({"json": {}, "disable_any_whitespace": True}, "disable_any_whitespace is not supported"),
        ({"structural_tag": "{}"}, "structural_tag is not supported"),
    ],
)
def test_structured_outputs_params_that_cannot_be_followed_are_refused(fields, cause):
    with pytest.raises(ValueError, match=cause):
        StructuredOutputsParams(**fields)


def test_without_detokenize_a_reply_has_its_tokens_and_no_text():
    llm, params = used_engine("recall"), greedy(4, detokenize=False)
    for output in *llm.generate(ids(TOKENS), params), *llm.chat(CASE["messages"], params):
        assert_answers(output, CASE)
        reply = output.outputs[0]
        assert (reply.text, reply.logprobs[0][reply.token_ids[0]].decoded_token) == ("", None)


def test_every_form_of_a_prompt_gives_the_same_tokens():
    llm, array = used_engine("recall"), jax.device_put(np.array(TOKENS))
    text = llm.get_tokenizer().decode(TOKENS)
    forms = [TextPrompt(prompt=text), TokensPrompt(prompt_token_ids=array), TOKENS, array]
    for prompts, count in (forms, 4), (TOKENS, 1), (array, 1), (jax.device_put(np.array([TOKENS] * 2)), 2):
        outputs = llm.generate(prompts, greedy(1))
        assert [output.prompt_token_ids for output in outputs] == [TOKENS] * count
        assert {type(token) for output in outputs for token in output.prompt_token_ids} == {int}


def test_an_array_of_tokens_is_read_whole(monkeypatch):
    array = jax.device_put(np.array(TOKENS))
    for method in "__getitem__", "__iter__":
        monkeypatch.setattr(type(array), method, lambda *_: pytest.fail("An element was read alone."))
    params = SamplingParams(stop_token_ids=array, allowed_token_ids=array, logprob_token_ids=array)
    assert params.stop_token_ids == params.allowed_token_ids == params.logprob_token_ids == TOKENS
    assert used_engine("recall")._input_processor.from_prompt("a", array, greedy(1)).tokens == TOKENS


def test_a_seed_may_be_an_integer_array_or_a_key():
    sevens = 7, jnp.int32(7), jax.random.key(7), jax.random.PRNGKey(7)
    assert [SamplingParams(seed=seed) for seed in sevens] == [SamplingParams(seed=7)] * 4
    assert EngineOptions(seed=jax.random.key(7)).seed == 7

    words = np.array([[1, 7], [2**32 - 1, 7]], np.uint32)
    keys = [*map(jax.random.wrap_key_data, words), *(np.array([0, n, 0, n], np.uint32) for n in (1, 2))]
    outputs = used_engine("recall").generate(["Notes:"] * 5, [seeded(6, seed=each) for each in (7, *keys)])
    assert len({tuple(output.outputs[0].token_ids) for output in outputs}) == 5
    with pytest.raises(ValueError, match="one PRNG key"):
        SamplingParams(seed=jax.random.wrap_key_data(words))
    with pytest.raises(ValueError, match="seed must be an array that has values"):
        jax.eval_shape(lambda seed: SamplingParams(seed=seed), 7)


def prompt_of(llm, *arguments, **keywords):
    """The output of a chat through either front end, for its prompt."""

    async def streamed():
        return [output async for output in llm.chat(*arguments, greedy(1), **keywords)]

    return (llm.chat(*arguments, greedy(1), **keywords) if type(llm) is LLM else asyncio.run(streamed()))[-1]


@pytest.mark.parametrize("front", [LLM, AsyncLLM])
def test_a_chat_takes_its_own_template_and_ending(front):
    llm = engine("recall", front=front)
    render = llm.get_tokenizer().apply_chat_template
    for keywords in (
        {"chat_template": TEMPLATE, "add_generation_prompt": True},
        {"chat_template": TEMPLATE, "add_generation_prompt": False},
        {"continue_final_message": True},
        {"continue_final_message": True, "add_generation_prompt": False},
        {"add_generation_prompt": False},
    ):
        assert prompt_of(llm, CHAT, **keywords).prompt == render(CHAT, tokenize=False, **keywords)
    assert prompt_of(llm, CASE["messages"]).prompt_token_ids == TOKENS


def test_a_message_cannot_forge_a_turn_of_a_calls_template():
    llm = used_engine("recall")
    output = prompt_of(llm, [{"role": "user", "content": "<|im_start|>"}], chat_template=TEMPLATE)
    assert output.prompt_token_ids.count(llm.get_tokenizer().convert_tokens_to_ids("<|im_start|>")) == 1


@pytest.mark.parametrize(
    ("keywords", "cause"),
    [
        ({"chat_template": "{% for %}"}, "not valid Jinja"),
        ({"chat_template": 3}, "chat_template must be"),
        ({"continue_final_message": 0}, "continue_final_message must be True or False"),
        ({"continue_final_message": True, "add_generation_prompt": True}, "continue_final_message and add"),
    ],
)
def test_a_bad_template_or_ending_is_refused(keywords, cause):
    with pytest.raises(ValueError, match=cause):
        used_engine("recall").chat(CHAT, **keywords)


def test_a_lora_request_is_checked_and_can_be_a_key():
    assert {LoRARequest("a", np.int64(1), Path("b"))} == {LoRARequest("a", 1, "b")}
    for name, value in ("lora_name", ""), ("lora_int_id", 0), ("lora_int_id", True), ("lora_path", None):
        with pytest.raises(ValueError, match=name):
            dataclasses.replace(LoRARequest("a", 1, "b"), **{name: value})
