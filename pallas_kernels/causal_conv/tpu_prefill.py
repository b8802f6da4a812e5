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

from hybridserve.pallas_kernels.common import mosaic_tpu, tpu_scan
from hybridserve.pallas_kernels.common.mosaic_tpu import SUBLANES, iota, quotient, remainder
from hybridserve.pallas_kernels.common.op import Ref
from hybridserve.pallas_kernels.common.rows import Rows, StateSlots
from hybridserve.pallas_kernels.common.states import StatePool

_TILE_ELEMENTS = 1 << 21
_STRIP_ELEMENTS = 1 << 18
_MAX_TILE_TOKENS = 256
_MAX_STRIP_TOKENS = 64


def run(
    pool: StatePool, x: Array, weight: Array, rows: Rows, slots: StateSlots, *, interpret: bool
) -> tuple[StatePool, Array]:
    num_tokens, channels = x.shape
    tile = mosaic_tpu.token_tile(num_tokens, min(_MAX_TILE_TOKENS, _TILE_ELEMENTS // channels))
    x = mosaic_tpu.pad_axis(x, 0, tile)
    taps = jnp.broadcast_to(weight[:, None], (len(weight), SUBLANES, channels))
    by_tile = pl.BlockSpec((tile, channels), lambda _, segment, plan: (plan.tile(segment, tile), 0))
    pool, out = tpu_scan.scan(
        _advance,
        name="causal_conv_prefill",
        pool=pool,
        rows=rows,
        slots=slots,
        part=pool.shape,
        dtype=x.dtype,
        tile_size=tile,
        inputs=[(x, by_tile), (taps, pl.BlockSpec())],
        out=(jax.ShapeDtypeStruct(x.shape, x.dtype), by_tile),
        interpret=interpret,
    )
    return pool, out[:num_tokens]


def _advance(state: Ref, start: Array, stop: Array, x: Ref, taps: Ref, out: Ref) -> None:
    (tile, channels), width = x.shape, state.shape[0] + 1
    strip = mosaic_tpu.token_tile(tile, min(_MAX_STRIP_TOKENS, _STRIP_ELEMENTS // channels))

    def convolve_strip(index: Array, recent: Array) -> Array:
        first = pl.multiple_of(index * strip, strip)
        inputs = x[pl.ds(first, strip)].astype(jnp.float32).reshape(-1, SUBLANES, channels)
        token = first + iota(inputs.shape, 0) * SUBLANES + iota(inputs.shape, 1)
        inputs = jnp.where(token < start, recent, inputs)
        outputs = _convolve(recent, inputs, taps[...], width).reshape(strip, channels).astype(out.dtype)
        # Tokens from `stop` on are padding, or a later segment will write them again.
        is_earlier = first + iota(outputs.shape, 0) < start
        out[pl.ds(first, strip)] = jnp.where(is_earlier, out[pl.ds(first, strip)], outputs)
        return _latest(recent, inputs, token < stop)

    strips = quotient(start, strip), quotient(stop + strip - 1, strip)
    recent = jax.lax.fori_loop(*strips, convolve_strip, _unfold(state[...], start))
    state[...] = _fold(recent, stop, state.shape).astype(state.dtype)


def _convolve(
    before: Float[Array, "8 channels"],
    inputs: Float[Array, "registers 8 channels"],
    taps: Float[Array, "taps_and_bias 8 channels"],
    width: int,
) -> Array:
    previous = jnp.concatenate([before[None], inputs[:-1]])
    row = iota(inputs.shape, 1)
    total = inputs * taps[width - 1]
    if len(taps) > width:
        total += taps[width]
    for delay in range(1, width):
        delayed = pltpu.roll(jnp.where(row < SUBLANES - delay, inputs, previous), delay, 1)
        total += delayed * taps[width - 1 - delay]
    return jax.nn.silu(total)


def _latest(recent: Array, inputs: Float[Array, "registers 8 channels"], is_own: Array) -> Array:
    for register in range(len(inputs)):
        recent = jnp.where(is_own[register], inputs[register], recent)
    return recent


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
