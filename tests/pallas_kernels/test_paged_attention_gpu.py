"""The GPU attention kernel with a chip's schedule: several blocks, a long ring, and split contexts."""

import functools

import jax
import numpy as np
import pytest

from hybridserve.pallas_kernels import paged_attention
from hybridserve.pallas_kernels.check import TOLERANCE
from hybridserve.pallas_kernels.examples import Row, Scenario
from hybridserve.pallas_kernels.mosaic_gpu import interpret_params
from hybridserve.pallas_kernels.paged_attention import gpu, gpu_kernel, gpu_merge, reference
from hybridserve.pallas_kernels.shapes import AttentionShape

pytestmark = pytest.mark.slow

LONG_CONTEXTS = Scenario(
    (
        Row("decode", 1, 700),
        Row("decode", 0, 300),
        Row("decode", 1, 300, poisoned=True),
        Row("decode", 1, 255),
        Row("prefill", 3, 270, poisoned=True),
        Row("prefill", 25, 500),  # its first tokens see no key of its last piece
    ),
    padded_tokens=32,
    padded_rows=8,
)


@pytest.mark.parametrize(
    ("shape", "splits"),
    [
        (AttentionShape(6, 1, 16, 256, "float32", "float32"), 3),
        (AttentionShape(2, 2, 8, 32, "float32", "float32"), None),
    ],
)
def test_split_contexts_on_several_blocks_match_the_reference(monkeypatch, shape, splits):
    for module in (gpu_kernel, gpu_merge):
        monkeypatch.setattr(module, "interpret_params", lambda _: interpret_params(True))
    monkeypatch.setattr(gpu, "_H100_CORES", 5)
    args = paged_attention.OP.example(shape, LONG_CONTEXTS)

    actual = jax.jit(functools.partial(gpu.run, interpret=False, splits=splits))(*args)

    healthy = LONG_CONTEXTS.mask("decode", "prefill")
    expected = np.asarray(jax.jit(reference.run)(*args))[healthy]
    assert (
        np.abs(np.asarray(actual)[healthy] - expected).max() <= TOLERANCE["float32"] * np.abs(expected).max()
    )
