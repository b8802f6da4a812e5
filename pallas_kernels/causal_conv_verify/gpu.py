"""Convolves both windows of a row in registers, and keeps the inputs that end at its last accepted token.

A block loads a row's tokens all at once, dead ones too, which is quicker than a wait for each live one.
The convolution is causal, so those reach only dead outputs.
"""

import functools

import jax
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
from hybridserve.pallas_kernels.common.gpu_states import SlotPages
from hybridserve.pallas_kernels.common.op import Ref
from hybridserve.pallas_kernels.common.rows import NULL_SLOT, Windows
from hybridserve.pallas_kernels.common.states import StatePool

__all__ = ["run", "unsupported"]


def run(
    pool: StatePool, x: Array, weight: Array, windows: Windows, bias: Array | None = None, *, interpret: bool
) -> tuple[StatePool, Array]:
    num_rows, span, _ = x.shape
    window, past = span // 2, len(weight) - 1
    strips = Strips(pool, num_rows, interpret)
    kept = ConvStates(pool, strips)
    out_ref = jax.new_ref(lax.empty(x.shape, x.dtype))

    def kernel(
        count: Ref, table: tuple[Ref, ...], pages: list[SlotPages], x_ref: Ref, filter_refs: Filter
    ) -> None:
        @pl.loop(lax.axis_index("block"), count[0], step=strips.blocks)
        def _(row: Array) -> None:
            accepted, length = (ref[row] for ref in table)
            source, target = (kept.locate(ref, row) for ref in pages)

            @pl.when((accepted + length > 0) | (target[0] != NULL_SLOT))
            def _() -> None:
                tokens, weights = strips.load(x_ref.at[row]), strips.load_filter(filter_refs)
                earlier = kept.read(source) + tokens[:window]
                states = [earlier[count : count + past] for count in range(window + 1)]
                state = lax.switch(accepted, [functools.partial(list, state) for state in states])
                kept.write(target, lambda: state)
                outputs = convolve(earlier, weights) + convolve(state + tokens[window:], weights)
                strips.store(out_ref.at[row], outputs)

    table = windows.num_rows.reshape(1), (windows.accepted, windows.lengths)
    pages = [kept.pieces.pages_of(slots) for slots in (windows.read, windows.write)]
    strips.launch(kernel, "causal_conv_verify")(*table, pages, x, as_filter(weight, bias))
    return kept.pieces.updated_pool(), jax.freeze(out_ref)
