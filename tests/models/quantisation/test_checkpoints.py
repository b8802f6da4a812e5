"""Whole checkpoints: what the tensors settle, wrong tensors, conversions and the memory that weights take."""

import functools
import hashlib
import json
import logging
import re
import shutil

import jax
import numpy as np
import pytest
from flax import nnx

from hybridserve import LLM
from hybridserve.models.checkpoint import fingerprint, loading
from hybridserve.models.checkpoint.converted import MANIFEST
from hybridserve.models.checkpoint.files import open_tensors, read_model_config
from hybridserve.models.families import read_config
from hybridserve.models.layers.experts import MixtureOfExperts
from hybridserve.models.weights import weight_bytes, weights_of
from hybridserve.options import EngineOptions
from hybridserve.pallas_kernels.grouped_matmul.widening import widened
from hybridserve.setup.devices import mesh_of
from hybridserve.setup.model import abstract_model, plan_model, plan_tower
from hybridserve.tools.convert import convert
from hybridserve.tools.plan.roofline import step_work
from hybridserve.tools.presets import PRESETS
from tests.models.editing import assert_same_weights, edit_config, edit_tensors, loaded
from tests.models.quantisation import packing
from tests.models.quantisation.packing import GPTQ, INT4, NVFP4, write_packed
from tests.recorded import FIXTURES, MODELS, replay

LIBRARIES, MTP = FIXTURES / "quantised", {"speculative_config": {"method": "mtp"}}
SMALL = {"dtype": "float32", "kv_cache_memory_bytes": 1 << 20, "max_model_len": 256}
UP = "model.layers.0.mlp.up_proj"


def packed_llama(parent, pack, config, modules=r".*_proj"):
    return write_packed(MODELS["llama"], parent, modules, pack, config)[0]


def without(name):
    return lambda tensors: {key: tensor for key, tensor in tensors.items() if key != name}


def changed(name, change):
    return lambda tensors: tensors | {name: np.array(change(tensors[name]), order="C")}


WRONG = {
    "no-scales": (packing.gptq, GPTQ, without(f"{UP}.scales"), f"lacks the tensor {UP}.scales"),
    "no-weights": (packing.gptq, GPTQ, without(f"{UP}.qweight"), f"lacks the tensor {UP}.qweight"),
    "no-global-scale": (
        packing.nvfp4,
        NVFP4,
        without(f"{UP}.weight_scale_2"),
        f"lacks.* {UP}.weight_scale_2",
    ),
    "no-zeros": (
        packing.packed_int4,
        INT4,
        without(f"{UP}.weight_zero_point"),
        f"lacks.* {UP}.weight_zero_point",
    ),
    "unused-scale": (
        packing.nvfp4,
        NVFP4,
        lambda t: t | {f"{UP}.pre_quant_scale": t[f"{UP}.weight_scale"]},
        f"has the tensor {UP}.pre_quant_scale",
    ),
    "scale-of-plain": (
        packing.nvfp4,
        NVFP4,
        lambda t: t | {"lm_head.weight_scale": t[f"{UP}.weight_scale"]},
        "has the tensor lm_head.weight_scale",
    ),
    "unused-zeros": (
        packing.packed_int4,
        packing.compressed(type="int", num_bits=4, group_size=32),
        dict,
        "has the tensors .*weight_zero_point",
    ),
    "other-group": (packing.gptq, GPTQ | {"group_size": 16}, dict, r"\.scales has shape"),
    "other-type": (packing.nvfp4, NVFP4 | {"quant_algo": "FP8"}, dict, r"_proj\.weight is stored as uint8"),
    "excluded": (packing.gptq, GPTQ | {"dynamic": {f"-:{UP}": {}}}, dict, f"{UP}.g_idx, but no quantisation"),
    "no-config": (packing.awq, None, dict, r"\.qweight, but no quantisation config"),
    "no-config-of-bytes": (packing.nvfp4, None, dict, "look quantised.* in uint8.*hf_quant_config.json"),
    "reordered": (packing.gptq, GPTQ, changed(f"{UP}.g_idx", lambda g: g[::-1]), f"{UP}.g_idx.*desc_act"),
    "nan-scale": (
        packing.nvfp4,
        NVFP4,
        changed(f"{UP}.weight_scale", lambda s: np.where(np.eye(*s.shape), s * np.nan, s).astype(s.dtype)),
        f"{UP} has a scale that is NaN",
    ),
    "infinite-scale": (
        packing.awq,
        packing.AWQ,
        changed(f"{UP}.scales", lambda s: s - np.inf),
        "or infinite",
    ),
    "unused-bias": (
        packing.gptq,
        GPTQ,
        lambda t: t | {f"{UP}.bias": t[f"{UP}.scales"][0]},
        f"has.* {UP}.bias",
    ),
    "not-symmetric": (packing.gptq, GPTQ | {"sym": True}, dict, r"\.qzeros has other zero points"),
}


