"""The shapes and batches on which every back end of every op is tested."""

import dataclasses

import jax

from hybridserve.pallas_kernels import (
    causal_conv,
    causal_conv_verify,
    latent_attention,
    page_write,
    paged_attention,
    recurrent_decode,
    recurrent_prefill,
    recurrent_verify,
)
from hybridserve.pallas_kernels.common.columns import Columns
from hybridserve.pallas_kernels.common.conv_inputs import ConvInputs, ConvPart
from hybridserve.pallas_kernels.common.examples import DECODES, MIXED, ExampleRow, Scenario
from hybridserve.pallas_kernels.common.gpus import H100
from hybridserve.pallas_kernels.common.op import Backend
from hybridserve.pallas_kernels.common.shapes import AttentionShape, ConvShape, LatentShape, RecurrentShape
from hybridserve.pallas_kernels.common.states import Page, PoolPair, StatePool

MMA = Backend("gpu", interpret=True, gpu=dataclasses.replace(H100, prefers_mma=True))
"""The kernels of the GPUs other than Hopper."""
FP8 = "float8_e4m3fn"
PAGE = Page((4, 16, 512), "bfloat16")
"""Qwen3.5-4B's. The next two are Kimi Linear's, and a device's share of Qwen3.5-397B's."""
LATENT_PAGE = Page((1, 128, 640), "bfloat16")
FP8_PAGE = Page((1, 64, 512), FP8)
TINY_PAGE = Page((1, 8, 32), "bfloat16")
QWEN = {"gated": True, "normed": True, "rotated": 64}
"""What Qwen3.5's attention does to its heads."""


