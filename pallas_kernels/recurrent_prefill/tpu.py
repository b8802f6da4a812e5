"""The recurrences for prefill rows on a TPU, a chunk at a time on the MXU.

Chunks are the segments of `tpu_scan`, and `tpu_chunks` has each rule's algebra for one.
"""

import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax.experimental import pallas as pl
from jaxtyping import Array, Float

from hybridserve.pallas_kernels.common import mosaic_tpu, tpu_recurrence, tpu_scan
from hybridserve.pallas_kernels.common.mosaic_tpu import iota, largest_divisor, pad_axis
from hybridserve.pallas_kernels.common.op import Ref
from hybridserve.pallas_kernels.common.rows import Rows, StateSlots
from hybridserve.pallas_kernels.common.states import StatePool
from hybridserve.pallas_kernels.recurrent_prefill import tpu_chunks

TILES = {"chunk_size": (128, 256)}
"""Powers of two that fill the MXU."""

_BLOCK_CHANNELS = 512
"""Value channels per grid step: enough heads that one's products hide the latency of another's."""
_MAMBA2_BLOCK_CHANNELS = 1024
"""With no inverse, more heads are needed to outlast a step's fixed cost."""


unsupported = tpu_recurrence.unsupported


def run(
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
    chunk_size: int = TILES["chunk_size"][0],
) -> tuple[StatePool, Array]:
    (num_tokens, key_heads, key_dim), (_, value_heads, value_dim) = k.shape, v.shape
    chunk = mosaic_tpu.token_tile(num_tokens, chunk_size)
    channels = _MAMBA2_BLOCK_CHANNELS if beta is None else _BLOCK_CHANNELS
    key_block, value_block = _heads_per_step(key_heads, value_heads // key_heads, value_dim, channels)
    parts = value_heads // value_block

    def tiled(x: Array, heads: int) -> tuple[Array, pl.BlockSpec]:
        sharing = parts * heads // x.shape[1]
        spec = pl.BlockSpec(
            (chunk, heads * x.shape[-1]),
            lambda part, at, plan: (plan.tile(at, chunk), mosaic_tpu.quotient(part, sharing)),
        )
        return pad_axis(x.reshape(num_tokens, -1), 0, chunk), spec

    def along_lanes(*gates: Array) -> tuple[Float[Array, "tiles heads gates chunk"], pl.BlockSpec]:
        block = None, value_block, len(gates), chunk
        spec = pl.BlockSpec(block, lambda part, at, plan: (plan.tile(at, chunk), part, 0, 0))
        stacked = pad_axis(jnp.stack(gates), 1, chunk).reshape(len(gates), -1, chunk, value_heads)
        return stacked.transpose(1, 3, 0, 2), spec

    advance_chunk: Callable[..., tuple[Array, Array]]
    if beta is None:
        advance_chunk, gates = tpu_chunks.mamba2, [along_lanes(*tpu_chunks.summable(g, v.dtype))]
    elif g.ndim == k.ndim:
        advance_chunk, gates = tpu_chunks.kda, [tiled(g, value_block), along_lanes(beta)]
    else:
        advance_chunk, gates = tpu_chunks.delta, [along_lanes(*tpu_chunks.summable(g, v.dtype), beta)]
    values, values_spec = tiled(v, value_block)
    pool, out = tpu_scan.scan(
        functools.partial(_advance, advance_chunk),
        name="recurrent_prefill",
        pool=pool,
        rows=rows,
        slots=slots,
        part=(value_block, value_dim, key_dim),
        dtype=jnp.float32,
        tile_size=chunk,
        inputs=[tiled(q, key_block), tiled(k, key_block), (values, values_spec), *gates],
        out=(jax.ShapeDtypeStruct(values.shape, v.dtype), values_spec),
        interpret=interpret,
    )
    return pool, out[:num_tokens].reshape(v.shape)


def _heads_per_step(key_heads: int, group: int, value_dim: int, channels: int) -> tuple[int, int]:
    """Key heads and value heads: some whole groups, or a part of one that fills whole registers."""
    if group * value_dim <= channels:
        key_block = largest_divisor(key_heads, channels // (group * value_dim))
        return key_block, key_block * group
    abreast = tpu_chunks.heads_abreast(group, value_dim)
    return 1, abreast * largest_divisor(group // abreast, channels // (abreast * value_dim))


def _advance(
    advance_chunk: Callable[..., tuple[Array, Array]], state: Ref, start: Array, stop: Array, *refs: Ref
) -> None:
    q, *inputs, out = refs

    def in_chunk(x: Array, otherwise: Any = 0) -> Array:
        token = iota(x.shape, 0 if x.ndim == 2 else 2)  # gates have their tokens along the lanes
        return jnp.where((token >= start) & (token < stop), x, otherwise)

    # With zeros for its key and gates, another segment's token changes nothing.
    state[...], outputs = advance_chunk(state[...], q[...], *(in_chunk(x[...]) for x in inputs))
    out[...] = in_chunk(outputs.astype(out.dtype), out[...])
