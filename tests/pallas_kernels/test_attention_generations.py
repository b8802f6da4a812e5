"""Attention's `mma` kernel and the page write, compiled for the GPUs other than Hopper."""

import dataclasses
import itertools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.experimental.pallas import mosaic_gpu as plgpu

from hybridserve.pallas_kernels import latent_attention, page_write, paged_attention
from hybridserve.pallas_kernels.common import gpu_fp8
from hybridserve.pallas_kernels.common.examples import ExampleRow, Scenario
from hybridserve.pallas_kernels.common.gpu_mma import mma_layouts
from hybridserve.pallas_kernels.common.mosaic_gpu import compiler_params, load, store
from hybridserve.pallas_kernels.common.shapes import AttentionShape, LatentShape
from hybridserve.pallas_kernels.latent_attention import gpu as latent_gpu
from hybridserve.pallas_kernels.paged_attention import gpu
from hybridserve.pallas_kernels.paged_attention.gpu_mma_tiles import Entries, choose_tile
from hybridserve.tools.plan.chips import CHIPS
from tests import deviceless
from tests.pallas_kernels.cases import FP8, QWEN, grown
from tests.ptx.ops import compare_emulated, emulating

BF16 = "bfloat16"
EXHAUSTIVE = [pytest.mark.exhaustive]


def op_of(shape):
    return latent_attention.OP if isinstance(shape, LatentShape) else paged_attention.OP


def on_chips(table):
    """The first of a case's chips runs in CI, unless a dash comes before it."""
    for name, (shape, chips) in table.items():
        for index, chip in enumerate(dict.fromkeys(chips.split())):
            if chip != "-":
                yield pytest.param(chip, shape, id=f"{chip}-{name}", marks=EXHAUSTIVE * (index > 0))


ALL = " ".join(deviceless.MMA_GPUS)
REAL = {
    "27b-fp8": (AttentionShape(24, 4, 256, 16, BF16, FP8, **QWEN, scaled=True), f"rtx3090 {ALL}"),
    "27b-head-k3": (AttentionShape(24, 4, 256, 16, BF16, BF16, 4, first=1, **QWEN), f"rtx5090 {ALL}"),
    "35b-k7-fp8": (AttentionShape(16, 2, 256, 32, "float16", FP8, 8, **QWEN), f"- {ALL}"),
    "nemotron": (AttentionShape(32, 2, 128, 32, BF16, BF16), ALL),
    "llama-8b-fp8": (AttentionShape(32, 8, 128, 16, BF16, FP8, rotated=128), f"- {ALL}"),
    "smollm2": (AttentionShape(9, 3, 64, 16, BF16, BF16, rotated=64), f"- {ALL}"),
    "kimi": (LatentShape(32, 512, 64, 128, BF16, BF16), f"rtx3090 {ALL}"),
    "kimi-tp8-k2-fp8": (LatentShape(4, 512, 64, 128, BF16, FP8, 3), f"- {ALL}"),
}


@pytest.mark.compile
@pytest.mark.parametrize(("chip", "shape"), list(on_chips(REAL)))
def test_real_shapes_compile_with_no_spill_in_the_chips_shared_memory(chip, shape):
    """A mixed step holds the decodes' kernel too."""
    writes = page_write.OP, shape.as_written if isinstance(shape, LatentShape) else shape
    kernels = []
    for op, served in (op_of(shape), shape), writes:
        assert op.unsupported("gpu", served, deviceless.device(chip)) is None
        bucket = Scenario((ExampleRow("prefill", 9),), 512, 16).widened(shape.window, op.serves)
        pool, *inputs, table = op.example(served, bucket)
        table = dataclasses.replace(table, pages=jax.ShapeDtypeStruct((16, 16384), "int32"))
        kernels += deviceless.gpu_kernels(chip, op, (grown(pool, 2 << 30)[0], *inputs, table))

    assert [kernel.spilled_bytes for kernel in kernels] == [0] * len(kernels)
    attending = [kernel.ptx for kernel in kernels if kernel.name == op_of(shape).name]
    assert attending
    for ptx in attending:
        assert "mma.sync" in ptx and "ldmatrix" in ptx and "cp.async.cg" in ptx