@pytest.mark.parametrize("name", WRONG)
def test_a_tensor_that_contradicts_the_config_fails_by_name(tmp_path, name):
    pack, config, change, cause = WRONG[name]
    edit_tensors(folder := packed_llama(tmp_path, pack, config), change)
    with pytest.raises(ValueError, match=cause):
        loaded(folder)


def test_scales_keep_the_files_type_and_what_is_stored_plain_stays_so(tmp_path):
    mlp = loaded(packed_llama(tmp_path, packing.packed_int4, INT4, UP), dtype="float16").target.blocks[0].mlp
    (up,) = mlp.gate_up.quantised
    assert (up.kernel.dtype, up.scales.dtype, mlp.gate_up.kernel.dtype) == ("uint8", "bfloat16", "float16")
    assert not mlp.down.quantised


@pytest.mark.parametrize("left", [GPTQ, {"quant_method": "hqq"}])
def test_a_formats_file_beside_plain_weights_changes_nothing(tmp_path, left):
    folder = shutil.copytree(MODELS["llama"], tmp_path / "model")
    before = read_model_config(folder), fingerprint.of_config(folder)
    (folder / "quantize_config.json").write_text(json.dumps(left))
    convert(str(folder), str(tmp_path / "out"))
    for each in folder, tmp_path / "out":
        assert (read_model_config(each), fingerprint.of_config(each)) == before


def test_a_formats_file_beside_packed_weights_is_read(tmp_path):
    (packed_llama(tmp_path, packing.gptq, None) / "quantize_config.json").write_text(json.dumps(GPTQ))
    convert(str(tmp_path / "packed"), str(tmp_path / "out"))
    assert all(loaded(tmp_path / name).target.blocks[0].mlp.down.quantised for name in ("packed", "out"))


def test_an_override_of_one_key_mends_a_mislabelled_checkpoint_and_its_conversion(tmp_path):
    folder = shutil.copytree(LIBRARIES / "gptq_v2", tmp_path / "model")
    config = json.loads((folder / "config.json").read_text())
    side = config["quantization_config"] | {"checkpoint_format": "gptq"}
    (folder / "quantize_config.json").write_text(json.dumps(side))
    mended = {"quantization_config": {"checkpoint_format": "gptq_v2"}}
    convert(str(folder), str(tmp_path / "out"), hf_overrides=mended)
    assert_same_weights(loaded(tmp_path / "out"), loaded(LIBRARIES / "gptq_v2"))
    with LLM(str(folder), hf_overrides=mended, **SMALL):
        pass


def test_a_block_scale_that_is_nan_is_refused(tmp_path):
    def in_blocks(tensors):
        weight = tensors[f"{UP}.weight"].astype("float8_e4m3fn")
        return tensors | {
            f"{UP}.weight": weight,
            f"{UP}.weight_scale_inv": np.full((1, 1), np.nan, "float32"),
        }

    others = [f"{part}_proj" for part in (*"qkvo", "gate", "down")] + [f"layers.{n}" for n in range(1, 9)]
    fp8 = {"quant_method": "fp8", "weight_block_size": [512, 512], "modules_to_not_convert": others}
    edit_tensors(folder := shutil.copytree(MODELS["llama"], tmp_path / "model"), in_blocks)
    config = json.loads((folder / "config.json").read_text())
    (folder / "config.json").write_text(json.dumps(config | {"quantization_config": fp8}))
    with pytest.raises(ValueError, match=f"{UP} has a scale that is NaN"):
        loaded(folder)


