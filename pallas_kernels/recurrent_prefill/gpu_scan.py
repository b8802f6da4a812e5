"""The sequential pass: a block carries 64 value channels of one head's state along one row.

The state stays in float32 registers. While one chunk is computed, the next two are on their way.
"""

import functools
from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu
from jaxtyping import Array

from hybridserve.pallas_kernels import mosaic_gpu
from hybridserve.pallas_kernels.mosaic_gpu import Ref, load, store
from hybridserve.pallas_kernels.recurrent_prefill.gpu_solve import Solved
from hybridserve.pallas_kernels.recurrent_prefill.gpu_tiles import (
    PER_ROW,
    TILE,
    WGMMA_ROWS,
    accumulator,
    by_row,
    indices,
    operand,
    publish,
    transposed,
)
from hybridserve.pallas_kernels.rows import NULL_SLOT, Chunks, Rows, StateSlots

_STAGES = 3
_MAX_BLOCKS = 512
"""A block fills a multiprocessor's shared memory, so even a dead one makes others wait."""


class _Inputs(NamedTuple):
    q: Ref
    k: Ref
    v: Ref
    mixers: Ref
    log_decay: Ref


class _Scratch(NamedTuple):
    stages: _Inputs
    arrived: Ref
    state: Ref
    errors: Ref
    updates: Ref
    out: Ref
    unswizzled_out: Ref


class _Table(NamedTuple):
    row_span: Ref
    read: Ref
    write: Ref
    first_chunk: Ref
    starts: Ref
    lengths: Ref
    snapshot: Ref


def scan_rows(
    pool: Array,
    q: Array,
    k: Array,
    v: Array,
    solved: Solved,
    rows: Rows,
    slots: StateSlots,
    chunks: Chunks,
    interpret: bool,
) -> tuple[Array, Array]:
    value_heads, value_dim, key_dim = pool.shape[1:]
    parts = value_dim // WGMMA_ROWS
    blocks = mosaic_gpu.grid_size(min(len(rows.starts) * value_heads * parts, _MAX_BLOCKS), interpret)
    pool_ref = jax.new_ref(pool)

    def kernel(table: _Table, inputs: _Inputs, out_ref: Ref, smem: _Scratch) -> None:
        first, end = (table.row_span[side] * value_heads * parts for side in range(2))

        @pl.loop(first + lax.axis_index("block"), end, step=blocks)
        def _(item: Array) -> None:
            row, head, part = mosaic_gpu.unravel(item, [value_heads, parts])
            _scan_row(pool_ref, table, inputs, out_ref, smem, row, head, part)

        plgpu.wait_smem_to_gmem(0)

    table = _Table(
        jnp.stack([rows.num_decodes, rows.num_rows]),
        slots.read,
        slots.write,
        chunks.row_bounds,
        chunks.starts,
        chunks.lengths,
        chunks.snapshot,
    )
    flat_q, flat_k, flat_v = (x.reshape(len(x), -1) for x in (q, k, v))
    out = plgpu.kernel(
        kernel,
        out_type=jax.ShapeDtypeStruct(flat_v.shape, v.dtype),
        scratch_types=[_scratch(solved.mixers.shape[-1], key_dim, v.dtype)],
        grid=(blocks,),
        grid_names=("block",),
        kernel_name="gated_delta_scan",
        compiler_params=mosaic_gpu.compiler_params(),
        interpret=mosaic_gpu.interpret_params(interpret),
    )(table, _Inputs(flat_q, flat_k, flat_v, *solved))
    return jax.freeze(pool_ref), out.reshape(v.shape)


def _scratch(size: int, key_dim: int, dtype: jnp.dtype) -> _Scratch:
    keys, values = operand((_STAGES, size, key_dim), dtype), operand((size, WGMMA_ROWS), dtype)
    stages = _Inputs(
        q=keys,
        k=keys,
        v=operand((_STAGES, size, WGMMA_ROWS), dtype),
        mixers=operand((_STAGES, 2, size, size), dtype),
        log_decay=plgpu.SMEM((_STAGES, size), jnp.float32),
    )
    return _Scratch(
        stages,
        arrived=plgpu.Barrier(num_arrivals=len(stages), num_barriers=_STAGES),
        state=operand((WGMMA_ROWS, key_dim), dtype),
        errors=values,
        updates=values,
        out=values,
        unswizzled_out=plgpu.SMEM((size, WGMMA_ROWS), dtype),
    )


