"""The GPU attention kernels with a chip's schedule: several blocks, a long ring, and split contexts."""

import functools

import jax
import numpy as np
import pytest

from hybridserve.pallas_kernels import paged_attention
from hybridserve.pallas_kernels.common.check import TOLERANCE
from hybridserve.pallas_kernels.common.examples import ExampleRow, Scenario
from hybridserve.pallas_kernels.common.op import Backend
from hybridserve.pallas_kernels.common.shapes import AttentionShape
from hybridserve.pallas_kernels.paged_attention import gpu, reference
from tests.pallas_kernels.cases import FP8, MMA
from tests.pallas_kernels.checks import assert_matches_reference, with_a_chips_schedule

pytestmark = pytest.mark.slow

LONG_CONTEXTS = Scenario(
    (
        ExampleRow("decode", 1, 700),
        ExampleRow("decode", 0, 300),
        ExampleRow("decode", 1, 300, poisoned=True),
        ExampleRow("decode", 1, 255),
        ExampleRow("prefill", 3, 270, poisoned=True),
        ExampleRow("prefill", 25, 500),  # its first tokens see no key of its last piece
    ),
    padded_tokens=32,
    padded_rows=8,
)


@pytest.mark.parametrize(
    ("shape", "splits"),
    [
        (AttentionShape(6, 1, 16, 256, "float32", "float32", gated=True), 3),
        (AttentionShape(2, 2, 8, 32, "float32", FP8, scaled=True), None),
        (AttentionShape(3, 1, 8, 128, "float32", "float32", window=4, first=1), 3),
        (AttentionShape(16, 1, 8, 128, "float32", "float32", window=9), None),  # two tiles a window
    ],
)
@pytest.mark.parametrize("form", ["wgmma", "mma"])
def test_split_contexts_on_several_blocks_match_the_reference(monkeypatch, shape, splits, form):
    run = with_a_chips_schedule(monkeypatch, gpu.run, form, blocks=5)
    scenario = LONG_CONTEXTS.widened(shape.window, paged_attention.OP.serves)
    args = paged_attention.OP.example(shape, scenario)

    actual = jax.jit(functools.partial(run, splits=splits))(*args)

    healthy = scenario.mask(*paged_attention.OP.serves)
    expected = np.asarray(jax.jit(reference.run)(*args))[healthy]
    assert (
        np.abs(np.asarray(actual)[healthy] - expected).max() <= TOLERANCE["float32"] * np.abs(expected).max()
    )


@pytest.mark.parametrize(
    "scenario",
    [
        Scenario((ExampleRow("window", 3, 0),), 3, 1, window=3),
        Scenario(
            (ExampleRow("window", 3, 1), ExampleRow("window", 2, 0), ExampleRow("prefill", 5, 0)),
            11,
            8,
            window=3,
        ),
    ],
    ids=["one_window", "more_rows_than_windows_fit"],
)
@pytest.mark.parametrize("backend", [Backend("gpu", interpret=True), MMA], ids=["wgmma", "mma"])
def test_only_the_token_at_position_zero_sees_it_in_any_bucket(scenario, backend, capfd):
    shape = AttentionShape(3, 1, 8, 64, "float32", "float32", window=3, first=1)
    assert_matches_reference(paged_attention.OP, backend, shape, scenario, capfd)
