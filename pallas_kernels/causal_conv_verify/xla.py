"""Two plain convolutions: of the previous window after the state, and of the new one after what was kept."""

import jax
import jax.numpy as jnp
from jaxtyping import Array

from hybridserve.pallas_kernels.common.rows import Windows
from hybridserve.pallas_kernels.common.states import StatePool


def run(
    pool: StatePool, x: Array, weight: Array, windows: Windows, bias: Array | None = None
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
