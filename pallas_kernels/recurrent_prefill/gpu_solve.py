"""The parallel pass: for each tile and head, the two matrices that mix a chunk's errors.

With D[i, j] = exp(G[i] - G[j]) for j <= i in the same chunk, and 0 elsewhere:

    X       = inverse(I + beta D K K' below the diagonal)
    M_out   = (D Q K') X beta
    M_state = exp(G_last - G) X beta

For KDA, D goes inside the products, and the decay to the chunk's end goes with the keys: see `gpu_channels`.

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
from hybridserve.pallas_kernels.recurrent_prefill.gpu_channels import (
    Channels,
    overlap_and_decay,
    store_chunk_decays,
    summable,
)
from hybridserve.pallas_kernels.recurrent_prefill.gpu_chunk import Operands
from hybridserve.pallas_kernels.recurrent_prefill.gpu_tiles import (
    PER_COLUMN,
    PER_ROW,
    by_column,
    by_row,
    decay_between,
    fine_type,
    indices,
    keep_columns,
    matmul,
    narrow,
    operand,
    publish,
    stage,
    transposed,
)

_MAX_BLOCKS = 4096


class Places(NamedTuple):
    """Where the chunks lie among tiles of `size` tokens."""

    size: int
    span: Int[Array, "2"]
    """Of the prefill tokens."""
    bounds: Int[Array, "2 T"]
    """Where each token's chunk starts and ends within its tile. Any other token is a chunk of its own."""


class _Overlaps(NamedTuple):
    queries: Array
    """D Q K'."""
    keys: Array
    """D K K'."""
    to_end: Array | None
    """exp(G_last - G), unless it goes with the keys."""


class _Inputs(NamedTuple):
    q: Ref
    k: Ref
    g: Ref
    beta: Ref


class _Scratch(NamedTuple):
    q: Ref
    k: Ref
    arrived: Ref
    lower: Ref
    inverse: Ref
    product: Ref
    mixers: Ref
    g: Ref
    """G for a head, or the tile of g for its channels."""
    k_to_end: Ref


def solve_tiles(
    given: Operands,
    g: Array,
    beta: Float[Array, "value_heads T"],
    places: Places,
    key_dim: int,
    interpret: bool,
) -> Operands:
    """Adds what the scan needs to q, k and v, for the tiles that hold prefill tokens.

    `g` is shaped as `beta`, or by channel as [T, value_heads, key_dim]. Both are padded to whole tiles.
    """
    (value_heads, num_tokens), size, dtype = beta.shape, places.size, given.k.dtype
    group, tiles, by_channel = value_heads * key_dim // given.k.shape[1], num_tokens // size, g.ndim == 3
    blocks = mosaic_gpu.grid_size(min(tiles * value_heads, _MAX_BLOCKS), interpret)

    def kernel(span_ref: Ref, bounds_ref: Ref, inputs: _Inputs, out: dict[str, Ref], smem: _Scratch) -> None:
        first, end = span_ref[0], span_ref[1]
        first_item = lax.div(first, size) * value_heads + lax.axis_index("block")

        @pl.loop(first_item, pl.cdiv(end, size) * value_heads, step=blocks)
        def _(item: Array) -> None:
            tile, head = mosaic_gpu.unravel(item, [value_heads])
            tokens, channels = pl.ds(tile * size, size), pl.ds(lax.div(head, group) * key_dim, key_dim)
            for name in ("q", "k", "g") if by_channel else ("q", "k"):
                source = getattr(inputs, name).at[tokens, channels]
                plgpu.copy_gmem_to_smem(source, getattr(smem, name), smem.arrived)
            live = jnp.maximum(first - tile * size, 0), jnp.minimum(end - tile * size, size)
            # Live tokens that differ only in their low bits need only that many levels of the inverse.
            levels = 32 - lax.clz(live[0] ^ (live[1] - 1))
            start, stop = (
                by_row(load(bounds_ref.at[side, tokens], PER_ROW), (size, size)) for side in (0, 1)
            )
            beta_ref = inputs.beta.at[head, tokens]
            strength = by_row(load(beta_ref, PER_ROW), (size, size))
            if by_channel:
                plgpu.barrier_wait(smem.arrived)
                store_chunk_decays(
                    out["chunk_decay"].at[tokens, channels], smem.g, bounds_ref.at[1, tokens], *live
                )
                own = Channels(smem.q, smem.k, smem.g, smem.k_to_end, runs=smem.product)
                overlaps = _Overlaps(*overlap_and_decay(own, start, stop, levels), None)
                for name in ("q", "k", "k_to_end"):
                    plgpu.copy_smem_to_gmem(getattr(smem, name), out[name].at[tokens, channels])
            else:
                overlaps = _overlap(
                    inputs.g.at[head, tokens], out["log_decay"].at[head, tokens], start, stop, smem
                )
            _mix(overlaps, strength, beta_ref, start, levels, smem)
            plgpu.copy_smem_to_gmem(smem.mixers, out["mixers"].at[tile, head])

        plgpu.wait_smem_to_gmem(0)

    results = {"mixers": jax.ShapeDtypeStruct((tiles, value_heads, 2, size, size), dtype)}
    if by_channel:
        g = summable(g, dtype).reshape(num_tokens, -1)
        results |= dict.fromkeys(("q", "k", "k_to_end"), jax.ShapeDtypeStruct(g.shape, dtype))
        results["chunk_decay"] = jax.ShapeDtypeStruct(g.shape, jnp.float32)
    else:
        results["log_decay"] = jax.ShapeDtypeStruct(g.shape, jnp.float32)
    (solved,) = plgpu.kernel(
        kernel,
        out_type=(results,),
        scratch_types=[_scratch(size, key_dim, dtype, by_channel)],
        grid=(blocks,),
        grid_names=("block",),
        kernel_name="recurrent_solve",
        compiler_params=mosaic_gpu.compiler_params(),
        interpret=mosaic_gpu.interpret_params(interpret),
    )(places.span, places.bounds, _Inputs(given.q, given.k, g, beta))
    return given._replace(**solved)


