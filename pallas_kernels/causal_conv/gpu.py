"""The convolution as two kernels of plain vector loads and stores, for every GPU from Ampere on.

The first convolves the flat token axis in parallel tiles and ignores rows, which is right for all
but each row's first `width - 1` tokens. The second redoes those from the row's state and writes the
row's new states, so the block that reads a slot is the only one that may write it. A step with no
prefill rows needs only the second.

Both read their columns of the projection in place, and write each part as the recurrence takes it.
"""

import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu
from jaxtyping import Array

from hybridserve.pallas_kernels.causal_conv.gpu_strips import (
    THREADS,
    Filter,
    KeptTokens,
    Strip,
    Strips,
    aligned_vector,
    as_filter,
    convolve,
    launch,
    row_strips,
    unsupported,
)
from hybridserve.pallas_kernels.common.conv_inputs import ConvInputs, ConvPart
from hybridserve.pallas_kernels.common.gpu_states import Pieces
from hybridserve.pallas_kernels.common.mosaic_gpu import load, stride_over
from hybridserve.pallas_kernels.common.op import Ref
from hybridserve.pallas_kernels.common.rows import NULL_SLOT, Rows, StateSlots, split_into_chunks
from hybridserve.pallas_kernels.common.states import StatePool

__all__ = ["TILES", "run", "unsupported"]

TILES = {"tile_tokens": (8, 4, 16)}
"""For each warp."""
_WARPS, _LANES = 4, 32


