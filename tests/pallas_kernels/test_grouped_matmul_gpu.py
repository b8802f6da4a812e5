"""What only the GPU's matmul has: its unpacking of weights, its `mma` kernel and that kernel's tiles."""

import dataclasses

import jax
import jax.numpy as jnp
import ml_dtypes
import numpy as np
import pytest
from jax.experimental.pallas import mosaic_gpu as plgpu

from hybridserve.pallas_kernels.common.examples import DECODES, MIXED, ExampleRow, Scenario, padded
from hybridserve.pallas_kernels.common.gpus import H100, Gpu
from hybridserve.pallas_kernels.common.mosaic_gpu import compiler_params, interpret_params, store
from hybridserve.pallas_kernels.common.op import Backend
from hybridserve.pallas_kernels.grouped_matmul import OP, example_matrix, gpu
from hybridserve.pallas_kernels.grouped_matmul.gpu_fragments import RUN, weight_fragments
from hybridserve.pallas_kernels.grouped_matmul.gpu_paths import path_of
from hybridserve.pallas_kernels.grouped_matmul.gpu_tile import SUMS
from hybridserve.pallas_kernels.grouped_matmul.gpu_tiling import Launch
from hybridserve.pallas_kernels.grouped_matmul.gpu_unpack import E2M1_SHORTFALL, Unpacker
from hybridserve.pallas_kernels.grouped_matmul.operands import abstract_matrix, results_of
from hybridserve.pallas_kernels.grouped_mlp import OP as MLP
from tests import deviceless, ptx
from tests.pallas_kernels.checks import assert_matches_reference
from tests.pallas_kernels.matmul_forms import mlp, stored_as
from tests.ptx.ops import compare_emulated, emulating

DTYPES = [np.dtype(ml_dtypes.bfloat16), np.dtype(np.float16)]
BYTES = np.arange(256, dtype=np.uint8)
FINITE_FP8 = BYTES[BYTES & 0x7F != 0x7F]


def words_of(codes, bits):
    """Each code comes at every place of a word, among random others. Returns the words and their codes."""
    rng, count = np.random.default_rng(0), 32 // bits
    places = np.stack([rng.permutation(codes) for _ in range(count)], axis=1).astype(np.uint64)
    return (places << bits * np.arange(count, dtype=np.uint64)).sum(axis=1), places.astype(np.uint8)


def numbers_in(pairs, dtype):
    """[..., pair, half]"""
    return np.stack(pairs, axis=-1).astype(np.uint32)[..., None].view(dtype).astype(np.float64)


def by_nibble(pairs, dtype):
    numbers = numbers_in(pairs, dtype)
    return numbers.swapaxes(-1, -2).reshape(*numbers.shape[:-2], 8)


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
def test_every_e2m1_weight_unpacks_exactly_with_every_scale(dtype):
    unpacker, (words, codes) = Unpacker(dtype, ptx.instruction), words_of(np.arange(16), 4)
    pairs = unpacker.e2m1(words, unpacker.e2m1_scale(FINITE_FP8[:, None]))
    scales = FINITE_FP8.view(ml_dtypes.float8_e4m3fn).astype(np.float64)
    expected = scales[:, None, None] * codes.view(ml_dtypes.float4_e2m1fn).astype(np.float64)
    np.testing.assert_array_equal(by_nibble(pairs, dtype) * E2M1_SHORTFALL, expected)


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
def test_every_uint4_weight_unpacks_with_every_zero_point_and_is_rounded_once(dtype):
    unpacker, (words, codes) = Unpacker(dtype, ptx.instruction), words_of(np.arange(16), 4)
    zeros, scale = np.arange(17)[:, None], np.float32(dtype.type(-0.0123))
    pairs = unpacker.uint4(words, unpacker.float_scale(scale.view(np.uint32)), unpacker.zero(zeros))
    expected = ((codes - zeros[..., None]) * np.float64(scale)).astype(dtype)
    np.testing.assert_array_equal(by_nibble(pairs, dtype), expected.astype(np.float64))


