"""The gated delta rule for windows of drafts on a TPU, with two products per state however long they are.

The first reads the state with every key and query. The recurrence then runs on those readings in place
of the state, a register for each. The second adds the accepted tokens' corrections to the state.
"""

import functools
from typing import Any

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float

from hybridserve.pallas_kernels import tpu_delta
from hybridserve.pallas_kernels.mosaic_tpu import LANES, iota, matmul, pad_axis
from hybridserve.pallas_kernels.rows import Windows
from hybridserve.pallas_kernels.tpu_ring import SlotPlan

unsupported = tpu_delta.unsupported


def run(
    pool: Array, q: Array, k: Array, v: Array, g: Array, beta: Array, windows: Windows, *, interpret: bool
) -> tuple[Array, Array]:
    num_rows, span = v.shape[:2]
    window, blocks = span // 2, tpu_delta.Blocks.of(pool)
    offset = jnp.arange(window)
    live = jnp.concatenate([offset < windows.accepted[:, None], offset < windows.lengths[:, None]], axis=1)

    def masked(x: Array) -> Array:
        """Zeros make a dead token leave the state as it is."""
        return jnp.where(live[..., None, None], x.reshape(*x.shape[:3], -1), 0)

    vectors = jnp.concatenate(
        [blocks.spread(masked(k)), blocks.spread(q[:, window:]), blocks.values(masked(v))], axis=1
    )
    vectors = vectors.reshape(num_rows, 5 * window, -1, blocks.size, blocks.key_dim).swapaxes(1, 2)
    gates = blocks.spread(jnp.concatenate([jnp.exp(masked(g)), masked(beta)], axis=1)[..., 0].swapaxes(1, 2))
    pool, out = tpu_delta.stream_states(
        functools.partial(_step, dtype=v.dtype),
        name="recurrent_verify",
        plan=SlotPlan(windows.num_rows, windows.read, windows.write),
        pool=pool,
        inputs=[
            vectors.reshape(-1, *vectors.shape[2:]),
            pad_axis(gates.reshape(-1, blocks.size, 2 * span), -1, LANES),
        ],
        out=jax.ShapeDtypeStruct((window, blocks.size, blocks.height), v.dtype),
        interpret=interpret,
    )
    out = out.reshape(num_rows, -1, *out.shape[1:]).swapaxes(1, 2)
    return pool, out.reshape(num_rows, window, *v.shape[2:])


def _step(
    state: Float[Array, "block height key_dim"],
    vectors: Float[Array, "5*window block key_dim"],
    gates: Float[Array, "block lanes"],
    dtype: Any,
) -> tuple[Array, Array]:
    """`vectors` are 2W keys, W queries and 2W values. `gates` are 2W decays and 2W betas."""
    window, (block, height, key_dim) = len(vectors) // 5, state.shape
    vectors = vectors.astype(jnp.float32)
    probes, values = vectors[: 3 * window], vectors[3 * window :, :, :height]

    def gate(index: int) -> Array:
        return jnp.broadcast_to(gates[:, index : index + 1], (block, key_dim))

    decays = [gate(token) for token in range(2 * window)]
    # What the state would give for each probe still to come, had it taken in the tokens so far.
    readings = tpu_delta.recall(state, probes, dtype)
    corrections, outs = [], []
    for token in range(2 * window):
        readings *= decays[token][:, :height]
        corrections.append(gate(2 * window + token)[:, :height] * (values[token] - readings[0]))
        overlaps = jnp.sum(probes[token + 1 :] * probes[token], axis=-1, keepdims=True)
        readings = readings[1:] + overlaps * corrections[token]
        if token >= window:  # its query comes after the later keys and the earlier queries
            outs.append(readings[window - 1])

    kept = jnp.ones_like(decays[0])
    for token in reversed(range(window)):
        corrections[token] *= kept[:, :height]
        kept *= decays[token]
    added = _outer_products(jnp.stack(corrections[:window]), probes[:window], dtype)
    return state * kept[:, None, :] + added, jnp.stack(outs).astype(dtype)


def _outer_products(
    corrections: Float[Array, "window block height"], keys: Float[Array, "window block key_dim"], dtype: Any
) -> Float[Array, "block height key_dim"]:
    """Summed over tokens. With the other heads' keys zeroed, one transpose serves the whole block."""
    _, block, key_dim = keys.shape
    shape = block, *keys.shape
    own_keys = jnp.where(iota(shape, 0) == iota(shape, 2), keys, 0).reshape(block, -1, key_dim)
    columns = corrections.reshape(-1, corrections.shape[-1]).swapaxes(0, 1)
    return matmul("hvt,htk->hvk", jnp.broadcast_to(columns, (block, *columns.shape)), own_keys, dtype)
