"""The gated delta rule for decode rows on a TPU, bound by the bandwidth of HBM."""

import functools
from typing import Any

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float

from hybridserve.pallas_kernels import tpu_delta
from hybridserve.pallas_kernels.mosaic_tpu import iota
from hybridserve.pallas_kernels.rows import Rows, StateSlots
from hybridserve.pallas_kernels.tpu_ring import SlotPlan

unsupported = tpu_delta.unsupported


def run(
    pool: Array,
    q: Array,
    k: Array,
    v: Array,
    g: Array,
    beta: Array,
    rows: Rows,
    slots: StateSlots,
    *,
    interpret: bool,
) -> tuple[Array, Array]:
    blocks = tpu_delta.Blocks.of(pool)
    q, k, v, g, beta = (x[: len(rows.starts)] for x in (q, k, v, g, beta))
    pool, out = tpu_delta.stream_states(
        functools.partial(_step, dtype=v.dtype),
        name="recurrent_decode",
        plan=SlotPlan(rows.num_decodes, slots.read, slots.write),
        pool=pool,
        inputs=[_head_vectors(q, k, v, g, beta, blocks)],
        out=jax.ShapeDtypeStruct((blocks.size, blocks.height), jnp.float32),
        interpret=interpret,
    )
    return pool, out.reshape(v.shape).astype(v.dtype)


def _head_vectors(
    q: Array, k: Array, v: Array, g: Array, beta: Array, blocks: tpu_delta.Blocks
) -> Float[Array, "blocks 5 block key_dim"]:
    """All that a block of heads needs beside its state, laid along the lanes, for one copy to fetch."""

    def per_head(x: Array) -> Array:
        x = jnp.broadcast_to(blocks.spread(x.astype(jnp.float32)), (len(x), blocks.heads, blocks.key_dim))
        return x.reshape(-1, blocks.size, blocks.key_dim)

    vectors = q, k, blocks.values(v), jnp.exp(g)[..., None], beta[..., None]
    return jnp.stack([per_head(x) for x in vectors], axis=1)


def _step(state: Float[Array, "block height key_dim"], vectors: Array, dtype: Any) -> tuple[Array, Array]:
    """Moving data across lanes is the slow operation, and this does it once per register of state."""
    _, height, key_dim = state.shape
    q, k, v, decay, beta = (vectors[index] for index in range(len(vectors)))
    state *= decay[:, None, :]
    # On a diagonal, v reaches its column through the sum that the product with k needs anyway.
    diagonal = iota((1, height, key_dim), 1) == iota((1, height, key_dim), 2)
    error = jnp.sum(jnp.where(diagonal, v[:, None, :], 0) - state * k[:, None, :], axis=-1, keepdims=True)
    state += error * (beta * k)[:, None, :]
    return state, tpu_delta.recall(state, q[None], dtype)[0]
