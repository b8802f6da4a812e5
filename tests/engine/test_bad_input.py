"""Bad input is refused in one sentence, before any of its batch starts, and harms nothing."""

import pytest

from hybridserve import LLM, SamplingParams
from tests.engines import engine, on_worker_of, used_engine
from tests.recorded import MODELS, cases, greedy, ids, replay

pytestmark = on_worker_of("recall")


@pytest.mark.parametrize(
    ("prompt", "params", "cause"),
    [
        ("", greedy(1), "prompt is empty"),
        (ids([]), greedy(1), "prompt is empty"),
        (ids([5] * 304), greedy(1), "context of 304, which is all that the cache.s pool holds"),
        (ids([5] * 100), greedy(400), "pool holds 304"),
        (ids([5, 640]), greedy(1), "token id 640 in the prompt"),
        (ids([-1]), greedy(1), "token id -1 in the prompt"),
        (ids([1.5]), greedy(1), "must be an integer"),
        (ids([5], cache_salt=3), greedy(1), "cache_salt"),
        (ids([5], cache_slat="a"), greedy(1), "did you mean 'cache_salt'"),
        (7, greedy(1), "must be a string"),
        ("a\ud800", greedy(1), "invalid character"),
        ("a", greedy(1, logit_bias={640: 1}), "640 in logit_bias"),
        ("a", greedy(1, stop_token_ids=[640]), "640 in stop_token_ids"),
        ("a", {"temperature": 0}, "must be a SamplingParams"),
    ],
)
def test_a_bad_prompt_stops_its_batch_from_starting(prompt, params, cause):
    llm = used_engine("recall", pages=20)
    before = llm.stats().prompt_tokens
    with pytest.raises(ValueError, match=f"index 1: .*{cause}"):
        llm.generate(["Notes:", prompt], [greedy(1), params])
    assert llm.stats().prompt_tokens == before
    replay(llm, cases("recall")[:1])


@pytest.mark.parametrize(
    ("messages", "cause"),
    [
        ([], "non-empty list"),
        ("hello", "non-empty list"),
        ([{"role": "usr", "content": "a"}], "role"),
        ([{"role": "user"}], "content of message 0"),
        ([{"role": "user", "content": [{"type": "image_url", "image_url": {}}]}], "no image"),
        ([{"role": "assistant", "tool_calls": [{"id": "a"}]}], "needs a function"),
    ],
)
def test_a_bad_chat_is_refused(messages, cause):
    with pytest.raises(ValueError, match=cause):
        used_engine("recall").chat(messages)


@pytest.mark.parametrize(
    "params",
    [
        {"n": 0},
        {"temperature": -1},
        {"temperature": float("nan")},
        {"top_p": 0},
        {"top_k": 1.5},
        {"min_p": 2},
        {"max_tokens": 0},
        {"min_tokens": 17},
        {"logprobs": 21},
        {"presence_penalty": 3},
        {"repetition_penalty": 0},
        {"stop": [""]},
        {"stop_token_ids": 3},
        {"logit_bias": {"a": 1}},
        {"seed": "1"},
        {"allowed_token_ids": []},
        {"allowed_token_ids": range(1025)},
        {"logprob_token_ids": range(257)},
        {"logprob_token_ids": [-1]},
        {"logprob_token_ids": [1, 2], "logprobs": 5},
        {"bad_words": "otter"},
        {"bad_words": [""]},
        pytest.param({"bad_words": ["a"] * 1025}, id="many words"),
        pytest.param({"bad_words": ["a" * 20_000] * 2}, id="long words"),
        {"truncate_prompt_tokens": 0},
        {"truncate_prompt_tokens": -2},
        {"truncation_side": "middle"},
    ],
    ids=str,
)
def test_a_bad_parameter_is_refused_by_name(params):
    with pytest.raises(ValueError, match=next(iter(params))):
        SamplingParams(**params)


@pytest.mark.parametrize(
    ("name", "value", "cause"),
    [
        ("stop_regex", "otter", "stop_regex is not supported.*stop"),
        ("temprature", 0, "did you mean 'temperature'"),
    ],
)
def test_an_attribute_that_is_no_option_is_refused_by_name(name, value, cause):
    with pytest.raises(ValueError, match=cause):
        setattr(SamplingParams(), name, value)


def test_an_attribute_that_asks_for_nothing_is_taken_but_cannot_be_filled_later():
    params = SamplingParams()
    params.documents = []
    with pytest.raises(AttributeError, match="documents"):
        params.documents.append("a")


def test_a_parameter_spoiled_after_construction_is_refused():
    params = SamplingParams()
    params.top_p = 7
    with pytest.raises(ValueError, match="top_p"):
        engine("recall").generate("a", params)


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"dtype": "int4"}, "dtype must be one of"),
        ({"block_size": 24}, "block_size"),
        ({"max_num_seq": 4}, "did you mean 'max_num_seqs'"),
        ({"max_model_len": 5000}, "past the model's context"),
        ({"gpu_memory_utilization": 1.5}, "gpu_memory_utilization"),
        ({"kv_cache_memory_bytes": 50_000}, "too small for one request"),
        ({"kv_cache_memory_bytes": 1 << 50}, "do not fit in"),
        ({"hicache_size": 1e6}, "hicache_size asks for 1000000.0 GB"),
        ({"hicache_size": -1}, "hicache_size"),
        ({"enable_hierarchical_cache": True, "hicache_size": 0}, "hicache_storage is needed"),
        ({"hicache_size": 1, "enable_prefix_caching": False}, "needs enable_prefix_caching"),
    ],
)
def test_a_bad_option_is_refused_at_start_up(options, cause):
    with pytest.raises(ValueError, match=cause):
        LLM(MODELS["qwen3_5"], **options)


def test_a_folder_with_no_tokenizer_takes_only_token_ids():
    llm = used_engine("llama")
    with pytest.raises(ValueError, match="no tokenizer"):
        llm.generate("text")
    with pytest.raises(ValueError, match="no chat template"):
        llm.chat([{"role": "user", "content": "a"}])
