"""The convolution for decode rows, with channels folded as they are in the pool.

A row's state and its tokens are copied side by side into a buffer. Copying back a later run of its
entries advances the state, so for one token the vector unit only computes the output.
"""

import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax.experimental import pallas as pl
from jax.experimental.pallas import tpu as pltpu
from jaxtyping import Array, Float

from hybridserve.pallas_kernels.common import mosaic_tpu
from hybridserve.pallas_kernels.common.mosaic_tpu import IN_HBM
from hybridserve.pallas_kernels.common.op import Ref
from hybridserve.pallas_kernels.common.rows import Rows, StateSlots, Windows
from hybridserve.pallas_kernels.common.tpu_ring import Ring, SlotPlan, Transfer, read_state, write_state

type Convolve = Callable[[Array], Array]

_TOKENS_IN_FLIGHT = 32  # a row is small, so many must be in flight to hide HBM's latency
_LEAST_BUFFERS = 4


def run(
    pool: Array, x: Array, weight: Array, rows: Rows, slots: StateSlots, *, interpret: bool
) -> tuple[Array, Array]:
    def compute(_plan: SlotPlan, _row: Array, inputs: Ref, convolve: Convolve, out: Ref) -> None:
        out[...] = convolve(inputs[...])

    plan = SlotPlan(rows.num_decodes, slots.read, slots.write)
    pool, out = stream_rows(
        compute, pool, x[:, None], weight, name="causal_conv_decode", plan=plan, window=1, interpret=interpret
    )
    return pool, out[:, 0]


def stream_rows(
    compute: Callable[[Any, Array, Ref, Convolve, Ref], None],
    pool: Array,
    x: Float[Array, "R tokens channels"],
    weight: Array,
    *,
    name: str,
    plan: SlotPlan | Windows,
    window: int,
    interpret: bool,
) -> tuple[Array, Array]:
    """Calls `compute(plan, row, inputs, convolve, out)` for each live row.

    `inputs` holds the row's state and then its tokens. The new state is taken from entry `window` on.
    """
    (num_rows, tokens, _), (_, history, *folded) = x.shape, pool.shape
    depth = max(_LEAST_BUFFERS, _TOKENS_IN_FLIGHT // window)

    def kernel(
        plan: Any, x: Ref, weight: Ref, pool: Ref, all_outs: Ref, inputs: Ref, outs: Ref, semaphores: Ref
    ) -> None:
        convolve = functools.partial(_convolve, weight=weight[...], width=history + 1)

        def load(row: Array, buffer: Array) -> list[Transfer]:
            state = read_state(pool, plan.read[row], slice(None), inputs.at[buffer, :history])
            return [state, Transfer(x.at[row], inputs.at[buffer, history:])]

        def store(row: Array, buffer: Array) -> list[Transfer]:
            state = inputs.at[buffer, window : window + history]
            out = Transfer(outs.at[buffer], all_outs.at[row])
            return [write_state(state, pool, plan.write[row], slice(None)), out]

        ring = Ring(plan.num_rows[0], load, store, semaphores)
        ring.stream(lambda row, buffer: compute(plan, row, inputs.at[buffer], convolve, outs.at[buffer]))

    pool, out = mosaic_tpu.launch(
        kernel,
        name=name,
        plan=plan,
        pool=pool,
        inputs=[
            (x.reshape(num_rows, tokens, *folded), IN_HBM),
            (weight.reshape(-1, *folded), pl.BlockSpec()),
        ],
        outputs=[(jax.ShapeDtypeStruct((num_rows, tokens, *folded), x.dtype), IN_HBM)],
        scratch=[
            pltpu.VMEM((depth, history + tokens, *folded), x.dtype),
            pltpu.VMEM((depth, tokens, *folded), x.dtype),
            pltpu.SemaphoreType.DMA((depth,)),
        ],
        interpret=interpret,
    )
    return pool, out.reshape(x.shape)


def _convolve(inputs: Array, weight: Array, width: int) -> Array:
    """The output at each of `inputs` that has a whole history before it."""
    count, wide = len(inputs) - width + 1, inputs.astype(jnp.float32)
    first, *others = (wide[tap : tap + count] * weight[tap] for tap in range(width))
    if len(weight) > width:
        first += weight[width]
    return jax.nn.silu(sum(others, first)).astype(inputs.dtype)
