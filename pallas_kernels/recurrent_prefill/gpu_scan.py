"""The sequential pass: a block carries 64 value channels of one head's state along one row.

The state stays in float32 registers. While one chunk is computed, the next one or two are on their way.
Where shared memory holds only one, each buffer is refilled once its chunk has finished with it.
"""

import itertools
from collections.abc import Collection
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu
from jaxtyping import Array

from hybridserve.pallas_kernels.common import mosaic_gpu
from hybridserve.pallas_kernels.common.gpu_states import Pieces, SlotPages
from hybridserve.pallas_kernels.common.gpus import Gpu
from hybridserve.pallas_kernels.common.mosaic_gpu import load, store
from hybridserve.pallas_kernels.common.op import Ref
from hybridserve.pallas_kernels.common.rows import NULL_SLOT, Chunks, Rows, StateSlots
from hybridserve.pallas_kernels.common.states import StatePool
from hybridserve.pallas_kernels.recurrent_prefill.gpu_chunk import Chunk, Operands, Workspace
from hybridserve.pallas_kernels.recurrent_prefill.gpu_hardware import Hardware, hardware_of
from hybridserve.pallas_kernels.recurrent_prefill.gpu_tiles import TILE, WGMMA_ROWS

_MAX_BLOCKS = 512
"""A block fills a multiprocessor's shared memory, so even a dead one makes others wait."""
_MMA_STATE_WIDTH = 128
"""The most key channels of the state that are in shared memory at once, where there is little of it."""
_MMA_WORKSPACE = 2 * WGMMA_ROWS * _MMA_STATE_WIDTH + 2048
"""Bytes for those, which the rest of the workspace reuses, and for the decays."""


class _ScanScratch(NamedTuple):
    stages: Operands
    copies: Any
    work: Any
    """The workspace's buffers, in the groups that are used in turn."""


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
    gpu: Gpu,
    interpret: bool,
) -> tuple[StatePool, Array]:
    """Returns the pool, and outputs shaped as `operands.v`."""
    value_heads, value_dim, key_dim = pool.shape
    parts = pl.cdiv(value_dim, WGMMA_ROWS)
    blocks = mosaic_gpu.grid_size(min(len(rows.starts) * value_heads * parts, _MAX_BLOCKS), interpret)
    pieces = Pieces(pool, (min(value_dim, WGMMA_ROWS), key_dim))

    def kernel(table: _Table, inputs: Operands, out_ref: Ref, smem: _ScanScratch) -> None:
        hardware = hardware_of(gpu)(smem.copies, interpret)
        first, end = (table.row_span[side] * value_heads * parts for side in range(2))

        @pl.loop(first + lax.axis_index("block"), end, step=blocks)
        def _(item: Array) -> None:
            row, piece = mosaic_gpu.unravel(item, [value_heads * parts])
            _scan_row(hardware, pieces, table, inputs, out_ref, smem, row, piece, value_heads, gpu, interpret)

        hardware.wait_for_writes()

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
        scratch_types=[_scratch(operands, size, key_dim + -key_dim % WGMMA_ROWS, gpu, interpret)],
        grid=(blocks,),
        grid_names=("block",),
        kernel_name="recurrent_scan",
        compiler_params=mosaic_gpu.compiler_params(),
        interpret=mosaic_gpu.interpret_params(interpret),
    )(table, operands)
    return pieces.updated_pool(), out


def _stages(operands: Operands, size: int, key_dim: int, gpu: Gpu) -> int:
    """How many chunks' operands, of 16 bits, shared memory holds beside the workspace."""
    keys = key_dim * (2 if operands.k_to_end is None else 3)
    if gpu.wgmma:
        return 3 if keys <= 256 else 2
    stage = 2 * size * (keys + WGMMA_ROWS + (0 if operands.mixers is None else 2 * size))
    return 2 if 2 * stage + _MMA_WORKSPACE <= gpu.shared_memory else 1


def _scratch(operands: Operands, size: int, key_dim: int, gpu: Gpu, interpret: bool) -> _ScanScratch:
    dtype, form, count = operands.v.dtype, hardware_of(gpu), _stages(operands, size, key_dim, gpu)
    keys, values = form.operand((count, size, key_dim), dtype), form.operand((size, WGMMA_ROWS), dtype)
    buffers = Operands(
        q=keys,
        k=keys,
        v=form.operand((count, size, WGMMA_ROWS), dtype),
        mixers=form.operand((count, 2, size, size), dtype),
        log_decay=plgpu.SMEM((count, size), jnp.float32),
        k_to_end=keys,
        chunk_decay=plgpu.SMEM((count, key_dim), jnp.float32),
    )
    work = Workspace(
        state=form.operand((WGMMA_ROWS, key_dim if gpu.wgmma else min(key_dim, _MMA_STATE_WIDTH)), dtype),
        mixed=form.operand((size, size), dtype) if operands.mixers is None else values,
        updates=values,
        out=values,
        unswizzled_out=plgpu.SMEM((size, WGMMA_ROWS), dtype),
    )
    return _ScanScratch(
        Operands._make(None if x is None else buffer for x, buffer in zip(operands, buffers, strict=True)),
        copies=form.scratch(sum(x is not None for x in operands), count, interpret),
        work=form.in_turn([work.state], [work.mixed, work.updates], [work.out], [work.unswizzled_out]),
    )