SPLIT_AND_RAGGED = Scenario(
    (
        ExampleRow("decode", 1, 300),
        ExampleRow("decode", 1, 9, poisoned=True),
        ExampleRow("decode", 1, 31),
        ExampleRow("prefill", 21, 270),
    ),
    padded_tokens=24,
    padded_rows=4,
)
"""It fills its bucket, so the last tile would pass the queries' end."""
EMULATED = {
    "fp8": (AttentionShape(6, 1, 256, 16, BF16, FP8, **QWEN), "rtx3090 a100 b200 rtx5090 h100"),
    "k3-head": (AttentionShape(12, 2, 256, 16, BF16, BF16, 4, first=1, **QWEN), "rtx5090 rtx3090 a100 b200"),
    "float16-fp8-k2": (AttentionShape(6, 1, 128, 32, "float16", FP8, 3), "- rtx3090"),
    "small-pages-k8": (AttentionShape(4, 1, 128, 8, BF16, BF16, 9), "- rtx3090"),
    "narrow-fp8": (AttentionShape(3, 1, 32, 16, BF16, FP8), "- rtx3090"),
    "no-groups-other-type": (AttentionShape(1, 1, 96, 32, "float16", BF16), "- rtx3090"),
    "latent": (LatentShape(4, 512, 64, 16, BF16, BF16), "rtx3090 b200"),
    "latent-fp8-k2": (LatentShape(4, 512, 64, 128, BF16, FP8, 3), "- rtx3090 a100"),
}


@pytest.mark.compile
@pytest.mark.parametrize(("chip", "shape"), list(on_chips(EMULATED)))
def test_the_compiled_kernels_match_the_reference(chip, shape):
    assert compare_emulated(chip, op_of(shape), shape, SPLIT_AND_RAGGED).passed


def widened_on(chip, pairs, dtype):
    def widen(pairs_ref, *plane_refs):
        layout = mma_layouts(dtype).lhs
        planes = gpu_fp8.widened_pairs(load(pairs_ref, layout), dtype, layout, interpret=False)
        for ref, plane in zip(plane_refs, planes, strict=True):
            store(ref, plane)

    plane = jax.ShapeDtypeStruct(pairs.shape, dtype)
    with emulating(chip):
        kernel = plgpu.kernel(widen, out_type=(plane, plane), compiler_params=compiler_params())
        return np.stack(jax.jit(kernel)(pairs), axis=-1)


@pytest.mark.compile
@pytest.mark.parametrize("dtype", [BF16, "float16"])
def test_every_fp8_number_widens_exactly_at_every_place_of_a_register(dtype):
    codes = np.arange(256, dtype=np.uint8)
    finite = np.resize(codes[codes & 0x7F != 0x7F], 512)
    rng = np.random.default_rng(0)
    numbers = np.stack([rng.permutation(finite) for _ in range(4)], axis=1).reshape(64, 16, 2).view(FP8)

    widened = deviceless.compiled_for(
        "rtx3090", widened_on, "rtx3090", numbers.view(np.uint16)[..., 0], dtype
    )

    assert widened.tobytes() == numbers.astype(jnp.dtype(dtype)).tobytes()


@pytest.mark.compile
def test_the_compiled_page_write_stores_fp8_without_fp8_instructions():
    shape = AttentionShape(6, 2, 256, 16, BF16, FP8, **QWEN, scaled=True)
    assert compare_emulated("rtx3090", page_write.OP, shape, SPLIT_AND_RAGGED).passed


@pytest.mark.parametrize("chip", deviceless.MMA_GPUS)
def test_a_decode_has_a_memory_latencys_worth_of_keys_in_flight_on_each_core(chip):
    """By Little's law, for the chip's bandwidth and a latency of a microsecond."""
    for head_dim, dtype in itertools.product((64, 128, 256), (BF16, FP8)):
        tile = choose_tile(Entries(head_dim, head_dim, head_dim, 16, dtype), 8, CHIPS[chip].gpu)
        in_flight = tile.blocks_per_core * (tile.stages - 1) * tile.stage_bytes
        assert in_flight * CHIPS[chip].gpu.cores >= 0.75 * CHIPS[chip].bytes_per_second * 1e-6


@pytest.mark.parametrize("chip", ["rtx3090", "a100", "b200"])
def test_every_size_of_entry_has_tiles_at_the_default_page_size(chip):
    for dtype in BF16, FP8:
        heads = (AttentionShape(8, 1, dim, 16, BF16, dtype) for dim in range(32, 257, 32))
        sizes = itertools.product(range(64, 513, 64), range(0, 513, 64))
        latents = (LatentShape(8, *size, 16, BF16, dtype) for size in sizes if sum(size) <= 576)
        for shape in *heads, *latents:
            module = latent_gpu if isinstance(shape, LatentShape) else gpu
            assert module.unsupported(shape, CHIPS[chip].gpu) is None, shape


def test_pages_too_small_for_a_copy_are_refused_with_the_option_to_set():
    shape = AttentionShape(4, 1, 32, 8, BF16, FP8)
    assert "block_size" in gpu.unsupported(shape, CHIPS["rtx3090"].gpu)
    assert gpu.unsupported(dataclasses.replace(shape, page_size=16), CHIPS["rtx3090"].gpu) is None
