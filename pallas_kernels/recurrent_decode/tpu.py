"""The recurrences for decode rows on a TPU, bound by the bandwidth of HBM."""

import functools
from typing import Any

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float

from hybridserve.pallas_kernels.common import tpu_recurrence
from hybridserve.pallas_kernels.common.gates import GatedNorm, Gates
from hybridserve.pallas_kernels.common.mosaic_tpu import iota
from hybridserve.pallas_kernels.common.rows import Rows, StateSlots
from hybridserve.pallas_kernels.common.states import StatePool
from hybridserve.pallas_kernels.common.tpu_states import RowPages
from hybridserve.pallas_kernels.recurrent_decode.unfused import unfused

TILES, unsupported = tpu_recurrence.TILES, tpu_recurrence.unsupported


def run(
    pool: StatePool,
    q: Array,
    k: Array,
    v: Array,
    gates: Gates,
    norm: GatedNorm | None,
    rows: Rows,
    slots: StateSlots,
    *,
    interpret: bool,
    **tiles: int,
) -> tuple[StatePool, Array]:
    update = functools.partial(_update, interpret=interpret, tiles=tiles)
    return unfused(update, pool, q, k, v, gates, norm, rows, slots)


def _update(
    pool: StatePool,
    q: Array,
    k: Array,
    v: Array,
    g: Array,
    beta: Array | None,
    rows: Rows,
    slots: StateSlots,
    *,
    interpret: bool,
    tiles: dict[str, int],
) -> tuple[StatePool, Array]:
    blocks = tpu_recurrence.StateBlocks.of(pool, k.shape[1], beta, **tiles)
    pool, out = tpu_recurrence.stream_states(
        functools.partial(_step, corrects=beta is not None, dtype=v.dtype),
        name="recurrent_decode",
        num_rows=rows.num_decodes,
        row_pages=RowPages.of(pool, slots.read, slots.write),
        pool=pool,
        blocks=blocks,
        inputs=[_head_vectors(q, k, v, g, beta, blocks)],
        out=jax.ShapeDtypeStruct((blocks.size, blocks.height), jnp.float32),
        interpret=interpret,
    )
    return pool, out.reshape(v.shape).astype(v.dtype)


def _head_vectors(
    q: Array, k: Array, v: Array, g: Array, beta: Array | None, blocks: tpu_recurrence.StateBlocks
) -> Float[Array, "blocks vectors block key_dim"]:
    """All that a block of heads needs beside its state, laid along the lanes, for one copy to fetch."""

    def per_head(x: Array) -> Array:
        x = jnp.broadcast_to(blocks.spread(x.astype(jnp.float32)), (len(x), blocks.heads, blocks.key_dim))
        return x.reshape(-1, blocks.size, blocks.key_dim)

    decays = blocks.decays(g.reshape(*g.shape[:2], -1))
    vectors = q, k, blocks.values(v), *([] if beta is None else [beta[..., None]]), *decays
    return jnp.stack([per_head(x) for x in vectors], axis=1)


def _step(
    state: Float[Array, "block height key_dim"], vectors: Array, corrects: bool, dtype: Any
) -> tuple[Array, Array]:
    """Moving data across lanes is the slow operation, and this does it once per register of state."""
    _, height, key_dim = state.shape
    q, k, v = (vectors[index] for index in range(3))
    state = tpu_recurrence.decayed(state, vectors[3 + corrects :])
    # On a diagonal, v reaches its column through the sum that the product with k needs anyway.
    diagonal = iota((1, height, key_dim), 1) == iota((1, height, key_dim), 2)
    terms = jnp.where(diagonal, v[:, None, :], 0)
    if corrects:
        terms -= state * k[:, None, :]
        k *= vectors[3]
    state += jnp.sum(terms, axis=-1, keepdims=True) * k[:, None, :]
    return state, tpu_recurrence.recall(state, q[None], dtype)[0]
