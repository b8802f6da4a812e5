"""The convolution for decode rows, with channels folded as they are in the state.

A row's state and its tokens lie side by side in a buffer. A later run of its entries is the new state.
"""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax.experimental import pallas as pl
from jax.experimental.pallas import tpu as pltpu
from jaxtyping import Array, Float, Int

from hybridserve.pallas_kernels.common import mosaic_tpu
from hybridserve.pallas_kernels.common.mosaic_tpu import IN_HBM
from hybridserve.pallas_kernels.common.op import Ref
from hybridserve.pallas_kernels.common.rows import Rows, StateSlots, Windows
from hybridserve.pallas_kernels.common.states import StatePool
from hybridserve.pallas_kernels.common.tpu_ring import Copy, Ring, Transfer
from hybridserve.pallas_kernels.common.tpu_states import RowPages, StateParts

type Convolve = Callable[[Array], Array]

_TOKENS_IN_FLIGHT = 32  # a row is small, so many must be in flight to hide HBM's latency
_LEAST_BUFFERS = 4


class _Decodes(NamedTuple):
    num_rows: Int[Array, ""]
    read: Int[Array, "R"]
    write: Int[Array, "R"]


def run(
    pool: StatePool, x: Array, weight: Array, rows: Rows, slots: StateSlots, *, interpret: bool
) -> tuple[StatePool, Array]:
    def compute(_plan: _Decodes, _row: Array, inputs: Ref, convolve: Convolve, out: Ref) -> None:
        out[...] = convolve(inputs[...])

    plan = _Decodes(rows.num_decodes, slots.read, slots.write)
    pool, out = stream_rows(
        compute, pool, x[:, None], weight, name="causal_conv_decode", plan=plan, window=1, interpret=interpret
    )
    return pool, out[:, 0]


def stream_rows(
    compute: Callable[[Any, Array, Ref, Convolve, Ref], None],
    pool: StatePool,
    x: Float[Array, "R tokens channels"],
    weight: Array,
    *,
    name: str,
    plan: _Decodes | Windows,
    window: int,
    interpret: bool,
) -> tuple[StatePool, Array]:
    """Calls `compute(plan, row, inputs, convolve, out)` for each live row.

    `inputs` holds the row's state and then its tokens. The new state is taken from entry `window` on.
    """
    (num_rows, tokens, _), (history, *folded) = x.shape, pool.shape
    parts = StateParts.of(pool, pool.shape)
    depth = max(_LEAST_BUFFERS, _TOKENS_IN_FLIGHT // window)

    def kernel(
        plans: tuple[Any, RowPages], x: Ref, weight: Ref, pages: Ref, all_outs: Ref, *scratch: Ref
    ) -> None:
        (plan, row_pages), (states, inputs, outs, semaphores) = plans, scratch
        convolve = functools.partial(_convolve, weight=weight[...], width=history + 1)

        def load(row: Array, buffer: Array) -> list[Transfer]:
            state = parts.read(pages, parts.of_row(row_pages.read, row), 0, states.at[buffer])
            return [state, Copy(x.at[row], inputs.at[buffer, history:])]

        def store(row: Array, buffer: Array) -> list[Transfer]:
            state = parts.write(pages, parts.of_row(row_pages.write, row), 0, states.at[buffer])
            return [state, Copy(outs.at[buffer], all_outs.at[row])]

        def advance(row: Array, buffer: Array) -> None:
            inputs[buffer, :history] = parts.unpack(states.at[buffer])
            compute(plan, row, inputs.at[buffer], convolve, outs.at[buffer])
            parts.pack(inputs[buffer, window : window + history], states.at[buffer])

        Ring(plan.num_rows[0], load, store, semaphores).stream(advance)

    pages, out = mosaic_tpu.launch(
        kernel,
        name=name,
        plan=(plan, RowPages.of(pool, plan.read, plan.write)),
        pool=parts.pages_in(pool),
        inputs=[
            (x.reshape(num_rows, tokens, *folded), IN_HBM),
            (weight.reshape(-1, *folded), pl.BlockSpec()),
        ],
        outputs=[(jax.ShapeDtypeStruct((num_rows, tokens, *folded), x.dtype), IN_HBM)],
        scratch=[
            parts.buffers(depth),
            pltpu.VMEM((depth, history + tokens, *folded), x.dtype),
            pltpu.VMEM((depth, tokens, *folded), x.dtype),
            pltpu.SemaphoreType.DMA((depth,)),
        ],
        interpret=interpret,
    )
    return pool.with_pages(pages), out.reshape(x.shape)


def _convolve(inputs: Array, weight: Array, width: int) -> Array:
    """The output at each of `inputs` that has a whole history before it."""
    count, wide = len(inputs) - width + 1, inputs.astype(jnp.float32)
    first, *others = (wide[tap : tap + count] * weight[tap] for tap in range(width))
    if len(weight) > width:
        first += weight[width]
    return jax.nn.silu(sum(others, first)).astype(inputs.dtype)
