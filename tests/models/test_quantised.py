"""Weights of one byte each stand for the right numbers on every mesh, and wrong ones fail by name."""

import json
import shutil

import jax
import numpy as np
import pytest

from hybridserve import LLM
from hybridserve.models.checkpoint import loading
from hybridserve.models.checkpoint.converted import MANIFEST
from hybridserve.models.checkpoint.files import TensorFiles
from hybridserve.models.layers.matrices import Matrices
from hybridserve.models.quantisation import FP8
from hybridserve.models.quantisation.blocks import Quantising
from hybridserve.options import EngineOptions
from hybridserve.setup.devices import mesh_of
from hybridserve.setup.model import abstract_model, plan_model
from hybridserve.setup.startup import open_model
from hybridserve.tools.convert import convert
from tests.engines import fp8_copy
from tests.models.editing import edit_config, edit_tensors
from tests.models.fp8 import write_fp8
from tests.recorded import MODELS

MOE = MODELS["qwen3_5_moe"]
MESHES = {
    "1": {},
    "8": {"tensor_parallel_size": 8},
    "2x2ep": {"tensor_parallel_size": 2, "data_parallel_size": 2, "enable_expert_parallel": True},
}
LAYER = "model.language_model.layers.1"


def loaded(folder, **given):
    options = EngineOptions(**{"dtype": "float32", "speculative_config": {"method": "mtp"}} | given)
    folder, config = open_model(folder)
    model, loads = plan_model(config, options, folder)
    loading.load_weights(loads, mesh_of(jax.devices(), model.layout), lambda _: None)
    return model


def numbers_in(matrices):
    if not isinstance(matrices, Matrices):
        return np.asarray(matrices.get_value())
    kernel = np.asarray(matrices.kernel.get_value(), np.float32)
    if matrices.scales is None:
        return kernel
    height, width = matrices.shape.block
    return kernel * np.asarray(matrices.scales.get_value()).repeat(height, -2).repeat(width, -1)


def some_weights(model):
    """Fused, repeated, and divided by rows, by columns and by expert, from both layouts of experts."""
    block, head = model.target.blocks[1], model.drafter
    linears = block.mixers[0].qkv, block.mixers[0].out, block.mlp.shared.gate_up, block.mlp.shared.down
    experts = block.mlp.gate_up, block.mlp.down, head.mlp.gate_up, head.mlp.down
    return list(map(numbers_in, (*((*linear.quantised, linear.kernel)[0] for linear in linears), *experts)))


@pytest.mark.parametrize("mesh", MESHES)
@pytest.mark.parametrize("block", [(128, 128), (24, 8)])
def test_each_share_has_its_own_blocks_scales(tmp_path, block, mesh):
    ours, theirs = (
        some_weights(loaded(folder, **MESHES[mesh])) for folder in write_fp8(MOE, tmp_path, block)
    )
    for actual, expected in zip(ours, theirs, strict=True):
        np.testing.assert_array_equal(actual, expected)


@pytest.mark.parametrize(("quantization", "error"), [("int8", 1 / 254), ("fp8", 1 / 28)])
def test_quantising_while_loading_errs_by_half_a_step_at_most(quantization, error):
    plain, quantised = (
        some_weights(loaded(MOE, **MESHES["8"], quantization=q)) for q in (None, quantization)
    )
    for actual, expected in zip(quantised, plain, strict=True):
        assert 0 < np.abs(actual - expected).max() <= 1.0001 * error * np.abs(expected).max()


@pytest.mark.parametrize("dtype", ["int8", FP8])
def test_what_is_quantised_does_not_depend_on_the_slice(dtype):
    name = f"{LAYER}.self_attn.o_proj.weight"
    tensors = Quantising(TensorFiles(open_model(MOE)[0]), [name], dtype, (24, 128))
    whole = tensors.read(name, (range(64), range(256)))
    assert tensors.read(name, (range(20, 50), range(96, 160))).tobytes() == whole[20:50, 96:160].tobytes()
    assert tensors.shapes[f"{name}_scale_inv"] == (3, 2)


@pytest.mark.parametrize("mesh", ["1", "8"])
def test_a_quantised_weight_takes_one_byte_on_the_devices(mesh):
    def held(model):
        block = model.target.blocks[1]
        modules = block.mixers[0].out, block.mlp.gate_up, block.mlp.down, block.mlp.shared
        shards = [shard.data for leaf in jax.tree.leaves(modules) for shard in leaf.addressable_shards]
        return sum(shard.nbytes for shard in shards)

    weights = 64 * 256 + 16 * 3 * 16 * 64 + 3 * 32 * 64
    quantised, plain = (held(loaded(folder, **MESHES[mesh])) for folder in fp8_copy())
    print(f"{quantised / weights:.3f} bytes a weight, scales included")
    assert plain == 4 * weights
    assert weights < quantised < 1.04 * weights


