"""What the contract's batches do not reach in a recurrent layer's GPU kernels."""

import dataclasses

import pytest

from hybridserve.pallas_kernels import (
    causal_conv,
    causal_conv_verify,
    gated_norm,
    recurrent_decode,
    recurrent_verify,
)
from hybridserve.pallas_kernels.common import mosaic_gpu
from hybridserve.pallas_kernels.common.columns import Columns
from hybridserve.pallas_kernels.common.examples import DECODES, ExampleRow, Scenario
from hybridserve.pallas_kernels.common.op import Backend
from hybridserve.pallas_kernels.common.shapes import ConvShape, GatedNormShape, RecurrentShape
from tests.pallas_kernels.cases import PAGE, SHAPES, delta_inputs, mamba_inputs
from tests.pallas_kernels.checks import assert_matches_reference
from tests.pallas_kernels.test_dispatch import gpu

GPU = Backend("gpu", interpret=True)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("decodes", "prefill", "tokens"),
    [(1, 4, 5), (0, 7, 7), (0, 67, 67), (5, 72, 77), (9, 58, 71)],
    ids=[
        "too short for a tile",
        "one tile",
        "whole tiles",
        "tokens before the first tile",
        "decodes in the first tile",
    ],
)
def test_the_convolution_covers_a_bucket_of_any_size(decodes, prefill, tokens, capfd):
    rows = *[ExampleRow("decode", 1, 9)] * decodes, ExampleRow("prefill", prefill, 3, snapshots=(4,))
    scenario = Scenario(rows, tokens, len(rows))
    assert_matches_reference(causal_conv.OP, GPU, SHAPES[ConvShape]["tiny"], scenario, capfd)


@pytest.mark.slow
@pytest.mark.parametrize(
    "op",
    [causal_conv.OP, causal_conv_verify.OP, recurrent_decode.OP, recurrent_verify.OP],
    ids=lambda op: op.name,
)
def test_with_a_block_for_each_item_dead_rows_touch_nothing(op, monkeypatch, capfd):
    """That is a chip's grid for most decodes. No other test has these shapes, so they are traced afresh."""
    monkeypatch.setattr(mosaic_gpu, "grid_size", lambda blocks, _: blocks)
    window = 2 if "window" in op.serves else 1
    shape = RecurrentShape(1, 3, 8, 8, "float32", window)
    if "conv" in op.name:
        shape = ConvShape(delta_inputs(1, 1, 8), 4, "float32", window)
    rows = DECODES.rows + (ExampleRow("prefill", 3, 5),) * (op is recurrent_decode.OP)
    assert_matches_reference(op, GPU, shape, dataclasses.replace(DECODES, rows=rows, padded_tokens=8), capfd)


@pytest.mark.parametrize("inputs", [delta_inputs(2, 2, 64), mamba_inputs(1024, 64, 16)], ids=["head", "part"])
def test_channels_that_do_not_fill_a_block_are_refused(inputs):
    assert "multiple of 128" in causal_conv.OP.unsupported(
        "gpu", ConvShape(inputs, 4, "bfloat16", page=PAGE), gpu("9.0")
    )


@pytest.mark.parametrize(("before_gate", "dtype"), [(False, "float32"), (True, "bfloat16")])
def test_a_lone_tokens_gated_norm_matches_the_reference(before_gate, dtype, capfd):
    shape = GatedNormShape(Columns(3, 256), 300, before_gate, dtype)
    assert_matches_reference(gated_norm.OP, GPU, shape, DECODES, capfd)
