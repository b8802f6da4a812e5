"""The recurrences for prefill rows on a TPU, a chunk at a time on the MXU.

Chunks are the segments of `tpu_segments`, and `tpu_chunks` has each rule's algebra for one.
"""

import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax.experimental import pallas as pl
from jax.experimental.pallas import tpu as pltpu
from jaxtyping import Array, Float

from hybridserve.pallas_kernels.common import mosaic_tpu, tpu_recurrence, tpu_segments
from hybridserve.pallas_kernels.common.mosaic_tpu import iota, largest_divisor, pad_axis
from hybridserve.pallas_kernels.common.op import Ref
from hybridserve.pallas_kernels.common.rows import Rows, StateSlots
from hybridserve.pallas_kernels.recurrent_prefill import tpu_chunks

TILES = {"chunk_size": (128, 256)}
"""Powers of two that fill the MXU."""

_BLOCK_CHANNELS = 512
"""Value channels per grid step: enough heads that one's products hide the latency of another's."""
_MAMBA2_BLOCK_CHANNELS = 1024
"""With no inverse, more heads are needed to outlast a step's fixed cost."""


unsupported = tpu_recurrence.unsupported


def run(
    pool: Array,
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
) -> tuple[Array, Array]:
    (num_tokens, key_heads, key_dim), (_, value_heads, value_dim) = k.shape, v.shape
    chunk = mosaic_tpu.token_tile(num_tokens, chunk_size)
    channels = _MAMBA2_BLOCK_CHANNELS if beta is None else _BLOCK_CHANNELS
    key_block, value_block = _heads_per_step(key_heads, value_heads // key_heads, value_dim, channels)
    parts = value_heads // value_block
    plan, steps = tpu_segments.plan_recurrence(rows, slots, chunk)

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
    state = value_block, value_dim, key_dim
    unrounded = None if pool.dtype == jnp.float32 else pltpu.VMEM(state, jnp.float32)
    pool, out = mosaic_tpu.launch(
        functools.partial(_kernel, advance_chunk),
        name="recurrent_prefill",
        plan=plan,
        grid=(parts, steps),
        pool=pool,
        inputs=[tiled(q, key_block), tiled(k, key_block), (values, values_spec), *gates],
        outputs=[(jax.ShapeDtypeStruct(values.shape, v.dtype), values_spec)],
        scratch=[*tpu_segments.state_scratch(state, pool.dtype), unrounded],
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


def _kernel(
    advance_chunk: Callable[..., tuple[Array, Array]], plan: tpu_segments.Recurrence, q: Ref, *refs: Ref
) -> None:
    *inputs, pool, out, states, semaphores, unrounded = refs

    def advance(state: Ref, start: Array, stop: Array) -> None:
        def in_chunk(x: Array, otherwise: Any = 0) -> Array:
            token = iota(x.shape, 0 if x.ndim == 2 else 2)  # gates have their tokens along the lanes
            return jnp.where((token >= start) & (token < stop), x, otherwise)

        # With zeros for its key and gates, another segment's token changes nothing.
        state[...], outputs = advance_chunk(state[...], q[...], *(in_chunk(x[...]) for x in inputs))
        out[...] = in_chunk(outputs.astype(out.dtype), out[...])

    tpu_segments.visit_segment(plan, pool, states, semaphores, q.shape[0], advance, unrounded)
