"""The fused projections: `matvec` for a few tokens, and `gated_matmul` for a long prefill."""

import dataclasses
import itertools

import jax
import numpy as np
import pytest

from hybridserve.pallas_kernels import gated_matmul, matvec
from hybridserve.pallas_kernels.common.dispatch import choose_kernels
from hybridserve.pallas_kernels.common.examples import DECODES, MIXED, decodes, prefill
from hybridserve.pallas_kernels.common.op import Backend
from hybridserve.pallas_kernels.common.shapes import ProjectionShape
from tests.deviceless import placed_on
from tests.pallas_kernels.checks import assert_matches_reference

BACKENDS = pytest.mark.parametrize("backend", [Backend("xla"), Backend("gpu", True)], ids=str)
GATED = ProjectionShape(64, 192, "float32", gated=True)


@BACKENDS
@pytest.mark.parametrize(
    ("shape", "scenario"),
    [
        (GATED, DECODES),
        (ProjectionShape(6, 2560, "bfloat16"), MIXED),
        (ProjectionShape(12, 4096, "float16", gated=True), decodes(1, 1, 1)),
    ],
    ids=["float32", "bfloat16", "float16"],
)
def test_matvec_matches_the_reference(backend, shape, scenario, capfd):
    assert matvec.suits(shape)
    assert_matches_reference(matvec.OP, backend, shape, scenario, capfd)


@BACKENDS
@pytest.mark.parametrize(("normed", "added"), list(itertools.product((True, False), repeat=2))[1:])
def test_matvec_leaves_out_the_steps_that_it_is_not_given(backend, normed, added, capfd):
    def example(shape, scenario):
        weight, x, norm, residual, activation = matvec.OP.example(shape, scenario)
        return weight, x, norm if normed else None, residual if added else None, activation

    op = dataclasses.replace(matvec.OP, example=example)
    assert_matches_reference(op, backend, dataclasses.replace(GATED, gated=False), MIXED, capfd)


@BACKENDS
def test_a_padding_token_spoils_no_other(backend):
    weight, x, *rest = matvec.OP.example(GATED, DECODES)
    spoilt = np.where(np.arange(len(x))[:, None] == 1, np.nan, x)
    clean, out = (np.asarray(matvec.OP.implementation(backend)(weight, rows, *rest)) for rows in (x, spoilt))
    np.testing.assert_array_equal(np.delete(out, 1, axis=0), np.delete(clean, 1, axis=0))


@pytest.mark.parametrize("backend", [Backend("xla"), Backend("gpu", True, (("band", 2),))], ids=str)
def test_gated_matmul_matches_the_reference(backend, capfd):
    """Each block takes three tiles, and its ring wraps. The last band, and its tile, are partly empty."""
    shape = ProjectionShape(512, 320, "bfloat16", gated=True)
    assert_matches_reference(gated_matmul.OP, backend, shape, prefill(300), capfd)


def test_a_tpu_runs_the_xla_form_and_has_no_choice_to_report():
    kernels = choose_kernels([(matvec.OP, GATED)], "tpu", jax.devices()[0], verify=None)
    assert not kernels.choices
    assert kernels(matvec.OP, GATED) is matvec.OP.implementation(Backend("xla"))


@pytest.mark.compile
@pytest.mark.parametrize(
    ("op", "shape", "tokens", "tiles"),
    [
        *((matvec.OP, ProjectionShape(96, inputs, "bfloat16", True), 4, ()) for inputs in (576, 2688, 768)),
        (matvec.OP, ProjectionShape(5120, 17408, "float16"), 3, (("thread_rows", 8), ("loads_at_once", 25))),
        (matvec.OP, ProjectionShape(24576, 4096, "bfloat16", True), 1, (("thread_rows", 2),)),
        (matvec.OP, ProjectionShape(6, 2560, "bfloat16"), 1, ()),
        (matvec.OP, ProjectionShape(1544, 2560, "float32"), 1, (("thread_rows", 2),)),
        (gated_matmul.OP, ProjectionShape(34816, 5120, "float16", True), 2560, (("cluster", 1), ("band", 4))),
    ],
)
def test_other_models_shapes_compile_for_an_h100_with_no_copy_of_the_weights(op, shape, tokens, tiles):
    """Each count of inputs gives `matvec` another layout."""
    weight, x, residual = (
        jax.ShapeDtypeStruct(size, shape.dtype)
        for size in ((shape.outputs, shape.inputs), (tokens, shape.inputs), (tokens, shape.width))
    )
    norm = matvec.Norm(jax.ShapeDtypeStruct((shape.inputs,), "float32"), eps=1e-6, offset=1.0)
    steps = (norm, residual, matvec.SwiGlu() if shape.gated else None) if op is matvec.OP else ()
    lowered = op.implementation(Backend("gpu", tiles=tiles)).lower(*placed_on("h100", (weight, x, *steps)))
    assert lowered.compile().memory_analysis().temp_size_in_bytes == 0
