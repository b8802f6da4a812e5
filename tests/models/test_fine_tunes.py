"""Checkpoints as training tools leave them: with wrappers' names, adapters, and files of earlier saves."""

import json
import re
import shutil

import numpy as np
import pytest
from safetensors.numpy import load_file, save_file

from hybridserve import LLM
from hybridserve.models.checkpoint import fingerprint
from hybridserve.models.checkpoint.files import open_tensors, read_model_config
from hybridserve.options import EngineOptions
from hybridserve.setup.model import plan_model, plan_tower
from hybridserve.setup.startup import open_model
from hybridserve.tools.convert import convert
from tests.engines import engine, on_worker_of
from tests.models.editing import assert_same_weights, edit_config, edit_tensors, loaded, shard
from tests.models.fp8 import write_fp8
from tests.recorded import MODELS

MOE, LLAMA = MODELS["qwen3_5_moe"], MODELS["llama"]
MTP = {"speculative_config": {"method": "mtp"}}
BODY, TOWER = r"^model\.language_model\.", r"^model\.visual\."
NAMINGS = {
    "repeated": [(BODY, "model." + "language_model." * 3), (TOWER, "model.language_model.visual.")],
    "compiled, under DDP": [("^", "module._orig_mod.")],
    "PEFT": [("^", "base_model.model."), (r"_proj\.weight", "_proj.base_layer.weight")],
    "FSDP": [
        ("^", "_fsdp_wrapped_module."),
        (r"(layers\.\d+)\.", r"\1._fsdp_wrapped_module._checkpoint_wrapped_module._orig_mod."),
    ],
    "vLLM's": [(BODY, "language_model.model."), ("^lm_head", "language_model.lm_head"), (TOWER, "visual.")],
}


def renamed(name, naming):
    for pattern, new in NAMINGS[naming]:
        name = re.sub(pattern, new, name)
    return name


def rename(folder, naming):
    edit_tensors(folder, lambda tensors: {renamed(name, naming): t for name, t in tensors.items()})
    return folder


def read_for(folder):
    """The bytes of every tensor that the model, its MTP head and its tower are made from."""
    model, loads = plan_model(read_model_config(folder), EngineOptions(**MTP), folder)
    plan_tower(model, EngineOptions(), folder)
    tensors = open_tensors(folder)
    assert loads
    return {n: tensors.read(n, tuple(map(range, shape))).tobytes() for n, shape in tensors.shapes.items()}


@pytest.fixture
def moe(tmp_path):
    return shutil.copytree(MOE, tmp_path / "moe")


@pytest.fixture
def llama(tmp_path):
    return shutil.copytree(LLAMA, tmp_path / "llama")


@pytest.mark.parametrize("naming", NAMINGS)
def test_the_names_that_tools_write_give_the_same_model_and_tower(naming, moe):
    expected = read_for(moe)
    shard(rename(moe, naming))
    assert read_for(moe) == expected


def test_a_renamed_fp8_checkpoint_keeps_its_list_of_plain_modules_through_a_conversion(tmp_path):
    fp8, _ = write_fp8(MOE, tmp_path)
    expected = loaded(fp8, **MTP)

    def listed(config):
        names = config["quantization_config"]["modules_to_not_convert"]
        names[:] = [renamed(name, "repeated") for name in names]
        return config

    edit_config(rename(fp8, "repeated"), listed)
    convert(str(fp8), str(tmp_path / "out"))
    assert_same_weights(loaded(tmp_path / "out", **MTP), expected)
    assert "model.visual.pos_embed.weight" in open_tensors(tmp_path / "out").shapes


def test_two_tensors_for_one_place_are_refused(llama):
    edit_tensors(llama, lambda tensors: tensors | {"module.lm_head.weight": tensors["lm_head.weight"]})
    with pytest.raises(ValueError, match=r"lm_head\.weight and module\.lm_head\.weight .* same"):
        LLM(llama)


def test_names_are_hashed_as_they_are_stored(moe, tmp_path):
    """The released engine ran this checkpoint without its head, and this is the hash in its keys."""
    edit_tensors(moe, lambda t: {re.sub(r"^mtp\.", "mtp._orig_mod.", name): t[name] for name in t})
    released = "5faed42d7ce07227544328cb4b00019348fc50cfc7765b1c4b6367ae49a532df"
    assert fingerprint.of_weights(moe, tmp_path) == released


@pytest.mark.parametrize(
    "module", ["model.language_model.layers.0.mlp.gate", "mtp.fc", "model.visual.merger.fc"]
)
def test_unmerged_lora_tensors_are_refused_wherever_they_are(module, moe):
    edit_tensors(moe, lambda t: t | {f"{module}.lora_A.default.weight": np.ones((2, 64), np.float32)})
    with pytest.raises(ValueError, match=r"lora_A.*not merged.*merge_and_unload"):
        loaded(moe)


