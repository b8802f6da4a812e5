"""The convolution as two kernels of plain vector loads and stores, for every GPU from Ampere on.

The first convolves the flat token axis in parallel tiles and ignores rows, which is right for all
but each row's first `width - 1` tokens. The second redoes those from the row's state and writes the
row's new states, so the block that reads a slot is the only one that may write it. A step with no
prefill rows needs only the second.
"""

import functools
import math
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jaxtyping import Array

from hybridserve.pallas_kernels.causal_conv.gpu_strips import (
    ConvStates,
    Filter,
    Strips,
    as_filter,
    convolve,
    unsupported,
)
from hybridserve.pallas_kernels.common.gpu_states import Pieces
from hybridserve.pallas_kernels.common.op import Ref
from hybridserve.pallas_kernels.common.rows import Rows, StateSlots, split_into_chunks
from hybridserve.pallas_kernels.common.states import StatePool

__all__ = ["TILES", "run", "unsupported"]

TILES = {"tile_tokens": (8, 4, 16)}


def run(
    pool: StatePool,
    x: Array,
    weight: Array,
    rows: Rows,
    slots: StateSlots,
    bias: Array | None = None,
    *,
    interpret: bool,
    tile_tokens: int = TILES["tile_tokens"][0],
) -> tuple[StatePool, Array]:
    out_ref = jax.new_ref(lax.empty(x.shape, x.dtype))
    taps = as_filter(weight, bias)
    if not rows.decode_only and len(x) >= len(weight):
        _convolve_tiles(pool, out_ref, x, taps, rows, tile_tokens, interpret)
    pool = _open_and_close_rows(pool, out_ref, x, taps, rows, slots, interpret)
    return pool, jax.freeze(out_ref)


def _convolve_tiles(
    pool: StatePool, out_ref: Ref, x: Array, taps: Filter, rows: Rows, tile_tokens: int, interpret: bool
) -> None:
    """Writes the output of every prefill token that needs no state, and nonsense for the rest."""
    tile = math.gcd(tile_tokens, len(x))
    strips = Strips(pool, len(x) // tile, interpret)

    def kernel(span_ref: Ref, x_ref: Ref, filter_refs: Filter) -> None:
        first, end = (lax.div(span_ref[0], tile) + lax.axis_index("block")) * tile, span_ref[1]

        @pl.when(first < end)
        def _() -> None:
            weights = strips.load_filter(filter_refs)

            @pl.loop(first, end, step=strips.blocks * tile)
            def _(start: Array) -> None:
                inputs = []
                for offset in range(1 - len(taps.weight), 0):
                    inputs += strips.load(x_ref.at[pl.ds(jnp.maximum(start + offset, 0), 1)])
                inputs += strips.load(x_ref.at[pl.ds(start, tile)])
                strips.store(out_ref.at[pl.ds(start, tile)], convolve(inputs, weights))

    end = jnp.max(jnp.where(rows.lengths > 0, rows.starts + rows.lengths, 0))
    strips.launch(kernel, "causal_conv_tiles")(jnp.stack([rows.num_decodes * rows.window, end]), x, taps)


def _open_and_close_rows(
    pool: StatePool, out_ref: Ref, x: Array, taps: Filter, rows: Rows, slots: StateSlots, interpret: bool
) -> StatePool:
    """Writes the outputs that depend on each row's state, then the row's snapshots and final state."""
    strips = Strips(pool, len(rows.starts), interpret)
    states = ConvStates(pool, strips)
    opening = 1 if rows.decode_only else min(len(taps.weight) - 1, len(x))

    def kernel(table: dict[str, Ref], x_ref: Ref, filter_refs: Filter) -> None:
        @pl.loop(lax.axis_index("block"), table["count"][0], step=strips.blocks)
        def _(row: Array) -> None:
            start, length = table["start"][row], table["length"][row]
            source, target = states.locate(table["read"], row), states.locate(table["write"], row)

            def save(pieces: list[Array], inputs: list[Array], covered: Array) -> None:
                late_ref = None if rows.decode_only or len(x) == opening else x_ref
                states.write(pieces, lambda: _state_after(strips, inputs, opening, late_ref, start, covered))

            @pl.when(length > 0)
            def _() -> None:
                inputs = states.read(source)
                for offset in range(opening):
                    inputs += strips.load(x_ref.at[pl.ds(start + jnp.minimum(offset, length - 1), 1)])
                for offset, output in enumerate(convolve(inputs, strips.load_filter(filter_refs))):
                    token_ref = out_ref.at[pl.ds(start + offset, 1)]
                    pl.when(offset < length)(functools.partial(strips.store, token_ref, [output]))
                save(target, inputs, length)
                if not rows.decode_only:

                    @pl.loop(table["first_piece"][row], table["first_piece"][row + 1])
                    def _(piece: Array) -> None:
                        snapshot = states.locate(table["snapshot"], piece)
                        save(snapshot, inputs, table["piece_end"][piece] - start)

    strips.launch(kernel, "causal_conv_rows")(_row_table(rows, slots, states.pieces), x, taps)
    return states.pieces.updated_pool()


def _state_after(
    strips: Strips, inputs: list[Array], opening: int, x_ref: Ref | None, start: Array, covered: Array
) -> list[Array]:
    """The state after a row's first `covered` tokens.

    `inputs` is the row's old state and its first `opening` tokens. `x_ref` is None if it has no others.
    """
    past = len(inputs) - opening
    cases: list[Callable[[], list[Array]]] = [
        functools.partial(list, inputs[count : count + past]) for count in range(1, opening + 1)
    ]
    if x_ref is not None:
        cases.append(lambda: strips.load(x_ref.at[pl.ds(start + covered - past, past)]))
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
