"""Divides a step's attention into pieces of work for the GPU kernel.

A KV head's queries form one matrix, with a *line* for each token and each head of its group. A *tile*
is a run of one row's lines, and a *piece* is a tile against a run of that row's keys, which it takes
in *steps*. A *bundle* is a few lines of one token, which never lie in two tiles.

A plan depends on no layer, so XLA computes it once per step.
"""

import dataclasses
from collections.abc import Callable
from typing import NamedTuple

import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jaxtyping import Array, Bool, Float, Int

from hybridserve.pallas_kernels.common.mosaic_gpu import unravel
from hybridserve.pallas_kernels.common.op import Ref
from hybridserve.pallas_kernels.common.rows import BlockTable

LINE_ALIGNMENT = 8
"""A copy into swizzled shared memory starts at a multiple of this. Misaligned, it reads the wrong lines."""
FEWEST_KEYS = 256
"""A piece shorter than this costs more to start and to merge than it saves."""

type Results = tuple[
    Float[Array, "kv_heads pieces tile value_dim"], Float[Array, "kv_heads pieces padded_tile"]
]
"""Each live piece's output and, if tiles are split, the base-2 log of its softmax's denominator."""


class Tile(NamedTuple):
    """What a kernel takes at once."""

    lines: int
    keys: int
    blocks_per_core: int


@dataclasses.dataclass(frozen=True)
class Tiling:
    group: int
    """Lines per token."""
    lines: int
    """Lines per tile."""
    keys: int
    """Keys per step."""
    splits: int
    """The most pieces per tile."""
    fill: int | None
    """How many pieces per KV head fill the device, so a large batch is split less. None ignores the batch."""
    all_lines: int
    """A KV head's, with their padding."""

    def first_line(self, row_first_line: Array, rank: Array) -> Array:
        """Of one of a row's tiles. One that would pass the last line starts earlier."""
        return jnp.minimum(row_first_line + rank * self.lines, max(self.all_lines - self.lines, 0))


class WorkPieces(NamedTuple):
    """Each field is a table for the kernel, longest piece first, and one entry of it inside the kernel."""

    owner: Array
    first_line: Array
    diagonal: Array
    """Line `i` of the tile sees position `p` if `p * group <= diagonal + i`."""
    row_end: Array
    """The first position past the row's last token."""
    first_step: Array
    end_step: Array
    result: Array
    """Which of the kernel's results it writes. A tile's are consecutive."""


class WorkPlan(NamedTuple):
    total: Int[Array, "1"]
    """How many pieces are live."""
    pieces: WorkPieces
    row_first_line: Int[Array, "R"]
    row_first_tile: Int[Array, "R"]
    tile_first_result: Int[Array, "tiles"]
    tile_splits: Int[Array, "tiles"]


def make_plan(
    start_lines: Int[Array, "R"], lengths: Int[Array, "R"], table: BlockTable, tiling: Tiling, max_tiles: int
) -> WorkPlan:
    """Plans the table's first R rows. Those of nonzero length must fit in `max_tiles` tiles."""
    contexts = table.contexts[: len(lengths)]
    row_first_line = start_lines // LINE_ALIGNMENT * LINE_ALIGNMENT
    row_lines = jnp.where(lengths > 0, start_lines + lengths * tiling.group - row_first_line, 0)
    tiles = _repeat(pl.cdiv(row_lines, tiling.lines), max_tiles)
    row = tiles.parent
    first_line = tiling.first_line(row_first_line[row], tiles.rank)
    diagonal = first_line + (contexts * tiling.group - start_lines)[row]
    row_end = (contexts + lengths)[row]
    seen = jnp.minimum(pl.cdiv(diagonal + tiling.lines, tiling.group), row_end)
    steps = jnp.where(tiles.live, pl.cdiv(seen, tiling.keys), 0)

    span = _steps_per_piece(steps, tiling)
    splits = pl.cdiv(steps, span)
    pieces = _repeat(splits, _max_pieces(max_tiles, tiling))
    tile = pieces.parent
    first_step = pieces.rank * span[tile]
    end_step = jnp.minimum(first_step + span[tile], steps[tile])
    order = jnp.argsort(jnp.where(pieces.live, first_step - end_step, 0)).astype(jnp.int32)
    of_tile = (field[tile[order]] for field in (table.owners[row], first_line, diagonal, row_end))
    return WorkPlan(
        total=jnp.sum(splits, keepdims=True),
        pieces=WorkPieces._make([*of_tile, first_step[order], end_step[order], order]),
        row_first_line=row_first_line,
        row_first_tile=tiles.firsts,
        tile_first_result=pieces.firsts,
        tile_splits=splits,
    )