def multiplies_in_fp8(folder, **options):
    model = abstract_model(open_model(folder)[1], EngineOptions(**{"dtype": "bfloat16"} | options))
    return model.target.blocks[1].mixers[0].out.quantised[0].shape.fp8_activations


def test_activations_are_quantised_only_if_the_checkpoint_asks_and_not_in_float32():
    assert multiplies_in_fp8(fp8_copy()[0])
    assert not multiplies_in_fp8(fp8_copy()[0], dtype="float32")
    assert not multiplies_in_fp8(MOE, quantization="fp8")


def test_a_conversion_treats_activations_as_its_source_did_whichever_release_wrote_it(tmp_path):
    convert(str(fp8_copy()[0]), str(tmp_path / "asks"))
    convert(str(MOE), str(tmp_path / "does not"), "fp8")
    for path in tmp_path.glob(f"*/{MANIFEST}"):
        manifest = json.loads(path.read_text())
        del manifest["quantisation"]["activations"]
        path.write_text(json.dumps(manifest))
    assert multiplies_in_fp8(tmp_path / "asks")
    assert not multiplies_in_fp8(tmp_path / "does not")


def without(name):
    return lambda tensors: {key: tensor for key, tensor in tensors.items() if key != name}


SCALE, EXPERTS_SCALE = (
    f"{LAYER}.self_attn.o_proj.weight_scale_inv",
    f"{LAYER}.mlp.experts.down_proj_scale_inv",
)
LAST_EXPERTS = "mtp.layers.0.mlp.experts.15.up_proj.weight_scale_inv"
UNUSED = "model.language_model.layers.0.linear_attn.in_proj_a.weight_scale_inv"


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        *((without(name), f"lacks the tensor {name}") for name in (SCALE, EXPERTS_SCALE, LAST_EXPERTS)),
        (lambda t: t | {UNUSED: t[SCALE]}, f"has the tensor {UNUSED}"),
        (lambda t: t | {SCALE: t[SCALE].T.copy()}, rf"{SCALE} has shape \(2, 1\)"),
        (lambda t: t | {LAST_EXPERTS: t[SCALE]}, f"{LAST_EXPERTS} and .* differ"),
    ],
    ids=["missing", "missing-stacked", "missing-of-one-expert", "unused", "misshapen", "unlike-the-others"],
)
def test_a_wrong_scale_fails_start_up_by_name(tmp_path, change, cause):
    folder = shutil.copytree(fp8_copy()[0], tmp_path / "model")
    edit_tensors(folder, change)
    with pytest.raises(ValueError, match=cause):
        LLM(folder, speculative_config={"method": "mtp"})


@pytest.mark.parametrize(
    ("change", "options", "cause"),
    [
        ({"quant_method": "bitsandbytes"}, {}, "bitsandbytes"),
        ({"activation_scheme": "static"}, {}, "activation_scheme must be 'dynamic', not 'static'"),
        ({"weight_block_size": None}, {}, "weight_block_size"),
        ({"modules_to_not_convert": []}, {}, "lacks the tensors .*in_proj_a.weight_scale_inv"),
        ({}, {"quantization": "int8"}, "float8_e4m3fn already"),
        ({}, {"quantization": "gptq"}, "gptq"),
    ],
)
def test_any_other_quantisation_is_refused_by_name(tmp_path, change, options, cause):
    folder = shutil.copytree(fp8_copy()[0], tmp_path / "model")
    edit_config(folder, lambda c: c | {"quantization_config": c["quantization_config"] | change})
    with pytest.raises(ValueError, match=cause):
        LLM(folder, **options)


def test_modules_are_skipped_by_whole_parts_of_their_names_or_by_patterns(tmp_path):
    folder = shutil.copytree(fp8_copy()[0], tmp_path / "model")
    skipped = ["in_proj_a", "*.linear_attn.in_proj_b", "fc", "mlp.gate", "mlp.shared", "layers.11"]
    edit_config(
        folder,
        lambda c: c | {"quantization_config": c["quantization_config"] | {"modules_to_not_convert": skipped}},
    )
    assert loaded(folder).target.blocks[1].mlp.shared.down.quantised