def test_a_bias_of_zeros_needs_no_place(tmp_path):
    clean = loaded(folder := packed_llama(tmp_path, packing.gptq, GPTQ))
    edit_tensors(folder, lambda t: t | {f"{UP}.bias": np.zeros_like(t[f"{UP}.scales"][0])})
    assert_same_weights(loaded(folder), clean)


def test_int8_in_groups_is_widened_with_a_message_and_converts_as_it_is(tmp_path, caplog):
    config = {"quant_method": "auto-round", "bits": 4, "group_size": 32}
    config["extra_config"] = {name: {"bits": 8} for name in (".*_proj", "lm_head")}
    modules = r"(?!.*visual).*_proj|lm_head"
    packed, twin = write_packed(MODELS["qwen3_5_moe"], tmp_path, modules, packing.gptq_int8, config)
    convert(str(packed), str(tmp_path / "out"))
    assert "int8" in open_tensors(tmp_path / "out").dtypes.values()
    with caplog.at_level(logging.INFO, "hybridserve"):
        for folder in packed, tmp_path / "out":
            assert_same_weights(*(loaded(each, tensor_parallel_size=2, **MTP) for each in (folder, twin)))
    assert "8-bit integers in groups" in caplog.text


def test_scales_of_activations_go_unused_with_one_message_even_if_an_expert_has_none(tmp_path, caplog):
    folder = shutil.copytree(LIBRARIES / "modelopt_nvfp4", tmp_path / "model")
    names = open_tensors(folder).shapes
    lost = next(name for name in names if name.endswith("*.up_proj.input_scale")).replace("*", "1")
    edit_tensors(folder, without(lost))
    with caplog.at_level(logging.INFO, "hybridserve"):
        plan_model(read_model_config(folder), EngineOptions(**MTP), folder)
    assert caplog.text.count("scales of activations") == 1


@pytest.mark.parametrize(
    ("family", "modules"),
    [
        ("kimi_linear", r".*(kv_b_proj|\.gate|embed_tokens)"),
        ("qwen3_5_moe", r".*(shared_expert_gate|visual.*_fc\d)"),
    ],
)
def test_weights_that_no_matmul_kernel_takes_are_widened_as_they_load(tmp_path, family, modules):
    def weights(folder):
        config, options = read_model_config(folder), EngineOptions(dtype="float32", tensor_parallel_size=2)
        model = loaded(folder, dtype="float32", tensor_parallel_size=2)
        load = (
            plan_tower(model, options, folder, None, config.quantisation) if model.vision else lambda _: None
        )
        return model, load(mesh_of(jax.devices(), model.layout))

    packed, twin = write_packed(MODELS[family], tmp_path, modules, packing.packed_int4, INT4)
    convert(str(packed), str(tmp_path / "out"))
    assert "uint8" in open_tensors(tmp_path / "out").dtypes.values()
    for folder in packed, tmp_path / "out":
        assert_same_weights(weights(folder), weights(twin))


def fp8_table(parent, config):
    """Returns a checkpoint whose n-gram table is in FP8, and its dequantised twin."""
    packed, twin = (shutil.copytree(MODELS["qwen4_exp"], parent / name) for name in ("packed", "twin"))
    scale = np.array(0.0137, "bfloat16")

    def rounded(tensors, factor=None):
        for name in [name for name in tensors if ".ngram_embedding." in name]:
            tensors[name] = (tensors[name].astype(np.float32) / np.float32(scale)).astype(packing.FP8)
            if factor:
                tensors[name] = tensors[name].astype(np.float32) * factor
            else:
                tensors[name.split(".ngram_embedding.")[0] + ".ngram_embedding.weight_scale"] = scale
        return tensors

    edit_tensors(packed, rounded)
    edit_tensors(twin, lambda tensors: rounded(tensors, np.float32(scale)))
    edit_config(packed, lambda given: given | {"quantization_config": config})
    return packed, twin


