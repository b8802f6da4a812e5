"""The decode step as an XLA loop over the live rows, so that no array holds more than one row's state."""

import functools
from typing import Any

import jax
import jax.numpy as jnp
from jaxtyping import Array

from hybridserve.pallas_kernels.common.gates import GatedNorm, Gates
from hybridserve.pallas_kernels.common.rows import Rows, StateSlots
from hybridserve.pallas_kernels.common.states import StatePool
from hybridserve.pallas_kernels.common.xla_support import product, unfused_on_cpu
from hybridserve.pallas_kernels.recurrent_decode.unfused import unfused

_CPU_PART_BYTES = 128 << 10
"""The few copies of so much of a state stay in one core's cache."""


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


def _update(pool: StatePool, *inputs: Any) -> tuple[StatePool, Array]:
    on_cpu = functools.partial(_in_parts, pool.parts(_CPU_PART_BYTES))
    updated: tuple[StatePool, Array] = jax.lax.platform_dependent(
        pool, *inputs, cpu=on_cpu, default=functools.partial(_in_parts, 1)
    )
    return updated


def _in_parts(
    parts: int,
    pool: StatePool,
    q: Array,
    k: Array,
    v: Array,
    g: Array,
    beta: Array | None,
    rows: Rows,
    slots: StateSlots,
) -> tuple[StatePool, Array]:
    """Each turn of the loop takes one of `parts` equal runs of a row's heads."""
    q, k = (jnp.repeat(x, v.shape[1] // x.shape[1], axis=1).astype(jnp.float32) for x in (q, k))
    decay = jnp.exp(g).reshape(*q.shape[:2], 1, -1)
    overlap = jnp.sum(q * k, axis=-1, keepdims=True)
    probes = jnp.stack([q] if beta is None else [q, k], axis=2) * decay
    by_turn = jax.tree.map(
        lambda x: x.reshape(len(x) * parts, -1, *x.shape[2:]), (probes, k, v, decay, beta, overlap)
    )

    def advance(turn: Array, carry: tuple[Array, Array]) -> tuple[Array, Array]:
        (pages, out), (row, index) = carry, jnp.divmod(turn, parts)
        probes, k, v, decay, beta, overlap = jax.tree.map(lambda x: x[turn], by_turn)
        part = pool.with_pages(pages).part(index, parts)
        state = part.load(slots.read[row]).astype(jnp.float32)
        # One reduction for both, which the write depends on. XLA would copy the pool to let a second
        # read run beside the write.
        products = product("hpk,hvk->hpv", probes, state)
        if beta is None:
            products, state = jax.lax.optimization_barrier((products, state))
        correction = v if beta is None else (v - products[:, 1]) * beta[:, None]
        decay, correction, k = unfused_on_cpu((decay, correction, k))
        state = state * decay + correction[..., None] * k[:, None]
        answer = products[:, 0] + correction * overlap
        return part.store(slots.write[row], state).pages, out.at[turn].set(answer.astype(out.dtype))

    pages, out = jax.lax.fori_loop(
        0, rows.num_decodes * parts, advance, (pool.pages, jnp.zeros_like(by_turn[2]))
    )
    return pool.with_pages(pages), out.reshape(v.shape)
