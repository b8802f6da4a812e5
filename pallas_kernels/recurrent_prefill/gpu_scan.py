"""The sequential pass: a block carries 64 value channels of one head's state along one row.

The state stays in float32 registers. While one chunk is computed, the next one or two are on their way.
"""

import functools
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu
from jaxtyping import Array

from hybridserve.pallas_kernels.common import mosaic_gpu
from hybridserve.pallas_kernels.common.gpu_states import Pieces, SlotPages
from hybridserve.pallas_kernels.common.mosaic_gpu import load, store
from hybridserve.pallas_kernels.common.op import Ref
from hybridserve.pallas_kernels.common.rows import NULL_SLOT, Chunks, Rows, StateSlots
from hybridserve.pallas_kernels.common.states import StatePool
from hybridserve.pallas_kernels.recurrent_prefill.gpu_chunk import Chunk, Operands, Workspace
from hybridserve.pallas_kernels.recurrent_prefill.gpu_tiles import (
    TILE,
    WGMMA_ROWS,
    operand,
    publish,
    unhoisted,
)

_MAX_BLOCKS = 512
"""A block fills a multiprocessor's shared memory, so even a dead one makes others wait."""


class _ScanScratch(NamedTuple):
    stages: Operands
    arrived: Ref
    work: Workspace


class _Table(NamedTuple):
    row_span: Ref
    read: SlotPages
    write: SlotPages
    first_chunk: Ref
    starts: Ref
    lengths: Ref
    snapshot: SlotPages


def scan_rows(
    pool: StatePool,
    operands: Operands,
    rows: Rows,
    slots: StateSlots,
    chunks: Chunks,
    size: int,
    interpret: bool,
) -> tuple[StatePool, Array]:
    """Returns the pool, and outputs shaped as `operands.v`."""
    value_heads, value_dim, key_dim = pool.shape
    parts = pl.cdiv(value_dim, WGMMA_ROWS)
    blocks = mosaic_gpu.grid_size(min(len(rows.starts) * value_heads * parts, _MAX_BLOCKS), interpret)
    pieces = Pieces(pool, (min(value_dim, WGMMA_ROWS), key_dim))

    def kernel(table: _Table, inputs: Operands, out_ref: Ref, smem: _ScanScratch) -> None:
        first, end = (table.row_span[side] * value_heads * parts for side in range(2))

        @pl.loop(first + lax.axis_index("block"), end, step=blocks)
        def _(item: Array) -> None:
            row, piece = mosaic_gpu.unravel(item, [value_heads * parts])
            _scan_row(pieces, table, inputs, out_ref, smem, row, piece, value_heads, interpret)

        plgpu.wait_smem_to_gmem(0)

    table = _Table(
        jnp.stack([rows.num_decodes, rows.num_rows]),
        pieces.pages_of(slots.read),
        pieces.pages_of(slots.write),
        chunks.row_bounds,
        chunks.starts,
        chunks.lengths,
        pieces.pages_of(chunks.snapshot),
    )
    out = plgpu.kernel(
        kernel,
        out_type=jax.ShapeDtypeStruct(operands.v.shape, operands.v.dtype),
        scratch_types=[_scratch(operands, size, key_dim + -key_dim % WGMMA_ROWS)],
        grid=(blocks,),
        grid_names=("block",),
        kernel_name="recurrent_scan",
        compiler_params=mosaic_gpu.compiler_params(),
        interpret=mosaic_gpu.interpret_params(interpret),
    )(table, operands)
    return pieces.updated_pool(), out


def _scratch(operands: Operands, size: int, key_dim: int) -> _ScanScratch:
    dtype = operands.v.dtype
    # A third stage fits in shared memory only beside two tiles of keys' width, of 128 channels each.
    count = 3 if key_dim * (2 if operands.k_to_end is None else 3) <= 256 else 2
    keys, values = operand((count, size, key_dim), dtype), operand((size, WGMMA_ROWS), dtype)
    buffers = Operands(
        q=keys,
        k=keys,
        v=operand((count, size, WGMMA_ROWS), dtype),
        mixers=operand((count, 2, size, size), dtype),
        log_decay=plgpu.SMEM((count, size), jnp.float32),
        k_to_end=keys,
        chunk_decay=plgpu.SMEM((count, key_dim), jnp.float32),
    )
    return _ScanScratch(
        Operands._make(None if x is None else buffer for x, buffer in zip(operands, buffers, strict=True)),
        arrived=plgpu.Barrier(num_arrivals=sum(x is not None for x in operands), num_barriers=count),
        work=Workspace(
            state=operand((WGMMA_ROWS, key_dim), dtype),
            mixed=operand((size, size), dtype) if operands.mixers is None else values,
            updates=values,
            out=values,
            unswizzled_out=plgpu.SMEM((size, WGMMA_ROWS), dtype),
        ),
    )


