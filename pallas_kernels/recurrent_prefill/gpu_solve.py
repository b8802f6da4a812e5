"""The parallel pass: for each tile and head, the two matrices that mix a chunk's errors.

With D[i, j] = exp(G[i] - G[j]) for j <= i in the same chunk, and 0 elsewhere:

    X       = inverse(I + beta D K K' below the diagonal)
    M_out   = (D Q K') X beta
    M_state = exp(G_last - G) X beta

For KDA, D goes inside the products, and the decay to the chunk's end goes with the keys: see `gpu_channels`.

Every matrix is block diagonal, one block per chunk. Zeros are selected, never multiplied in, so a NaN
stays in its own chunk.
"""

import itertools
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu
from jaxtyping import Array, Float, Int

from hybridserve.pallas_kernels.common import mosaic_gpu
from hybridserve.pallas_kernels.common.mosaic_gpu import load, store
from hybridserve.pallas_kernels.common.op import Ref
from hybridserve.pallas_kernels.recurrent_prefill.gpu_channels import (
    Channels,
    overlap_and_decay,
    store_chunk_decays,
    summable,
)
from hybridserve.pallas_kernels.recurrent_prefill.gpu_chunk import Operands
from hybridserve.pallas_kernels.recurrent_prefill.gpu_hardware import Hardware
from hybridserve.pallas_kernels.recurrent_prefill.gpu_tiles import (
    PER_COLUMN,
    PER_ROW,
    by_column,
    by_row,
    decay_between,
    fine_type,
    indices,
    keep_columns,
    narrow,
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


class _HeadTile(NamedTuple):
    """One head's share of a tile. Positions are within the tile, and the last three are spread along rows."""

    head: Array
    tokens: pl.Slice
    channels: pl.Slice
    first_live: Array
    end_live: Array
    ends_ref: Ref
    starts: Array
    ends: Array
    beta: Array

    @property
    def levels(self) -> Array:
        """Live tokens that differ only in their low bits need only that many sizes of block."""
        return 32 - lax.clz(self.first_live ^ (self.end_live - 1))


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
    gates: Ref
    channel_g: Ref


class _Buffers(NamedTuple):
    q: Ref
    k: Ref
    lower: Ref
    inverse: Ref
    product: Ref
    mixers: Ref
    g: Ref
    """G for a head, or the tile of g for its channels."""
    k_to_end: Ref


class _Scratch(NamedTuple):
    copies: Any
    in_turn: Any
    """The first of the buffers: q and k, and then those that are written only once q and k are done with."""
    others: tuple[Ref, ...]


def solve_tiles(
    given: Operands,
    gates: Float[Array, "kinds value_heads T"],
    channel_g: Float[Array, "T value_heads key_dim"] | None,
    places: Places,
    key_dim: int,
    form: type[Hardware],
    interpret: bool,
) -> Operands:
    """Adds what the scan needs to q, k and v, for the tiles that hold prefill tokens.

    `gates` is beta, and then g unless that is `channel_g`. Both are padded to whole tiles.
    """
    (value_heads, num_tokens), size, dtype = gates.shape[1:], places.size, given.k.dtype
    group, tiles = value_heads * key_dim // given.k.shape[1], num_tokens // size
    by_channel = channel_g is not None
    blocks = mosaic_gpu.grid_size(min(tiles * value_heads, _MAX_BLOCKS), interpret)

    def kernel(
        span_ref: Ref, bounds_ref: Ref, inputs: _Inputs, out: dict[str, Ref], scratch: _Scratch
    ) -> None:
        hardware = form(scratch.copies, interpret)
        smem = _Buffers(*itertools.chain(*scratch.in_turn, scratch.others))
        first, end = span_ref[0], span_ref[1]
        first_item = lax.div(first, size) * value_heads + lax.axis_index("block")

        @pl.loop(first_item, pl.cdiv(end, size) * value_heads, step=blocks)
        def _(item: Array) -> None:
            index, head = mosaic_gpu.unravel(item, [value_heads])
            tokens, channels = pl.ds(index * size, size), pl.ds(lax.div(head, group) * key_dim, key_dim)
            pairs = (inputs.q, smem.q), (inputs.k, smem.k), (inputs.channel_g, smem.g)
            hardware.fetch([(x.at[tokens, channels], buffer) for x, buffer in pairs if x is not None])
            live = jnp.maximum(first - index * size, 0), jnp.minimum(end - index * size, size)
            vectors = bounds_ref.at[0, tokens], bounds_ref.at[1, tokens], inputs.gates.at[0, head, tokens]
            spread = (by_row(load(ref, PER_ROW), (size, size)) for ref in vectors)
            tile = _HeadTile(head, tokens, channels, *live, bounds_ref.at[1, tokens], *spread)
            item_smem = _Buffers._make(hardware.unhoisted(ref, item) for ref in smem) if by_channel else smem
            overlap = _overlap_by_channel if by_channel else _overlap_by_head
            overlaps = overlap(hardware, tile, inputs, out, item_smem)
            _mix(hardware, tile, overlaps, inputs.gates.at[0, head, tokens], item_smem)
            hardware.write(smem.mixers, out["mixers"].at[index, head])

        hardware.wait_for_writes()

    results = {"mixers": jax.ShapeDtypeStruct((tiles, value_heads, 2, size, size), dtype)}
    if channel_g is not None:
        channel_g = summable(channel_g, dtype).reshape(num_tokens, -1)
        results |= dict.fromkeys(("q", "k", "k_to_end"), jax.ShapeDtypeStruct(channel_g.shape, dtype))
        results["chunk_decay"] = jax.ShapeDtypeStruct(channel_g.shape, jnp.float32)
    else:
        results["log_decay"] = jax.ShapeDtypeStruct(gates.shape[1:], jnp.float32)
    (solved,) = plgpu.kernel(
        kernel,
        out_type=(results,),
        scratch_types=[_scratch(form, size, key_dim, dtype, by_channel, interpret)],
        grid=(blocks,),
        grid_names=("block",),
        kernel_name="recurrent_solve",
        compiler_params=mosaic_gpu.compiler_params(),
        interpret=mosaic_gpu.interpret_params(interpret),
    )(places.span, places.bounds, _Inputs(given.q, given.k, gates, channel_g))
    return given._replace(**solved)


def _scratch(
    form: type[Hardware], size: int, key_dim: int, dtype: jnp.dtype, by_channel: bool, interpret: bool
) -> _Scratch:
    square = form.operand((size, size), fine_type(dtype))  # the inverse's entries are at most about 1
    keys = form.operand((size, key_dim), dtype)
    buffers = _Buffers(
        q=keys,
        k=keys,
        lower=square,
        inverse=square,
        product=square,
        mixers=form.operand((2, size, size), dtype),
        g=form.operand((size, key_dim), fine_type(dtype)) if by_channel else plgpu.SMEM((size,), jnp.float32),
        k_to_end=keys if by_channel else None,
    )
    end = _Buffers._fields.index("product" if by_channel else "g")  # KDA's first products borrow two buffers
    copies = form.scratch(3 if by_channel else 2, 1, interpret)
    return _Scratch(copies, form.in_turn(buffers[:2], buffers[2:end]), buffers[end:])


def _overlap_by_head(
    hardware: Hardware, tile: _HeadTile, inputs: _Inputs, out: dict[str, Ref], smem: _Buffers
) -> _Overlaps:
    """Also writes G."""
    start, end = tile.starts, tile.ends
    row = indices(start.shape, 0)
    g = by_column(load(inputs.gates.at[1, tile.head, tile.tokens], PER_COLUMN), start.shape)
    log_decay = jnp.sum(keep_columns(g, start, row + 1), axis=1)
    to_end = jnp.exp(jnp.sum(keep_columns(g, row + 1, end), axis=1))
    store(smem.g, log_decay)  # and read back, to turn it from a column into a row
    decay = decay_between(log_decay, smem.g)
    store(out["log_decay"].at[tile.head, tile.tokens], log_decay)
    hardware.wait()
    queries, keys = (decay * hardware.matmul(probes, transposed(smem.k)) for probes in (smem.q, smem.k))
    return _Overlaps(queries, keys, to_end)


def _overlap_by_channel(
    hardware: Hardware, tile: _HeadTile, inputs: _Inputs, out: dict[str, Ref], smem: _Buffers
) -> _Overlaps:
    """Also writes the decayed queries and keys, and each chunk's whole decay."""
    where = tile.tokens, tile.channels
    hardware.wait()
    store_chunk_decays(out["chunk_decay"].at[where], smem.g, tile.ends_ref, tile.first_live, tile.end_live)
    hardware.wait_for_writes(only_buffers=True)  # for the previous tile's mixers
    buffers = Channels(smem.q, smem.k, smem.g, smem.k_to_end, runs=smem.product, spare=smem.mixers)
    queries, keys = overlap_and_decay(hardware, buffers, tile.starts, tile.ends, tile.levels)
    for name, buffer in (("q", smem.q), ("k", smem.k), ("k_to_end", smem.k_to_end)):
        hardware.write(buffer, out[name].at[where])
    return _Overlaps(queries, keys, None)


def _mix(hardware: Hardware, tile: _HeadTile, overlaps: _Overlaps, beta_ref: Ref, smem: _Buffers) -> None:
    """Leaves one head's mixers in `smem.mixers`, ready to be copied out."""
    shape, start = smem.inverse.shape, tile.starts
    row = indices(shape, 0)
    attention = narrow(keep_columns(overlaps.queries, start, row + 1), smem.product.dtype)
    inverse = _invert(hardware, tile.beta * overlaps.keys, start, tile.levels, smem)

    stage(smem.inverse, inverse)
    hardware.publish(smem.product, attention)
    column_beta = by_column(load(beta_ref, PER_COLUMN), shape)
    to_output = hardware.matmul(smem.product, smem.inverse)
    to_state = inverse.astype(jnp.float32)
    if overlaps.to_end is not None:
        to_state *= by_row(overlaps.to_end, shape)
    hardware.wait_for_writes(only_buffers=True)  # which also frees KDA's q and k for the next tile
    stage(smem.mixers.at[0], keep_columns(to_state * column_beta, start, row + 1))
    hardware.publish(smem.mixers.at[1], keep_columns(to_output * column_beta, start, row + 1))


def _invert(hardware: Hardware, matrix: Array, start: Array, levels: Array, smem: _Buffers) -> Array:
    """The inverse of I + L, where each row of L is `matrix`'s from column `start` up to the diagonal.

    Each level joins pairs of inverted diagonal blocks, whose corner is -X22 L21 X11. That is block
    forward substitution: a series in powers of L would blow up when a token repeats.
    """
    dtype, row = smem.inverse.dtype, indices(matrix.shape, 0)

    def corners(x: Array, block: Array | int) -> Array:
        return keep_columns(x, jnp.maximum(start, row & (-2 * block)), row & -block)

    def join(level: Array, inverse: Array) -> Array:
        hardware.publish(smem.inverse, inverse)
        hardware.publish(smem.product, corners(hardware.matmul(smem.lower, smem.inverse), 1 << level))
        return inverse - narrow(corners(hardware.matmul(smem.inverse, smem.product), 1 << level), dtype)

    stage(smem.lower, keep_columns(matrix, start, row))
    pairs = jnp.where(row == indices(matrix.shape, 1), 1, -corners(matrix, 1))
    return lax.fori_loop(1, levels, join, narrow(pairs, dtype))
