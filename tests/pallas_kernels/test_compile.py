"""Every kernel through its real compiler, at real models' shapes, with no device."""

import dataclasses
import itertools

import jax
import pytest

from hybridserve.pallas_kernels import paged_attention, recurrent_decode
from hybridserve.pallas_kernels.common.examples import ExampleRow, Scenario
from hybridserve.pallas_kernels.common.op import Backend
from hybridserve.pallas_kernels.common.rows import BlockTable
from hybridserve.pallas_kernels.common.shapes import AttentionShape, ConvShape, LatentShape, RecurrentShape
from hybridserve.pallas_kernels.common.states import Page
from tests import deviceless
from tests.pallas_kernels.cases import (
    FAMILY,
    FP8,
    FP8_PAGE,
    LATENT_PAGE,
    PAGE,
    QWEN,
    delta_inputs,
    grown,
    mamba_inputs,
    takes,
)

pytestmark = pytest.mark.compile

POOL_BYTES = 2 << 30
BUCKETS = {
    "one_decode": Scenario((ExampleRow("decode", 1, 9),), 1, 1),
    "many_decodes": Scenario((ExampleRow("decode", 1, 9),), 256, 256),
    "short_prefill": Scenario((ExampleRow("prefill", 9),), 16, 16),
    "long_prefill": Scenario((ExampleRow("prefill", 9),), 8192, 256),
}

BF16 = "bfloat16"

# Each line brings a tiling, a type or a compiler that the others lack. A prefill's program holds the decode
# kernel too, and the whole step's tests compile Qwen3.5-4B's long prefills.
COMPILES = [
    ("4b", AttentionShape(16, 4, 256, 16, BF16, BF16, **QWEN), "one_decode", "h100 v5e"),
    ("4b", AttentionShape(16, 4, 256, 16, BF16, BF16, **QWEN), "many_decodes", "h100 v6e"),
    (
        "4b-head-k1",
        AttentionShape(16, 4, 256, 16, BF16, BF16, 2, first=1, **QWEN),
        "short_prefill",
        "h100 v5e v6e",
    ),
    ("27b", AttentionShape(24, 4, 256, 16, BF16, BF16, **QWEN), "long_prefill", "h100 v6e"),
    ("27b-k8", AttentionShape(24, 4, 256, 16, BF16, BF16, 9, **QWEN), "many_decodes", "h100 v6e"),
    ("llama-8b", AttentionShape(32, 8, 128, 16, BF16, BF16, rotated=128), "short_prefill", "h100 v6e"),
    ("smollm2", AttentionShape(9, 3, 64, 16, BF16, BF16, rotated=64), "short_prefill", "h100 v6e"),
    ("nemotron", AttentionShape(32, 2, 128, 32, BF16, BF16), "one_decode", "h100"),
    ("nemotron-kv-scales", AttentionShape(32, 2, 128, 32, BF16, FP8, scaled=True), "one_decode", "h100"),
    ("397b-tp8", AttentionShape(4, 1, 256, 16, BF16, BF16, **QWEN), "short_prefill", "tpu7x"),
    (
        "397b-tp8-k1-fp8",
        AttentionShape(4, 1, 256, 16, BF16, FP8, 2, scaled=True, **QWEN),
        "long_prefill",
        "h100",
    ),
    (
        "397b-tp8-k1-fp8",
        AttentionShape(4, 1, 256, 16, BF16, FP8, 2, **QWEN),
        "short_prefill",
        "v5e v6e tpu7x",
    ),
    ("0.8b", RecurrentShape(16, 16, 128, 128, BF16), "many_decodes short_prefill", "h100 v6e"),
    ("4b", RecurrentShape(16, 32, 128, 128, BF16), "one_decode short_prefill", "v5e"),
    ("4b-k1", RecurrentShape(16, 32, 128, 128, BF16, 2), "one_decode", "h100 v5e v6e"),
    ("27b", RecurrentShape(16, 48, 128, 128, BF16), "many_decodes long_prefill", "h100 v6e"),
    ("27b-k8", RecurrentShape(16, 48, 128, 128, BF16, 9), "many_decodes", "h100 v6e"),
    ("397b-tp8-half", RecurrentShape(2, 8, 128, 128, BF16, 1, BF16), "one_decode", "h100 tpu7x"),
    (
        "397b-tp8-k1-half",
        RecurrentShape(2, 8, 128, 128, BF16, 2, BF16),
        "many_decodes short_prefill",
        "h100 tpu7x",
    ),
    ("kimi", LatentShape(32, 512, 64, 16, BF16, BF16), "long_prefill", "h100"),
    ("kimi", LatentShape(32, 512, 64, 16, BF16, BF16), "many_decodes", "v6e"),
    ("kimi-tp8-k2-fp8", LatentShape(4, 512, 64, 16, BF16, FP8, 3), "short_prefill", "h100 tpu7x"),
    ("kimi", RecurrentShape(32, 32, 128, 128, BF16, rule="kda"), "many_decodes long_prefill", "h100"),
    ("kimi-k2", RecurrentShape(32, 32, 128, 128, BF16, 3, rule="kda"), "many_decodes", "h100 v6e"),
    ("kimi-tp8", RecurrentShape(4, 4, 128, 128, BF16, rule="kda"), "one_decode", "v5e"),
    ("nemotron", RecurrentShape(8, 64, 128, 64, BF16, rule="mamba2"), "many_decodes long_prefill", "h100"),
    ("nemotron", RecurrentShape(8, 64, 128, 64, BF16, rule="mamba2"), "short_prefill", "v6e"),
    ("kimi", RecurrentShape(32, 32, 128, 128, BF16, rule="kda"), "short_prefill", "v6e"),
    ("kimi", ConvShape(delta_inputs(32, 32), 4, BF16), "short_prefill", "v6e"),
    ("granite-micro", RecurrentShape(1, 64, 128, 64, BF16, rule="mamba2"), "one_decode", "v5e"),
    ("falcon-34b-tp4", RecurrentShape(1, 8, 256, 128, BF16, rule="mamba2"), "one_decode", "tpu7x"),
    ("granite-micro", ConvShape(mamba_inputs(4096, 128, 64), 4, BF16, bias=True), "one_decode", "h100 v6e"),
    ("4b", ConvShape(delta_inputs(16, 32), 4, BF16), "one_decode short_prefill", "h100 v5e"),
    ("4b-k1", ConvShape(delta_inputs(16, 32), 4, BF16, 2), "one_decode", "h100 v5e v6e"),
    ("27b", ConvShape(delta_inputs(16, 48), 4, BF16), "many_decodes long_prefill", "h100 v6e"),
    ("27b-k8", ConvShape(delta_inputs(16, 48), 4, BF16, 9), "many_decodes", "h100 v6e"),
    (
        "4b-next",
        ConvShape(delta_inputs(16, 32, by_key_head=True), 4, BF16, 4),
        "many_decodes short_prefill",
        "h100",
    ),
    ("27b-tp8", ConvShape(delta_inputs(2, 6), 4, BF16), "short_prefill", "h100 v6e"),
    (
        "27b-tp8-unaligned-k1",
        ConvShape(delta_inputs(2, 6, first=3), 4, BF16, 2),
        "short_prefill one_decode",
        "h100",
    ),
    ("397b-tp8", ConvShape(delta_inputs(2, 8, first=16), 4, BF16), "many_decodes", "tpu7x"),
    (
        "397b-tp8-k1",
        ConvShape(delta_inputs(2, 8, first=16), 4, BF16, 2),
        "many_decodes short_prefill",
        "h100 tpu7x",
    ),
]
PAGES = {
    "0.8b": Page((2, 16, 512), BF16),
    "4b": PAGE,
    "27b": PAGE,
    "397b": FP8_PAGE,
    "kimi": LATENT_PAGE,
    "nemotron": Page((2, 32, 256), BF16),
    "granite": Page((8, 16, 128), BF16),
    "falcon": Page((1, 128, 256), BF16),
}
"""The pages that hold each model's states."""


