"""Checkpoints in every layout load to the same weights, and broken ones fail by name."""

import dataclasses
import shutil

import chex
import jax
import numpy as np
import pytest

from hybridserve import LLM
from hybridserve.setup.startup import open_model
from tests.models.editing import edit_config, edit_tensors, flatten, shard
from tests.recorded import MODELS

GATE = "model.language_model.layers.2.linear_attn.in_proj_z.weight"


@pytest.fixture
def folder(tmp_path):
    return shutil.copytree(MODELS["qwen3_5"], tmp_path / "model")


def weights_of(model, **options):
    return jax.tree.leaves(LLM(model, kv_cache_memory_bytes=1 << 20, **options)._engine.executor.model)


@pytest.mark.parametrize("rewrite", [shard, flatten])
def test_other_layouts_give_the_same_model(folder, rewrite):
    rewrite(folder)
    own, nested = (dataclasses.replace(open_model(m)[1], vision=None) for m in (folder, MODELS["qwen3_5"]))
    assert own == nested  # a flat config has no tower
    chex.assert_trees_all_equal(
        *([np.asarray(w) for w in weights_of(m)] for m in (folder, MODELS["qwen3_5"]))
    )


def test_dummy_weights_need_only_a_config(folder):
    (folder / "model.safetensors").unlink()
    dummy = weights_of(folder, load_format="dummy")
    chex.assert_trees_all_equal_shapes_and_dtypes(dummy, weights_of(MODELS["qwen3_5"]))
    assert all(np.asarray(weight, np.float32).std() > 0 for weight in dummy)


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        (lambda t: {k: v for k, v in t.items() if k != GATE}, f"lacks the tensor {GATE}"),
        (lambda t: t | {"model.language_model.extra": t[GATE]}, "has the tensor model.language_model.extra"),
        (
            lambda t: t | {GATE: t[GATE][:5]},
            rf"{GATE} has shape \(5, 64\), but config.json implies \(128, 64\)",
        ),
        (lambda t: t | {GATE: np.zeros(t[GATE].shape, np.int8)}, f"{GATE} is stored as int8"),
    ],
    ids=["missing", "unexpected", "misshapen", "quantised"],
)
def test_a_wrong_tensor_fails_by_name(folder, change, cause):
    edit_tensors(folder, change)
    with pytest.raises(ValueError, match=cause):
        LLM(folder)


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        ({"model_type": "mamba9"}, "'mamba9' is not supported"),
        ({"quantization_config": {"quant_method": "awq"}}, "awq"),
        ({"rope_scaling": {"rope_type": "dynamic"}}, "dynamic"),
        ({"rope_scaling": {"rope_type": "llama3"}}, "lacks factor"),
        ({"text_config": "a"}, "text_config"),
        ({"text_config": {}}, "has no intermediate_size"),
    ],
)
def test_an_unsupported_config_fails_by_name(folder, change, cause):
    edit_config(folder, lambda config: config | change)
    with pytest.raises(ValueError, match=cause):
        LLM(folder)


@pytest.mark.parametrize("file", ["model.safetensors", "config.json"])
@pytest.mark.parametrize("kept", [0, 0.01, 0.9])
def test_a_truncated_file_fails_by_name(folder, file, kept):
    data = (folder / file).read_bytes()
    (folder / file).write_bytes(data[: int(kept * len(data))])
    with pytest.raises(ValueError, match=file):
        LLM(folder)


def test_a_missing_shard_or_folder_fails_by_name(folder):
    shard(folder)
    (folder / "model-1.safetensors").unlink()
    with pytest.raises(ValueError, match=r"model-1\.safetensors is missing"):
        LLM(folder)
    with pytest.raises(ValueError, match="no folder"):
        LLM(folder / "nowhere")
