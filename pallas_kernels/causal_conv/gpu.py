"""The convolution as two kernels of plain vector loads and stores, for every GPU from Ampere on.

The first convolves the flat token axis in parallel tiles and ignores rows, which is right for all
but each row's first `width - 1` tokens. The second redoes those from the row's state and writes the
row's new states, so the block that reads a slot is the only one that may write it. A step with no
prefill rows needs only the second.
"""

import functools
import math
from collections.abc import Callable

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu
from jaxtyping import Array

from hybridserve.pallas_kernels import mosaic_gpu
from hybridserve.pallas_kernels.mosaic_gpu import Ref, load, store
from hybridserve.pallas_kernels.rows import NULL_SLOT, Rows, StateSlots, split_into_chunks
from hybridserve.pallas_kernels.shapes import ConvShape

_THREADS = 128
_CHANNELS_PER_THREAD = 4
"""Eight would take twice the registers, and leave too few blocks to hide latency."""
_TILE_TOKENS = 8
_MAX_BLOCKS = 4096
"""A block that takes several tiles loads its weights once."""


class _Strips:
    """Gives each block a strip of channels, and each of its threads the same few of every token."""

    def __init__(self, channels: int, items: int, interpret: bool) -> None:
        vector = math.gcd(pl.cdiv(channels, _THREADS), _CHANNELS_PER_THREAD)
        # The interpreter ignores layouts and pays by the block, so a tiny model's channels are one strip.
        is_tiny = channels < _THREADS * _CHANNELS_PER_THREAD or channels % _THREADS
        self.width = channels if interpret and is_tiny else _THREADS * vector
        self.count = channels // self.width
        self.blocks = mosaic_gpu.grid_size(min(items, pl.cdiv(_MAX_BLOCKS, self.count)), interpret)
        self.interpret = interpret
        self.layout = plgpu.Layout.TILED(
            plgpu.Tiling(((1, _THREADS * vector), (32 * vector,), (vector,))),
            warp_dims=(-3,),
            lane_dims=(-2,),
            vector_dim=-1,
        )

    def launch(self, kernel: Callable[..., None], name: str) -> Callable[..., object]:
        return plgpu.kernel(
            kernel,
            grid=(self.blocks, self.count),
            grid_names=("block", "strip"),
            kernel_name=name,
            # No thread touches another's channels, so stores need no barriers.
            compiler_params=mosaic_gpu.compiler_params(unsafe_no_auto_barriers=True),
            interpret=mosaic_gpu.interpret_params(self.interpret),
        )

    def load(self, ref: Ref) -> list[Array]:
        """This block's strip of each of `ref`'s rows."""
        tile = load(self._strip_of(ref), self.layout)
        return [tile[row : row + 1] for row in range(len(tile))]

    def store(self, ref: Ref, tokens: list[Array]) -> None:
        store(self._strip_of(ref), jnp.concatenate(tokens))

    def zeros(self, tokens: int, dtype: jnp.dtype) -> list[Array]:
        return [plgpu.layout_cast(jnp.zeros((1, self.width), dtype), self.layout)] * tokens

    def _strip_of(self, ref: Ref) -> Ref:
        return ref.at[:, pl.ds(lax.axis_index("strip") * self.width, self.width)]


def unsupported(shape: ConvShape, device: jax.Device) -> str | None:
    if shape.channels % _THREADS:
        return f"needs a multiple of {_THREADS} channels"
    return mosaic_gpu.needs_nvidia(device)


def run(
    pool: Array, x: Array, weight: Array, rows: Rows, slots: StateSlots, *, interpret: bool
) -> tuple[Array, Array]:
    pool_ref = jax.new_ref(pool.reshape(*pool.shape[:2], -1))
    out_ref = jax.new_ref(lax.empty(x.shape, x.dtype))
    if not rows.decode_only and len(x) >= len(weight):
        _convolve_tiles(out_ref, x, weight, rows, interpret)
    _open_and_close_rows(pool_ref, out_ref, x, weight, rows, slots, interpret)
    return jax.freeze(pool_ref).reshape(pool.shape), jax.freeze(out_ref)


