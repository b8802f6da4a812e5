"""A recurrent layer's kernels, compiled at real shapes for each generation of GPU but Hopper."""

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
from hybridserve.pallas_kernels.common.examples import ExampleRow, Scenario
from hybridserve.pallas_kernels.common.shapes import ConvShape, GatedNormShape, RecurrentShape
from hybridserve.pallas_kernels.common.states import Page
from tests import deviceless
from tests.pallas_kernels.cases import LATENT_PAGE, PAGE, delta_inputs, mamba_inputs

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
    ("rtx3090", "nemotron"),
    ("rtx4090", "kimi"),
    ("b200", "nemotron"),
    ("rtx5090", "27b"),
}
"""Each rule with one stage and with two. The whole steps' tests compile the 4B and the 35B for every GPU."""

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