@pytest.mark.parametrize("stored", ["int8", "float8_e4m3fn"])
@pytest.mark.parametrize("dtype", DTYPES, ids=str)
def test_every_byte_unpacks_and_is_rounded_once(dtype, stored):
    unpacker, scale = Unpacker(dtype, ptx.instruction), np.float32(dtype.type(0.0123))
    words, codes = words_of(BYTES if stored == "int8" else FINITE_FP8, 8)
    if stored == "int8":
        pairs = unpacker.int8(words, unpacker.float_scale(scale.view(np.uint32)))
    else:
        pairs = unpacker.e4m3(words, unpacker.e4m3_scale(scale.view(np.uint32)))
    expected = (codes.view(stored).astype(np.float64) * scale).astype(dtype)
    np.testing.assert_array_equal(numbers_in(pairs, dtype).reshape(-1, 4), expected.astype(np.float64))


def test_a_block_scale_too_small_for_float16_keeps_its_digits():
    unpacker, scale = Unpacker(np.dtype(np.float16), ptx.instruction), np.float32(1e-6)
    pairs = unpacker.e4m3(np.uint64(0x7E7E7E7E), unpacker.e4m3_scale(scale.view(np.uint32)))
    np.testing.assert_allclose(numbers_in(pairs, np.float16), 448 * scale, rtol=2**-10)


MMA = Backend("gpu", True, gpu=dataclasses.replace(H100, prefers_mma=True))
RAGGED = Scenario(tuple(ExampleRow("prefill", length) for length in (3, 0, 19, 1, 4)), 30, 8)
INTERPRETED = {
    "nvfp4": (stored_as("nvfp4", 3, 40, 96, "float32"), RAGGED),
    "awq-lone-row-after-columns": (stored_as("awq", 1, 144, 384, "float32", leading=16), padded(1)),
    "fp8-head": (stored_as("fp8_by_row", 1, 72, 48, float32_results=True), DECODES),
    "tiny-blocks": (stored_as("widened", 1, 72, 6, "float32"), DECODES),
    "gptq": (stored_as("gptq", 1, 64, 256, "float16"), padded(32)),
    "block-fp8-is-not-quantised": (stored_as("in_fp8", 2, 256, 256), MIXED),
    "int8": (stored_as("int8", 1, 256, 384), DECODES),
    "plain": (stored_as("plain", 3, 128, 192), RAGGED),
}


@pytest.mark.parametrize(
    "name",
    [pytest.param(name, marks=[pytest.mark.slow] * (index > 2)) for index, name in enumerate(INTERPRETED)],
)
def test_the_interpreted_mma_kernel_matches_the_reference(name, capfd):
    assert_matches_reference(OP, MMA, *INTERPRETED[name], capfd)


TALL = {
    "nvfp4-widest-and-ragged": stored_as("nvfp4", 1, 576, 128, leading=16),
    "awq": stored_as("awq", 1, 128, 192, "float16"),
    "int8-by-row": stored_as("int8_by_row", 1, 128, 128),
    "fp8-head": stored_as("fp8_by_row", 1, 192, 128, float32_results=True),
}


@pytest.mark.slow
@pytest.mark.parametrize("shape", TALL.values(), ids=TALL)
def test_hopper_multiplies_tall_tiles_with_wgmma(shape, capfd):
    assert path_of(shape, 128, 128, H100).wgmma
    assert_matches_reference(OP, Backend("gpu", True), shape, padded(128), capfd)


@pytest.mark.slow
def test_the_last_split_of_the_inputs_may_be_shorter(monkeypatch, capfd):
    monkeypatch.setattr(Launch, "cores", 2)
    assert_matches_reference(OP, MMA, stored_as("nvfp4", 1, 64, 9 * 64, "float32"), DECODES, capfd)


@pytest.mark.parametrize(
    ("shape", "reason"),
    [
        (stored_as("nvfp4", 128, 2688, 464), "a multiple of 16x32, from 64x64 on, not 2688x464"),
        (stored_as("gptq", 1, 48, 128), "not 48x128"),
        (stored_as("int8", 1, 128, 96), "blocks of weights of a multiple of 64x64"),
        (dataclasses.replace(stored_as("gptq", 1, 64, 64), block=(1, 8)), "groups of a multiple of 16"),
    ],
)
def test_a_shape_that_would_need_padded_weights_is_refused(shape, reason):
    assert reason in gpu.unsupported(shape, H100)


