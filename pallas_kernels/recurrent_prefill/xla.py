"""The chunked recurrence as an XLA loop over the live chunks, with all heads at once."""

import functools
from typing import Any

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float

from hybridserve.pallas_kernels.common import linear_recurrence
from hybridserve.pallas_kernels.common.rows import NULL_SLOT, Rows, StateSlots, split_into_chunks
from hybridserve.pallas_kernels.common.states import StatePool
from hybridserve.pallas_kernels.common.xla_recurrence import overlaps
from hybridserve.pallas_kernels.common.xla_support import product

_CPU_CHUNK, _CHUNK = 32, 64
"""A shorter chunk takes less arithmetic for each token, but an accelerator pays for each turn of the loop."""


def run(*args: Any) -> tuple[StatePool, Array]:
    on_cpu, elsewhere = (functools.partial(_scan, size) for size in (_CPU_CHUNK, _CHUNK))
    return jax.lax.platform_dependent(*args, cpu=on_cpu, default=elsewhere)


def _scan(
    size: int,
    pool: StatePool,
    q: Array,
    k: Array,
    v: Array,
    g: Array,
    beta: Array | None,
    rows: Rows,
    slots: StateSlots,
) -> tuple[StatePool, Array]:
    num_tokens, inputs = len(v), (q, k, v, g, beta)
    size = min(size, num_tokens)
    chunks = split_into_chunks(rows, slots.snapshot, size)

    def advance(index: Array, carry: tuple[StatePool, Array, Array]) -> tuple[StatePool, Array, Array]:
        pool, out, state = carry
        row, token = chunks.rows[index], chunks.starts[index] + jnp.arange(size)
        live = jnp.arange(size) < chunks.lengths[index]

        def by_head(x: Array) -> Array:
            # A token of zeros neither decays nor changes the state.
            x = x[token].reshape(size, x.shape[1], -1).astype(jnp.float32)
            return jnp.where(live[:, None, None], x, 0).swapaxes(0, 1)

        def whole_chunk(state: Array) -> tuple[Array, Array]:
            state, answer = _chunk(state, *jax.tree.map(by_head, inputs))
            return state, answer.swapaxes(0, 1).astype(out.dtype)

        def one_token(state: Array) -> tuple[Array, Array]:
            state, answer = linear_recurrence.step(state, jax.tree.map(lambda x: x[token[0]], inputs))
            return state, jnp.broadcast_to(answer, (size, *answer.shape))

        state = jnp.where(index == chunks.row_bounds[row], pool.load(slots.read[row]), state)
        # Every cached prompt ends in a chunk of one token, since a snapshot stands before its last.
        state, answer = jax.lax.cond(chunks.lengths[index] == 1, one_token, whole_chunk, state)
        out = out.at[jnp.where(live, token, num_tokens)].set(answer, mode="drop")
        final = jnp.where(index + 1 == chunks.row_bounds[row + 1], slots.write[row], NULL_SLOT)
        return pool.store(chunks.snapshot[index], state).store(final, state), out, state

    start = pool, jnp.zeros_like(v), jnp.zeros(pool.shape, jnp.float32)
    return jax.lax.fori_loop(0, chunks.count, advance, start)[:2]


def _chunk(
    state: Float[Array, "heads dv dk"],
    q: Float[Array, "key_heads chunk dk"],
    k: Float[Array, "key_heads chunk dk"],
    v: Float[Array, "heads chunk dv"],
    g: Float[Array, "heads chunk channels"],
    beta: Float[Array, "heads chunk 1"] | None,
) -> tuple[Array, Array]:
    """Each token's correction depends on the earlier ones', which is a unit triangular system."""
    elapsed = jnp.cumsum(g, axis=1)
    probes = jnp.stack([q] if beta is None else [q, k], axis=1)
    overlap = overlaps(probes, k, elapsed)
    probes, k = (jnp.repeat(x, len(v) // len(x), axis=0) for x in (probes, k))
    recalled = product("hxck,hvk->hxcv", probes * jnp.exp(elapsed)[:, None], state)
    if beta is not None:
        v = product("hcs,hsv->hcv", _inverse(beta * overlap[:, 1]), beta * (v - recalled[:, 1]))
    to_end = jnp.exp(elapsed[:, -1:] - elapsed)
    state = state * jnp.exp(elapsed[:, -1:]) + product("hcv,hck->hvk", v, k * to_end)
    return state, recalled[:, 0] + product("hcs,hsv->hcv", overlap[:, 0], v)


def _inverse(lower: Float[Array, "heads chunk chunk"]) -> Array:
    """Of the identity plus the part of `lower` below its diagonal."""
    identity = jnp.broadcast_to(jnp.eye(lower.shape[-1], dtype=lower.dtype), lower.shape)
    solve = functools.partial(jax.lax.linalg.triangular_solve, left_side=True, lower=True, unit_diagonal=True)
    return jax.lax.platform_dependent(lower, identity, cpu=_substitute, default=solve)


def _substitute(lower: Float[Array, "heads chunk chunk"], right: Float[Array, "heads chunk chunk"]) -> Array:
    """On a CPU, JAX's own solve calls LAPACK, whose threads spin and take the cores from XLA's."""
    below = jnp.tril(lower, -1)

    def solve_row(row: Array, solved: Array) -> Array:
        return solved.at[:, row].add(-jnp.sum(below[:, row, :, None] * solved, axis=1))

    return jax.lax.fori_loop(1, lower.shape[-1], solve_row, right)
