"""Two plain convolutions: of the previous window after the state, and of the new one after what was kept."""

import functools

import jax
import jax.numpy as jnp
from jaxtyping import Array

from hybridserve.pallas_kernels.causal_conv_verify.kept import with_kept_windows
from hybridserve.pallas_kernels.common.conv_inputs import ConvInputs
from hybridserve.pallas_kernels.common.rows import Windows
from hybridserve.pallas_kernels.common.states import PoolPair, StatePool


def run(
    pools: PoolPair, x: Array, inputs: ConvInputs, weight: Array, windows: Windows, bias: Array | None = None
) -> tuple[PoolPair, tuple[Array, ...]]:
    return with_kept_windows(functools.partial(_convolve, weight, bias, windows), pools, x, inputs, windows)


def _convolve(
    weight: Array, bias: Array | None, windows: Windows, pool: StatePool, x: Array
) -> tuple[StatePool, Array]:
    num_rows, span, channels = x.shape
    window, kept = span // 2, len(weight) - 1
    history = pool.load(windows.read).reshape(num_rows, kept, channels)
    # The barrier finishes the reads of the pool first; fused into a later write, they would copy it.
    earlier = jax.lax.optimization_barrier(jnp.concatenate([history, x[:, :window]], axis=1))
    state = earlier[jnp.arange(num_rows)[:, None], windows.accepted[:, None] + jnp.arange(kept)]
    both = jnp.stack([earlier, jnp.concatenate([state, x[:, window:]], axis=1)], axis=1).astype(jnp.float32)
    out = sum(both[:, :, tap : tap + window] * weight[tap] for tap in range(kept + 1))
    pool = pool.store(windows.write, state.reshape(num_rows, *pool.shape))
    return pool, jax.nn.silu(out if bias is None else out + bias).reshape(x.shape).astype(x.dtype)
