"""Reading PEFT's folders: the pairs mean what they do in PEFT, and all else is refused by name."""

import json
import re
import shutil
from pathlib import Path

import numpy as np
import pytest
from safetensors.numpy import load_file, save_file

from hybridserve.models.checkpoint import hub
from hybridserve.models.checkpoint.peft import read_adapter
from hybridserve.models.checkpoint.tensors import published
from tests.engines import engine, on_worker_of
from tests.recorded import FIXTURES, MODELS, cases, replay

pytestmark = on_worker_of("qwen3_5")
MODULE = "model.layers.1.mlp.up_proj"
A, B = (f"base_model.model.{MODULE}.lora_{side}.weight" for side in "AB")
PAIR = {A: np.arange(12, dtype=np.float32).reshape(4, 3), B: np.ones((5, 4), np.float32)}
WEIGHTS = "adapter_model.safetensors"


def saved(folder, tensors=PAIR, **config):
    folder.mkdir(exist_ok=True)
    usual = {"peft_type": "LORA", "r": 4, "lora_alpha": 8, "target_modules": ["up_proj"]}
    (folder / "adapter_config.json").write_text(json.dumps(usual | config))
    save_file(tensors, folder / WEIGHTS)
    return folder


@pytest.mark.parametrize("name", ["qwen3_5", "qwen3_5_text"])
def test_pairs_added_to_the_weights_give_pefts_answers(name, tmp_path):
    weights = load_file(Path(MODELS["qwen3_5"]) / "model.safetensors")
    weights = {published(key): value.astype(np.float32) for key, value in weights.items()}
    for module, (a, b) in read_adapter(FIXTURES / "lora" / name).pairs.items():
        assert a.dtype == b.dtype == np.float32
        weights[f"model.language_model.{module[module.index('layers.') :]}.weight"] += b @ a
    save_file(weights, tmp_path / "model.safetensors")
    shutil.copy(Path(MODELS["qwen3_5"]) / "config.json", tmp_path)
    replay(engine("qwen3_5", model=tmp_path), cases(f"lora/{name}"))


@pytest.mark.parametrize(
    ("config", "scaling"),
    [
        ({}, 2),
        ({"use_rslora": True}, 4),
        ({"r": 16, "rank_pattern": {"proj": 2, "mlp.up_proj": 4}}, 2),  # only whole parts of a name match
        ({"alpha_pattern": {"^mlp.up_proj": 1, "mlp": 1, r"layers\.1\..*": 2, "up_proj": 1}}, 0.5),
        ({"alpha_pattern": {f"^{MODULE}": 12}}, 3),
        ({"target_modules": r".*\.(up|down)_proj", "exclude_modules": ["proj"]}, 2),
        ({"target_modules": "all-linear", "layers_to_transform": 1}, 2),
        ({"init_lora_weights": "eva", "eva_config": {"rho": 2}, "loftq_config": {}, "use_dora": False}, 2),
        ({"bias": "all", "lora_dropout": 0.5, "lorap_emb_lr": 1e-6, "modules_to_save": []}, 2),
    ],
    ids=str,
)
def test_b_is_scaled_as_peft_scales_it(config, scaling, tmp_path):
    ((name, (a, b)),) = read_adapter(saved(tmp_path, **config)).pairs.items()
    assert name == MODULE
    np.testing.assert_array_equal(a, PAIR[A])
    np.testing.assert_array_equal(b, PAIR[B] * scaling)


def test_the_digest_depends_on_the_scaled_pairs_alone(tmp_path):
    def digest(tensors=PAIR, **config):
        return read_adapter(saved(tmp_path, tensors, **config)).digest

    def renamed(old, new):
        return {name.replace(old, new): value for name, value in PAIR.items()}

    same = {
        read_adapter(saved(tmp_path / "elsewhere")).digest,
        digest(renamed(".weight", ".default.weight")),
        digest(renamed("base_model.", "_orig_mod.base_model.")),
        digest({name: value.astype("bfloat16") for name, value in PAIR.items()}),
        digest(PAIR | {B: (PAIR[B] * 2).astype(np.float16)}, lora_alpha=4),
    }
    others = {digest(lora_alpha=9), digest(renamed(".1.", ".2.")), digest(PAIR | {A: PAIR[A] + 1})}
    assert (len(same), len(same | others)) == (1, 4)


