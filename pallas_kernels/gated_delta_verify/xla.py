"""Both windows as one chunk: a product that reads the state, small algebra, and a product that updates it.

The loop is over the live rows, so that one row's state stays in a CPU's cache.
"""

import jax
import jax.numpy as jnp
from jaxtyping import Array

from hybridserve.pallas_kernels.rows import Windows
from hybridserve.pallas_kernels.xla_support import load, product, store


def run(
    pool: Array, q: Array, k: Array, v: Array, g: Array, beta: Array, windows: Windows
) -> tuple[Array, Array]:
    num_rows, span, heads, _ = v.shape
    window, token = span // 2, jnp.arange(span)
    live = (token < windows.accepted[:, None]) | (
        (token >= window) & (token - window < windows.lengths[:, None])
    )

    def by_head(x: Array) -> Array:
        """[R, heads, 2W, channels]. Zeros make a dead token leave the state as it is."""
        x = jnp.where(live[..., None, None], x.reshape(*x.shape[:3], -1).astype(jnp.float32), 0)
        return jnp.repeat(x, heads // x.shape[2], axis=2).swapaxes(1, 2)

    keys, values, strength = by_head(k), by_head(v), by_head(beta)
    probes = jnp.concatenate([keys, by_head(q)[:, :, window:]], axis=2)
    elapsed = jnp.cumsum(by_head(g), axis=2)
    decay = jnp.exp(jnp.where(token[:, None] >= token, elapsed - elapsed.swapaxes(2, 3), -jnp.inf))
    of_probes = jnp.concatenate([token, token[window:]])
    overlap = product("rhpd,rhtd->rhpt", probes, keys) * decay[:, :, of_probes]
    probes *= jnp.exp(elapsed[:, :, of_probes])
    folded_keys = keys[:, :, :window] * decay[:, :, window - 1, :window, None]

    def advance(row: Array, carry: tuple[Array, Array]) -> tuple[Array, Array]:
        pool, out = carry
        state = load(pool, windows.read[row]).astype(jnp.float32)
        recalled = product("hpd,hvd->hpv", probes[row], state)

        def correct(at: Array, corrections: Array) -> Array:
            earlier = jnp.sum(overlap[row, :, at, :, None] * corrections, axis=1)
            error = values[row, :, at] - recalled[:, at] - earlier
            return corrections.at[:, at].set(strength[row, :, at] * error)

        corrections = jax.lax.fori_loop(0, span, correct, jnp.zeros_like(values[0]))
        state *= jnp.exp(elapsed[row, :, window - 1, :, None])
        state += sum(corrections[:, at, :, None] * folded_keys[row, :, at, None] for at in range(window))
        answers = recalled[:, span:] + product("hpt,htv->hpv", overlap[row, :, span:], corrections)
        return store(pool, windows.write[row], state), out.at[row].set(
            answers.swapaxes(0, 1).astype(out.dtype)
        )

    out = jnp.zeros((num_rows, window, *v.shape[2:]), v.dtype)
    return jax.lax.fori_loop(0, windows.num_rows, advance, (pool, out))
