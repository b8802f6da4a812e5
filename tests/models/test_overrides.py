"""`hf_overrides` merge as in vLLM, and none is silently ignored."""

import copy
import json
import re

import pytest

from hybridserve import LLM
from hybridserve.models.checkpoint.files import generation_settings, read_model_config
from hybridserve.models.checkpoint.stamps import Watch
from hybridserve.models.families import read_config
from hybridserve.models.overrides import apply_overrides
from hybridserve.options import EngineOptions
from hybridserve.setup.startup import open_config
from hybridserve.setup.tiers import _identities
from tests import commands
from tests.models.editing import tokenizer_of
from tests.recorded import FIXTURES, MODELS

command = commands.command
YARN = {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 4096}
OLDER_YARN = {"type": "yarn", "factor": 4.0, "original_max_position_embeddings": 4096}
BASE = {"rope_theta": 1e7, "partial_rotary_factor": 0.5}
MROPE = {"mrope_interleaved": True, "mrope_section": [2, 1, 1]}
RELEASED_KEYS = [
    "2a206aac3678c198b04207b0d31be8ab4ba422b649b9c8e6c80f13877ec02367",
    "5a9d588203454c86fe8aa9aa521dd9c5447afb51949efd21685b99956ecdd99e",
]
"""What the release before `hf_overrides` derived every key from, for `identities()`."""


def config_of(family, **changes):
    config = json.loads((FIXTURES / family / "config.json").read_text())
    config.get("text_config", config).update(changes)
    return config


def identities(model=MODELS["qwen3_5"], **options):
    options = EngineOptions(kv_cache_dtype="fp8", speculative_config={"method": "mtp"}, **options)
    folder, config = open_config(model, options)
    return [key.hex() for key in _identities(config, options, Watch(folder))]


@pytest.mark.parametrize(
    "overrides",
    [
        {"text_config": {"rope_parameters": MROPE | BASE | YARN}},
        {"text_config": {"rope_parameters": YARN}},
        {"text_config": {"rope_scaling": OLDER_YARN}},
        {"rope_parameters": YARN},
        {"rope_scaling": OLDER_YARN},
        {"rope_scaling": YARN, "rope_theta": 1e7, "text_config": {"rope_parameters": YARN}},
        {"rope_parameters": YARN | {"factor": 2}, "text_config": {"rope_parameters": {"factor": 4}}},
    ],
)
@pytest.mark.parametrize(
    ("family", "spelling"),
    [
        ("qwen3_5", {"rope_parameters": {"rope_type": "default"} | MROPE | BASE}),
        ("qwen3_next", BASE),
        ("qwen3_next", BASE | {"rope_scaling": {"type": "default"}}),
    ],
)
def test_every_spelling_turns_yarn_on_and_keeps_the_base(family, spelling, overrides):
    original = config_of(family, **spelling)
    given = copy.deepcopy(original)
    wanted = read_config(config_of(family, rope_parameters=MROPE | BASE | YARN))
    assert read_config(apply_overrides(given, overrides)) == wanted != read_config(original)
    assert given == original


def test_a_section_is_merged_within_text_config_and_replaced_outside_it():
    config = config_of("qwen3_5", rope_parameters=BASE | YARN | {"beta_fast": 8})

    def rope_with(overrides):
        return apply_overrides(config, overrides)["text_config"]["rope_parameters"]

    assert rope_with({"text_config": {"rope_parameters": {"factor": 2}}})["beta_fast"] == 8
    assert rope_with({"rope_parameters": YARN}) == BASE | YARN
    assert rope_with({"rope_scaling": None}) == BASE
    assert rope_with({"rope_theta": 500})["rope_theta"] == 500
    vision = apply_overrides(config, {"vision_config": {"depth": 2}})["vision_config"]
    assert vision == config["vision_config"] | {"depth": 2}


@pytest.mark.parametrize("nest", [lambda keys: keys, lambda keys: {"text_config": keys}])
def test_a_key_reaches_the_text_model_from_either_level(nest):
    overrides = nest({"rms_norm_eps": 0.5, "tie_word_embeddings": False, "eos_token_id": [7, 8]})
    config = read_model_config(FIXTURES / "qwen3_5", overrides)
    assert (config.norm_eps, config.tied_embeddings, config.end_tokens) == (0.5, False, (7, 8))


def test_an_end_token_that_is_overridden_does_not_return_as_a_generation_setting():
    assert generation_settings(FIXTURES / "llama", {"eos_token_id": 9})["eos_token_id"] == 9


def test_what_repeats_the_checkpoint_or_a_default_is_accepted():
    config = config_of("qwen3_5")
    for overrides in config, {"is_causal": True}, {"architectures": config["architectures"]}:
        assert read_config(apply_overrides(config, overrides)) == read_config(config)