def _convolve_tiles(out_ref: Ref, x: Array, weight: Array, rows: Rows, interpret: bool) -> None:
    """Writes the output of every prefill token that needs no state, and nonsense for the rest."""
    tile = math.gcd(_TILE_TOKENS, len(x))
    strips = _Strips(x.shape[1], len(x) // tile, interpret)

    def kernel(span_ref: Ref, x_ref: Ref, weight_ref: Ref) -> None:
        first, end = (lax.div(span_ref[0], tile) + lax.axis_index("block")) * tile, span_ref[1]

        @pl.when(first < end)
        def _() -> None:
            weights = strips.load(weight_ref)

            @pl.loop(first, end, step=strips.blocks * tile)
            def _(start: Array) -> None:
                inputs = []
                for offset in range(1 - len(weight), 0):
                    inputs += strips.load(x_ref.at[pl.ds(jnp.maximum(start + offset, 0), 1)])
                inputs += strips.load(x_ref.at[pl.ds(start, tile)])
                strips.store(out_ref.at[pl.ds(start, tile)], _convolve(inputs, weights))

    end = jnp.max(jnp.where(rows.lengths > 0, rows.starts + rows.lengths, 0))
    strips.launch(kernel, "causal_conv_tiles")(jnp.stack([rows.num_decodes, end]), x, weight)


def _open_and_close_rows(
    pool_ref: Ref, out_ref: Ref, x: Array, weight: Array, rows: Rows, slots: StateSlots, interpret: bool
) -> None:
    """Writes the outputs that depend on each row's state, then the row's snapshots and final state."""
    strips = _Strips(x.shape[1], len(rows.starts), interpret)
    opening = 1 if rows.decode_only else min(len(weight) - 1, len(x))

    def kernel(table: dict[str, Ref], x_ref: Ref, weight_ref: Ref) -> None:
        @pl.loop(lax.axis_index("block"), table["count"][0], step=strips.blocks)
        def _(row: Array) -> None:
            start, length, read, write = (table[name][row] for name in ("start", "length", "read", "write"))

            def save(slot: Array, inputs: list[Array], covered: Array) -> None:
                @pl.when(slot != NULL_SLOT)
                def _() -> None:
                    late_ref = None if rows.decode_only or len(x) == opening else x_ref
                    state = _state_after(strips, inputs, opening, late_ref, start, covered)
                    strips.store(pool_ref.at[slot], state)

            @pl.when(length > 0)
            def _() -> None:
                inputs = _read_state(strips, pool_ref, read)
                for offset in range(opening):
                    inputs += strips.load(x_ref.at[pl.ds(start + jnp.minimum(offset, length - 1), 1)])
                for offset, output in enumerate(_convolve(inputs, strips.load(weight_ref))):
                    token_ref = out_ref.at[pl.ds(start + offset, 1)]
                    pl.when(offset < length)(functools.partial(strips.store, token_ref, [output]))
                save(write, inputs, length)
                if not rows.decode_only:

                    @pl.loop(table["first_piece"][row], table["first_piece"][row + 1])
                    def _(piece: Array) -> None:
                        save(table["snapshot"][piece], inputs, table["piece_end"][piece] - start)

    strips.launch(kernel, "causal_conv_rows")(_row_table(rows, slots), x, weight)


def _read_state(strips: _Strips, pool_ref: Ref, slot: Array) -> list[Array]:
    return lax.cond(
        slot == NULL_SLOT,
        lambda: strips.zeros(pool_ref.shape[1], pool_ref.dtype),
        lambda: strips.load(pool_ref.at[slot]),
    )


def _state_after(
    strips: _Strips, inputs: list[Array], opening: int, x_ref: Ref | None, start: Array, covered: Array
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


def _row_table(rows: Rows, slots: StateSlots) -> dict[str, Array]:
    table = {
        "count": jnp.reshape(rows.num_rows, 1),
        "start": rows.starts,
        "length": rows.lengths,
        "read": slots.read,
        "write": slots.write,
    }
    if not rows.decode_only:
        # A piece is a run of a row's tokens that ends at a snapshot or at the row's end.
        pieces = split_into_chunks(rows, slots.snapshot, size=len(slots.snapshot))
        table["first_piece"] = pieces.row_bounds
        table["piece_end"] = pieces.starts + pieces.lengths
        table["snapshot"] = pieces.snapshot
    return table


def _convolve(inputs: list[Array], weights: list[Array]) -> list[Array]:
    """One output for each full window of `inputs`."""
    wide = [token.astype(jnp.float32) for token in inputs]
    outputs = []
    for first in range(len(inputs) - len(weights) + 1):
        head, *rest = (token * weight for token, weight in zip(wide[first:], weights, strict=False))
        total = sum(rest, head)
        outputs.append((total / (1 + jnp.exp(-total))).astype(inputs[0].dtype))
    return outputs
