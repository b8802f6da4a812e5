"""What only the GPU's matmul has: its unpacking of weights, its `mma` kernel and that kernel's tiles."""

import dataclasses
import functools
import os
import re
import tempfile
from pathlib import Path
from unittest import mock

import jax
import jax.numpy as jnp
import ml_dtypes
import numpy as np
import pytest

from hybridserve.pallas_kernels.common.check import TOLERANCE
from hybridserve.pallas_kernels.common.examples import DECODES, MIXED, ExampleRow, Scenario, padded
from hybridserve.pallas_kernels.common.gpus import H100, Gpu
from hybridserve.pallas_kernels.common.op import Backend
from hybridserve.pallas_kernels.grouped_matmul import OP, example_matrix, gpu_mma
from hybridserve.pallas_kernels.grouped_matmul.gpu_rows import Inputs
from hybridserve.pallas_kernels.grouped_matmul.gpu_tile import Grid, Plan, room_for_results
from hybridserve.pallas_kernels.grouped_matmul.gpu_tiling import MOST_OUTPUTS, Launch, choose_tiling
from hybridserve.pallas_kernels.grouped_matmul.gpu_unpack import E2M1_SHORTFALL, Unpacker
from hybridserve.pallas_kernels.grouped_matmul.operands import Nonlinearity
from tests import deviceless, ptx
from tests.pallas_kernels.checks import assert_matches_reference
from tests.pallas_kernels.matmul_forms import stored_as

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


@pytest.mark.slow
def test_the_last_split_of_the_inputs_may_be_shorter(monkeypatch, capfd):
    monkeypatch.setattr(Launch, "cores", 2)
    assert_matches_reference(OP, MMA, stored_as("nvfp4", 1, 64, 9 * 64, "float32"), DECODES, capfd)


def ptx_of(chip, arguments, *options):
    """Returns the kernel's PTX, and which of the call's arrays each of its parameters is."""
    run = jax.jit(lambda *arrays: gpu_mma.run_kernel(*arrays, *options))
    with tempfile.TemporaryDirectory() as folder, mock.patch.dict(os.environ, MOSAIC_GPU_DUMP_TO=folder):
        run.lower(*deviceless.placed_on(chip, arguments)).compile()
        (text,), (passes,) = ([p.read_text() for p in Path(folder).glob(each)] for each in ("*.ptx", "*.log"))
    # The host's code loads the arrays' addresses in turn, and passes them in the order of their first use.
    passed = [int(value) for value in re.findall(r"%(\d+)", re.search(r"launch_func.* args(.*)", passes)[1])]
    return text, np.argsort(np.argsort(passed))


GATED = Nonlinearity(gated=True)
EMULATED = {
    "nvfp4-lone-row-split": (stored_as("nvfp4", 1, 144, 1152), 1, None, 2),
    "nvfp4-float16-gated": (stored_as("nvfp4", 2, 160, 192, "float16"), 16, GATED, 1),
    "nvfp4-widest": (stored_as("nvfp4", 2, 512, 192), 64, GATED, 1),
    "gptq": (stored_as("gptq", 1, 64, 512), 8, None, 1),
    "gptq-half-a-group-a-step": (stored_as("gptq", 1, 64, 256, "float16"), 32, None, 1),
    "awq-relu2": (stored_as("awq", 2, 128, 128), 8, Nonlinearity(gated=False), 1),
    "groups-of-64": (stored_as("int4", 1, 64, 256), 4, None, 1),
    "fp8-by-row": (stored_as("fp8_by_row", 1, 80, 128, "float16"), 8, None, 1),
    "fp8-by-block": (stored_as("widened", 2, 256, 384), 8, GATED, 1),
    "int8-by-block": (stored_as("int8", 1, 256, 256), 32, None, 1),
    "plain": (stored_as("plain", 2, 128, 448), 16, None, 1),
}


@pytest.mark.compile
@pytest.mark.parametrize("chip", ["rtx3090", pytest.param("h100", marks=pytest.mark.exhaustive)])
@pytest.mark.parametrize(("shape", "rows", "nonlinearity", "cores"), EMULATED.values(), ids=EMULATED)
def test_the_compiled_mma_kernel_computes_the_product(shape, rows, nonlinearity, cores, chip):
    """With several groups, the rows' first tile is the shared group's, and a third tile is not planned."""
    rng, grouped = np.random.default_rng(0), shape.groups > 1
    matrix, shared = (
        example_matrix(rng, shape, np.array(used)) for used in ([False] * grouped + [True], [True])
    )
    x = rng.standard_normal((rows * (3 if grouped else 1), shape.inputs)).astype(shape.dtype)
    plan = Plan(np.array([2], np.int32), np.array([2, 1, 0], np.int32)) if grouped else None
    arguments = matrix, shared if grouped else None, Inputs(x), plan

    gpu = dataclasses.replace(Gpu.of(deviceless.device(chip), prefers_mma=True), cores=cores)
    launch = Launch(max(rows, 8), MOST_OUTPUTS, shape.dtype, gpu, interpret=False)
    tiling = choose_tiling(matrix, 3 if grouped else 1, launch, nonlinearity, None)
    grid, dtype = Grid.of(matrix, Inputs(x), tiling), shape.dtype if tiling.splits == 1 else "float32"
    shapes = jax.tree.map(lambda array: jax.ShapeDtypeStruct(array.shape, array.dtype), arguments)
    text, order = deviceless.compiled_for(chip, ptx_of, chip, shapes, tiling, launch, dtype)
    out = np.full(room_for_results(matrix, grid, tiling, dtype).values.shape, np.nan, dtype)
    arrays = jax.tree.leaves((plan, *arguments[:3], out))
    ptx.run_kernel(text, [arrays[index] for index in order], grid.tiles)

    reference = functools.partial(OP.implementation(Backend("reference")), sizes=np.array([rows], np.int32))
    wide = np.float32(x).reshape(-1, rows, shape.inputs)
    visited = [shared, jax.tree.map(lambda array: array[1:], matrix)] if grouped else [matrix]
    expected = jnp.concatenate([reference(each, tile) for each, tile in zip(visited, wide, strict=False)])
    expected = nonlinearity(expected) if nonlinearity else expected
    error = np.abs(np.float32(out).sum(axis=0)[: len(expected)] - expected).max()
    assert error < TOLERANCE[shape.dtype] * np.abs(expected).max()
    assert np.isnan(np.float32(out[:, max(len(expected), 8) :])).all()
