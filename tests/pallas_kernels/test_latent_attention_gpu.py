"""Latent attention on a GPU, with a chip's schedule: several blocks, its ring, and split contexts."""

import functools

import jax
import numpy as np
import pytest

from hybridserve.pallas_kernels import latent_attention
from hybridserve.pallas_kernels.common.check import TOLERANCE
from hybridserve.pallas_kernels.common.examples import ExampleRow, Scenario
from hybridserve.pallas_kernels.common.shapes import LatentShape
from hybridserve.pallas_kernels.latent_attention import gpu, reference
from tests.pallas_kernels.cases import FP8
from tests.pallas_kernels.checks import with_a_chips_schedule

pytestmark = pytest.mark.slow

LONG_CONTEXTS = Scenario(
    (ExampleRow("decode", 1, 300), ExampleRow("decode", 1, 9, poisoned=True), ExampleRow("decode", 1, 70)),
    4,
    4,
)


@pytest.mark.parametrize(
    "shape",
    [
        LatentShape(24, 512, 64, 64, "bfloat16", "bfloat16", window=3, first=1),  # two tiles a window
        pytest.param(LatentShape(3, 128, 8, 32, "float32", FP8), marks=pytest.mark.exhaustive),
    ],
)
@pytest.mark.parametrize("form", ["wgmma", "mma"])
def test_split_contexts_on_several_blocks_match_the_reference(monkeypatch, shape, form):
    run = with_a_chips_schedule(monkeypatch, gpu.run, form, blocks=2)
    scenario = LONG_CONTEXTS.widened(shape.window, latent_attention.OP.serves)
    args = latent_attention.OP.example(shape, scenario)

    actual = jax.jit(functools.partial(run, splits=2))(*args)

    healthy = scenario.mask(*latent_attention.OP.serves)
    actual, expected = (np.asarray(x, np.float32)[healthy] for x in (actual, jax.jit(reference.run)(*args)))
    assert np.abs(actual - expected).max() <= TOLERANCE[shape.dtype] * np.abs(expected).max()
