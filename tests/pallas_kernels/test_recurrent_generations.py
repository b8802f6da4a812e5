"""A recurrent layer's kernels, on each generation of GPU: compiled at real shapes, and their PTX emulated."""

import dataclasses

import pytest

from hybridserve.pallas_kernels import (
    causal_conv,
    causal_conv_verify,
    gated_norm,
    recurrent_decode,
    recurrent_prefill,
    recurrent_verify,
)
from hybridserve.pallas_kernels.common.columns import Columns
from hybridserve.pallas_kernels.common.examples import MIXED, ExampleRow, Scenario
from hybridserve.pallas_kernels.common.shapes import ConvShape, GatedNormShape, RecurrentShape
from hybridserve.pallas_kernels.common.states import Page
from tests import deviceless
from tests.pallas_kernels.cases import (
    FAMILY,
    LATENT_PAGE,
    PAGE,
    SCENARIOS,
    SHAPES,
    delta_inputs,
    mamba_inputs,
)
from tests.ptx.ops import compare_emulated

pytestmark = pytest.mark.compile

BF16 = "bfloat16"
ONE_DECODE = Scenario((ExampleRow("decode", 1, 9),), 1, 1)
MANY_DECODES = Scenario((ExampleRow("decode", 1, 9),), 64, 64)
PREFILL = Scenario((ExampleRow("prefill", 9),), 1984, 64)
"""No other test has this size. Mosaic reports on a kernel only the first time that it compiles it."""
WINDOW = 3


def layer(recurrence, inputs, page, bias=False):
    return dataclasses.replace(recurrence, page=page), ConvShape(inputs, 4, BF16, bias=bias, page=page)


LAYERS = {
    "4b": layer(RecurrentShape(16, 32, 128, 128, BF16), delta_inputs(16, 32), PAGE),
    "27b": layer(RecurrentShape(16, 48, 128, 128, BF16), delta_inputs(16, 48), PAGE),
    "35b": layer(RecurrentShape(16, 32, 128, 128, BF16), delta_inputs(16, 32), Page((2, 16, 512), BF16)),
    "nemotron": layer(
        RecurrentShape(8, 64, 128, 64, BF16, rule="mamba2"),
        mamba_inputs(4096, 1024, 64),
        Page((2, 32, 256), BF16),
        bias=True,
    ),
    "kimi": layer(RecurrentShape(32, 32, 128, 128, BF16, rule="kda"), delta_inputs(32, 32), LATENT_PAGE),
}
IN_CI = {
    ("a100", "kimi"),
    ("rtx3090", "27b"),
    ("rtx5090", "nemotron"),
}
"""One of each rule. The whole steps' tests compile the 4B and the 35B for every GPU."""

for_each_layer = pytest.mark.parametrize(
    ("chip", "model"),
    [
        pytest.param(chip, model, marks=[pytest.mark.exhaustive] * ((chip, model) not in IN_CI))
        for chip in (*deviceless.MMA_GPUS, "h100")
        for model in LAYERS
    ],
)


def compiled(chip, op, shape, bucket):
    """It raises if a kernel needs more shared memory than the chip has, or an instruction that it lacks."""
    assert op.unsupported("gpu", shape, deviceless.device(chip), prefers_mma=True) is None
    arguments = op.example(shape, bucket.widened(shape.window, op.serves))
    kernels = deviceless.gpu_kernels(chip, op, arguments, prefers_mma=True)
    assert not {kernel.name: kernel.spilled_bytes for kernel in kernels if kernel.spilled_bytes}
    return kernels


@for_each_layer
def test_the_prefill_multiplies_with_mma_and_does_not_spill(chip, model):
    recurrence, _ = LAYERS[model]

    kernels = {
        kernel.name: kernel.ptx for kernel in compiled(chip, recurrent_prefill.OP, recurrence, PREFILL)
    }

    assert "recurrent_scan" in kernels
    for ptx in kernels.values():
        assert "mma.sync" in ptx and "ldmatrix" in ptx and "cp.async.cg" in ptx
        assert "wgmma" not in ptx and "cp.async.bulk" not in ptx


@for_each_layer
def test_the_other_kernels_do_not_spill(chip, model):
    recurrence, conv = LAYERS[model]
    calls = [(causal_conv.OP, conv, PREFILL)]
    for bucket in ONE_DECODE, MANY_DECODES:
        calls += [
            (causal_conv.OP, conv, bucket),
            (recurrent_decode.OP, recurrence, bucket),
            (causal_conv_verify.OP, dataclasses.replace(conv, window=WINDOW), bucket),
            (recurrent_verify.OP, dataclasses.replace(recurrence, window=WINDOW), bucket),
        ]

    names = {kernel.name for call in calls for kernel in compiled(chip, *call)}

    assert any("recurrent" in name for name in names)


@pytest.mark.parametrize("chip", deviceless.MMA_GPUS)
def test_the_widest_gated_norm_does_not_spill(chip):
    assert compiled(chip, gated_norm.OP, GatedNormShape(Columns(0, 8192), 16768, False, BF16), ONE_DECODE)


WIDE = SHAPES[RecurrentShape]
EMULATED = [
    ("rtx3090", WIDE["wide"], "mixed"),
    ("rtx4090", WIDE["wide_kda"], "poisoned_neighbours"),
    ("b200", WIDE["wide_mamba"], "mixed"),
]
ALSO_EMULATED = [
    ("a100", WIDE["wide"], "several_chunks"),
    ("a100", WIDE["wide_kda"], "mixed"),
    ("rtx3090", WIDE["wide_mamba_256"], "mixed"),
    ("rtx3090", RecurrentShape(1, 1, 64, 64, "float16"), "full_bucket"),
    ("rtx3090", RecurrentShape(1, 1, 64, 64, "float16", rule="kda"), "several_chunks"),
    ("rtx5090", WIDE["wide_k1"], "mixed"),
    ("dgx-spark", WIDE["wide_kda"], "mixed"),
    ("h100", WIDE["wide"], "poisoned_neighbours"),
]


@pytest.mark.parametrize(
    ("chip", "shape", "scenario"),
    [
        pytest.param(
            chip,
            shape,
            scenario,
            id=f"{chip}-{shape.rule}-{shape.key_dim}-{scenario}",
            marks=[pytest.mark.exhaustive] * (index >= len(EMULATED)),
        )
        for index, (chip, shape, scenario) in enumerate(EMULATED + ALSO_EMULATED)
    ],
)
def test_the_compiled_prefill_matches_the_reference(chip, shape, scenario):
    """This checks what the interpreter replaces: the products' registers, the copies and the barriers."""
    comparison = compare_emulated(chip, recurrent_prefill.OP, shape, SCENARIOS[scenario])
    assert comparison.passed, comparison


@pytest.mark.exhaustive
@pytest.mark.parametrize(
    ("op", "shape"),
    [
        (recurrent_decode.OP, "wide"),
        (recurrent_verify.OP, "wide_k1"),
        (causal_conv.OP, "wide_no_pages"),
        (causal_conv_verify.OP, "wide_k1"),
    ],
    ids=lambda each: getattr(each, "name", each),
)
def test_the_other_kernels_as_compiled_for_ampere_match_their_references(op, shape):
    """Ampere has less arithmetic in bfloat16 than Hopper, so its instructions differ."""
    comparison = compare_emulated("rtx3090", op, SHAPES[FAMILY[op]][shape], MIXED)
    assert comparison.passed, comparison
