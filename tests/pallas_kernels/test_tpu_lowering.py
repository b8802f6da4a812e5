"""The TPU kernels at real models' shapes through Pallas's half of the compiler, which needs no libtpu.

It rejects illegal blocks, and operations with no lowering. VMEM is added up from each kernel's call, and
layouts are left to `test_compile`.
"""

import dataclasses
import itertools
from pathlib import Path

import jax
import jax.numpy as jnp
import pytest
from jax.experimental import pallas as pl
from jax.experimental.pallas import tpu as pltpu

from hybridserve import pallas_kernels
from hybridserve.pallas_kernels import causal_conv, grouped_matmul, grouped_mlp, recurrent_decode
from hybridserve.pallas_kernels.common.examples import ExampleRow, Scenario
from hybridserve.pallas_kernels.common.op import Backend
from hybridserve.pallas_kernels.common.shapes import ConvShape, MatmulShape, MlpShape, RecurrentShape
from hybridserve.pallas_kernels.common.states import Page
from hybridserve.pallas_kernels.grouped_matmul.operands import Nonlinearity, abstract_matrix, results_of
from hybridserve.pallas_kernels.grouped_mlp.operands import Mlps
from hybridserve.pallas_kernels.select_experts.routing import Routing
from scripts.tpu_lowering import KINDS, device, lowered_kernels, lowering_for
from tests.pallas_kernels.cases import FAMILY, FP8, PAGE, delta_inputs, grown
from tests.pallas_kernels.test_compile import BF16, POOL_BYTES, cases

MIB = 1 << 20
array = jax.ShapeDtypeStruct


def assert_fits(op, shape, chip, arguments, tiles=()):
    assert op.unsupported("tpu", shape, device(chip)) is None
    with lowering_for(chip):
        kernels = lowered_kernels(op.implementation(Backend("tpu", tiles=tiles)).trace(*arguments))
    assert kernels and all(kernel.fits for kernel in kernels), kernels


def with_a_large_pool(op, shape, bucket):
    pool, *inputs = op.example(shape, bucket)
    return grown(pool, POOL_BYTES, tiled=True)[0], *inputs


def pool_cases():
    """Those that libtpu compiles. An op that it compiles for no case on some chip gets one there."""
    found = [case for case in cases() if case.values[-1] in KINDS]
    for case in found:
        is_quick = case.id.endswith(("v5e-4b-one_decode", "v6e-4b-k1-one_decode"))
        yield pytest.param(*case.values, id=case.id, marks=[] if is_quick else pytest.mark.slow)
    for op, chip in itertools.product(FAMILY, KINDS):
        own = [case.values for case in found if case.values[0] is op]
        if all(values[-1] != chip for values in own):
            yield pytest.param(*own[0][:-1], chip, id=f"{op.name}-{chip}", marks=pytest.mark.slow)


@pytest.mark.parametrize(("op", "shape", "bucket", "chip"), list(pool_cases()))
def test_kernel_lowers_and_fits_on_the_chip(op, shape, bucket, chip):
    assert_fits(op, shape, chip, with_a_large_pool(op, shape, bucket))


FORMS = {
    "nvfp4": {"weight_dtype": "float4_e2m1fn", "block": (1, 16), "scale_dtype": FP8, "row_scales": True},
    "awq": {"weight_dtype": "uint4", "block": (1, 128), "scale_dtype": "float16", "zeros": True},
    "int4": {"weight_dtype": "uint4", "block": (1, 32), "scale_dtype": BF16},
    "int8_by_row": {"weight_dtype": "int8", "block": None, "row_scales": True},
    "fp8_by_row": {"weight_dtype": FP8, "block": None, "row_scales": True},
    "block_fp8": {"weight_dtype": FP8, "block": (128, 128)},
    "plain": {"weight_dtype": BF16, "block": None},
}
# A model's share, its (outputs, inputs), and the forms that it is lowered in.
DENSE = [
    ("27b-gate_up", (34816, 5120), "nvfp4 block_fp8"),
    ("27b-down", (5120, 17408), "nvfp4 awq fp8_by_row int8_by_row"),
    ("27b-tp8-down", (5120, 2176), "int4"),
    ("27b-head", (248320, 5120), "nvfp4 fp8_by_row"),
    ("27b-tp8-head", (31040, 5120), "awq"),
]
# The same with (experts, hidden, inner, gated).
EXPERTS = [
    ("35b", (256, 2048, 512, True), "nvfp4 awq plain"),
    ("35b-tp8", (256, 2048, 64, True), "int4"),
    ("397b-tp8", (512, 4096, 128, True), "block_fp8"),
    ("nemotron", (128, 2688, 1856, False), "nvfp4 fp8_by_row plain"),
]