def _scan_row(
    pool_ref: Ref,
    table: _Table,
    inputs: _Inputs,
    out_ref: Ref,
    smem: _Scratch,
    row: Array,
    head: Array,
    part: Array,
) -> None:
    value_heads, value_dim, key_dim = pool_ref.shape[1:]
    size, group = smem.out.shape[0], value_heads * key_dim // inputs.k.shape[1]
    keys = pl.ds(lax.div(head, group) * key_dim, key_dim)
    values = pl.ds(head * value_dim + part * WGMMA_ROWS, WGMMA_ROWS)
    first, end = table.first_chunk[row], table.first_chunk[row + 1]

    def state_in(slot: Array) -> Ref:
        return pool_ref.at[slot, head, pl.ds(part * WGMMA_ROWS, WGMMA_ROWS)]

    def save(slot: Array, state: Array) -> None:
        pl.when(slot != NULL_SLOT)(lambda: store(state_in(slot), state.astype(pool_ref.dtype)))

    def fetch(chunk: Array) -> None:
        tile, stage = lax.div(table.starts[chunk], size), lax.rem(chunk, _STAGES)
        tokens = pl.ds(tile * size, size)
        where = (tokens, keys), (tokens, keys), (tokens, values), (tile, head), (head, tokens)
        for source, index, buffer in zip(inputs, where, smem.stages, strict=True):
            plgpu.copy_gmem_to_smem(source.at[index], buffer.at[stage], smem.arrived.at[stage])

    def advance(chunk: Array, state: Array) -> Array:
        start, length, snapshot = table.starts[chunk], table.lengths[chunk], table.snapshot[chunk]
        stage = lax.rem(chunk, _STAGES)
        publish(smem.state, state)
        plgpu.barrier_wait(smem.arrived.at[stage])
        tile = _Inputs(*(buffer.at[stage] for buffer in smem.stages))
        ahead = chunk + _STAGES - 1
        prefetch = functools.partial(pl.when(ahead < end), lambda: fetch(ahead))
        state = _advance_chunk(state, tile, smem, out_ref, values, start, length, prefetch)
        save(snapshot, state)
        return state

    pl.loop(first, jnp.minimum(first + _STAGES - 1, end))(fetch)
    read = table.read[row]
    state = lax.cond(
        read == NULL_SLOT,
        lambda: plgpu.layout_cast(jnp.zeros(smem.state.shape, jnp.float32), TILE),
        lambda: load(state_in(read), TILE).astype(jnp.float32),
    )
    save(table.write[row], lax.fori_loop(first, end, advance, state))


def _advance_chunk(
    state: Array,
    tile: _Inputs,
    smem: _Scratch,
    out_ref: Ref,
    values: pl.Slice,
    start: Array,
    length: Array,
    prefetch: Callable[[], object],
) -> Array:
    """Writes a chunk's outputs and returns the state after it.

    Each product is started one step before it is read, so the matrix units and the ALUs overlap.
    """
    shape = smem.out.shape
    offset = lax.rem(start, shape[0])

    def only_chunk(x: Array) -> Array:
        row = indices(x.shape, 0)
        return jnp.where((row >= offset) & (row < offset + length), x, 0)

    # A neighbour's keys would meet only zeros, but NaN times zero is NaN.
    pl.when(length < shape[0])(lambda: publish(tile.k, only_chunk(plgpu.load(tile.k, layout=TILE))))

    def read_state(recalled: Ref, old_out: Ref) -> Array:
        plgpu.wgmma(recalled, tile.k, transposed(smem.state))
        plgpu.wgmma(old_out, tile.q, transposed(smem.state))
        v = plgpu.load(tile.v, layout=TILE).astype(jnp.float32)
        decay = by_row(jnp.exp(load(tile.log_decay, PER_ROW)), shape)
        publish(smem.errors, only_chunk(v - decay * plgpu.wgmma_accumulator_load(recalled, wait_n=1)))
        return decay * old_out[...]

    def mix_errors(updates: Ref, new_out: Ref) -> Array:
        plgpu.wgmma(updates, tile.mixers.at[0], smem.errors)
        plgpu.wgmma(new_out, tile.mixers.at[1], smem.errors)
        publish(smem.updates, only_chunk(plgpu.wgmma_accumulator_load(updates, wait_n=1)))
        return new_out[...]

    def update_state(change: Ref) -> Array:
        plgpu.wgmma(change, transposed(smem.updates), tile.k)
        prefetch()  # Not earlier: across a branch, ptxas turns a wait for one product into a wait for both.
        total_decay = jnp.exp(tile.log_decay[offset + length - 1])
        _write_outputs(out.astype(out_ref.dtype), out_ref, values, start, length, smem)
        return total_decay * state + change[...]

    out = pl.run_scoped(read_state, accumulator(*shape), accumulator(*shape))
    out += pl.run_scoped(mix_errors, accumulator(*shape), accumulator(*shape))
    return pl.run_scoped(update_state, accumulator(*state.shape))


def _write_outputs(
    out: Array, out_ref: Ref, values: pl.Slice, start: Array, length: Array, smem: _Scratch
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