def run(
    pool: StatePool,
    x: Array,
    inputs: ConvInputs,
    weight: Array,
    rows: Rows,
    slots: StateSlots,
    bias: Array | None = None,
    *,
    interpret: bool,
    tile_tokens: int = TILES["tile_tokens"][0],
) -> tuple[StatePool, tuple[Array, ...]]:
    out_refs = [jax.new_ref(lax.empty((len(x), part.columns.count), x.dtype)) for part in inputs.parts]
    taps, past = as_filter(weight, bias), len(weight) - 1
    per_warp = min(tile_tokens, (len(x) - past) // _WARPS)
    opening = 1 if rows.decode_only else past if per_warp > 0 else len(x)
    if not rows.decode_only and per_warp > 0:
        _convolve_tiles(out_refs, x, inputs, taps, rows, per_warp, interpret)
    pool = _open_and_close_rows(pool, out_refs, x, inputs, taps, rows, slots, opening, interpret)
    return pool, tuple(map(jax.freeze, out_refs))


def _convolve_tiles(
    out_refs: list[Ref],
    x: Array,
    inputs: ConvInputs,
    taps: Filter,
    rows: Rows,
    per_warp: int,
    interpret: bool,
) -> None:
    """Writes the output of every prefill token that needs no state, and nonsense for the rest.

    The tiles end with the bucket. The few tokens before the first get an overlapping tile, in its block.
    """
    tile, past = _WARPS * per_warp, len(taps.weight) - 1
    origin = past + (len(x) - past) % tile

    def visit(part: int, strip: Strip, item: Array, step: int, span: Ref, x_ref: Ref, refs: Filter) -> None:
        first, end = origin + (lax.div(jnp.maximum(span[0] - origin, 0), tile) + item) * tile, span[1]
        first -= jnp.where((item == 0) & (span[0] < origin), step * tile, 0)
        width, layout = strip.strips.width, strip.strips.layout

        def spread(ref: Ref, row: int) -> Array:
            vector = load(ref.at[row, pl.ds(strip.channel, width)], layout.reduce(0))
            return plgpu.layout_cast(lax.broadcast_in_dim(vector, (tile, width), (1,)), layout)

        @pl.when(first < end)
        def _() -> None:
            bias = None if refs.bias is None else spread(refs.bias, 0)
            weights = Filter([spread(refs.weight, tap) for tap in range(past + 1)], bias)

            @pl.loop(first, end, step=step * tile)
            def _(start: Array) -> None:
                start = jnp.maximum(start, past)
                reach = x_ref.at[pl.ds(start - past, past + tile)]
                shifted = [strip.load(reach.at[pl.ds(tap, tile)]) for tap in range(past + 1)]
                strip.store(out_refs[part].at[pl.ds(start, tile)], strip.finished(convolve(shifted, weights)))

    parts = [
        _tile_strips(*pair, inputs, per_warp, interpret)
        for pair in zip(inputs.parts, inputs.offsets, strict=True)
    ]
    end = jnp.max(jnp.where(rows.lengths > 0, rows.starts + rows.lengths, 0))
    span = jnp.stack([rows.num_decodes * rows.window, end])
    launch(visit, parts, pl.cdiv(len(x), tile), "causal_conv_tiles", interpret)(span, x, taps)


def _tile_strips(part: ConvPart, offset: int, inputs: ConvInputs, per_warp: int, interpret: bool) -> Strips:
    """Each warp has a run of tokens, so it sums a head's squares alone, and its taps share most loads."""
    vector = aligned_vector(part, inputs)
    layout = plgpu.Layout.TILED(
        plgpu.Tiling(((_WARPS * per_warp, _LANES * vector), (per_warp, _LANES * vector), (vector,))),
        warp_dims=(-5,),
        lane_dims=(-2,),
        vector_dim=-1,
    )
    width = part.head_dim or (part.columns.size if interpret else THREADS)
    return Strips(part, offset, width, layout, width)


def _open_and_close_rows(
    pool: StatePool,
    out_refs: list[Ref],
    x: Array,
    inputs: ConvInputs,
    taps: Filter,
    rows: Rows,
    slots: StateSlots,
    opening: int,
    interpret: bool,
) -> StatePool:
    """Writes the outputs of each row's first `opening` tokens, then the row's snapshots and final state."""
    page = pool.page.holds(pool.dtype)
    pages = Pieces(pool, (1, page))

    def visit(
        part: int, strip: Strip, item: Array, step: int, table: dict[str, Ref], x_ref: Ref, refs: Filter
    ) -> None:
        states = KeptTokens(pages, strip, pool.shape[0], inputs.channels)
        late_ref = None if rows.decode_only or len(x) == opening else x_ref

        def take(row: Array, _is_live: Array | bool) -> None:
            """A dead row has no tokens, and null slots."""
            start, length = row if rows.decode_only else table["start"][row], table["length"][row]
            source, target = states.locate(table["read"], row), states.locate(table["write"], row)
            stored = states.read(source)

            def save(where: list[list[Array]], tokens: list[Array], covered: Array) -> None:
                states.write(where, lambda: _state_after(strip, tokens, opening, late_ref, start, covered))

            @pl.when((length > 0) | (target[0][0] != NULL_SLOT))  # so that the target is loaded early
            def _() -> None:
                tokens = list(stored)
                for offset in range(opening):
                    tokens += strip.load_tokens(x_ref.at[pl.ds(start + jnp.minimum(offset, length - 1), 1)])
                outputs = strip.finished(convolve(tokens, strip.load_filter(refs)))
                for offset in range(opening):
                    token_ref, output = (
                        out_refs[part].at[pl.ds(start + offset, 1)],
                        outputs[offset : offset + 1],
                    )
                    pl.when(offset < length)(functools.partial(strip.store, token_ref, output))
                save(target, tokens, length)
                if not rows.decode_only:

                    @pl.loop(table["first_piece"][row], table["first_piece"][row + 1])
                    def _(piece: Array) -> None:
                        snapshot = states.locate(table["snapshot"], piece)
                        save(snapshot, tokens, table["piece_end"][piece] - start)

        stride_over(take, item, step, table["count"][0], len(rows.starts))

    parts = [
        row_strips(*pair, inputs, page, interpret) for pair in zip(inputs.parts, inputs.offsets, strict=True)
    ]
    launch(visit, parts, len(rows.starts), "causal_conv_rows", interpret)(
        _row_table(rows, slots, pages), x, taps
    )
    return pages.updated_pool()


def _state_after(
    strip: Strip, inputs: list[Array], opening: int, x_ref: Ref | None, start: Array, covered: Array
) -> list[Array]:
    """The state after a row's first `covered` tokens.

    `inputs` is the row's old state and its first `opening` tokens. `x_ref` is None if it has no others.
    """
    past = len(inputs) - opening
    cases: list[Callable[[], list[Array]]] = [
        functools.partial(list, inputs[count : count + past]) for count in range(1, opening + 1)
    ]
    if x_ref is not None:
        cases.append(lambda: strip.load_tokens(x_ref.at[pl.ds(start + covered - past, past)]))
    return lax.switch(covered - 1, cases)


def _row_table(rows: Rows, slots: StateSlots, pool: Pieces) -> dict[str, Any]:
    table: dict[str, Any] = {
        "count": jnp.reshape(rows.num_rows, 1),
        "start": rows.starts,
        "length": rows.lengths,
        "read": pool.pages_of(slots.read),
        "write": pool.pages_of(slots.write),
    }
    if not rows.decode_only:
        # A piece is a run of a row's tokens that ends at a snapshot or at the row's end.
        pieces = split_into_chunks(rows, slots.snapshot, size=len(slots.snapshot))
        table["first_piece"] = pieces.row_bounds
        table["piece_end"] = pieces.starts + pieces.lengths
        table["snapshot"] = pool.pages_of(pieces.snapshot)
    return table