REAL = {
    "nvfp4-head": (stored_as("nvfp4", 1, 248320, 5120, float32_results=True), 256),
    "fp8-head-among-8": (stored_as("fp8_by_row", 1, 31040, 5120, float32_results=True), 1),
    "awq-delta-net": (stored_as("awq", 1, 16480, 5120), 64),
    "fp8-mamba": (stored_as("fp8_by_row", 1, 10304, 2688), 128),
}


def temporary_bytes(chip, shape, rows):
    backend = Backend("gpu", gpu=Gpu.of(deviceless.device(chip)))
    x, sizes = jax.ShapeDtypeStruct((rows, shape.inputs), shape.dtype), jax.ShapeDtypeStruct((1,), "int32")
    arguments = deviceless.placed_on(chip, (abstract_matrix(shape), x, sizes, None, results_of(shape)))
    return OP.implementation(backend).lower(*arguments).compile().memory_analysis().temp_size_in_bytes


@pytest.mark.compile
@pytest.mark.parametrize("chip", ["h100", "rtx3090"])
@pytest.mark.parametrize(("shape", "rows"), REAL.values(), ids=REAL)
def test_real_shapes_that_do_not_divide_into_tiles_copy_no_weights(shape, rows, chip):
    assert OP.unsupported("gpu", shape, deviceless.device(chip)) is None
    assert deviceless.compiled_for(chip, temporary_bytes, chip, shape, rows) < shape.matrix_bytes / 2


def fragments_of(matrix, interpret=False):
    def unpack(refs, out_ref):
        stored = jax.tree.map(lambda ref: ref.at[0], refs)
        store(out_ref, weight_fragments(stored, 0, RUN, out_ref.dtype, SUMS, interpret))

    out = jax.ShapeDtypeStruct((64, RUN), jnp.bfloat16)
    params = {"compiler_params": compiler_params(), "interpret": interpret_params(interpret)}
    return plgpu.kernel(unpack, out_type=out, **params)(matrix)


@pytest.mark.compile
def test_wgmma_gets_its_weights_in_the_order_that_the_interpreter_assumes():
    matrix = example_matrix(np.random.default_rng(0), stored_as("nvfp4", 1, 64, RUN), np.ones(1, bool))
    matrix = matrix._replace(row_scales=None)
    with emulating("h100"):
        compiled = jax.jit(fragments_of)(matrix)
    np.testing.assert_array_equal(np.float32(compiled), np.float32(fragments_of(matrix, interpret=True)))


EMULATED = {
    "nvfp4-lone-row-split": (OP, stored_as("nvfp4", 1, 144, 1152), padded(1)),
    "gptq-head": (OP, stored_as("gptq", 1, 64, 512, float32_results=True), DECODES),
    "gptq-half-a-group-a-step": (OP, stored_as("gptq", 1, 64, 256, "float16"), padded(32)),
    "groups-of-64": (OP, stored_as("int4", 1, 64, 256), DECODES),
    "fp8-by-row-after-columns": (OP, stored_as("fp8_by_row", 1, 80, 128, "float16", leading=16), DECODES),
    "int8-by-row": (OP, stored_as("int8_by_row", 1, 80, 128), DECODES),
    "int8": (OP, stored_as("int8", 1, 256, 256), padded(32)),
    "plain": (OP, stored_as("plain", 2, 128, 448), RAGGED),
    "nvfp4-widest-experts": (MLP, mlp(2, 256, 256, "nvfp4", chosen=1, shared=True), padded(64)),
    "nvfp4-ragged-experts": (MLP, mlp(2, 64, 160, "nvfp4", dtype="float16", chosen=1), DECODES),
    "awq-relu2-experts": (MLP, mlp(2, 128, 128, "awq", gated=False, chosen=1), DECODES),
    "block-fp8-experts": (MLP, mlp(2, 256, 128, "in_fp8", chosen=1, shared=True), DECODES),
}


@pytest.mark.compile
@pytest.mark.parametrize("chip", ["rtx3090", pytest.param("h100", marks=pytest.mark.exhaustive)])
@pytest.mark.parametrize(("op", "shape", "scenario"), EMULATED.values(), ids=EMULATED)
def test_the_compiled_mma_kernel_matches_the_reference(op, shape, scenario, chip):
    comparison = compare_emulated(chip, op, shape, scenario)
    assert comparison.passed, comparison
