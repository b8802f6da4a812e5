"""The ops and their gradients at real shapes and an odd length, for chips that are not attached."""

import functools
from unittest import mock

import jax
import pytest

from hybridserve import ops
from hybridserve.ops import backends
from scripts import tpu_lowering
from tests import deviceless


def arrays(dtype, *shapes):
    return [jax.ShapeDtypeStruct(shape, dtype) for shape in shapes]


def attention(length):
    cache = arrays("bfloat16", (3, length, 16, 256), (64, 4, 128, 512))
    return ops.paged_attention, cache + arrays("int32", (3, 16), (3,))


def trained(op):
    return jax.value_and_grad(lambda *inputs: jax.tree.leaves(op(*inputs))[0].sum())


TOKENS = 3, 700
KEYS, VALUES, GATES = (*TOKENS, 16, 128), (*TOKENS, 32, 128), (*TOKENS, 32)
CASES = {
    "gated_delta_rule": (trained(ops.gated_delta_rule), arrays("bfloat16", KEYS, KEYS, VALUES, GATES, GATES)),
    "kda": (trained(ops.kda), arrays("bfloat16", *[VALUES] * 4, GATES)),
    "mamba2": (trained(ops.mamba2), arrays("bfloat16", (*GATES, 64), GATES, (32,), *[(*TOKENS, 8, 128)] * 2)),
    "causal_conv1d": (
        trained(functools.partial(ops.causal_conv1d, activation="silu")),
        arrays("bfloat16", (*TOKENS, 6144), (6144, 4), (6144,)),
    ),
    "prefill": attention(700),
    "decode": attention(1),
}


def traced_for(device, name, place=lambda shapes: shapes):
    function, shapes = CASES[name]
    with mock.patch.object(backends, "default_device", lambda: device):
        return jax.jit(lambda *inputs: function(*inputs)).trace(*place(shapes))


@pytest.mark.slow
@pytest.mark.parametrize("name", CASES)
def test_an_op_lowers_to_kernels_that_fit_a_tpu(name):
    with tpu_lowering.lowering_for("v6e"):
        kernels = tpu_lowering.lowered_kernels(traced_for(tpu_lowering.device("v6e"), name))
    assert kernels and all(kernel.fits for kernel in kernels), kernels


def compiled_text(chip, name):
    place = functools.partial(deviceless.placed_on, chip)
    return traced_for(deviceless.device(chip), name, place).lower().compile().as_text()


@pytest.mark.compile
@pytest.mark.exhaustive
@pytest.mark.parametrize("chip", ["h100", "a100"])
@pytest.mark.parametrize("name", CASES)
def test_an_op_compiles_to_kernels_for_a_gpu(name, chip):
    assert "mosaic_gpu" in deviceless.compiled_for(chip, compiled_text, chip, name)
