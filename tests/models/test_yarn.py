"""YaRN gives what transformers does, past the original context."""

import json

import numpy as np
import pytest

from hybridserve import LLM
from hybridserve.models.families import read_config
from hybridserve.models.rope import Rope
from hybridserve.options import EngineOptions
from hybridserve.setup.sharing import SharedPrograms
from hybridserve.tools.presets import PRESETS
from tests import recorded_images
from tests.engines import SMALL
from tests.recorded import FIXTURES, MODELS, replay, shortened

FREQUENCIES, CASES = (
    json.loads((FIXTURES / "yarn" / name).read_text()) for name in ("frequencies.json", "expected.json")
)
TEXT = {case["family"]: case for case in CASES if "sizes" not in case}
(IMAGE,) = (case for case in CASES if "sizes" in case)
YARN = {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 64}


def extended(name, **options):
    sizes = SMALL | {"max_model_len": 256, "max_num_seqs": 1, "kv_cache_memory_bytes": 4 << 20}
    with SharedPrograms(capacity=EngineOptions(**sizes), decode_bucket=False).in_use():
        return LLM(MODELS[name], hf_overrides=TEXT[name]["hf_overrides"], **sizes, **options)


@pytest.mark.parametrize("case", FREQUENCIES, ids=range(len(FREQUENCIES)))
def test_frequencies_and_gain_are_those_of_transformers_at_a_real_head_size(case):
    rope = Rope.from_parameters(case["parameters"], case["head_dim"])
    np.testing.assert_allclose(rope.frequencies, case["frequencies"], rtol=3e-7)
    assert rope.gain == pytest.approx(case["gain"], rel=1e-12)


@pytest.mark.parametrize(
    "name",
    ["llama", *(pytest.param(name, marks=pytest.mark.slow) for name in ("qwen3_next", "qwen4_exp"))],
)
def test_a_family_gives_the_tokens_of_transformers_past_the_original_context(name):
    case = TEXT[name]
    assert len(case["prompt_token_ids"]) > 3 * YARN["original_max_position_embeddings"]
    with extended(name) as llm:
        replay(llm, [case])


@pytest.mark.slow
def test_text_and_images_match_with_mtp_and_after_a_hit():
    with extended("qwen3_5", speculative_config={"method": "mtp"}) as llm:
        replay(llm, [TEXT["qwen3_5"]])
        (again,) = replay(llm, [TEXT["qwen3_5"]])
        assert again.num_cached_tokens > 64 and llm.stats().draft_tokens
        recorded_images.replay(llm, [IMAGE])


@pytest.mark.slow
@pytest.mark.parametrize("kernels", ["gpu", pytest.param("tpu", marks=pytest.mark.exhaustive)])
def test_the_fused_page_write_applies_it(kernels):
    with extended("llama", kernels=kernels) as llm:
        chosen = llm._engine.executor.runner.kernels.choices
        assert {choice.backend.name for choice in chosen if choice.op.name == "page_write"} == {kernels}
        replay(llm, [shortened(TEXT["llama"], 1)])


def test_the_mtp_head_turns_as_the_model_does():
    config = read_config(PRESETS["qwen3.5-4b"] | {"rope_parameters": YARN})
    assert config.mtp.attention.rope == config.layers[3].mixers[0].rope
    assert config.mtp.attention.rope.gain > 1


def test_the_context_is_the_original_one_times_the_factor():
    overrides = TEXT["qwen3_5"]["hf_overrides"]
    with pytest.raises(ValueError, match=r"\(257\) is past the model's context length \(256\)"):
        LLM(MODELS["qwen3_5"], hf_overrides=overrides, max_model_len=257)
    config = read_config(PRESETS["qwen3.5-4b"] | {"rope_parameters": {"rope_type": "yarn", "factor": 4}})
    assert config.context_length == 1_048_576


@pytest.mark.parametrize(
    ("changes", "words"),
    [
        ({"factor": None}, "YaRN's factor"),
        ({"factor": 0.5}, "at least 1"),
        ({"factor": "4"}, "YaRN's factor"),
        ({"original_max_position_embeddings": 0}, "original_max_position_embeddings"),
        ({"beta_fast": 1, "beta_slow": 32}, "is under its beta_slow"),
        ({"attention_factor": -1}, "attention_factor"),
        ({"truncate": "no"}, "truncate"),
        ({"attn_factor": 0.9}, "attn_factor, which is not supported"),
        ({"rope_type": "longrope"}, "longrope RoPE scaling"),
    ],
)
def test_bad_parameters_are_refused_by_name(changes, words):
    with pytest.raises(ValueError, match=words):
        read_config(PRESETS["qwen3.5-4b"] | {"rope_parameters": YARN | changes})


def test_a_rope_scaling_that_would_lose_the_base_is_refused():
    config = PRESETS["qwen3.5-4b"] | {"rope_parameters": {"rope_theta": 1e7}, "rope_scaling": YARN}
    with pytest.raises(ValueError, match="lacks their rope_theta"):
        read_config(config)


def test_only_yarn_needs_a_base_above_one_and_no_channel_need_rotate():
    assert Rope.from_parameters({"partial_rotary_factor": 0}, 8).frequencies == ()
    flat = {"partial_rotary_factor": 1, "rope_theta": 1}
    assert Rope.from_parameters(flat, 4).frequencies == (1, 1)
    with pytest.raises(ValueError, match="With YaRN, rope_theta"):
        Rope.from_parameters(flat | YARN | {"original_max_position_embeddings": 64}, 4)