def matmul_cases(models):
    """Each is a decode on one chip and a prefill on the others, in turn. A tile's height takes turns too."""
    forms = [(model, sides, form) for model, sides, forms in models for form in forms.split()]
    heights = grouped_matmul.OP.tile_candidates("tpu")["unpacked_rows"]
    for (index, (model, sides, form)), (at, chip) in itertools.product(enumerate(forms), enumerate(KINDS)):
        tokens, height = [(1, heights[0]), (8192, heights[0]), (8192, max(heights))][(index + at) % 3]
        values = sides, FORMS[form], tokens, (("unpacked_rows", height),), chip
        marks = [] if (index, at) == (0, 0) else pytest.mark.slow
        yield pytest.param(*values, id=f"{model}-{form}-{tokens}-{chip}", marks=marks)


@pytest.mark.parametrize(("sides", "form", "tokens", "tiles", "chip"), list(matmul_cases(DENSE)))
def test_a_quantised_projection_lowers_and_fits_on_the_chip(sides, form, tokens, tiles, chip):
    shape = MatmulShape(1, *sides, BF16, **form, float32_results=sides[0] in (248320, 31040))
    x, sizes = array((tokens, shape.inputs), BF16), array((1,), "int32")
    assert_fits(
        grouped_matmul.OP, shape, chip, (abstract_matrix(shape), x, sizes, None, results_of(shape)), tiles
    )


@pytest.mark.parametrize(("sides", "form", "tokens", "tiles", "chip"), list(matmul_cases(EXPERTS)))
def test_experts_lower_and_fit_on_the_chip(sides, form, tokens, tiles, chip):
    experts, hidden, inner, gated = sides
    down = MatmulShape(experts, hidden, inner, BF16, **form)
    gate_up = dataclasses.replace(down, outputs=(1 + gated) * inner, inputs=hidden)
    mlps = Mlps(abstract_matrix(gate_up), abstract_matrix(down), Nonlinearity(gated))
    routing = Routing(array((tokens, 8), "int32"), array((tokens, 8), "float32"), None)
    arguments = mlps, array((tokens, hidden), BF16), routing
    assert_fits(grouped_mlp.OP, MlpShape(gate_up, down, chosen=8), chip, arguments, tiles)


def test_every_tpu_kernel_is_among_those_lowered():
    with_kernels = {path.parent.name for path in Path(pallas_kernels.__file__).parent.glob("*/tpu.py")}
    assert with_kernels == {op.name for op in (*FAMILY, grouped_matmul.OP, grouped_mlp.OP)}


@pytest.mark.parametrize(
    ("chip", "limit", "fits"),
    [("v6e", 100 * MIB, True), ("tpu7x", 100 * MIB, False), ("v6e", 64 * MIB, False), ("v6e", None, False)],
)
def test_vmem_counts_buffers_padding_scratch_and_values_against_the_lower_limit(chip, limit, fits):
    def kernel(x_ref, out_ref, scratch_ref):
        def scoped(ref):
            ref[...] = x_ref[...] * 2
            out_ref[...] = ref[...].astype(out_ref.dtype)

        pl.run_scoped(scoped, pltpu.VMEM(x_ref.shape, x_ref.dtype))

    x, block = array((1 << 16, 100), jnp.float32), pl.BlockSpec((1 << 14, 100), lambda i: (i, 0))
    call = pl.pallas_call(
        kernel,
        array(x.shape, BF16),
        grid=(4,),
        in_specs=[block],
        out_specs=block,
        scratch_shapes=[pltpu.VMEM((20, 1024, 1024), jnp.int8)],
        compiler_params=pltpu.CompilerParams(vmem_limit_bytes=limit),
    )
    with lowering_for(chip):
        (memory,) = lowered_kernels(jax.jit(call).trace(x))
    assert (memory.blocks, memory.scratch, memory.values) == (2 * (8 + 4) * MIB, 20 * MIB, 3 * 8 * MIB)
    assert memory.fits == fits


def test_rows_whose_pages_overflow_scalar_memory_are_refused_with_the_options_to_set():
    shape = RecurrentShape(1, 32, 128, 128, BF16, page=Page((1, 16, 128), BF16))
    op, bucket = recurrent_decode.OP, Scenario((ExampleRow("decode", 1, 9),), 256, 256)
    with pytest.raises(ValueError, match=r"scalar memory.*max_num_seqs.*block_size"):
        assert_fits(op, shape, "v6e", with_a_large_pool(op, shape, bucket))


@pytest.mark.parametrize(
    ("page", "reason"),
    [(Page(PAGE.shape, "float16"), "kv_cache_dtype"), (Page((4, 16, 192), FP8), "lanes")],
)
def test_pages_that_a_chip_cannot_hold_states_in_are_refused(page, reason):
    assert reason in causal_conv.OP.unsupported(
        "tpu", ConvShape(delta_inputs(16, 32), 4, BF16, page=page), device("v6e")
    )
    shape = RecurrentShape(16, 32, 128, 128, BF16, page=page)
    assert reason in recurrent_decode.OP.unsupported("tpu", shape, device("v6e"))