def locate_bundles(
    plan: WorkPlan, tiling: Tiling, row: Int[Array, "tokens"], live: Bool[Array, "tokens"], lines: int
) -> Int[Array, "tokens bundles 3"]:
    """For each bundle of `lines` lines: its tile's splits and first result, and its first line in the tile.

    A token that is not live has no splits. `lines` must divide both the group and `LINE_ALIGNMENT`.
    """
    first_lines = jnp.arange(0, len(row) * tiling.group, lines, dtype=jnp.int32).reshape(len(row), -1)
    row_first_line = plan.row_first_line[row, None]
    tile_in_row = (first_lines - row_first_line) // tiling.lines
    line = first_lines - tiling.first_line(row_first_line, tile_in_row)
    tile = plan.row_first_tile[row, None] + tile_in_row
    splits = jnp.where(live[:, None], plan.tile_splits[tile], 0)
    return jnp.stack([splits, plan.tile_first_result[tile], line], axis=-1)


def for_each_piece[Carry](
    total_ref: Ref, kv_heads: int, blocks: int, visit: Callable[[Array, Array, Carry], Carry], carry: Carry
) -> Carry:
    """In a kernel, calls `visit(index, kv_head, carry)` for each of this block's pieces.

    They are dealt to the blocks back and forth, which evens out their lengths, since they are sorted.
    """
    forward = lax.axis_index("block")
    count = total_ref[0] * kv_heads

    def dealt(deal: Array) -> Array:
        return deal * blocks + jnp.where(deal & 1 == 0, forward, blocks - 1 - forward)

    def take(deal: Array, carry: Carry) -> Carry:
        index, head = unravel(dealt(deal), (kv_heads,))
        return visit(index, head, carry)

    whole_deals = lax.div(count, blocks)
    deals = whole_deals + (dealt(whole_deals) < count).astype(jnp.int32)
    return lax.fori_loop(0, deals, take, carry)


def _steps_per_piece(steps: Int[Array, "tiles"], tiling: Tiling) -> Int[Array, "tiles"]:
    span = jnp.maximum(pl.cdiv(steps, tiling.splits), pl.cdiv(FEWEST_KEYS, tiling.keys))
    if tiling.fill is None:
        return span
    return jnp.maximum(span, pl.cdiv(jnp.sum(steps), tiling.fill))


def _max_pieces(tiles: int, tiling: Tiling) -> int:
    if tiling.fill is None:
        return tiles * tiling.splits
    return min(tiles * tiling.splits, tiles + tiling.fill)


class _Children(NamedTuple):
    parent: Array
    rank: Array
    """Among those of the same parent."""
    live: Array
    firsts: Array
    """Each parent's first child."""


def _repeat(counts: Array, size: int) -> _Children:
    """Lists `counts[i]` children for each parent `i`, in order, padded to `size`."""
    ends = jnp.cumsum(counts)
    child = jnp.arange(size, dtype=jnp.int32)
    parent = jnp.sum(ends[None, :-1] <= child[:, None], axis=1, dtype=jnp.int32)
    firsts = ends - counts
    return _Children(parent, child - firsts[parent], child < ends[-1], firsts)
