"""The grouped matmul's back ends against its reference, and through the real compilers."""

import dataclasses
import itertools
import re

import jax
import ml_dtypes
import numpy as np
import pytest

from hybridserve.pallas_kernels.common.examples import DECODES, MIXED, ExampleRow, Scenario
from hybridserve.pallas_kernels.common.op import Backend, Op
from hybridserve.pallas_kernels.common.shapes import MatmulShape
from hybridserve.pallas_kernels.grouped_matmul import OP
from hybridserve.pallas_kernels.grouped_matmul.gpu_rows import quantise
from hybridserve.pallas_kernels.grouped_matmul.operands import (
    Fp8Activations,
    Matrix,
    Nibbles,
    abstract_matrix,
)
from hybridserve.pallas_kernels.grouped_matmul.visits import plan_visits
from hybridserve.setup.kernel_checks import problem_with
from tests import deviceless
from tests.pallas_kernels.checks import assert_matches_reference

FP8, BLOCK = "float8_e4m3fn", (128, 128)
XLA, GPU, TPU = Backend("xla"), Backend("gpu", True), Backend("tpu", True)
RAGGED = Scenario(tuple(ExampleRow("prefill", length) for length in (3, 0, 19, 1, 4)), 30, 8)
IDLE = dataclasses.replace(RAGGED, rows=())
TINY_FP8 = MatmulShape(16, 72, 6, "float32", FP8, (4, 2))
CASES = {
    "tiny": (MatmulShape(16, 4, 64, "float32", "float32", None), RAGGED),
    "tiny_fp8": (TINY_FP8, RAGGED),
    "idle": (TINY_FP8, IDLE),
    "wide_fp8": (MatmulShape(4, 256, 256, "bfloat16", FP8, BLOCK), MIXED),
    "dense_int8": (MatmulShape(1, 512, 2048, "bfloat16", "int8", BLOCK), DECODES),
    "groups_in_fp8": (MatmulShape(4, 128, 256, "bfloat16", FP8, BLOCK, fp8_activations=True), MIXED),
    "few_rows_in_fp8": (MatmulShape(1, 128, 384, "bfloat16", FP8, BLOCK, fp8_activations=True), DECODES),
    "after_96_columns": (MatmulShape(1, 256, 128, "bfloat16", FP8, BLOCK, True, leading=96), MIXED),
    "after_8_columns": (MatmulShape(1, 128, 128, "bfloat16", FP8, BLOCK, True, leading=8), DECODES),
    "many_rows_in_fp8": (MatmulShape(1, 512, 384, "float16", FP8, BLOCK, fp8_activations=True), MIXED),
}
E2M1 = "float4_e2m1fn"
FORMS = {
    "nvfp4": MatmulShape(11, 48, 96, "float32", E2M1, (1, 16), scale_dtype=FP8, row_scales=True),
    "int4": MatmulShape(1, 24, 64, "float32", "uint4", (1, 32), scale_dtype="bfloat16", leading=8),
    "int4_with_zeros": MatmulShape(
        4, 40, 256, "float32", "uint4", (1, 128), scale_dtype="float16", zeros=True
    ),
    "int8_by_row": MatmulShape(3, 72, 48, "float32", "int8", None, row_scales=True),
    "fp8_head": MatmulShape(1, 72, 48, "bfloat16", FP8, None, row_scales=True, float32_results=True),
}
# A TPU takes these in several bands, strips and pieces, of which the last are partly filled.
LONG_FORMS = {
    "long_nvfp4": MatmulShape(2, 2100, 1344, "float32", E2M1, (1, 16), scale_dtype=FP8, row_scales=True),
    "long_int4": MatmulShape(1, 320, 2176, "float32", "uint4", (1, 32), scale_dtype="float16", zeros=True),
    "long_fp8": MatmulShape(2, 600, 2100, "bfloat16", FP8, None, row_scales=True),
    "long_plain": MatmulShape(2, 320, 1088, "float32", "float32", None),
    "block_fp8_head": MatmulShape(1, 640, 1024, "bfloat16", FP8, BLOCK, float32_results=True),
}