@pytest.mark.parametrize(
    ("removed", "cause"),
    [
        (["config.json", "model.safetensors"], "is an adapter for org/base, not a whole model"),
        (["model.safetensors"], "adapter"),
        ([], "adapter.*merged already"),
        (["adapter_config.json"], "adapter.*merged already"),
    ],
    ids=["alone", "with a config", "beside full weights", "its weights beside full weights"],
)
def test_an_adapter_is_refused_with_the_way_to_merge_it(removed, cause, llama):
    (llama / "adapter_config.json").write_text(json.dumps({"base_model_name_or_path": "org/base"}))
    lora = {"base_model.model.model.layers.0.mlp.up_proj.lora_A.weight": np.ones((2, 64), np.float32)}
    save_file(lora, llama / "adapter_model.safetensors")
    for name in removed:
        (llama / name).unlink()
    with pytest.raises(ValueError, match=cause) as refusal:
        loaded(llama)
    assert "merge_and_unload" in str(refusal.value)


def trained(tensors):
    return tensors | {"model.norm.weight": -tensors["model.norm.weight"]}


def test_two_saves_in_one_folder_are_refused_if_they_differ(llama):
    """`save_pretrained` leaves an earlier model.safetensors in place when it writes shards."""
    earlier = load_file(llama / "model.safetensors")
    shard(llama)
    save_file(earlier, llama / "model.safetensors")
    assert_same_weights(loaded(llama), loaded(LLAMA))
    save_file(trained(earlier), llama / "model.safetensors")
    with pytest.raises(ValueError, match=r"two different .* model\.safetensors and the shards"):
        loaded(llama)


def test_an_index_whose_shards_are_gone_is_no_obstacle(llama):
    shard(llama)
    (llama / "model-0.safetensors").unlink()
    shutil.copy(f"{LLAMA}/model.safetensors", llama)
    assert_same_weights(loaded(llama), loaded(LLAMA))


def test_a_file_that_the_index_lists_beside_the_single_one_is_loaded(llama):
    shard(llama)
    (llama / "model-0.safetensors").rename(llama / "model.safetensors")
    index = llama / "model.safetensors.index.json"
    index.write_text(index.read_text().replace("model-0.", "model."))
    assert_same_weights(loaded(llama), loaded(LLAMA))


def test_the_file_that_the_config_names_is_loaded_and_hashed(llama, tmp_path):
    shutil.copy(llama / "model.safetensors", llama / "final.safetensors")
    edit_tensors(llama, trained)
    other = fingerprint.of_weights(llama, tmp_path)
    edit_config(llama, lambda config: config | {"transformers_weights": "final.safetensors"})
    assert_same_weights(loaded(llama), loaded(LLAMA))
    assert fingerprint.of_weights(llama, tmp_path) != other


@pytest.mark.parametrize("content", [{}, {"weight_map": []}, {"weight_map": {"lm_head.weight": 1}}])
def test_a_damaged_index_is_named(content, llama):
    shard(llama)
    (llama / "model.safetensors.index.json").write_text(json.dumps(content))
    with pytest.raises(ValueError, match=r"index\.json must have a weight_map"):
        loaded(llama)


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        ({"is_causal": False}, "is_causal"),
        ({"per_layer_config": {"1": {"rms_norm_eps": 0.1}}}, "per_layer_config"),
        ({"rope_scaling": {"full_attention": {"rope_theta": 5e5}}}, "for each kind of layer"),
        ({"partial_rotary_factor": 0.5}, "partial_rotary_factor"),
        ({"transformers_weights": "../model.safetensors"}, "transformers_weights"),
    ],
)
def test_a_setting_that_cannot_be_honoured_is_refused(change, cause, llama):
    edit_config(llama, lambda config: config | change)
    with pytest.raises(ValueError, match=cause):
        loaded(llama)


def test_an_end_token_at_the_top_of_a_nested_config_counts(moe):
    """Trainers set it there, and leave text_config's as the base model had it."""
    edit_config(moe, lambda c: c | {"eos_token_id": 9, "text_config": c["text_config"] | {"eos_token_id": 7}})
    assert open_model(moe)[1].end_tokens == (7, 9)


def test_nemotrons_embedding_loads_under_the_name_that_transformers_gave_it_for_a_while(tmp_path):
    folder = shutil.copytree(MODELS["nemotron_h"], tmp_path / "copy")
    edit_tensors(folder, lambda t: {name.replace(".embeddings.", ".embedding."): t[name] for name in t})
    assert_same_weights(loaded(folder), loaded(MODELS["nemotron_h"]))


@on_worker_of("llama")
def test_sampling_defaults_come_from_the_config_only_without_a_generation_config(llama, caplog):
    def defaults():
        return engine("llama", model=llama)._input_processor.defaults

    neutral = defaults()
    # Older versions of transformers wrote their own defaults there too: these last three.
    legacy = {"temperature": 0.5, "repetition_penalty": 1.2, "top_k": 50, "do_sample": False, "num_beams": 1}
    edit_config(llama, lambda config: config | legacy)
    assert defaults() == neutral | {"temperature": 0.5, "repetition_penalty": 1.2}
    assert "not applied" not in caplog.text
    (llama / "generation_config.json").write_text(json.dumps({"suppress_tokens": [5], "typical_p": 1.0}))
    assert defaults() == neutral
    assert "sets suppress_tokens, which transformers would use. That is not applied" in caplog.text