@pytest.mark.parametrize(
    ("family", "overrides", "words"),
    [
        ("qwen3_5", "{'a': 1}", "hf_overrides must be a dict or JSON object"),
        ("qwen3_5", "[1]", "hf_overrides must be a dict or JSON object"),
        ("qwen3_5", lambda config: config, "hf_overrides must be a dict or JSON object"),
        ("qwen3_5", {"rope_theta": float("nan")}, "only what JSON can"),
        ("qwen3_5", {"rope_theta": object()}, "only what JSON can"),
        ("qwen3_5", {"text_config": 3}, "text_config must be a JSON object"),
        ("qwen3_5", {"rope_scaling": "yarn"}, "rope_scaling must be a JSON object"),
        ("qwen3_5", {"rope_theta": "1e6"}, "rope_theta must be a number"),
        ("qwen3_5", {"tie_word_embeddings": "false"}, "must be true or false"),
        ("qwen3_5", {"eos_token_id": ["2"]}, "must be a token id"),
        ("qwen3_5", {"hidden_act": "gelu"}, "With hf_overrides applied: config.json sets hidden_act"),
        ("qwen3_5", {"rope_paramters": YARN}, "sets rope_paramters.factor, which has no effect"),
        ("qwen3_5", {"rope_parameters": {"factor": 4}}, "since no scaling is chosen; also give a"),
        ("qwen3_5", {"rope_parameters": YARN | {"beta_fats": 4}}, "sets rope_parameters.beta_fats"),
        ("qwen3_5", {"rope_parameters": {"mrope_interleaved": False}}, "mrope_interleaved, which has no"),
        ("qwen3_5", {"architectures": ["Qwen3_5ForSequenceClassification"]}, "sets architectures"),
        ("llama", {"sliding_window": 32}, "sets sliding_window"),
        ("qwen3_next", {"mlp_only_layers": 3}, "With hf_overrides applied"),
        ("qwen3_5_moe", {"is_causal": "false"}, "is_causal in config.json must be true or false"),
        ("nemotron_h", {"rope_scaling": YARN}, "this nemotron_h model here, since it has no RoPE"),
        ("kimi_linear", {"rope_scaling": YARN}, "this kimi_linear model here, since it has no RoPE"),
    ],
)
def test_what_is_malformed_or_would_be_ignored_is_refused(family, overrides, words):
    with pytest.raises(ValueError, match=re.escape(words)):
        LLM(MODELS[family], hf_overrides=overrides)


def test_overrides_are_in_the_tiers_keys_and_without_them_keys_are_as_released():
    assert identities() == identities(hf_overrides={}) == identities(tokenizer="demo") == RELEASED_KEYS
    four, two = (identities(hf_overrides={"rope_parameters": YARN | {"factor": n}}) for n in (4.0, 2.0))
    assert len({*four, *two, *RELEASED_KEYS}) == 6
    assert identities(hf_overrides=json.dumps({"text_config": {"rope_scaling": OLDER_YARN}})) == four


def test_convert_stores_the_overrides_and_the_tokenizer(command, tmp_path):
    overrides, out = {"rope_parameters": YARN}, tmp_path / "out"
    flags = "--hf-overrides", json.dumps(overrides), "--tokenizer", tokenizer_of(200, tmp_path / "tokenizer")
    code, _, errors = command("convert", MODELS["llama"], out, *flags)
    assert code == 0, errors
    assert read_model_config(out) == read_model_config(FIXTURES / "llama", overrides)
    assert (out / "tokenizer.json").read_bytes() == (tmp_path / "tokenizer" / "tokenizer.json").read_bytes()
    assert read_model_config(out, {"rms_norm_eps": 0.5}).norm_eps == 0.5
    block_fp8 = {"quant_method": "fp8", "weight_block_size": [128, 128]}
    with pytest.raises(ValueError, match="cannot change the quantization_config of a converted"):
        read_model_config(out, {"quantization_config": block_fp8})


def test_plan_takes_a_longer_context_only_with_yarn(command):
    line = "plan", "qwen3.5-4b", "--context-length", 1_010_000
    assert "past the model's context length" in command(*line)[2]
    yarn = YARN | {"original_max_position_embeddings": 262_144, "mrope_section": [11, 11, 10]}
    overrides = json.dumps({"text_config": {"rope_parameters": yarn}})
    code, text, errors = command(*line, "--json-model-override-args", overrides)
    assert code == 0 and "1,010,000" in text, errors


@pytest.mark.parametrize(
    ("keywords", "words"),
    [
        ({"rope_scaling": YARN}, 'give it as hf_overrides={"rope_scaling"'),
        ({"tokenizer_revision": "v1"}, "download the tokenizer"),
        ({"max_model_len": 10**6}, "YaRN, through hf_overrides"),
    ],
)
def test_other_ways_to_ask_are_told_the_right_one(keywords, words):
    with pytest.raises(ValueError, match=re.escape(words)):
        LLM(MODELS["qwen3_5"], **keywords)