def cases():
    for op, (model, shape, buckets, targets) in itertools.product(FAMILY, COMPILES):
        if isinstance(shape, RecurrentShape | ConvShape):
            shape = dataclasses.replace(shape, page=PAGES[model.partition("-")[0]])
        for name, target in itertools.product(buckets.split(), targets.split()):
            bucket = BUCKETS[name].widened(shape.window, op.serves)
            if takes(op, shape) and bucket.rows[0].kind in op.serves:
                # The whole step's tests, and the short prefills here, compile the same attention kernels.
                marks = [pytest.mark.exhaustive] * (name == "long_prefill" and "attention" in op.name)
                yield pytest.param(
                    op, shape, bucket, target, id=f"{op.name}-{target}-{model}-{name}", marks=marks
                )


@pytest.mark.parametrize(("op", "shape", "bucket", "target"), list(cases()))
def test_kernel_compiles_and_leaves_its_pool_in_place_and_unpadded(op, shape, bucket, target):
    backend = deviceless.BACKEND_OF[target]
    assert op.unsupported(backend, shape, deviceless.device(target)) is None
    pool, *inputs = op.example(shape, bucket)
    pool, pages = grown(pool, POOL_BYTES, tiled=backend == "tpu")
    if isinstance(inputs[-1], BlockTable):  # 256 requests of 262,144 tokens
        inputs[-1] = dataclasses.replace(inputs[-1], pages=jax.ShapeDtypeStruct((256, 16384), "int32"))
    writes = not op.name.endswith("attention")

    run = jax.jit(op.implementation(Backend(backend)), donate_argnums=(0,) if writes else ())
    compiled = run.lower(*deviceless.placed_on(target, (pool, *inputs))).compile()

    assert ("mosaic_gpu" if backend == "gpu" else "tpu_custom_call") in compiled.as_text()
    memory = compiled.memory_analysis()
    table_bytes = sum(x.nbytes + -x.nbytes % 4096 for x in jax.tree.leaves(pool)[1:])
    assert memory.temp_size_in_bytes < POOL_BYTES / 2
    assert (
        writes * pages.size * pages.dtype.itemsize <= memory.alias_size_in_bytes <= POOL_BYTES + table_bytes
    )


@pytest.mark.parametrize(
    ("op", "shape", "target", "option"),
    [
        (
            recurrent_decode.OP,
            RecurrentShape(2, 8, 128, 128, BF16, 1, "float16"),
            "v6e",
            "mamba_ssm_cache_dtype",
        ),
        (paged_attention.OP, AttentionShape(4, 1, 256, 16, BF16, "float16"), "v6e", "kv_cache_dtype"),
        (paged_attention.OP, AttentionShape(4, 1, 256, 16, BF16, "float32"), "h100", "kv_cache_dtype"),
    ],
)
def test_a_pool_type_that_a_kernel_cannot_hold_is_refused_with_the_option_to_set(op, shape, target, option):
    assert option in op.unsupported(deviceless.BACKEND_OF[target], shape, deviceless.device(target))
