"""The order of a state's bytes in a TPU's pages, in which converting between the two moves no data.

A TPU's register is 8 rows by 128 lanes of 32-bit words, and narrower numbers share a word with those of the
next rows. So a state and its pages are each cut into strips of words, one register wide, and the pages'
strips, end to end, hold the state's. A page's are as tall as the page. A state's are at most one register.

Kernels and XLA both run these functions. Everything between two bitcasts is an integer, so no bit changes.
"""

import math
from collections.abc import Callable, Iterator
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Shaped, UInt32

from hybridserve.pallas_kernels.common.xla_support import as_type

type Shape = tuple[int, ...]
type Bitcast = Callable[[Array, Any], Array]

_SUBLANES, _LANES = 8, 128


def xla_bitcast(x: Array, dtype: Any) -> Array:
    """`pltpu.bitcast` outside a kernel, between words and narrower integers. Low bits hold the first row."""
    narrow = min(x.dtype, np.dtype(dtype), key=lambda dtype: dtype.itemsize)
    shifts = np.arange(0, 32, 8 * narrow.itemsize, dtype=np.uint32)[:, None]
    *outer, _, width = x.shape
    if x.dtype == narrow:
        return (x.reshape(*outer, -1, len(shifts), width).astype(dtype) << shifts).sum(-2, dtype)
    return (x[..., None, :] >> shifts).astype(dtype).reshape(*outer, -1, width)


def to_state(
    pieces: Shaped[Array, "*n count heads rows width"],
    shape: Shape,
    dtype: Any,
    bitcast: Bitcast = xla_bitcast,
) -> Array:
    """The states [*n, *shape] that these pieces of pages begin with."""
    batch, lanes = pieces.shape[:-4], _lanes(pieces.shape)
    words = _strips(pieces, _word_rows(pieces.shape, pieces.dtype), lanes, bitcast).reshape(*batch, -1, lanes)
    if height := _strip_height(shape, dtype, lanes):
        used = math.prod(shape) // _packing(dtype) // lanes
        return _joined(words[..., :used, :], height, batch + shape, dtype, bitcast)
    numbers = as_type(words.reshape(*batch, -1), np.dtype(dtype).name)
    return numbers[..., : math.prod(shape)].reshape(*batch, *shape)


def to_pieces(
    states: Array, pieces: Shape, dtype: Any, bitcast: Bitcast = xla_bitcast
) -> Shaped[Array, "*n count heads rows width"]:
    """The inverse of `to_state`. Zeros fill the pieces up."""
    batch, lanes = pieces[:-4], _lanes(pieces)
    room = math.prod(pieces[-4:]) // _packing(dtype)
    if height := _strip_height(states.shape[len(batch) :], states.dtype, lanes):
        words = _padded(_strips(states, height, lanes, bitcast).reshape(*batch, -1, lanes), -2, room // lanes)
    else:
        numbers = _padded(_bits(states).reshape(*batch, -1), -1, room * _packing(states.dtype))
        words = as_type(numbers, "uint32").reshape(-1, lanes)
    return _joined(words, _word_rows(pieces, dtype), pieces, dtype, bitcast)


def piece_shapes(page: Shape, dtype: Any) -> Iterator[Shape]:
    """The corners of a page that hold a run of its strips' whole registers, smallest first."""
    heads, rows, width = page
    lanes, step = _lanes(page), math.gcd(rows, _SUBLANES * _packing(dtype))
    yield from ((1, some, lanes) for some in range(step, rows, step))
    yield from ((1, rows, some) for some in range(lanes, width, lanes))
    yield from ((some, rows, width) for some in range(1, heads + 1))


def _strips(
    x: Array, height: int, lanes: int, bitcast: Bitcast
) -> UInt32[Array, "bands strips height lanes"]:
    words = bitcast(_bits(x), jnp.uint32) if _packing(x.dtype) > 1 else _bits(x)
    bands = words.reshape(-1, height, x.shape[-1])
    return jnp.stack(jnp.split(bands, x.shape[-1] // lanes, axis=-1), axis=1)


def _joined(
    words: UInt32[Array, "... lanes"], height: int, shape: Shape, dtype: Any, bitcast: Bitcast
) -> Array:
    """The inverse of `_strips`."""
    lanes = words.shape[-1]
    strips = words.reshape(-1, shape[-1] // lanes, height, lanes)
    bands = jnp.concatenate([strips[:, strip] for strip in range(strips.shape[1])], axis=-1)
    words = bands.reshape(*shape[:-2], -1, shape[-1])
    bits = bitcast(words, _unsigned(dtype)) if _packing(dtype) > 1 else words
    return jax.lax.bitcast_convert_type(bits, dtype)


def _strip_height(shape: Shape, dtype: Any, lanes: int) -> int | None:
    """None for a state that does not cut into strips. It keeps its order, and no chip's kernel takes it."""
    if len(shape) < 2 or shape[-1] % lanes or shape[-2] % _packing(dtype):
        return None
    return math.gcd(_word_rows(shape, dtype), _SUBLANES)


def _lanes(page: Shape) -> int:
    """Tiny models' pages are narrower than a register."""
    return math.gcd(page[-1], _LANES)


def _word_rows(shape: Shape, dtype: Any) -> int:
    return shape[-2] // _packing(dtype)


def _packing(dtype: Any) -> int:
    return 4 // np.dtype(dtype).itemsize


def _unsigned(dtype: Any) -> np.dtype:
    return np.dtype(f"u{np.dtype(dtype).itemsize}")


def _bits(x: Array) -> Array:
    return jax.lax.bitcast_convert_type(x, _unsigned(x.dtype))


def _padded(x: Array, axis: int, size: int) -> Array:
    missing = list(x.shape)
    missing[axis] = size - x.shape[axis]
    return jnp.concatenate([x, jnp.zeros(missing, x.dtype)], axis) if missing[axis] else x