def embedded(model):
    layer = next(block.ngrams for block in model.target.blocks if block.ngrams)
    ngrams = np.arange(4 * layer.config.longest).reshape(4, -1)
    return jax.jit(type(layer)._embedded)(layer, ngrams)


def test_an_fp8_ngram_table_stays_in_fp8_and_needs_its_scale(tmp_path):
    packed, twin = fp8_table(tmp_path, NVFP4 | {"ignore": ["*.ple.*"]})
    convert(str(packed), str(tmp_path / "out"))
    ours, again, theirs = (loaded(folder, dtype="float32") for folder in (packed, tmp_path / "out", twin))
    assert_same_weights(ours, again)
    assert 4 * weight_bytes(ours, on_host=True) == weight_bytes(theirs, on_host=True) > 0
    np.testing.assert_array_equal(embedded(ours), embedded(theirs))
    edit_tensors(packed, lambda tensors: {n: t for n, t in tensors.items() if not n.endswith("weight_scale")})
    with pytest.raises(ValueError, match=r"lacks the tensor.*ngram_embedding\.weight_scale"):
        loaded(packed)


@pytest.mark.parametrize("name", ["awq", "modelopt_mixed_mamba", "compressed_fp8"])
def test_a_conversion_holds_its_sources_weights_bit_for_bit(tmp_path, name):
    convert(str(LIBRARIES / name), str(tmp_path))
    options = MTP | {"tensor_parallel_size": 2}
    assert_same_weights(loaded(tmp_path, **options), loaded(LIBRARIES / name, **options))
    assert json.loads((tmp_path / MANIFEST).read_text())["format"] == 2


def test_eight_bit_blocks_are_still_written_in_the_first_format(tmp_path):
    convert(MODELS["llama"], str(tmp_path), "int8")
    assert json.loads((tmp_path / MANIFEST).read_text())["format"] == 1


SAMPLE = json.loads((FIXTURES / "converted" / "format-2.json").read_text())


def test_the_second_format_still_opens_whole(tmp_path):
    shutil.unpack_archive(FIXTURES / "converted" / "format-2.zip", tmp_path)
    tensors = open_tensors(tmp_path)
    arrays = (tensors.read(name, tuple(map(range, shape))) for name, shape in sorted(tensors.shapes.items()))
    assert hashlib.sha256(b"".join(a.tobytes() for a in arrays)).hexdigest() == SAMPLE["tensors_sha256"]
    assert loaded(tmp_path, tensor_parallel_size=2).target.head.matrices.shape.is_four_bit


@pytest.mark.slow
def test_the_second_format_still_gives_its_answer(tmp_path):
    shutil.unpack_archive(FIXTURES / "converted" / "format-2.zip", tmp_path)
    replay(LLM(tmp_path, **SMALL), [SAMPLE])


@pytest.mark.parametrize("config", [GPTQ, NVFP4, NVFP4 | {"quant_algo": "FP8"}], ids=["int4", "nvfp4", "fp8"])
def test_dummy_weights_are_as_large_as_plain_ones_and_centred(config):
    given = json.loads((FIXTURES / "llama" / "config.json").read_text()) | {"quantization_config": config}
    model = abstract_model(read_config(given), EngineOptions())
    (matrices,) = model.target.blocks[0].mlp.gate_up.quantised
    mesh = mesh_of(jax.devices(), model.layout)
    loading.load_weights(loading.plan_random_loads(matrices, 0), mesh, lambda _: None)
    numbers = np.asarray(widened(matrices.operand()))
    assert abs(numbers.mean()) < 0.002 and 0.015 < numbers.std() < 0.025


