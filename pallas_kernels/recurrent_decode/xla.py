"""The decode step as an XLA loop over the live rows, so that one row's state stays in a CPU's cache."""

import jax
import jax.numpy as jnp
from jaxtyping import Array

from hybridserve.pallas_kernels.common.gates import GatedNorm, Gates
from hybridserve.pallas_kernels.common.rows import Rows, StateSlots
from hybridserve.pallas_kernels.common.states import StatePool
from hybridserve.pallas_kernels.recurrent_decode.unfused import unfused


def run(
    pool: StatePool,
    q: Array,
    k: Array,
    v: Array,
    gates: Gates,
    norm: GatedNorm | None,
    rows: Rows,
    slots: StateSlots,
) -> tuple[StatePool, Array]:
    return unfused(_update, pool, q, k, v, gates, norm, rows, slots)


def _update(
    pool: StatePool, q: Array, k: Array, v: Array, g: Array, beta: Array | None, rows: Rows, slots: StateSlots
) -> tuple[StatePool, Array]:
    q, k = (jnp.repeat(x, v.shape[1] // x.shape[1], axis=1).astype(jnp.float32) for x in (q, k))
    decay = jnp.exp(g).reshape(*q.shape[:2], 1, -1)
    overlap = jnp.sum(q * k, axis=-1, keepdims=True)
    probes = jnp.stack([q] if beta is None else [q, k], axis=2) * decay

    def advance(row: Array, carry: tuple[StatePool, Array]) -> tuple[StatePool, Array]:
        pool, out = carry
        state = pool.load(slots.read[row]).astype(jnp.float32)
        # One reduction for both, which the write depends on. XLA would copy the pool to let a second
        # read run beside the write.
        products = jnp.sum(state[:, None] * probes[row][:, :, None], axis=-1)
        if beta is None:
            products, state = jax.lax.optimization_barrier((products, state))
        correction = v[row] if beta is None else (v[row] - products[:, 1]) * beta[row][:, None]
        state = state * decay[row] + correction[..., None] * k[row][:, None]
        answer = products[:, 0] + correction * overlap[row]
        return pool.store(slots.write[row], state), out.at[row].set(answer.astype(out.dtype))

    return jax.lax.fori_loop(0, rows.num_decodes, advance, (pool, jnp.zeros_like(v)))
