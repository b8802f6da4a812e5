"""The parallel pass: for each tile and head, the two matrices that mix a chunk's errors.

With D[i, j] = exp(G[i] - G[j]) for j <= i in the same chunk, and 0 elsewhere:

    X       = inverse(I + beta D K K' below the diagonal)
    M_out   = (D Q K') X beta
    M_state = exp(G_last - G) X beta

Every matrix is block diagonal, one block per chunk. Zeros are selected, never multiplied in, so a NaN
stays in its own chunk.
"""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu
from jaxtyping import Array, Float, Int

from hybridserve.pallas_kernels import mosaic_gpu
from hybridserve.pallas_kernels.mosaic_gpu import Ref, load, store
from hybridserve.pallas_kernels.recurrent_prefill.gpu_tiles import (
    PER_COLUMN,
    PER_ROW,
    by_column,
    by_row,
    indices,
    matmul,
    narrow,
    operand,
    publish,
    stage,
    transposed,
)
from hybridserve.pallas_kernels.rows import Chunks

_MAX_BLOCKS = 4096


class Solved(NamedTuple):
    mixers: Float[Array, "tiles value_heads 2 chunk chunk"]
    """M_state, then M_out."""
    log_decay: Float[Array, "value_heads T"]
    """G."""


class _Scratch(NamedTuple):
    q: Ref
    k: Ref
    arrived: Ref
    lower: Ref
    inverse: Ref
    product: Ref
    mixers: Ref
    log_decay: Ref


def solve_tiles(
    q: Array, k: Array, gates: Float[Array, "2 value_heads T"], chunks: Chunks, size: int, interpret: bool
) -> Solved:
    """Fills in the tiles that hold prefill tokens. `gates` is g and beta, padded to whole tiles."""
    (key_heads, key_dim), (value_heads, num_tokens) = k.shape[1:], gates.shape[1:]
    group, tiles = value_heads // key_heads, num_tokens // size
    blocks = mosaic_gpu.grid_size(min(tiles * value_heads, _MAX_BLOCKS), interpret)

    def kernel(span_ref: Ref, bounds_ref: Ref, q_ref: Ref, k_ref: Ref, gates_ref: Ref, *refs: Ref) -> None:
        mixers_ref, log_decay_ref, smem = refs
        first, end = span_ref[0], span_ref[1]
        first_item = lax.div(first, size) * value_heads + lax.axis_index("block")

        @pl.loop(first_item, pl.cdiv(end, size) * value_heads, step=blocks)
        def _(item: Array) -> None:
            tile, head = mosaic_gpu.unravel(item, [value_heads])
            tokens, channels = pl.ds(tile * size, size), pl.ds(lax.div(head, group) * key_dim, key_dim)
            plgpu.copy_gmem_to_smem(q_ref.at[tokens, channels], smem.q, smem.arrived)
            plgpu.copy_gmem_to_smem(k_ref.at[tokens, channels], smem.k, smem.arrived)
            # Live tokens that differ only in their low bits need only that many levels of the inverse.
            spread = jnp.maximum(first, tile * size) ^ (jnp.minimum(end, (tile + 1) * size) - 1)
            levels = 32 - lax.clz(spread)
            log_decay = _solve(gates_ref.at[:, head, tokens], bounds_ref.at[:, tokens], levels, smem)
            plgpu.copy_smem_to_gmem(smem.mixers, mixers_ref.at[tile, head])
            store(log_decay_ref.at[head, tokens], log_decay)

        plgpu.wait_smem_to_gmem(0)

    outputs = plgpu.kernel(
        kernel,
        out_type=(
            jax.ShapeDtypeStruct((tiles, value_heads, 2, size, size), k.dtype),
            jax.ShapeDtypeStruct((value_heads, num_tokens), jnp.float32),
        ),
        scratch_types=[_scratch(size, key_dim, k.dtype)],
        grid=(blocks,),
        grid_names=("block",),
        kernel_name="gated_delta_solve",
        compiler_params=mosaic_gpu.compiler_params(),
        interpret=mosaic_gpu.interpret_params(interpret),
    )(*_locate_chunks(chunks, num_tokens, size), q.reshape(len(q), -1), k.reshape(len(k), -1), gates)
    return Solved(*outputs)


