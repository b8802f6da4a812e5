"""Convolves both windows of a row in registers, and keeps the inputs that end at its last accepted token.

A block loads a row's tokens all at once, dead ones too, which is quicker than a wait for each live one.
The convolution is causal, so those reach only dead outputs. A thread replaces only the stored inputs that it
has itself read. The gates are further strips, which are only passed on.
"""

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jaxtyping import Array

from hybridserve.pallas_kernels.causal_conv.gpu_strips import (
    Filter,
    KeptTokens,
    Strip,
    as_filter,
    convolve,
    launch,
    row_strips,
    unsupported,
)
from hybridserve.pallas_kernels.common.conv_inputs import ConvInputs, ConvPart
from hybridserve.pallas_kernels.common.gpu_states import Pieces, SlotPages
from hybridserve.pallas_kernels.common.mosaic_gpu import stride_over
from hybridserve.pallas_kernels.common.op import Ref
from hybridserve.pallas_kernels.common.rows import NULL_SLOT, Windows
from hybridserve.pallas_kernels.common.states import PoolPair

__all__ = ["run", "unsupported"]


def run(
    pools: PoolPair,
    x: Array,
    inputs: ConvInputs,
    weight: Array,
    windows: Windows,
    bias: Array | None = None,
    *,
    interpret: bool,
) -> tuple[PoolPair, tuple[Array, ...]]:
    (num_rows, window, _), past, channels = x.shape, len(weight) - 1, inputs.channels
    page_sizes = [pool.page.holds(pool.dtype) for pool in (pools.first, pools.second)]
    state_pages = Pieces(pools.first, (1, page_sizes[0]))
    window_pages = state_pages if pools.shares_pages else Pieces(pools.second, (1, page_sizes[1]))
    placed = zip((*inputs.parts, ConvPart(inputs.gates)), (*inputs.offsets, window * channels), strict=True)
    parts = [row_strips(part, offset, inputs, page_sizes[0], interpret) for part, offset in placed]
    out_refs = [jax.new_ref(lax.empty((num_rows, 2 * window, s.part.columns.count), x.dtype)) for s in parts]

    def visit(
        part: int,
        strip: Strip,
        item: Array,
        step: int,
        table: tuple[Ref, ...],
        slots: list[list[SlotPages]],
        x_ref: Ref,
        refs: Filter,
    ) -> None:
        is_gates = part == len(inputs.parts)
        kept = KeptTokens(window_pages, strip, window, inputs.gates.count if is_gates else channels)
        states = KeptTokens(state_pages, strip, 0 if is_gates else past, channels)

        def take(row: Array, is_live: Array | bool) -> None:
            accepted, length = (ref[row] for ref in table[1:])
            source, target = (states.locate(pages, row) for pages in slots[0])
            kept_source, kept_target = (kept.locate(pages, row) for pages in slots[1])
            previous, stored = kept.read(kept_source), [] if is_gates else states.read(source)

            def convolved(fresh: list[Array]) -> Array:
                earlier, weights, state = stored + previous, strip.load_filter(refs), stored
                for count in range(1, window + 1):  # selects, since loads would not cross a branch
                    state = [
                        jnp.where(accepted == count, *pair)
                        for pair in zip(earlier[count:], state, strict=False)
                    ]
                states.write(target, lambda: state)
                outputs = convolve(earlier, weights), convolve(state + fresh, weights)
                return strip.finished(jnp.concatenate(outputs))

            @pl.when(is_live & ((accepted + length > 0) | (kept_target[0][0] != NULL_SLOT)))
            def _() -> None:
                fresh = strip.load_tokens(x_ref.at[row])
                strip.store(
                    out_refs[part].at[row],
                    jnp.concatenate(previous + fresh) if is_gates else convolved(fresh),
                )
                kept.write(kept_target, lambda: fresh)

        stride_over(take, item, step, table[0][0], num_rows)

    table = windows.num_rows.reshape(1), windows.accepted, windows.lengths
    slots = [
        [SlotPages.of(pool, at) for at in (windows.read, windows.write)]
        for pool in (pools.first, pools.other)
    ]
    launch(visit, parts, num_rows, "causal_conv_verify", interpret)(table, slots, x, as_filter(weight, bias))
    pools = pools.with_first(state_pages.updated_pool())
    if not pools.shares_pages:
        pools = pools.with_second(window_pages.updated_pool())
    return pools, tuple(map(jax.freeze, out_refs))
