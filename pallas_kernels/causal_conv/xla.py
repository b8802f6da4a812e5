"""The convolution as gathers from one array that holds the step's inputs and each row's history."""

import jax
import jax.numpy as jnp
from jaxtyping import Array

from hybridserve.pallas_kernels.common.conv_inputs import ConvInputs
from hybridserve.pallas_kernels.common.rows import NULL_SLOT, Rows, StateSlots, locate_tokens
from hybridserve.pallas_kernels.common.states import StatePool
from hybridserve.pallas_kernels.common.xla_support import unfused_on_cpu


def run(
    pool: StatePool,
    x: Array,
    inputs: ConvInputs,
    weight: Array,
    rows: Rows,
    slots: StateSlots,
    bias: Array | None = None,
) -> tuple[StatePool, tuple[Array, ...]]:
    x = inputs.gather(x)
    num_tokens, channels = x.shape
    kept = len(weight) - 1
    tokens = locate_tokens(rows, num_tokens)
    # The barrier finishes the reads of the pool first; fused into a later write, they would copy it.
    parts = unfused_on_cpu([x, pool.load(slots.read).reshape(-1, channels)])
    known = jax.lax.optimization_barrier(jnp.concatenate(parts))
    lag = jnp.arange(kept, -1, -1)
    offset = tokens.offset[:, None] - lag
    in_history = num_tokens + (tokens.row[:, None] + 1) * kept + offset
    windows = jnp.where(offset >= 0, jnp.arange(num_tokens)[:, None] - lag, in_history)
    out = sum(known[windows[:, tap]].astype(jnp.float32) * weight[tap] for tap in range(kept + 1))

    def state_after(token: Array) -> Array:
        return known[windows[token, 1:]].reshape(*token.shape, *pool.shape)

    pool = pool.store(slots.write, state_after(rows.starts + rows.lengths - 1))
    if not rows.decode_only:
        wanted = slots.snapshot != NULL_SLOT
        (at,) = jnp.nonzero(wanted, size=num_tokens)
        pool = jax.lax.fori_loop(
            0, wanted.sum(), lambda i, pool: pool.store(slots.snapshot[at[i]], state_after(at[i])), pool
        )
    return pool, inputs.split(jax.nn.silu(out if bias is None else out + bias).astype(x.dtype))
