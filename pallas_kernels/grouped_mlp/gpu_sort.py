"""Sorts tokens by group in one kernel: it plans the matmuls' tiles, and copies each token to its rows.

A block takes a few tokens. To place them it needs each group's size, and how many of its tokens precede
the block's. Every block counts that for itself, so none waits for another. A large batch is cut into
*chunks*, which XLA counts first, and a block then counts only within its own.
"""

import dataclasses
import itertools
import math
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu
from jaxtyping import Array, Float, Int

from hybridserve.pallas_kernels.common.gpu_layouts import LANES, WARPS, warp_per_row
from hybridserve.pallas_kernels.common.mosaic_gpu import compiler_params, interpret_params, load, store
from hybridserve.pallas_kernels.common.op import Ref
from hybridserve.pallas_kernels.grouped_matmul.gpu_rows import Inputs, in_runs, read_row, room_for
from hybridserve.pallas_kernels.grouped_matmul.gpu_tile import Plan
from hybridserve.pallas_kernels.grouped_matmul.operands import Fp8Activations
from hybridserve.pallas_kernels.grouped_mlp.tiled_rows import TiledRows

NOWHERE = -1
_MOST_IN_A_CHUNK = 64
_FEWEST_BLOCKS = 512
"""A block takes more than one token only once there are this many, about four for each core."""


@dataclasses.dataclass(frozen=True)
class Sorting(TiledRows):
    """The rows' layout, and the sizes with which the kernel counts."""

    @property
    def counters(self) -> int:
        """The groups, and idle ones after them, so that each thread counts as many."""
        return self.groups + -self.groups % (WARPS * LANES)

    @property
    def chunk(self) -> int:
        return min(self.tokens, _MOST_IN_A_CHUNK)


class _Refs(NamedTuple):
    x: Ref
    chosen: Ref
    counts: Ref
    places: Ref
    total: Ref
    tile_group: Ref
    rows: Inputs
    own_chosen: Ref
    """The chunk's choices, in shared memory."""
    table: Ref
    """A number for each group, in shared memory, after as many zeros."""


