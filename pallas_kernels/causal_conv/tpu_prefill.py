"""The convolution for prefill rows, on tiles of the input just as the projection wrote them.

A segment is convolved a strip of tokens at a time. Between strips its latest inputs are `recent`: one
register high, with token t in row t % 8, which is the row that it has in the tile too. So a segment
may start and stop at any token, and only selects are needed to join it to its history.
"""

import jax
import jax.numpy as jnp
from jax.experimental import pallas as pl
from jax.experimental.pallas import tpu as pltpu
from jaxtyping import Array, Float

from hybridserve.pallas_kernels import mosaic_tpu, tpu_segments
from hybridserve.pallas_kernels.mosaic_tpu import SUBLANES, Ref, iota, quotient, remainder
from hybridserve.pallas_kernels.rows import Rows, StateSlots

_TILE_ELEMENTS = 1 << 21
_STRIP_ELEMENTS = 1 << 16
_MAX_TILE_TOKENS = 256


def run(
    pool: Array, x: Array, weight: Array, rows: Rows, slots: StateSlots, *, interpret: bool
) -> tuple[Array, Array]:
    num_tokens, channels = x.shape
    tile = mosaic_tpu.token_tile(num_tokens, min(_MAX_TILE_TOKENS, _TILE_ELEMENTS // channels))
    plan, steps = tpu_segments.plan_recurrence(rows, slots, tile)
    x = mosaic_tpu.pad_axis(x, 0, tile)
    by_tile = pl.BlockSpec((tile, channels), lambda _, segment, plan: (plan.tile(segment, tile), 0))
    pool, out = mosaic_tpu.launch(
        _kernel,
        name="causal_conv_prefill",
        plan=plan,
        grid=(1, steps),
        pool=pool,
        inputs=[(x, by_tile), (weight, pl.BlockSpec())],
        outputs=[(jax.ShapeDtypeStruct(x.shape, x.dtype), by_tile)],
        scratch=tpu_segments.state_scratch(pool.shape[1:], pool.dtype),
        interpret=interpret,
    )
    return pool, out[:num_tokens]


def _kernel(
    plan: tpu_segments.Recurrence, x: Ref, weight: Ref, pool: Ref, out: Ref, states: Ref, semaphores: Ref
) -> None:
    tile, channels = x.shape
    strip = mosaic_tpu.token_tile(tile, _STRIP_ELEMENTS // channels)

    def advance(state: Ref, start: Array, stop: Array) -> None:
        taps = weight[...]

        def convolve_strip(index: Array, recent: Array) -> Array:
            first = pl.multiple_of(index * strip, strip)
            token = first + iota((strip, channels), 0)
            inputs = x[pl.ds(first, strip)].astype(jnp.float32)
            inputs = jnp.where(token < start, jnp.concatenate([recent] * (strip // SUBLANES)), inputs)
            outputs = _convolve(recent, inputs, taps).astype(out.dtype)
            # Tokens from `stop` on are padding, or a later segment will write them again.
            out[pl.ds(first, strip)] = jnp.where(token < start, out[pl.ds(first, strip)], outputs)
            for row in range(0, strip, SUBLANES):
                recent = jnp.where(token[row : row + SUBLANES] < stop, inputs[row : row + SUBLANES], recent)
            return recent

        strips = quotient(start, strip), quotient(stop + strip - 1, strip)
        recent = jax.lax.fori_loop(*strips, convolve_strip, _unfold(state[...], start))
        state[...] = _fold(recent, stop, state.shape).astype(state.dtype)

    tpu_segments.visit_segment(plan, pool, states, semaphores, tile, advance)


def _convolve(before: Float[Array, "8 channels"], inputs: Array, taps: Array) -> Array:
    width = len(taps)
    joined = jnp.concatenate([before, inputs])
    total = inputs * taps[width - 1 :]
    for delay in range(1, width):
        total += pltpu.roll(joined, delay, 0)[SUBLANES:] * taps[width - 1 - delay : width - delay]
    return jax.nn.silu(total)


def _unfold(state: Array, start: Array) -> Float[Array, "8 channels"]:
    """`recent`, from the state that precedes token `start`."""
    history = len(state)
    inputs = mosaic_tpu.pad_axis(state.astype(jnp.float32), 0, SUBLANES).reshape(SUBLANES, -1)
    return pltpu.roll(inputs, remainder(start + SUBLANES - history, SUBLANES), 0)


def _fold(recent: Float[Array, "8 channels"], stop: Array, shape: tuple[int, ...]) -> Array:
    """The state that precedes token `stop`."""
    history = shape[0]
    oldest_first = pltpu.roll(recent, remainder(history + SUBLANES - remainder(stop, SUBLANES), SUBLANES), 0)
    return oldest_first.reshape(SUBLANES, *shape[1:])[:history]