@pytest.mark.parametrize(
    ("preset", "plain", "bits"),
    [
        ("qwen3.5-27b-int4", "qwen3.5-27b", 4 + 16 / 128),
        ("qwen3.6-27b-nvfp4", "qwen3.5-27b", 4 + 8 / 16),
        ("qwen3.5-35b-a3b-gptq-int4", "qwen3.5-35b-a3b", 4 + 16 / 128),
        ("qwen3.6-35b-a3b-nvfp4", "qwen3.5-35b-a3b", 4 + 8 / 16),
    ],
)
def test_four_bit_weights_take_their_bits_and_count_as_the_same_arithmetic(preset, plain, bits):
    cut = {"num_hidden_layers": 4, "layer_types": None}
    ours, theirs = (
        abstract_model(read_config(PRESETS[name] | cut), EngineOptions()) for name in (preset, plain)
    )
    narrow = [w for w in weights_of(ours) if w.source.quantised and w.source.quantised.scheme.is_four_bit]
    each = 8 * sum(map(weight_bytes, narrow)) / sum(w.source.parameters for w in narrow)
    assert bits <= each < bits + 0.04 < 0.3 * 16
    flops = [[work.flops for work in step_work(model, 1, 1, 1, 1, 1)] for model in (ours, theirs)]
    assert flops[0] == flops[1]


def test_an_mtp_layers_experts_may_be_fused_and_plain_beside_packed_ones(tmp_path):
    """Exporters copy the MTP layer from the source, and do not list it among their exceptions."""

    def fused(tensors):
        def stacked(part):
            names = sorted(name for name in tensors if re.fullmatch(rf"{experts}\.\d\.{part}\.weight", name))
            return np.stack([tensors.pop(name) for name in names])

        gate_up = np.concatenate([stacked("gate_proj"), stacked("up_proj")], axis=1)
        return {f"{experts}.gate_up_proj": gate_up, f"{experts}.down_proj": stacked("down_proj")} | tensors

    experts, folder = "mtp.layers.0.mlp.experts", shutil.copytree(LIBRARIES / "gptq", tmp_path / "model")
    edit_tensors(folder, fused)
    edit_config(folder, lambda given: given | {"quantization_config": GPTQ | {"sym": True, "dynamic": {}}})
    assert_same_weights(loaded(folder, **MTP), loaded(LIBRARIES / "gptq", **MTP))


@pytest.mark.parametrize("leaf", ["scales", "qzeros"])
def test_other_scales_or_zero_points_give_another_key(tmp_path, leaf):
    folder = packed_llama(tmp_path, packing.gptq, GPTQ)
    before = fingerprint.of_weights(folder, tmp_path / "receipts")
    edit_tensors(folder, changed(f"{UP}.{leaf}", lambda values: values[:, ::-1]))
    assert fingerprint.of_weights(folder, tmp_path / "receipts") != before


def test_experts_in_fp8_blocks_load_from_a_mixed_checkpoint_and_its_conversion(tmp_path):
    """Such are the MTP layer's in NVIDIA's Qwen3.8-Flash-Next."""
    listed = {"mtp.layers.0.mlp.experts": {"quant_algo": "FP8_PB_WO", "group_size": 128}}
    config = NVFP4 | {"quant_algo": "MIXED_PRECISION", "quantized_layers": listed}
    pack = functools.partial(packing.modelopt_blocks, leaf="weight_scale_inv")
    packed, twin = write_packed(MODELS["qwen3_5_moe"], tmp_path, r"mtp.*\.experts\..*", pack, config)
    convert(str(packed), str(tmp_path / "out"))

    def experts(folder):
        nodes = (node for _, node in nnx.iter_graph(loaded(folder, dtype="float32", **MTP).drafter))
        return next(node for node in nodes if isinstance(node, MixtureOfExperts)).gate_up.operand()

    for ours in map(experts, (packed, tmp_path / "out")):
        assert ours.weights.dtype == packing.FP8
        np.testing.assert_array_equal(widened(ours), experts(twin).weights)