def _scratch(size: int, key_dim: int, dtype: jnp.dtype) -> _Scratch:
    # The inverse's entries are at most about 1, so float16 gives it three more bits for nothing.
    square = operand((size, size), jnp.float32 if dtype == jnp.float32 else jnp.float16)
    return _Scratch(
        q=operand((size, key_dim), dtype),
        k=operand((size, key_dim), dtype),
        arrived=plgpu.Barrier(num_arrivals=2),
        lower=square,
        inverse=square,
        product=square,
        mixers=operand((2, size, size), dtype),
        log_decay=plgpu.SMEM((size,), jnp.float32),
    )


def _locate_chunks(chunks: Chunks, num_tokens: int, size: int) -> tuple[Int[Array, "2"], Int[Array, "2 T"]]:
    """The span of prefill tokens, and where each token's chunk starts and ends within its tile.

    Any other token is a chunk of its own.
    """
    first, end = chunks.starts[0], jnp.max(chunks.starts + chunks.lengths)
    token = jnp.arange(num_tokens, dtype=jnp.int32)
    lengths = jnp.zeros_like(token).at[chunks.starts].add(chunks.lengths)
    starts = lax.cummax(jnp.where((lengths > 0) | (token < first) | (token >= end), token, 0))
    return jnp.stack([first, end]), jnp.stack(
        [starts % size, starts % size + jnp.maximum(lengths[starts], 1)]
    )


def _solve(gates_ref: Ref, bounds_ref: Ref, levels: Array, smem: _Scratch) -> Array:
    """Leaves one head's mixers in `smem.mixers`, ready to be copied out, and returns its G."""
    shape = smem.inverse.shape
    row = indices(shape, 0)
    start, end = (by_row(load(bounds_ref.at[side], PER_ROW), shape) for side in range(2))
    g = by_column(load(gates_ref.at[0], PER_COLUMN), shape)
    beta = by_row(load(gates_ref.at[1], PER_ROW), shape)
    log_decay = jnp.sum(_keep_columns(g, start, row + 1), axis=1)
    decay_to_end = jnp.exp(jnp.sum(_keep_columns(g, row + 1, end), axis=1))
    store(smem.log_decay, log_decay)  # and read back, to turn it from a column into a row
    gap = by_row(log_decay, shape) - by_column(load(smem.log_decay, PER_COLUMN), shape)
    decay = jnp.exp(jnp.minimum(gap, 0))

    plgpu.barrier_wait(smem.arrived)
    attention = _keep_columns(decay * matmul(smem.q, transposed(smem.k)), start, row + 1)
    attention = narrow(attention, smem.product.dtype)
    inverse = _invert(beta * decay * matmul(smem.k, transposed(smem.k)), start, levels, smem)

    stage(smem.inverse, inverse)
    publish(smem.product, attention)
    column_beta = by_column(load(gates_ref.at[1], PER_COLUMN), shape)
    to_output = matmul(smem.product, smem.inverse)
    to_state = by_row(decay_to_end, shape) * inverse.astype(jnp.float32)
    plgpu.wait_smem_to_gmem(0, wait_read_only=True)
    stage(smem.mixers.at[0], _keep_columns(to_state * column_beta, start, row + 1))
    publish(smem.mixers.at[1], _keep_columns(to_output * column_beta, start, row + 1))
    return log_decay


def _invert(matrix: Array, start: Array, levels: Array, smem: _Scratch) -> Array:
    """The inverse of I + L, where each row of L is `matrix`'s from column `start` up to the diagonal.

    Each level joins pairs of inverted diagonal blocks, whose corner is -X22 L21 X11. That is block
    forward substitution: a series in powers of L would blow up when a token repeats.
    """
    dtype, row = smem.inverse.dtype, indices(matrix.shape, 0)

    def corners(x: Array, block: Array | int) -> Array:
        return _keep_columns(x, jnp.maximum(start, row & (-2 * block)), row & -block)

    def join(level: Array, inverse: Array) -> Array:
        publish(smem.inverse, inverse)
        publish(smem.product, corners(matmul(smem.lower, smem.inverse), 1 << level))
        return inverse - narrow(corners(matmul(smem.inverse, smem.product), 1 << level), dtype)

    stage(smem.lower, _keep_columns(matrix, start, row))
    pairs = jnp.where(row == indices(matrix.shape, 1), 1, -corners(matrix, 1))
    return lax.fori_loop(1, levels, join, narrow(pairs, dtype))


def _keep_columns(x: Array, start: Array, end: Array) -> Array:
    column = indices(x.shape, 1)
    return jnp.where((column >= start) & (column < end), x, 0)