def sort(
    x: Float[Array, "T hidden"],
    chosen: Int[Array, "T k"],
    sorting: Sorting,
    activations: Fp8Activations | None,
    interpret: bool,
) -> tuple[Inputs, Int[Array, "T k"], Plan]:
    """Returns the rows, each choice's row or `NOWHERE`, and the plan. Rows of no choice are not written."""
    x = in_runs(x, activations)
    # The interpreter pays by the block.
    most_tokens = sorting.chunk // 2 if interpret else sorting.tokens // _FEWEST_BLOCKS
    tokens = _largest_divisor(math.gcd(sorting.tokens, sorting.chunk), most_tokens)
    filled = jnp.pad(chosen, ((0, -sorting.tokens % sorting.chunk), (0, 0)), constant_values=NOWHERE)
    by_chunk = filled.reshape(-1, 1, sorting.chunk * sorting.chosen)

    def sort_tokens(*refs: Ref) -> None:
        _sort_block(sorting, tokens, _Refs(*refs))

    shapes = chosen.shape, (1,), (sorting.count // sorting.tile,)
    places, total, group, rows = plgpu.kernel(
        sort_tokens,
        out_type=(
            *(jax.ShapeDtypeStruct(shape, jnp.int32) for shape in shapes),
            room_for(sorting.count, x, activations),
        ),
        scratch_types=(
            plgpu.SMEM(by_chunk.shape[1:], jnp.int32),
            plgpu.SMEM((2 * sorting.counters,), jnp.int32),
        ),
        grid=(sorting.tokens // tokens,),
        grid_names=("block",),
        compiler_params=compiler_params(),
        interpret=interpret_params(interpret),
    )(x, by_chunk, _running_counts(by_chunk, sorting) if len(by_chunk) > 1 else None)
    return rows.joined(), places, Plan(total, group)


def _running_counts(by_chunk: Int[Array, "chunks 1 n"], sorting: Sorting) -> Int[Array, "chunks+1 counters"]:
    """Each group's tokens before each chunk, and in all. A masked sum is one launch, and `cumsum` is more."""
    counts = jnp.sum(by_chunk == jnp.arange(sorting.counters)[:, None], axis=2, dtype=jnp.int32)
    is_earlier = jnp.arange(len(counts)) < jnp.arange(len(counts) + 1)[:, None]
    return jnp.where(is_earlier[..., None], counts, 0).sum(axis=1)


def _sort_block(sorting: Sorting, tokens: int, refs: _Refs) -> None:
    block, size = lax.axis_index("block"), sorting.counters
    chunk, first = lax.div(block * tokens, sorting.chunk), lax.rem(block * tokens, sorting.chunk)
    layout: Any = plgpu.Layout.WG_STRIDED((size,), vec_size=1)
    groups = plgpu.broadcasted_iota(jnp.int32, (size,), 0, layout=layout)
    zeros, table_ref = plgpu.layout_cast(jnp.zeros(size, jnp.int32), layout), refs.table.at[pl.ds(size, size)]
    _copy(refs.chosen.at[chunk], refs.own_chosen)

    def choices_of(token: Array) -> list[Array]:
        return [refs.own_chosen[0, token * sorting.chosen + rank] for rank in range(sorting.chosen)]

    def count(token: Array, counts: Array) -> Array:
        return sum(((groups == group).astype(jnp.int32) for group in choices_of(token)), counts)

    if refs.counts is None:
        before = lax.fori_loop(0, first, count, zeros)
        sizes = lax.fori_loop(first, sorting.chunk, count, before)
    else:
        before, sizes = (load(refs.counts.at[row], layout) for row in (chunk, refs.counts.shape[0] - 1))
        before = lax.fori_loop(0, first, count, before)

    tiles = jnp.where(groups < sorting.groups, (sizes + sorting.tile - 1) >> int(math.log2(sorting.tile)), 0)
    ends = tiles
    store(refs.table.at[pl.ds(0, size)], zeros)
    for level in range((size - 1).bit_length()):  # a running sum, whose reach doubles each time
        store(table_ref, ends)
        ends += load(refs.table.at[pl.ds(size - (1 << level), size)], layout)
    ends += sorting.shared_tiles

    @pl.when(block == 0)
    def write_total() -> None:
        store(table_ref, ends)
        refs.total[0] = table_ref[size - 1]

    def place(own: Array, next_rows: Array) -> Array:
        token = chunk * sorting.chunk + own
        write_row = read_row(refs.x.at[token], refs.rows)
        store(table_ref, next_rows)

        def write(row: Array, group: Array | int) -> None:
            write_row(row)

            @pl.when(lax.rem(row, sorting.tile) == 0)
            def open_tile() -> None:
                refs.tile_group[lax.div(row, sorting.tile)] = jnp.int32(group)

        if sorting.shared:
            write(token, sorting.groups)

        @pl.loop(0, sorting.chosen)
        def write_choice(rank: Array) -> None:
            group = refs.own_chosen[0, own * sorting.chosen + rank]
            is_held = (group >= 0) & (group < sorting.groups)
            row = table_ref[jnp.where(is_held, group, 0)]
            refs.places[token, rank] = jnp.where(is_held, row, NOWHERE)
            pl.when(is_held)(lambda: write(row, group))

        return count(own, next_rows)

    lax.fori_loop(first, first + tokens, place, (ends - tiles) * sorting.tile + before)


def _copy(source: Ref, target: Ref) -> None:
    """Lanes share a row only if it divides evenly, so its tail goes apart. A lane could not hold it all."""
    length = source.shape[1]
    for start, end in itertools.pairwise(sorted({0, length - length % LANES, length})):
        columns = pl.ds(start, end - start)
        store(target.at[:, columns], load(source.at[:, columns], warp_per_row(1, end - start)))


def _largest_divisor(number: int, most: int) -> int:
    return max(divisor for divisor in range(1, max(most, 1) + 1) if number % divisor == 0)