def cases():
    for name, shape in FORMS.items():
        yield pytest.param(XLA, shape, RAGGED, id=f"xla-{name}")
        yield pytest.param(TPU, shape, RAGGED, id=f"tpu-{name}")
    for (name, shape), backend in itertools.product(LONG_FORMS.items(), (XLA, TPU)):
        yield pytest.param(backend, shape, RAGGED, id=f"{backend.name}-{name}", marks=pytest.mark.slow)
    for name, (shape, scenario) in CASES.items():
        for backend in (XLA, GPU, TPU):
            quick = backend == XLA or shape == TINY_FP8
            marks = () if quick else pytest.mark.slow
            yield pytest.param(backend, shape, scenario, id=f"{backend.name}-{name}", marks=marks)


def abstract_arguments(shape, rows):
    x = jax.ShapeDtypeStruct((rows, shape.inputs), shape.dtype)
    return abstract_matrix(shape), x, jax.ShapeDtypeStruct((shape.groups,), "int32")


@pytest.mark.parametrize(("backend", "shape", "scenario"), list(cases()))
def test_output_matches_the_reference(backend, shape, scenario, capfd):
    assert_matches_reference(OP, backend, shape, scenario, capfd)


def test_the_reference_scales_each_block_of_each_group():
    matrix, x, sizes, *_ = OP.example(TINY_FP8, RAGGED)
    x /= 64  # or float32's rounding would pass the tolerance
    real = matrix.weights.astype(np.float64) * np.kron(matrix.scales, np.ones((1, *TINY_FP8.block)))
    expected = [real[group] @ row for group, row in zip(np.repeat(range(len(sizes)), sizes), x, strict=False)]
    actual = OP.implementation(Backend("reference"))(matrix, x, sizes)
    np.testing.assert_allclose(actual[: sizes.sum()], expected, atol=1e-7)


@pytest.mark.parametrize("backend", [Backend("reference"), XLA, TPU], ids=str)
@pytest.mark.parametrize("nibbles", Nibbles)
def test_every_byte_stands_for_its_two_numbers_at_any_scale(nibbles, backend):
    """The numbers come from ml_dtypes. The smallest scales are subnormal in their types."""
    pairs = np.arange(256, dtype=np.uint8).reshape(16, 16)
    codes = np.stack([pairs & 15, pairs >> 4], axis=-1).reshape(16, 32)
    if nibbles is Nibbles.E2M1:
        values, scales = codes.view(ml_dtypes.float4_e2m1fn), np.geomspace(2**-9, 448, 32).astype(FP8)
    else:
        values, scales = codes - 8.0, np.float16(np.geomspace(2**-24, 65504, 32) * np.resize([1, 1, -1], 32))
    matrix = Matrix(pairs[None], scales.reshape(1, 2, 16), nibbles=nibbles)
    actual = OP.implementation(backend)(matrix, np.eye(32, dtype=np.float32), np.array([32], np.int32))
    np.testing.assert_array_equal(actual, np.float32(values).T * np.float32(matrix.scales[0]).repeat(16, 0))


