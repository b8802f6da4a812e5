"""Both windows as one chunk: a product that reads the state, small algebra, and a product that updates it.

The loop is over the live rows, so that one row's state stays in a CPU's cache.
"""

import jax
import jax.numpy as jnp
from jaxtyping import Array

from hybridserve.pallas_kernels.common.gates import Gates
from hybridserve.pallas_kernels.common.rows import Windows
from hybridserve.pallas_kernels.common.states import StatePool
from hybridserve.pallas_kernels.common.xla_recurrence import overlaps
from hybridserve.pallas_kernels.common.xla_support import product


def run(
    pool: StatePool, q: Array, k: Array, v: Array, gates: Gates, windows: Windows
) -> tuple[StatePool, Array]:
    (num_rows, span, heads, _), (written, g, beta) = v.shape, gates.applied(v)
    window, token = span // 2, jnp.arange(span)
    live = (token < windows.accepted[:, None]) | (
        (token >= window) & (token - window < windows.lengths[:, None])
    )

    def by_head(x: Array) -> Array:
        """[R, heads, 2W, channels]. Zeros make a dead token leave the state as it is."""
        x = jnp.where(live[..., None, None], x.reshape(*x.shape[:3], -1).astype(jnp.float32), 0)
        return x.swapaxes(1, 2)

    keys, values, elapsed = by_head(k), by_head(written), jnp.cumsum(by_head(g), axis=2)
    strength = None if beta is None else by_head(beta)
    probes = jnp.stack([by_head(q)] if beta is None else [by_head(q), keys], axis=2)
    # The previous window's queries come first, and are not needed.
    overlap = overlaps(probes, keys, elapsed).reshape(num_rows, heads, -1, span)[:, :, window:]
    probes, keys = (jnp.repeat(x, heads // x.shape[1], axis=1) for x in (probes, keys))
    probes = (probes * jnp.exp(elapsed)[:, :, None]).reshape(num_rows, heads, -1, k.shape[-1])[:, :, window:]
    folded = elapsed[:, :, window - 1 : window]
    folded_keys = keys[:, :, :window] * jnp.exp(folded - elapsed[:, :, :window])

    def advance(row: Array, carry: tuple[StatePool, Array]) -> tuple[StatePool, Array]:
        pool, out = carry
        state = pool.load(windows.read[row]).astype(jnp.float32)
        recalled = product("hpd,hvd->hpv", probes[row], state)

        def correct(at: Array, corrections: Array) -> Array:
            assert strength is not None
            earlier = jnp.sum(overlap[row, :, window + at, :, None] * corrections, axis=1)
            error = values[row, :, at] - recalled[:, window + at] - earlier
            return corrections.at[:, at].set(strength[row, :, at] * error)

        if beta is None:  # the write must still follow the read, or XLA would copy the pool
            corrections, (recalled, state) = values[row], jax.lax.optimization_barrier((recalled, state))
        else:
            corrections = jax.lax.fori_loop(0, span, correct, jnp.zeros_like(values[0]))
        state *= jnp.exp(folded[row])
        state += sum(corrections[:, at, :, None] * folded_keys[row, :, at, None] for at in range(window))
        answers = recalled[:, :window] + product("hpt,htv->hpv", overlap[row, :, :window], corrections)
        pool = pool.store(windows.write[row], state)
        return pool, out.at[row].set(answers.swapaxes(0, 1).astype(out.dtype))

    out = jnp.zeros((num_rows, window, *v.shape[2:]), v.dtype)
    pool, out = jax.lax.fori_loop(0, windows.num_rows, advance, (pool, out))
    return pool, gates.with_skip(out, v[:, window:])