@pytest.mark.parametrize(
    "config",
    [
        {"peft_type": "ADALORA"},
        {"use_dora": True},
        {"lora_bias": True},
        {"modules_to_save": ["lm_head"]},
        {"trainable_token_indices": [0]},
        {"target_parameters": ["mlp.experts.down_proj"]},
        {"alora_invocation_tokens": [0]},
        {"layer_replication": [[0, 2], [1, 3]]},
        {"use_qalora": True},
        {"use_bdlora": {"nblocks": 2}},
        {"arrow_config": {}},
        {"next_years_config": {"on": True}},
        *({"init_lora_weights": init} for init in ("pissa_niter_4", "OLoRA", "loftq", "corda", "lora_ga")),
        {"target_modules": ["q_proj", "proj"]},
        {"target_modules": "up_proj"},
        {"exclude_modules": ".*mlp.*"},
        {"layers_to_transform": 0},
        {"rank_pattern": {"up_proj": 2}},
        {"rank_pattern": ["up_proj"]},
        {"alpha_pattern": {"(": 2}},
        {"lora_alpha": "8"},
        {"use_rslora": "false"},
    ],
    ids=str,
)
def test_a_config_that_asks_for_more_than_its_pairs_is_refused_by_name(config, tmp_path):
    with pytest.raises(ValueError, match=next(iter(config))):
        read_adapter(saved(tmp_path, **config))


def with_tensor(name):
    return PAIR | {f"base_model.model.{name}": np.ones(3, np.float32)}


BAD_TENSORS = {
    "lora_magnitude_vector is a DoRA": with_tensor(f"{MODULE}.lora_magnitude_vector"),
    "lora_B.bias is a trained bias": with_tensor(f"{MODULE}.lora_B.bias"),
    "dt_bias is a trained bias": with_tensor("model.layers.0.linear_attn.dt_bias"),
    "lora_embedding_A is LoRA on an embedding": with_tensor("model.embed_tokens.lora_embedding_A"),
    "lm_head.base_layer.weight is a saved": with_tensor("lm_head.base_layer.weight"),
    "norm.weight is not one of a LoRA pair": with_tensor("model.norm.weight"),
    "several adapters": with_tensor(f"{MODULE}.lora_A.other.weight"),
    "stand for the same weight": PAIR | {A.removeprefix("base_model.model."): PAIR[A]},
    "up_proj has no lora_B": {A: PAIR[A]},
    "up_proj has no lora_A": {B: PAIR[B]},
    "holds no tensors": {},
    "shape [4, 3, 1]": PAIR | {A: PAIR[A][..., None]},
    "shape [0]": PAIR | {A: np.zeros(0, np.float32)},
    "lora_B of rank 2": PAIR | {B: np.ones((5, 2), np.float32)},
    "not 'int8'": PAIR | {A: PAIR[A].astype(np.int8)},
    "lora_A.weight has values that are NaN": PAIR | {A: PAIR[A] * np.nan},
    "lora_B.weight has values that are NaN or infinite": PAIR | {B: PAIR[B] * 3e38},  # once scaled
}


@pytest.mark.parametrize("cause", BAD_TENSORS)
def test_a_tensor_that_is_not_half_of_a_good_pair_is_refused_by_name(cause, tmp_path):
    with pytest.raises(ValueError, match=re.escape(cause)):
        read_adapter(saved(tmp_path, BAD_TENSORS[cause]))


def test_a_rank_over_the_limit_is_refused_before_any_value_is_read(tmp_path):
    assert read_adapter(saved(tmp_path), max_rank=4).pairs
    with pytest.raises(ValueError, match="rank 4, but max_lora_rank is 3"):
        read_adapter(saved(tmp_path, PAIR | {A: PAIR[A] * np.nan}), max_rank=3)


DAMAGES = {
    "truncated": lambda path: path.write_bytes(path.read_bytes()[:-1]),
    "git lfs pull": lambda path: path.write_text("version https://git-lfs.github.com/spec/v1\noid sha256:0"),
    r"adapter_model\.bin .* convert it with": lambda path: path.rename(path.with_suffix(".bin")),
    "has no adapter_config.json": lambda path: path.with_name("adapter_config.json").unlink(),
    "not valid JSON": lambda path: path.with_name("adapter_config.json").write_text("{"),
    "There is no folder": lambda path: shutil.rmtree(path.parent),
}


@pytest.mark.parametrize("cause", DAMAGES)
def test_a_damaged_folder_is_refused_with_the_cause(cause, tmp_path):
    DAMAGES[cause](saved(tmp_path / "adapter") / WEIGHTS)
    with pytest.raises(ValueError, match=cause):
        read_adapter(tmp_path / "adapter")


def test_a_trainers_folder_is_answered_with_the_adapter_inside_it(tmp_path):
    saved(tmp_path / "checkpoint-5")
    with pytest.raises(ValueError, match=r"did you mean .*checkpoint-5\?"):
        read_adapter(tmp_path)


def test_a_file_is_answered_with_the_adapters_folder(tmp_path):
    with pytest.raises(ValueError, match="give the adapter's folder"):
        read_adapter(saved(tmp_path) / WEIGHTS)


def test_only_a_string_can_be_a_hub_name(tmp_path, monkeypatch):
    monkeypatch.setattr(
        hub, "fetch", lambda name, further, _: saved(tmp_path) if WEIGHTS in further else None
    )
    assert MODULE in read_adapter("org/adapter").pairs
    with pytest.raises(ValueError, match="There is no folder"):
        read_adapter(Path("org/adapter"))
