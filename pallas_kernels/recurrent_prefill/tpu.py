"""The gated delta rule for prefill rows on a TPU, a chunk at a time on the MXU.

Within a chunk, token i adds `beta[i] * error[i] * k[i]` to the state, where `error[i]` is its value
less what the state already predicts for its key. Each error depends linearly on those before it, so
one triangular inverse gives them all. Chunks are the segments of `tpu_segments`.
"""

import functools
from typing import Any

import jax
import jax.numpy as jnp
from jax.experimental import pallas as pl
from jax.experimental.pallas import tpu as pltpu
from jaxtyping import Array, Float

from hybridserve.pallas_kernels import mosaic_tpu, tpu_delta, tpu_segments
from hybridserve.pallas_kernels.mosaic_tpu import Ref, iota, matmul, pad_axis
from hybridserve.pallas_kernels.rows import Rows, StateSlots

CHUNK_SIZE = 128
"""A power of two. This one fills the MXU."""

_BLOCK_CHANNELS = 512
"""Value channels per grid step: enough heads that one's products hide the latency of another's."""
_LEAST_LOG_DECAY = -64.0
_LOG_DECAY_GRID = 2.0**-8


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
    chunk_size: int = CHUNK_SIZE,
) -> tuple[Array, Array]:
    (num_tokens, key_heads, key_dim), (_, value_heads, value_dim) = k.shape, v.shape
    chunk = mosaic_tpu.token_tile(num_tokens, chunk_size)
    group = value_heads // key_heads
    key_block = mosaic_tpu.largest_divisor(key_heads, _BLOCK_CHANNELS // (group * value_dim))
    value_block = key_block * group
    plan, steps = tpu_segments.plan_recurrence(rows, slots, chunk)

    def tiled(x: Array, heads: int) -> tuple[Array, pl.BlockSpec]:
        spec = pl.BlockSpec((chunk, heads * x.shape[-1]), lambda part, at, plan: (plan.tile(at, chunk), part))
        return pad_axis(x.reshape(num_tokens, -1), 0, chunk), spec

    values, values_spec = tiled(v, value_block)
    gates_spec = pl.BlockSpec(
        (None, value_block, 3, chunk), lambda part, at, plan: (plan.tile(at, chunk), part, 0, 0)
    )
    state = value_block, value_dim, key_dim
    unrounded = None if pool.dtype == jnp.float32 else pltpu.VMEM(state, jnp.float32)
    pool, out = mosaic_tpu.launch(
        _kernel,
        name="recurrent_prefill",
        plan=plan,
        grid=(key_heads // key_block, steps),
        pool=pool,
        inputs=[
            tiled(q, key_block),
            tiled(k, key_block),
            (values, values_spec),
            (_gates(g, beta, chunk), gates_spec),
        ],
        outputs=[(jax.ShapeDtypeStruct(values.shape, v.dtype), values_spec)],
        scratch=[*tpu_segments.state_scratch(state, pool.dtype), unrounded],
        interpret=interpret,
    )
    return pool, out[:num_tokens].reshape(v.shape)


def _gates(g: Array, beta: Array, chunk: int) -> Float[Array, "tiles heads 3 chunk"]:
    """The log of the decay as a coarse and a fine part, then beta, with tokens along the lanes.

    Decays come from differences of running sums, which would lose digits as the sums grow. Sums of
    the coarse part are exact in float32, and sums of the fine part stay small.
    """
    g = jnp.maximum(g, _LEAST_LOG_DECAY)
    coarse = jnp.round(g / _LOG_DECAY_GRID) * _LOG_DECAY_GRID
    gates = pad_axis(jnp.stack([coarse, g - coarse, beta]), 1, chunk)
    return gates.reshape(3, -1, chunk, g.shape[1]).transpose(1, 3, 0, 2)


def _kernel(
    plan: tpu_segments.Recurrence,
    q: Ref,
    k: Ref,
    v: Ref,
    gates: Ref,
    pool: Ref,
    out: Ref,
    states: Ref,
    semaphores: Ref,
    unrounded: Ref | None,
) -> None:
    chunk, (value_dim, key_dim) = q.shape[0], states.shape[2:]

    def advance(state: Ref, start: Array, stop: Array) -> None:
        def own(x: Array, axis: int, otherwise: Any = 0) -> Array:
            token = iota(x.shape, axis)
            return jnp.where((token >= start) & (token < stop), x, otherwise)

        def by_head(x: Array, width: int) -> Array:
            return jnp.stack(jnp.split(x, x.shape[1] // width, axis=1))

        # With zeros for its key and gates, another segment's token changes nothing.
        state[...], outputs = _advance_chunk(
            state[...],
            by_head(q[...], key_dim),
            by_head(own(k[...], 0), key_dim),
            by_head(own(v[...], 0), value_dim),
            own(gates[...], 2),
        )
        outputs = jnp.concatenate([outputs[head] for head in range(len(outputs))], axis=1)
        out[...] = own(outputs.astype(out.dtype), 0, out[...])

    tpu_segments.visit_segment(plan, pool, states, semaphores, chunk, advance, unrounded)


def _advance_chunk(
    state: Float[Array, "heads value_dim key_dim"],
    q: Float[Array, "key_heads chunk key_dim"],
    k: Float[Array, "key_heads chunk key_dim"],
    v: Float[Array, "heads chunk value_dim"],
    gates: Float[Array, "heads 3 chunk"],
) -> tuple[Array, Array]:
    chunk = v.shape[1]
    product = functools.partial(matmul, dtype=v.dtype)

    def per_value_head(x: Array) -> Array:
        repeated = jnp.broadcast_to(x[:, None], (len(x), len(v) // len(x), *x.shape[1:]))
        return repeated.reshape(len(v), *x.shape[1:])

    since_start, between = _decays(gates[:, 0:1], gates[:, 1:2])
    strength = between * gates[:, 2:3]  # how much of token j's error is left at token i
    probes = jnp.concatenate([q, k], axis=1)
    overlaps = per_value_head(product("hik,hjk->hij", probes, k))
    recalled = product("hik,hvk->hiv", per_value_head(probes), state)
    inverse = _invert_unit_lower(overlaps[:, chunk:] * strength, v.dtype)
    errors = product("hij,hjv->hiv", inverse, v - since_start * recalled[:, chunk:])
    out = since_start * recalled[:, :chunk] + product("hij,hjv->hiv", overlaps[:, :chunk] * strength, errors)
    added = product("hvj,hjk->hvk", errors.swapaxes(1, 2) * strength[:, chunk - 1 :], per_value_head(k))
    kept = jnp.exp(jnp.sum(gates[:, 0:1] + gates[:, 1:2], axis=2, keepdims=True))
    return state * kept + added, out


def _decays(
    coarse: Float[Array, "heads 1 chunk"], fine: Float[Array, "heads 1 chunk"]
) -> tuple[Float[Array, "heads chunk 1"], Float[Array, "heads chunk chunk"]]:
    """The decay to each token i from the chunk's start, and from each token j up to i (0 for later j)."""
    square = 1, coarse.shape[2], coarse.shape[2]
    i, j = iota(square, 1), iota(square, 2)

    def sums(g: Array) -> tuple[Array, Array]:
        up_to_i = jnp.sum(jnp.where(j <= i, g, 0), axis=2, keepdims=True)
        up_to_j = jnp.sum(jnp.where(j == i, up_to_i, 0), axis=1, keepdims=True)
        return up_to_i, up_to_i - up_to_j

    since_start, between = (a + b for a, b in zip(sums(coarse), sums(fine), strict=True))
    return jnp.exp(since_start), jnp.exp(jnp.where(j <= i, between, -jnp.inf))


def _invert_unit_lower(lower: Float[Array, "heads chunk chunk"], dtype: Any) -> Array:
    """The inverse of the identity plus the part of `lower` below its diagonal.

    Each round doubles the size of the diagonal blocks that are inverted. All that it keeps is a
    part of the result, and so stays bounded, where powers of `lower` explode if keys repeat.
    """
    square = 1, *lower.shape[1:]
    i, j = iota(square, 1), iota(square, 2)
    # The highest bit in which i and j differ is the size of the two blocks that their entry joins.
    differing = jnp.where(j < i, i ^ j, 0)
    product = functools.partial(matmul, "hij,hjk->hik", dtype=dtype)
    negated = (-lower).astype(dtype)

    def double(level: Array, inverse: Array) -> Array:
        joined = product(product(inverse, negated), inverse)
        return jnp.where(differing >> level == 1, joined.astype(dtype), inverse)

    pairs = jnp.where(differing == 1, negated, (i == j).astype(jnp.float32).astype(dtype))
    return jax.lax.fori_loop(1, square[1].bit_length() - 1, double, pairs, unroll=True)
