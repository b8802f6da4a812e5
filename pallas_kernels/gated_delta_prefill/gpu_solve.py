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
from jaxtyping import Array, Float

from hybridserve.pallas_kernels import mosaic_gpu
from hybridserve.pallas_kernels.gated_delta_prefill.gpu_tiles import (
    PER_COLUMN,
    PER_ROW,
    by_column,
    by_row,
    indices,
    matmul,
    operand,
    publish,
    transposed,
)
from hybridserve.pallas_kernels.mosaic_gpu import Ref, load, store
from hybridserve.pallas_kernels.rows import Chunks

_MAX_BLOCKS = 2048
_UNLINKED = -1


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
    blocks = mosaic_gpu.grid_size(min(tiles * key_heads, _MAX_BLOCKS), interpret)

    def kernel(span_ref: Ref, chunk_ref: Ref, q_ref: Ref, k_ref: Ref, gates_ref: Ref, *refs: Ref) -> None:
        mixers_ref, log_decay_ref, smem = refs
        first, end = span_ref[0], span_ref[1]
        first_item = lax.div(first, size) * key_heads + lax.axis_index("block")

        @pl.loop(first_item, pl.cdiv(end, size) * key_heads, step=blocks)
        def _(item: Array) -> None:
            tile, key_head = mosaic_gpu.unravel(item, [key_heads])
            tokens, channels = pl.ds(tile * size, size), pl.ds(key_head * key_dim, key_dim)
            plgpu.copy_gmem_to_smem(q_ref.at[tokens, channels], smem.q, smem.arrived)
            plgpu.copy_gmem_to_smem(k_ref.at[tokens, channels], smem.k, smem.arrived)
            same_chunk = _same_chunk(chunk_ref.at[tokens])
            # Live tokens that differ only in their low bits need only that many levels of the inverse.
            spread = jnp.maximum(first, tile * size) ^ (jnp.minimum(end, (tile + 1) * size) - 1)
            levels = 32 - lax.clz(spread)
            plgpu.barrier_wait(smem.arrived)
            kk, qk = (matmul(ref, transposed(smem.k)) for ref in (smem.k, smem.q))

            @pl.loop(key_head * group, (key_head + 1) * group)
            def _(head: Array) -> None:
                log_decay = _solve_head(kk, qk, gates_ref.at[:, head, tokens], same_chunk, levels, smem)
                plgpu.copy_smem_to_gmem(smem.mixers, mixers_ref.at[tile, head])
                store(log_decay_ref.at[head, tokens], log_decay)

        plgpu.wait_smem_to_gmem(0)

    # The inverse's entries are at most about 1, so float16 gives it three more bits for nothing.
    square = operand((size, size), jnp.float32 if k.dtype == jnp.float32 else jnp.float16)
    scratch = _Scratch(
        q=operand((size, key_dim), q.dtype),
        k=operand((size, key_dim), k.dtype),
        arrived=plgpu.Barrier(num_arrivals=2),
        lower=square,
        inverse=square,
        product=square,
        mixers=operand((2, size, size), k.dtype),
        log_decay=plgpu.SMEM((size,), jnp.float32),
    )
    outputs = plgpu.kernel(
        kernel,
        out_type=(
            jax.ShapeDtypeStruct((tiles, value_heads, 2, size, size), k.dtype),
            jax.ShapeDtypeStruct((value_heads, num_tokens), jnp.float32),
        ),
        scratch_types=[scratch],
        grid=(blocks,),
        grid_names=("block",),
        kernel_name="gated_delta_solve",
        compiler_params=mosaic_gpu.compiler_params(),
        interpret=mosaic_gpu.interpret_params(interpret),
    )(*_locate_chunks(chunks, num_tokens), q.reshape(len(q), -1), k.reshape(len(k), -1), gates)
    return Solved(*outputs)


def _locate_chunks(chunks: Chunks, num_tokens: int) -> tuple[Array, Array]:
    """The span of prefill tokens, and a label for each token that only its own chunk shares."""
    first, end = chunks.starts[0], jnp.max(chunks.starts + chunks.lengths)
    token = jnp.arange(num_tokens, dtype=jnp.int32)
    opens = jnp.zeros_like(token).at[chunks.starts].max(chunks.starts)
    return jnp.stack([first, end]), jnp.where((token >= first) & (token < end), lax.cummax(opens), token)


def _same_chunk(labels_ref: Ref) -> Array:
    shape = labels_ref.shape * 2
    return by_row(load(labels_ref, PER_ROW), shape) == by_column(load(labels_ref, PER_COLUMN), shape)


def _solve_head(
    kk: Array, qk: Array, gates_ref: Ref, same_chunk: Array, levels: Array, smem: _Scratch
) -> Array:
    """Leaves one head's mixers in `smem.mixers`, ready to be copied out, and returns its G."""
    shape = kk.shape
    row, column = indices(shape, 0), indices(shape, 1)
    causal = same_chunk & (column <= row)
    g = by_column(load(gates_ref.at[0], PER_COLUMN), shape)
    log_decay = jnp.sum(jnp.where(causal, g, 0), axis=1)
    log_decay_to_end = jnp.sum(jnp.where(same_chunk & (column > row), g, 0), axis=1)
    store(smem.log_decay, log_decay)
    gap = by_row(log_decay, shape) - by_column(load(smem.log_decay, PER_COLUMN), shape)
    decay = jnp.exp(jnp.minimum(gap, 0))
    attention = jnp.where(causal, decay * qk, 0).astype(smem.product.dtype)
    lower = by_row(load(gates_ref.at[1], PER_ROW), shape) * decay * kk
    inverse = _invert(lower, jnp.where(causal, row ^ column, _UNLINKED), levels, smem)

    smem.inverse[...] = inverse
    publish(smem.product, attention)
    to_output = matmul(smem.product, smem.inverse)
    to_state = by_row(jnp.exp(log_decay_to_end), shape) * inverse.astype(jnp.float32)
    beta = by_column(load(gates_ref.at[1], PER_COLUMN), shape)
    plgpu.wait_smem_to_gmem(0, wait_read_only=True)
    for index, mixer in enumerate((to_state, to_output)):
        smem.mixers[index] = jnp.where(causal, mixer * beta, 0).astype(smem.mixers.dtype)
    plgpu.commit_smem()
    return log_decay


def _invert(lower: Array, link: Array, levels: Array, smem: _Scratch) -> Array:
    """The inverse of I + L, where L is `lower` wherever `link`, the XOR of row and column, is positive.

    Each level joins pairs of inverted diagonal blocks, whose corner is -X22 L21 X11. That is block
    forward substitution: a series in powers of L would blow up when a token repeats.
    """
    dtype = smem.inverse.dtype
    smem.lower[...] = jnp.where(link > 0, lower, 0).astype(dtype)
    pairs = jnp.where(link == 1, -lower, jnp.where(link == 0, 1.0, 0.0))

    def join(level: Array, inverse: Array) -> Array:
        corner = (link >> level) == 1
        publish(smem.inverse, inverse)
        publish(smem.product, jnp.where(corner, -matmul(smem.lower, smem.inverse), 0))
        return jnp.where(corner, matmul(smem.inverse, smem.product).astype(dtype), inverse)

    return lax.fori_loop(1, levels, join, pairs.astype(dtype))
