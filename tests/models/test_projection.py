"""A GPU's forms of a projection, run here, against NumPy in float64."""

import jax.numpy as jnp
import numpy as np
import pytest

from hybridserve.pallas_kernels.common.xla_projection import on_gpu


@pytest.mark.parametrize("tokens", [1, 3])
@pytest.mark.parametrize(
    "given, wanted", [("bfloat16", "bfloat16"), ("bfloat16", "float32"), ("float32",) * 2]
)
def test_a_gpus_projection_rounds_only_its_result(tokens, given, wanted):
    rng = np.random.default_rng(0)
    x, weight = (jnp.asarray(rng.standard_normal((rows, 2048)), given) for rows in (tokens, 5))
    exact = np.asarray(x, np.float64) @ np.asarray(weight, np.float64).T

    out = on_gpu(x, weight, wanted)

    assert (out.shape, out.dtype) == (exact.shape, wanted)
    np.testing.assert_allclose(np.asarray(out, np.float64), exact, rtol=jnp.finfo(wanted).eps / 2, atol=2e-4)
