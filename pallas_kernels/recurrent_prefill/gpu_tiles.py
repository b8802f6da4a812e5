"""Tiles as the matrix units take them: operands in shared memory, results in registers."""

import jax.numpy as jnp
from jax import lax
from jax.experimental.pallas import mosaic_gpu as plgpu
from jax.typing import DTypeLike
from jaxtyping import Array

from hybridserve.pallas_kernels.common.mosaic_gpu import load, store
from hybridserve.pallas_kernels.common.op import Ref

WGMMA_ROWS = 64
TILE = plgpu.Layout.WGMMA
PER_ROW, PER_COLUMN = TILE.reduce(1), TILE.reduce(0)
_COLUMN_GROUP = 8


def fine_type(dtype: DTypeLike) -> DTypeLike:
    """For operands of modest range, which float16 gives three more bits than bfloat16 for nothing."""
    return jnp.float32 if dtype == jnp.float32 else jnp.float16


def narrow(tile: Array, dtype: DTypeLike) -> Array:
    """Converts two values an instruction. Given the chance, LLVM merges it with a select and does one."""
    return tile if tile.dtype == dtype else lax.optimization_barrier(tile).astype(dtype)


def stage(ref: Ref, value: Array) -> None:
    """Stores an operand, which a later `commit` makes visible."""
    store(ref, narrow(value, ref.dtype), swizzled=True)


def transposed(ref: Ref) -> Ref:
    return ref.transpose((1, 0))


def by_row(values: Array, shape: tuple[int, ...]) -> Array:
    """A tile whose row `i` is all `values[i]`."""
    return plgpu.layout_cast(lax.broadcast_in_dim(values, shape, (0,)), TILE)


def by_column(values: Array, shape: tuple[int, ...]) -> Array:
    return plgpu.layout_cast(lax.broadcast_in_dim(values, shape, (1,)), TILE)


def indices(shape: tuple[int, ...], axis: int) -> Array:
    """Spread from a vector, since a whole tile's iota keeps equal numbers in different registers."""
    vector = plgpu.broadcasted_iota(jnp.int32, (shape[axis],), 0, layout=(PER_ROW, PER_COLUMN)[axis])
    return (by_row, by_column)[axis](vector, shape)


def in_columns(shape: tuple[int, ...], start: Array | int, end: Array) -> Array:
    """Compares constants with a few differences, where a thread's own columns would take 16 registers."""
    firsts, group = range(0, shape[1], _COLUMN_GROUP), (shape[0], _COLUMN_GROUP)
    fixed = jnp.concatenate([plgpu.layout_cast(jnp.full(group, first), TILE) for first in firsts], axis=1)
    lane = jnp.concatenate([indices(group, 1)] * len(firsts), axis=1)
    return (fixed >= start - lane) & (fixed < end - lane)


def keep_rows(x: Array, start: Array, end: Array) -> Array:
    row = indices(x.shape, 0)
    return jnp.where((row >= start) & (row < end), x, 0)


def keep_columns(x: Array, start: Array, end: Array) -> Array:
    return jnp.where(in_columns(x.shape, start, end), x, 0)


def decay_between(log_decay: Array, log_decay_ref: Ref) -> Array:
    """exp(G[i] - G[j]) for j <= i. G comes twice: in registers, for the rows, and in shared memory."""
    shape = log_decay.shape * 2
    gap = by_row(log_decay, shape) - by_column(load(log_decay_ref, PER_COLUMN), shape)
    return jnp.exp(jnp.minimum(gap, 0))