def _scan_row(
    hardware: Hardware,
    pieces: Pieces,
    table: _Table,
    inputs: Operands,
    out_ref: Ref,
    smem: _ScanScratch,
    row: Array,
    piece: Array,
    value_heads: int,
    gpu: Gpu,
    interpret: bool,
) -> None:
    """`piece` counts the runs of 64 value channels, through all heads."""
    stages, size, key_dim = smem.stages.k.shape
    head = lax.div(piece, inputs.v.shape[1] // (value_heads * WGMMA_ROWS))
    group = value_heads * key_dim // inputs.k.shape[1]
    keys = pl.ds(lax.div(head, group) * key_dim, key_dim)
    values = pl.ds(piece * WGMMA_ROWS, WGMMA_ROWS)
    first, end = table.first_chunk[row], table.first_chunk[row + 1]
    workspace = Workspace._make(itertools.chain(*smem.work))
    lead = max(stages - 1, 1)
    read_last = "k" if inputs.k_to_end is None else "k_to_end", "log_decay", "chunk_decay"
    crowded = key_dim > 128  # the state takes half of the registers
    # With `mma` the operands need registers too. JAX 0.11's interpreter cannot start a `wgmma` sum in place.
    in_place = not gpu.wgmma or (crowded and not (interpret and jax.__version_info__ < (0, 12)))

    # Only a tiny model's piece is smaller than the tile, and its kernel is interpreted.
    held, tile_shape = pieces.ref.shape[1:], (WGMMA_ROWS, key_dim)

    def restore(source: Array) -> Array:
        state = load(pieces.ref.at[source], TILE).astype(jnp.float32)
        return state if held == tile_shape else jnp.zeros(tile_shape).at[*map(slice, held)].set(state)

    def save(target: Array, state: Array) -> None:
        state = state if held == tile_shape else state[*map(slice, held)]
        pl.when(target != NULL_SLOT)(lambda: store(pieces.ref.at[target], state.astype(pieces.ref.dtype)))

    def fetch(chunk: Array, names: Collection[str] = Operands._fields) -> None:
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
        parts = zip(Operands._fields, inputs, where, smem.stages, strict=True)
        copies = [
            (x.at[index], buffer.at[stage])
            for name, x, index, buffer in parts
            if x is not None and name in names
        ]
        hardware.fetch(copies, stage)

    def advance(chunk: Array, state: Array) -> Array:
        start, length = table.starts[chunk], table.lengths[chunk]
        snapshot = pieces.locate(table.snapshot, chunk, piece)
        work = Workspace._make(hardware.unhoisted(ref, chunk) for ref in workspace) if crowded else workspace
        stage, ahead = lax.rem(chunk, stages), chunk + lead

        def prefetch(if_stages: int, names: Collection[str] = Operands._fields) -> None:
            if stages == if_stages:
                pl.when(ahead < end)(lambda: fetch(ahead, names))

        def release() -> None:
            prefetch(if_stages=1, names=set(Operands._fields).difference(read_last))

        def finish(out: Array) -> None:
            # Not among the products: across a branch, ptxas makes a wait for one wait for both.
            prefetch(if_stages=3)
            _write_outputs(hardware, out.astype(out_ref.dtype), out_ref, values, start, length, work)

        hardware.publish(work.state, state[:, : work.state.shape[1]])
        hardware.wait(stage, lambda: prefetch(if_stages=2))  # the very next chunk cannot wait for `finish`
        tile = Operands._make(None if buffer is None else buffer.at[stage] for buffer in smem.stages)
        offset = lax.rem(start, size)
        state = Chunk(hardware, tile, work, offset, length, release, finish).advance(state, in_place=in_place)
        prefetch(if_stages=1, names=read_last)
        save(snapshot, state)
        return state

    hardware.commit()  # the block's previous row has read its last decay from these buffers
    pl.loop(first, jnp.minimum(first + lead, end))(fetch)
    read = pieces.locate(table.read, row, piece)
    state = lax.cond(
        read == NULL_SLOT,
        lambda: plgpu.layout_cast(jnp.zeros(tile_shape, jnp.float32), TILE),
        lambda: restore(read),
    )
    state = lax.fori_loop(first, end, advance, state)
    save(pieces.locate(table.write, row, piece), state)


def _write_outputs(
    hardware: Hardware,
    out: Array,
    out_ref: Ref,
    values: pl.Slice,
    start: Array,
    length: Array,
    smem: Workspace,
) -> None:
    """Writes the chunk's rows of the tile `out`, and none of its neighbours'."""
    size = len(out)
    hardware.wait_for_writes(only_buffers=True)

    def whole() -> None:
        hardware.publish(smem.out, out)
        hardware.write(smem.out, out_ref.at[pl.ds(start, size), values])

    def part() -> None:
        store(smem.unswizzled_out, out)
        hardware.commit()
        for bit in range(size.bit_length() - 1):
            copy_if_set(1 << bit)

    def copy_if_set(count: int) -> None:
        """A copy's size is static, so `length` is written out in binary."""
        first = start + (length & (count - 1))

        @pl.when((length & count) != 0)
        def _() -> None:
            rows = smem.unswizzled_out.at[pl.ds(lax.rem(first, size), count)]
            hardware.write(rows, out_ref.at[pl.ds(first, count), values], swizzled=False)

    lax.cond(length == size, whole, part)