def _scratch(size: int, key_dim: int, dtype: jnp.dtype, by_channel: bool) -> _Scratch:
    square = operand((size, size), fine_type(dtype))  # the inverse's entries are at most about 1
    keys = operand((size, key_dim), dtype)
    return _Scratch(
        q=keys,
        k=keys,
        arrived=plgpu.Barrier(num_arrivals=3 if by_channel else 2),
        lower=square,
        inverse=square,
        product=square,
        mixers=operand((2, size, size), dtype),
        g=operand((size, key_dim), fine_type(dtype)) if by_channel else plgpu.SMEM((size,), jnp.float32),
        k_to_end=keys if by_channel else None,
    )


def _overlap(g_ref: Ref, log_decay_ref: Ref, start: Array, end: Array, smem: _Scratch) -> _Overlaps:
    """For a head with one decay. It also writes G."""
    row = indices(start.shape, 0)
    g = by_column(load(g_ref, PER_COLUMN), start.shape)
    log_decay = jnp.sum(keep_columns(g, start, row + 1), axis=1)
    to_end = jnp.exp(jnp.sum(keep_columns(g, row + 1, end), axis=1))
    store(log_decay_ref, log_decay)
    store(smem.g, log_decay)  # and read back, to turn it from a column into a row
    decay = decay_between(log_decay, smem.g)
    plgpu.barrier_wait(smem.arrived)
    queries, keys = (decay * matmul(probes, transposed(smem.k)) for probes in (smem.q, smem.k))
    return _Overlaps(queries, keys, to_end)


def _mix(
    overlaps: _Overlaps, beta: Array, beta_ref: Ref, start: Array, levels: Array, smem: _Scratch
) -> None:
    """Leaves one head's mixers in `smem.mixers`, ready to be copied out. `beta` is spread along rows."""
    shape = smem.inverse.shape
    row = indices(shape, 0)
    attention = narrow(keep_columns(overlaps.queries, start, row + 1), smem.product.dtype)
    inverse = _invert(beta * overlaps.keys, start, levels, smem)

    stage(smem.inverse, inverse)
    publish(smem.product, attention)
    column_beta = by_column(load(beta_ref, PER_COLUMN), shape)
    to_output = matmul(smem.product, smem.inverse)
    to_state = inverse.astype(jnp.float32)
    if overlaps.to_end is not None:
        to_state *= by_row(overlaps.to_end, shape)
    plgpu.wait_smem_to_gmem(0, wait_read_only=True)  # which also frees KDA's q and k for the next tile
    stage(smem.mixers.at[0], keep_columns(to_state * column_beta, start, row + 1))
    publish(smem.mixers.at[1], keep_columns(to_output * column_beta, start, row + 1))


def _invert(matrix: Array, start: Array, levels: Array, smem: _Scratch) -> Array:
    """The inverse of I + L, where each row of L is `matrix`'s from column `start` up to the diagonal.

    Each level joins pairs of inverted diagonal blocks, whose corner is -X22 L21 X11. That is block
    forward substitution: a series in powers of L would blow up when a token repeats.
    """
    dtype, row = smem.inverse.dtype, indices(matrix.shape, 0)

    def corners(x: Array, block: Array | int) -> Array:
        return keep_columns(x, jnp.maximum(start, row & (-2 * block)), row & -block)

    def join(level: Array, inverse: Array) -> Array:
        publish(smem.inverse, inverse)
        publish(smem.product, corners(matmul(smem.lower, smem.inverse), 1 << level))
        return inverse - narrow(corners(matmul(smem.inverse, smem.product), 1 << level), dtype)

    stage(smem.lower, keep_columns(matrix, start, row))
    pairs = jnp.where(row == indices(matrix.shape, 1), 1, -corners(matrix, 1))
    return lax.fori_loop(1, levels, join, narrow(pairs, dtype))
