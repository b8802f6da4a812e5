"""Each form that a projection takes, with the steps around it, against NumPy in float64."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx

from hybridserve.models.config import Formats
from hybridserve.models.layers.basic import RMSNorm, SublayerInput
from hybridserve.models.layers.linear import Linear
from hybridserve.pallas_kernels.common.check import TOLERANCE
from hybridserve.pallas_kernels.common.dispatch import choose_kernels

INPUTS, WIDTH = 64, 8192


@pytest.mark.parametrize(("tokens", "ops"), [(4, ["matvec"]), (5, []), (2048, ["gated_matmul"])])
def test_a_projection_norms_gates_and_adds_whatever_its_size(tokens, ops):
    rng, formats = np.random.default_rng(0), Formats("bfloat16", "bfloat16", page_size=16)
    x, weight, residual = (
        jnp.asarray(rng.standard_normal(shape, np.float32) * size, jnp.bfloat16)
        for shape, size in (((tokens, INPUTS), 3), ((2 * WIDTH, INPUTS), 0.1), ((tokens, WIDTH), 1))
    )
    linear = Linear(INPUTS, {"gate": WIDTH, "up": WIDTH}, formats, swiglu=True)
    norm, scale = RMSNorm("norm", INPUTS, eps=1.0, offset=1.0), rng.uniform(-0.5, 0.5, INPUTS)
    linear.kernel, norm.scale = nnx.Param(weight), nnx.Param(jnp.asarray(scale, jnp.float32))
    chosen, called = choose_kernels(linear.ops(), "xla", jax.devices()[0], verify=None), []

    def kernels(op, shape):
        called.append(op.name)
        return chosen(op, shape)

    out = linear(SublayerInput(x, norm), kernels, residual)

    x, weight, residual = (np.asarray(array, np.float64) for array in (x[-8:], weight, residual[-8:]))
    gate, up = np.split(x / np.sqrt((x**2).mean(1, keepdims=True) + 1) * (1 + scale) @ weight.T, 2, axis=1)
    exact = residual + gate / (1 + np.exp(-gate)) * up
    assert called == ops
    assert (
        np.abs(np.asarray(out[-8:], np.float64) - exact).max() < TOLERANCE["bfloat16"] * np.abs(exact).max()
    )
