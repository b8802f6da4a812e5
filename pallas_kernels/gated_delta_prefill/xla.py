"""The chunked delta rule as an XLA loop over the live chunks, with all heads at once."""

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float

from hybridserve.pallas_kernels.rows import NULL_SLOT, Rows, StateSlots, split_into_chunks
from hybridserve.pallas_kernels.xla_support import load, product, store

CHUNK = 64


def run(
    pool: Array, q: Array, k: Array, v: Array, g: Array, beta: Array, rows: Rows, slots: StateSlots
) -> tuple[Array, Array]:
    num_tokens, heads, _ = v.shape
    size = min(CHUNK, num_tokens)
    chunks = split_into_chunks(rows, slots.snapshot, size)

    def advance(index: Array, carry: tuple[Array, Array, Array]) -> tuple[Array, Array, Array]:
        pool, out, state = carry
        row, token = chunks.rows[index], chunks.starts[index] + jnp.arange(size)
        live = jnp.arange(size) < chunks.lengths[index]

        def by_head(x: Array) -> Array:
            # A token of zeros neither decays nor changes the state.
            x = jnp.where(live[:, None, None], x[token], 0).astype(jnp.float32)
            return jnp.repeat(x.swapaxes(0, 1), heads // x.shape[1], axis=0)

        state = jnp.where(index == chunks.row_bounds[row], load(pool, slots.read[row]), state)
        state, answer = _chunk(state, *map(by_head, (q, k, v, g[..., None], beta[..., None])))
        answer = answer.swapaxes(0, 1).astype(out.dtype)
        out = out.at[jnp.where(live, token, num_tokens)].set(answer, mode="drop")
        final = jnp.where(index + 1 == chunks.row_bounds[row + 1], slots.write[row], NULL_SLOT)
        return store(store(pool, chunks.snapshot[index], state), final, state), out, state

    start = pool, jnp.zeros_like(v), jnp.zeros(pool.shape[1:], jnp.float32)
    return jax.lax.fori_loop(0, chunks.count, advance, start)[:2]


def _chunk(
    state: Float[Array, "heads dv dk"],
    q: Float[Array, "heads chunk dk"],
    k: Float[Array, "heads chunk dk"],
    v: Float[Array, "heads chunk dv"],
    g: Float[Array, "heads chunk 1"],
    beta: Float[Array, "heads chunk 1"],
) -> tuple[Array, Array]:
    """Each token's correction depends on the earlier ones', which is a unit triangular system."""
    size = q.shape[1]
    log_decay = jnp.cumsum(g, axis=1)
    between = jnp.exp(jnp.where(jnp.tri(size, dtype=bool), log_decay - log_decay.swapaxes(1, 2), -jnp.inf))
    both = jnp.stack([k, q], axis=1)
    recalled, answer = jnp.unstack(
        product("hxck,hvk->hxcv", both, state) * jnp.exp(log_decay)[:, None], axis=1
    )
    interference, attention = jnp.unstack(product("hxck,hsk->hxcs", both, k) * between[:, None], axis=1)
    corrections = jax.lax.linalg.triangular_solve(
        beta * interference, beta * (v - recalled), left_side=True, lower=True, unit_diagonal=True
    )
    to_end = jnp.exp(log_decay[:, -1:] - log_decay)
    state = state * jnp.exp(log_decay[:, -1:]) + product("hcv,hck->hvk", corrections, k * to_end)
    return state, answer + product("hcs,hsv->hcv", attention, corrections)
