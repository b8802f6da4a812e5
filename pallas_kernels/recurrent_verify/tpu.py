"""The recurrences for windows of drafts on a TPU, with two products per state however long they are.

The first reads the state with every query, and every key whose value is corrected. The recurrence then runs
on those readings in place of the state, a register for each. The second folds in the accepted tokens.
"""

import functools
import itertools
import operator
from typing import Any

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float

from hybridserve.pallas_kernels.common import tpu_recurrence
from hybridserve.pallas_kernels.common.gates import Gates
from hybridserve.pallas_kernels.common.mosaic_tpu import LANES, iota, matmul, pad_axis
from hybridserve.pallas_kernels.common.rows import Windows
from hybridserve.pallas_kernels.common.states import StatePool
from hybridserve.pallas_kernels.common.tpu_states import RowPages

TILES, unsupported = tpu_recurrence.TILES, tpu_recurrence.unsupported


def run(
    pool: StatePool,
    q: Array,
    k: Array,
    v: Array,
    gates: Gates,
    windows: Windows,
    *,
    interpret: bool,
    **tiles: int,
) -> tuple[StatePool, Array]:
    (num_rows, span), (written, g, beta) = v.shape[:2], gates.applied(v)
    window, blocks = span // 2, tpu_recurrence.StateBlocks.of(pool, k.shape[2], beta, **tiles)
    offset = jnp.arange(window)
    live = jnp.concatenate([offset < windows.accepted[:, None], offset < windows.lengths[:, None]], axis=1)

    def masked(x: Array) -> Array:
        """Zeros make a dead token leave the state as it is."""
        return jnp.where(live[..., None, None], x.reshape(*x.shape[:3], -1), 0)

    def by_block(*vectors: Array) -> Float[Array, "blocks vectors block channels"]:
        x = jnp.concatenate(vectors, axis=1)
        x = x.reshape(*x.shape[:2], -1, blocks.size, x.shape[-1]).swapaxes(1, 2)
        return x.reshape(-1, *x.shape[2:])

    def along_lanes(*scalars: Array) -> Float[Array, "blocks block lanes"]:
        x = jnp.concatenate(scalars, axis=1)[..., 0].swapaxes(1, 2)
        return pad_axis(x.reshape(-1, blocks.size, x.shape[-1]), -1, LANES)

    vectors = by_block(blocks.spread(masked(k)), blocks.spread(q[:, window:]), blocks.values(masked(written)))
    betas = [] if beta is None else [blocks.spread(masked(beta))]
    decays = blocks.decays(masked(g))
    scalars = [along_lanes(*betas), by_block(*decays)] if g.ndim == k.ndim else [along_lanes(*betas, *decays)]
    pool, out = tpu_recurrence.stream_states(
        functools.partial(_step, strips=blocks.strips, corrects=beta is not None, dtype=v.dtype),
        name="recurrent_verify",
        num_rows=windows.num_rows,
        row_pages=RowPages.of(pool, windows.read, windows.write),
        pool=pool,
        blocks=blocks,
        inputs=[vectors, *scalars],
        out=jax.ShapeDtypeStruct((window, blocks.size, blocks.height), v.dtype),
        interpret=interpret,
    )
    out = out.reshape(num_rows, -1, *out.shape[1:]).swapaxes(1, 2)
    return pool, gates.with_skip(out.reshape(num_rows, window, *v.shape[2:]), v[:, window:])


def _step(
    state: Float[Array, "block height key_dim"],
    vectors: Float[Array, "5*window block key_dim"],
    gates: Float[Array, "block lanes"],
    channel_decays: Float[Array, "2*window block key_dim"] | None = None,
    *,
    strips: int,
    corrects: bool,
    dtype: Any,
) -> tuple[Array, Array]:
    """`vectors` are 2W keys, W queries and 2W values. `gates` are any betas, then any strips' decays."""
    window, (block, height, key_dim) = len(vectors) // 5, state.shape
    span, vectors = 2 * window, vectors.astype(jnp.float32)
    probes, values = vectors[: span + window], vectors[span + window :, :, :height]

    def gate(index: int) -> Array:
        return jnp.broadcast_to(gates[:, index : index + 1], (block, key_dim))

    if channel_decays is None:
        decays = jnp.stack([gate(corrects * span + index) for index in range(span * strips)])
        decays = jnp.stack(jnp.split(decays, strips), axis=1)
    else:
        decays = channel_decays[:, None]
    kept = jnp.stack(list(itertools.accumulate((decays[token] for token in range(span)), operator.mul)))
    # A decay scales the state's rows or its columns, so it goes after a product with the state or before it.
    probed = slice(0 if corrects else span, None)
    kept_at_probes = jnp.concatenate([kept, kept[window:]])[probed]
    if channel_decays is None:
        readings = tpu_recurrence.recall(state, probes[probed], dtype) * _by_row(kept_at_probes, height)
    else:
        readings = tpu_recurrence.recall(state, probes[probed] * kept_at_probes[:, 0], dtype)

    def recalled(probe: int, writes: Array, keys: Array) -> Array:
        """What the state would give, had it taken in these outer products."""
        overlaps = jnp.sum(keys * probes[probe], axis=-1, keepdims=True)
        return readings[probe - probed.start] + jnp.sum(overlaps * writes, axis=0)

    # The tokens so far, as they have decayed since.
    writes, keys, outs = values[:1], probes[:1], []
    if corrects:
        writes = gate(0)[:, :height] * (writes - readings[0])
    for token in range(1, span):
        if token == window:
            state = tpu_recurrence.decayed(state, kept[window - 1]) + _outer_products(writes, keys, dtype)
        if channel_decays is None:
            writes *= _by_row(decays[token], height)
        else:
            keys *= channel_decays[token]
        write = values[token]
        if corrects:
            write = gate(token)[:, :height] * (write - recalled(token, writes, keys))
        writes, keys = jnp.concatenate([writes, write[None]]), jnp.concatenate([keys, probes[token][None]])
        if token >= window:
            outs.append(recalled(window + token, writes, keys))
    return state, jnp.stack(outs).astype(dtype)


def _by_row(
    decays: Float[Array, "*tokens strips block key_dim"], height: int
) -> Float[Array, "*tokens block height"]:
    """The decay of each of a head's rows, along the lanes as its values are."""
    strips = decays.shape[-3]
    by_row = decays[..., 0, :, :height]
    for strip in range(1, strips):
        is_later = iota(by_row.shape, by_row.ndim - 1) >= strip * height // strips
        by_row = jnp.where(is_later, decays[..., strip, :, :height], by_row)
    return by_row


def _outer_products(
    corrections: Float[Array, "window block height"], keys: Float[Array, "window block key_dim"], dtype: Any
) -> Float[Array, "block height key_dim"]:
    """Summed over tokens. With the other heads' keys zeroed, one transpose serves the whole block."""
    _, block, key_dim = keys.shape
    shape = block, *keys.shape
    own_keys = jnp.where(iota(shape, 0) == iota(shape, 2), keys, 0).reshape(block, -1, key_dim)
    columns = corrections.reshape(-1, corrections.shape[-1]).swapaxes(0, 1)
    return matmul("hvt,htk->hvk", jnp.broadcast_to(columns, (block, *columns.shape)), own_keys, dtype)