def _scan_row(
    pieces: Pieces,
    table: _Table,
    inputs: Operands,
    out_ref: Ref,
    smem: _ScanScratch,
    row: Array,
    piece: Array,
    value_heads: int,
    interpret: bool,
) -> None:
    """`piece` counts the runs of 64 value channels, through all heads."""
    stages, size, key_dim = smem.stages.k.shape
    head = lax.div(piece, inputs.v.shape[1] // (value_heads * WGMMA_ROWS))
    group = value_heads * key_dim // inputs.k.shape[1]
    keys = pl.ds(lax.div(head, group) * key_dim, key_dim)
    values = pl.ds(piece * WGMMA_ROWS, WGMMA_ROWS)
    first, end = table.first_chunk[row], table.first_chunk[row + 1]
    crowded = key_dim > 128  # the state takes half of the registers
    in_place = crowded and not (interpret and jax.__version_info__ < (0, 12))  # that interpreter cannot

    # Only a tiny model's piece is smaller than the tile, and its kernel is interpreted.
    held, tile_shape = pieces.ref.shape[1:], smem.work.state.shape

    def restore(source: Array) -> Array:
        state = load(pieces.ref.at[source], TILE).astype(jnp.float32)
        return state if held == tile_shape else jnp.zeros(tile_shape).at[*map(slice, held)].set(state)

    def save(target: Array, state: Array) -> None:
        state = state if held == tile_shape else state[*map(slice, held)]
        pl.when(target != NULL_SLOT)(lambda: store(pieces.ref.at[target], state.astype(pieces.ref.dtype)))

    def fetch(chunk: Array) -> None:
        start, stage = table.starts[chunk], lax.rem(chunk, stages)
        tile = lax.div(start, size)
        tokens = pl.ds(tile * size, size)
        where = Operands(
            q=(tokens, keys),
            k=(tokens, keys),
            v=(tokens, values),
            mixers=(tile, head),
            log_decay=(head, tokens),
            k_to_end=(tokens, keys),
            chunk_decay=(start, keys),
        )
        for source, index, buffer in zip(inputs, where, smem.stages, strict=True):
            if source is not None:
                plgpu.copy_gmem_to_smem(source.at[index], buffer.at[stage], smem.arrived.at[stage])

    def advance(chunk: Array, state: Array) -> Array:
        start, length = table.starts[chunk], table.lengths[chunk]
        snapshot = pieces.locate(table.snapshot, chunk, piece)
        work = Workspace._make(unhoisted(ref, chunk) for ref in smem.work) if crowded else smem.work
        stage, ahead = lax.rem(chunk, stages), chunk + stages - 1
        prefetch = functools.partial(pl.when(ahead < end), lambda: fetch(ahead))

        def finish(out: Array) -> None:
            if (
                stages > 2
            ):  # Not among the products: across a branch, ptxas makes a wait for one wait for both.
                prefetch()
            _write_outputs(out.astype(out_ref.dtype), out_ref, values, start, length, work)

        publish(work.state, state)
        if stages == 2:  # the very next chunk cannot wait that long
            prefetch()
        plgpu.barrier_wait(smem.arrived.at[stage])
        tile = Operands._make(None if buffer is None else buffer.at[stage] for buffer in smem.stages)
        state = Chunk(tile, work, lax.rem(start, size), length, finish).advance(state, in_place=in_place)
        save(snapshot, state)
        return state

    plgpu.commit_smem()  # the block's previous row has read its last decay from these buffers
    pl.loop(first, jnp.minimum(first + stages - 1, end))(fetch)
    read = pieces.locate(table.read, row, piece)
    state = lax.cond(
        read == NULL_SLOT,
        lambda: plgpu.layout_cast(jnp.zeros(tile_shape, jnp.float32), TILE),
        lambda: restore(read),
    )
    state = lax.fori_loop(first, end, advance, state)
    save(pieces.locate(table.write, row, piece), state)


def _write_outputs(
    out: Array, out_ref: Ref, values: pl.Slice, start: Array, length: Array, smem: Workspace
) -> None:
    """Writes the chunk's rows of the tile `out`, and none of its neighbours'."""
    size = len(out)
    plgpu.wait_smem_to_gmem(0, wait_read_only=True)

    def whole() -> None:
        publish(smem.out, out)
        plgpu.copy_smem_to_gmem(smem.out, out_ref.at[pl.ds(start, size), values])

    def part() -> None:
        store(smem.unswizzled_out, out)
        plgpu.commit_smem()
        for bit in range(size.bit_length() - 1):
            copy_if_set(1 << bit)

    def copy_if_set(count: int) -> None:
        """A copy's size is static, so `length` is written out in binary."""
        first = start + (length & (count - 1))

        @pl.when((length & count) != 0)
        def _() -> None:
            rows = smem.unswizzled_out.at[pl.ds(lax.rem(first, size), count)]
            plgpu.copy_smem_to_gmem(rows, out_ref.at[pl.ds(first, count), values])

    lax.cond(length == size, whole, part)
