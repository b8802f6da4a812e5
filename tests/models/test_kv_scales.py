"""With an FP8 cache, a key is its FP8 value times the checkpoint's `k_scale`, and a value likewise."""

import json
import logging
import shutil

import jax
import numpy as np
import pytest

from hybridserve import LLM
from hybridserve.models.checkpoint.files import TensorFiles
from hybridserve.models.checkpoint.stamps import Watch
from hybridserve.models.families import read_config
from hybridserve.options import EngineOptions
from hybridserve.setup.model import abstract_model
from hybridserve.setup.sharing import SharedPrograms
from hybridserve.setup.startup import open_model
from hybridserve.setup.tiers import _identities
from hybridserve.tools.convert import convert
from hybridserve.tools.presets import PRESETS
from tests.engines import SMALL, engine, on_worker_of
from tests.models.editing import edit_tensors, loaded
from tests.recorded import FIXTURES, MODELS, cases, replay, shortened

CASES = {case["family"]: case for case in json.loads((FIXTURES / "kv_scales.json").read_text())}
MTP = {"speculative_config": {"method": "mtp"}}
HEAD_SCALES = {"mtp.layers.0.self_attn.k_scale": [0.25], "mtp.layers.0.self_attn.v_scale": [0.5]}
K_SCALE = "model.layers.0.self_attn.k_scale"


def with_scales(family, folder, more=None):
    shutil.copytree(MODELS[family], folder)
    scales = {name: np.array(x, np.float32) for name, x in (CASES[family]["scales"] | (more or {})).items()}
    edit_tensors(folder, lambda tensors: tensors | scales)
    return folder


def in_fp8(folder, **options):
    options = (
        SMALL | {"max_num_seqs": 1, "max_num_batched_tokens": 16, "kv_cache_memory_bytes": 2 << 20} | options
    )
    with SharedPrograms(capacity=EngineOptions(**options), decode_bucket=False).in_use():
        return LLM(folder, kv_cache_dtype="fp8", **options)


def scales_in(model):
    found = jax.tree_util.tree_leaves_with_path(model)
    return sorted(np.asarray(x).tolist() for path, x in found if "kv_scales" in jax.tree_util.keystr(path))


@pytest.mark.parametrize(
    ("family", "options"),
    [
        ("llama", {}),
        pytest.param("llama", {"kernels": "gpu"}, marks=pytest.mark.slow),
        pytest.param("llama", {"kernels": "tpu"}, marks=[pytest.mark.slow, pytest.mark.exhaustive]),
        pytest.param("qwen3_5", {"tensor_parallel_size": 2, **MTP}, marks=pytest.mark.slow),
        pytest.param("qwen4_exp", {}, marks=[pytest.mark.slow, pytest.mark.exhaustive]),
        pytest.param("kimi_linear", {}, marks=pytest.mark.slow),
    ],
    ids=str,
)
def test_tokens_are_those_of_transformers_with_the_same_rounding(family, options, tmp_path):
    case = shortened(CASES[family], 2) if "kernels" in options else CASES[family]
    with in_fp8(with_scales(family, tmp_path / "copy"), **options) as llm:
        replay(llm, [case])


def test_each_layer_and_the_head_get_their_own_scales_also_once_converted(tmp_path):
    folder = with_scales("qwen3_5", tmp_path / "copy", HEAD_SCALES)
    convert(str(folder), str(tmp_path / "out"))
    for source in folder, tmp_path / "out":
        found = scales_in(loaded(source, kv_cache_dtype="fp8", **MTP))
        np.testing.assert_allclose(found, [[0.0037, 0.0021], [0.25, 0.5], [1, 0.0043]])


@pytest.mark.parametrize("name", ["modelopt_fp8", "modelopt_mixed", "compressed_mixed"])
def test_the_scales_that_each_library_calibrated_are_loaded(name):
    files = TensorFiles(folder := FIXTURES / "quantised" / name)
    names = sorted(name for name in files.shapes if name.endswith((".k_scale", ".v_scale")))
    stored = [float(files.read(name, tuple(map(range, files.shapes[name]))).item()) for name in names]
    assert len(stored) == 2 and scales_in(loaded(folder, kv_cache_dtype="fp8")) == [stored]


@on_worker_of("llama")
def test_with_a_wider_cache_they_go_unused_and_the_log_says_so(tmp_path, caplog):
    caplog.set_level(logging.INFO, "hybridserve")
    llm = engine("llama", model=with_scales("llama", tmp_path / "copy", {K_SCALE: [0.0, 0.0]}))
    assert "KV scales go unused" in caplog.text
    replay(llm, cases("llama")[:2])


@pytest.mark.parametrize(
    ("more", "words"),
    [
        ({K_SCALE: 0.0}, "must be positive and finite"),
        ({K_SCALE: np.nan}, "must be positive and finite"),
        ({K_SCALE: [0.1, 0.2]}, "must hold a single value"),
        ({"model.layers.0.self_attn.k_proj.k_scale": 0.1}, "k_proj.k_scale, which its config.json gives no"),
        ({"model.layers.9.self_attn.k_scale": 0.1}, "layers.9.self_attn.k_scale, which its config.json"),
    ],
)
def test_a_scale_that_cannot_be_used_is_refused_by_name(more, words, tmp_path):
    with pytest.raises(ValueError, match=words):
        LLM(with_scales("llama", tmp_path / "copy", more), kv_cache_dtype="fp8")


@pytest.mark.parametrize(
    ("declared", "kind"),
    [
        ({"kv_cache_quant_algo": "NVFP4"}, "NVFP4"),
        ({"kv_cache_scheme": {"type": "int", "num_bits": 8}}, "INT8"),
    ],
)
def test_scales_for_another_type_of_cache_are_never_used_for_fp8(declared, kind):
    config = read_config(
        PRESETS["qwen3.5-4b"] | {"quantization_config": {"quant_method": "modelopt", **declared}}
    )
    with pytest.raises(ValueError, match=f"KV scales are for {kind}"):
        abstract_model(config, EngineOptions(kv_cache_dtype="fp8"))


def test_they_are_part_of_the_tiers_keys(tmp_path):
    def identity(folder):
        return _identities(open_model(folder)[1], EngineOptions(kv_cache_dtype="fp8"), Watch(folder))[0]

    copies = (with_scales("llama", tmp_path / str(scale), {K_SCALE: scale}) for scale in (0.5, 0.25))
    assert len({identity(folder) for folder in (FIXTURES / "llama", *copies)}) == 3