def as_in_deepseek_v3(x, weights, scales):
    """The FP8 product that the DeepSeek-V3 report defines, and that transformers runs for such checkpoints.

    Each 1 x 128 tile of activations is divided by its largest magnitude over 448, and rounded to E4M3.
    Each 128 inputs' sum is multiplied by both scales, and those are added at full precision.
    """
    out = np.zeros((len(x), len(weights)))
    for block, tile in enumerate(np.split(x.astype(np.float64), x.shape[1] // 128, axis=1)):
        scale = np.abs(tile).max(axis=1, keepdims=True) / 448
        rounded = (tile / np.where(scale > 0, scale, 1)).astype(ml_dtypes.float8_e4m3fn).astype(np.float64)
        sums = rounded @ weights[:, 128 * block : 128 * (block + 1)].astype(np.float64).T
        out += sums * scale * scales[:, block].repeat(128)
    return out


@pytest.mark.parametrize("rows", [3, 70], ids=["decode", "prefill"])
@pytest.mark.parametrize("backend", [Backend("reference"), GPU], ids=str)
def test_fp8_products_follow_deepseeks_definition_in_any_bucket(backend, rows):
    rng = np.random.default_rng(0)
    weights = rng.normal(0, 64, (1, 256, 384)).astype(FP8)
    scales = rng.uniform(1, 9, (1, 2, 3)).astype(np.float32) / 4096
    tiles = rng.standard_normal((rows, 3, 128)).clip(-3.9, 3.9)
    tiles[..., 5] = 251 / 64  # a prime, so that no quotient lies halfway between two numbers of FP8
    tiles *= 2.0 ** rng.integers(-2, 3, (rows, 3, 1))
    tiles[1, 2] = 0
    x = tiles.reshape(rows, -1).astype(ml_dtypes.bfloat16)
    actual = OP.implementation(backend)(
        Matrix(weights, scales, Fp8Activations(128)), x, np.array([rows], np.int32)
    )
    expected = as_in_deepseek_v3(x, weights[0], scales[0])
    np.testing.assert_allclose(np.float32(actual), expected, rtol=2**-8, atol=1e-5)


def test_rows_are_quantised_as_in_vllm_at_any_magnitude():
    """Its scale is a block's largest magnitude, or 1e-10 if that is more, over 448."""
    peaks = np.array([0, 2.0**-40, 1, 448, 2.0**127, np.nan])
    pattern = np.random.default_rng(0).uniform(-0.9, 0.9, 128)
    pattern[5] = -251 / 256  # a prime, so that no quotient lies halfway between two numbers of FP8
    x = np.stack([peaks[:, None] * pattern, np.tile(pattern, (6, 1))], axis=1).astype(ml_dtypes.bfloat16)
    values, scales = quantise(x.reshape(6, 256), 6, Fp8Activations(128), interpret=True)

    expected = np.maximum(np.abs(np.float64(x)).max(axis=2), 1e-10) / 448
    np.testing.assert_allclose(scales.T, expected, rtol=1e-6)
    rounded = (np.float64(x) / expected[..., None]).clip(-448, 448).astype(FP8)
    np.testing.assert_array_equal(np.float32(values), np.float32(rounded).reshape(6, 256))


@pytest.mark.parametrize(("tile", "alignment"), [(16, 8), (16, 16)])
def test_visits_cover_each_row_once_with_its_own_group(tile, alignment):
    rng, rows = np.random.default_rng(0), 96
    plan = jax.jit(plan_visits, static_argnums=(1, 2, 3))
    for live in [0, rows, *rng.integers(rows, size=200)]:
        sizes = rng.multinomial(live, rng.dirichlet(np.full(7, 0.5))).astype(np.int32)
        (total,), *columns = jax.device_get(plan(sizes, rows, tile, alignment))
        covered = []
        for group, tile_start, start, end in np.transpose(columns)[:total]:
            assert tile_start % alignment == 0 and tile_start <= start < end <= tile_start + tile <= rows
            covered += [(row, group) for row in range(start, end)]
        assert covered == list(enumerate(np.repeat(range(7), sizes)))


@pytest.mark.parametrize("weight_dtype", ["bfloat16", FP8, "int8"])
def test_the_xla_form_widens_or_copies_only_one_group_at_a_time(weight_dtype):
    shape = MatmulShape(
        256, 1024, 2048, "bfloat16", weight_dtype, None if weight_dtype == "bfloat16" else BLOCK
    )
    compiled = OP.implementation(XLA).lower(*abstract_arguments(shape, 8)).compile()
    assert compiled.memory_analysis().temp_size_in_bytes < 3 * 4 * shape.outputs * shape.inputs


@pytest.mark.parametrize("groups", [1, 64])
@pytest.mark.parametrize("form", ["nvfp4", "int4_with_zeros", "fp8_head"])
def test_the_xla_form_widens_only_a_band_of_a_large_matrix(form, groups):
    shape = dataclasses.replace(FORMS[form], groups=groups, outputs=24832, inputs=5120, dtype="bfloat16")
    compiled = OP.implementation(XLA).lower(*abstract_arguments(shape, 4)).compile()
    assert compiled.memory_analysis().temp_size_in_bytes < shape.matrix_bytes / 8


def test_the_start_up_check_of_many_experts_holds_only_a_few():
    shape = MatmulShape(512, 256, 4096, "bfloat16", FP8, BLOCK)
    assert OP.example(shape, DECODES)[0].weights.nbytes <= 1 << 25
    assert problem_with(OP, XLA, dataclasses.replace(TINY_FP8, groups=1)) is None


@pytest.mark.parametrize("wrong_rows", [None, 1, 32])
def test_the_start_up_check_finds_a_fault_in_one_height_of_tile(wrong_rows, monkeypatch):
    reference = OP.implementation(Backend("reference"))

    def faulty(matrix, x, *others):
        return reference(matrix, x, *others) * (2 if len(x) == wrong_rows else 1)

    monkeypatch.setattr(
        Op, "implementation", lambda _, backend: faulty if backend.name == "gpu" else reference
    )
    problem = problem_with(OP, Backend("gpu"), MatmulShape(1, 128, 128, "bfloat16", FP8, BLOCK, True))
    assert "differs" in problem if wrong_rows else problem is None


# One device's share of Qwen3.5-397B-A17B among 8, with experts split by width and by number.
REAL_CASES = {
    "gate_up-decode": (MatmulShape(512, 256, 4096, "bfloat16", FP8, BLOCK), 10),
    "down-prefill": (MatmulShape(512, 4096, 128, "bfloat16", "int8", BLOCK), 81920),
    "whole_gate_up-prefill": (MatmulShape(64, 2048, 4096, "bfloat16", FP8, BLOCK), 81920),
    "whole_down-decodes": (MatmulShape(64, 4096, 1024, "bfloat16", "bfloat16", None), 640),
    "dense-decode": (MatmulShape(1, 2560, 4096, "bfloat16", FP8, BLOCK), 1),
}


@pytest.mark.compile
@pytest.mark.parametrize("target", deviceless.BACKEND_OF)
@pytest.mark.parametrize(("shape", "rows"), REAL_CASES.values(), ids=REAL_CASES)
def test_kernel_compiles_and_copies_no_weights(shape, rows, target):
    backend = deviceless.BACKEND_OF[target]
    assert OP.unsupported(backend, shape, deviceless.device(target)) is None
    arguments = deviceless.placed_on(target, abstract_arguments(shape, rows))
    compiled = OP.implementation(Backend(backend)).lower(*arguments).compile()
    assert ("mosaic_gpu" if backend == "gpu" else "tpu_custom_call") in compiled.as_text()
    held = f"[{shape.groups},{shape.outputs},{shape.inputs}]"
    made = re.findall(rf"= \w+{re.escape(held)}\S* ([\w-]+)\(", compiled.as_text())
    assert set(made) <= {"parameter", "bitcast"}
    if backend == "tpu" or shape.groups == 1:  # a GPU holds several groups' rows in whole tiles
        assert compiled.memory_analysis().temp_size_in_bytes < arguments[0].weights.size / 10


@pytest.mark.compile
@pytest.mark.parametrize("leading", [16, 64, 96])
def test_a_gpu_does_not_copy_a_product_to_put_columns_before_it(leading):
    arguments = abstract_arguments(MatmulShape(1, 12288, 2048, "bfloat16", FP8, BLOCK, True), 8192)
    arguments += (jax.ShapeDtypeStruct((8192, leading), "bfloat16"),)
    compiled = OP.implementation(Backend("gpu")).lower(*deviceless.placed_on("h100", arguments)).compile()
    memory = compiled.memory_analysis()
    assert memory.temp_size_in_bytes < memory.output_size_in_bytes / 4