def delta_inputs(key_heads, value_heads, dim=128, by_key_head=False, first=0):
    """A Gated DeltaNet's projection, after `first` columns of something else."""
    keys, values = (
        (dim, value_heads // key_heads * dim) if by_key_head else (key_heads * dim, value_heads * dim)
    )
    qkvz = Columns(first, 2 * (key_heads + value_heads) * dim)
    q, k, v, _ = qkvz.split([keys, keys, values, values])
    parts = ConvPart(q, dim, dim**-0.5), ConvPart(k, dim), ConvPart(v)
    return ConvInputs.with_gates(qkvz.end + 2 * value_heads, parts, [Columns(qkvz.end, 2 * value_heads)])


def mamba_inputs(channels, group_channels, heads):
    sizes = channels, channels, group_channels, group_channels, heads
    _, *xbc, dt = Columns(0, sum(sizes)).split(sizes)
    return ConvInputs.with_gates(sum(sizes), list(map(ConvPart, xbc)), [dt])


FAMILY = {
    paged_attention.OP: AttentionShape,
    page_write.OP: AttentionShape,
    latent_attention.OP: LatentShape,
    recurrent_decode.OP: RecurrentShape,
    recurrent_prefill.OP: RecurrentShape,
    recurrent_verify.OP: RecurrentShape,
    causal_conv.OP: ConvShape,
    causal_conv_verify.OP: ConvShape,
}
MMA_OPS = paged_attention.OP, latent_attention.OP, recurrent_prefill.OP
"""Those of them that have a second GPU kernel, for the generations other than Hopper."""

# Few heads, so that interpreting is quick. "wide" has real models' head sizes.
SHAPES = {
    AttentionShape: {
        "tiny": AttentionShape(4, 2, 32, 16, "float32", "float32", **QWEN | {"rotated": 16}),
        "wide": AttentionShape(4, 1, 256, 16, "bfloat16", "bfloat16", **QWEN),
        "odd_group": AttentionShape(3, 1, 64, 8, "bfloat16", "bfloat16", rotated=64),
        "big_pages": AttentionShape(2, 2, 128, 128, "float32", "bfloat16", first=1, normed=True),
        "tiny_k2": AttentionShape(4, 2, 32, 16, "float32", "float32", window=3),
        "wide_k1": AttentionShape(4, 1, 256, 16, "bfloat16", FP8, window=2, scaled=True, **QWEN),
        "odd_group_k2": AttentionShape(12, 2, 32, 8, "float32", "float32", window=3, gated=True),
        "large_group_k8": AttentionShape(16, 1, 64, 8, "bfloat16", "bfloat16", window=9),
    },
    LatentShape: {
        "tiny": LatentShape(4, 32, 8, 16, "float32", "float32"),
        "wide": LatentShape(4, 512, 64, 16, "bfloat16", "bfloat16"),
        "tiny_k2": LatentShape(4, 32, 0, 16, "float32", "float32", window=3, first=1),
        "wide_k2": LatentShape(4, 512, 64, 16, "bfloat16", FP8, window=3),
    },
    RecurrentShape: {
        "tiny": RecurrentShape(1, 2, 16, 8, "float32", page=TINY_PAGE),
        "wide": RecurrentShape(1, 2, 128, 128, "bfloat16", page=PAGE),
        "wide_no_pages": RecurrentShape(1, 2, 128, 128, "bfloat16"),
        "tiny_k2": RecurrentShape(1, 2, 16, 8, "float32", window=3, page=TINY_PAGE),
        "wide_k1": RecurrentShape(
            1, 2, 128, 128, "bfloat16", window=2, state_dtype="bfloat16", page=FP8_PAGE
        ),
        "wide_k8": RecurrentShape(1, 2, 128, 128, "bfloat16", window=9, page=PAGE),
        "tiny_kda": RecurrentShape(2, 2, 16, 16, "float32", rule="kda"),
        "wide_kda": RecurrentShape(3, 3, 128, 128, "bfloat16", rule="kda", page=LATENT_PAGE),
        "wide_kda_k2": RecurrentShape(2, 2, 128, 128, "bfloat16", window=3, rule="kda", page=LATENT_PAGE),
        "tiny_mamba": RecurrentShape(2, 4, 32, 8, "float32", rule="mamba2", page=Page((3, 8, 32), "float32")),
        "tiny_mamba_k2": RecurrentShape(2, 4, 32, 8, "float32", window=3, rule="mamba2"),
        "wide_mamba": RecurrentShape(1, 4, 128, 64, "bfloat16", rule="mamba2", page=FP8_PAGE),
        "wide_mamba_256": RecurrentShape(1, 1, 256, 64, "bfloat16", rule="mamba2", page=PAGE),
        "wide_mamba_k2": RecurrentShape(1, 2, 256, 128, "bfloat16", window=3, rule="mamba2", page=PAGE),
    },
    ConvShape: {
        "tiny": ConvShape(
            delta_inputs(2, 2, 16, by_key_head=True), 4, "float32", page=Page((1, 8, 48), "bfloat16")
        ),
        "wide": ConvShape(mamba_inputs(1024, 256, 16), 4, "bfloat16", bias=True, page=PAGE),
        "wide_no_pages": ConvShape(delta_inputs(2, 8, first=3), 4, "bfloat16"),
        "tiny_k2": ConvShape(delta_inputs(1, 4, 16), 4, "float32", window=3, page=TINY_PAGE),
        "tiny_no_pages_k1": ConvShape(mamba_inputs(64, 16, 4), 4, "float32", window=2, bias=True),
        "wide_k1": ConvShape(mamba_inputs(512, 128, 8), 4, "bfloat16", window=2, bias=True, page=LATENT_PAGE),
        "wide_k8": ConvShape(delta_inputs(2, 4, by_key_head=True), 4, "bfloat16", window=9, page=FP8_PAGE),
    },
}


def takes(op, shape):
    """Whether a model can call the op at this shape."""
    return FAMILY[op] is type(shape) and bool(
        {"prefill", "decode" if shape.window == 1 else "window"} & set(op.serves)
    )


def grown(pool, nbytes, tiled=False):
    """The shape of an example's pool with as many pages as fit in `nbytes`, and of its pages."""
    if isinstance(pool, StatePool):
        pool = dataclasses.replace(pool, tiled=tiled)
    if isinstance(pool, PoolPair):
        pool = PoolPair(*(dataclasses.replace(half, tiled=tiled) for half in (pool.first, pool.other)))
    pages, *rest = jax.tree.leaves(pool)
    pages = jax.ShapeDtypeStruct((nbytes // pages[0].nbytes, *pages.shape[1:]), pages.dtype)
    return jax.tree.unflatten(jax.tree.structure(pool), [pages, *rest]), pages


def shapes_for(op):
    return {name: shape for name, shape in SHAPES[FAMILY[op]].items() if takes(op, shape)}


SCENARIOS = {
    "decodes": DECODES,
    "mixed": MIXED,
    "one_long_decode": Scenario((ExampleRow("decode", 1, 1100),), 1, 1),
    "full_bucket": Scenario(
        (ExampleRow("prefill", 13, 3), ExampleRow("prefill", 3, 1, snapshots=(1, 2))), 16, 4
    ),
    "several_chunks": Scenario((ExampleRow("prefill", 200, 300, snapshots=(130,)),), 256, 2),
    "poisoned_neighbours": Scenario(
        (
            ExampleRow("decode", 1, 9, poisoned=True),
            ExampleRow("decode", 1, 9),
            ExampleRow("prefill", 5, 3),
            ExampleRow("prefill", 6, poisoned=True),
            ExampleRow("prefill", 7),
        ),
        32,
        8,
    ),
}

# Rows that only some ops take, each with the name of its shape.
_LATE_STARTS = Scenario(
    (
        ExampleRow("window", 2, 15, skipped=1),
        ExampleRow("window", 0, 8, skipped=1),
        ExampleRow("prefill", 0, 5, skipped=1),
        ExampleRow("prefill", 20, 16, skipped=1),
        ExampleRow("prefill", 3),
        ExampleRow("prefill", 0, 9, skipped=1),
    ),
    32,
    8,
    window=3,
)
_FOLDS = Scenario(
    (
        ExampleRow("window", 0, 9, accepted=2),
        ExampleRow("window", 0, 9, accepted=3, in_place=False),
        ExampleRow("window", 3, 9),
        ExampleRow("window", 2, 9, accepted=1, writes=False),
        ExampleRow("window", 1, 0, accepted=1),
    ),
    18,
    6,
    window=3,
)
SPECIAL_CASES = [
    (page_write.OP, "tiny_k2", "late_starts", _LATE_STARTS),
    (recurrent_verify.OP, "tiny_k2", "folds", _FOLDS),
    (causal_conv_verify.OP, "tiny_k2", "folds", _FOLDS),
]
