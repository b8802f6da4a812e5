"""The convolution for decode rows, with channels folded as they are in the pool.

A row's state and its token are copied side by side into a window. Copying back all but the oldest
entry advances the state, so the vector unit only computes the output.
"""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax.experimental import pallas as pl
from jax.experimental.pallas import tpu as pltpu
from jaxtyping import Array, Int

from hybridserve.pallas_kernels import mosaic_tpu
from hybridserve.pallas_kernels.mosaic_tpu import IN_HBM, Ref
from hybridserve.pallas_kernels.rows import Rows, StateSlots
from hybridserve.pallas_kernels.tpu_ring import Ring, Transfer, read_state, write_state

_BUFFERS = 32  # a state is small, so many must be in flight to hide HBM's latency


class _Plan(NamedTuple):
    num_decodes: Int[Array, ""]
    read: Int[Array, "R"]
    write: Int[Array, "R"]


def run(
    pool: Array, x: Array, weight: Array, rows: Rows, slots: StateSlots, *, interpret: bool
) -> tuple[Array, Array]:
    folded = pool.shape[2:]
    pool, out = mosaic_tpu.launch(
        _kernel,
        name="causal_conv_decode",
        plan=_Plan(rows.num_decodes, slots.read, slots.write),
        pool=pool,
        inputs=[(x.reshape(-1, *folded), IN_HBM), (weight.reshape(-1, *folded), pl.BlockSpec())],
        outputs=[(jax.ShapeDtypeStruct((len(x), *folded), x.dtype), IN_HBM)],
        scratch=[
            pltpu.VMEM((_BUFFERS, len(weight), *folded), x.dtype),
            pltpu.VMEM((_BUFFERS, *folded), x.dtype),
            pltpu.SemaphoreType.DMA((_BUFFERS,)),
        ],
        interpret=interpret,
    )
    return pool, out.reshape(x.shape)


def _kernel(
    plan: _Plan, x: Ref, weight: Ref, pool: Ref, all_outs: Ref, windows: Ref, outs: Ref, semaphores: Ref
) -> None:
    history = pool.shape[1]
    taps = weight[...]

    def load(row: Array, buffer: Array) -> list[Transfer]:
        state = read_state(pool, plan.read[row], slice(None), windows.at[buffer, :history])
        return [state, Transfer(x.at[row], windows.at[buffer, history])]

    def store(row: Array, buffer: Array) -> list[Transfer]:
        state = write_state(windows.at[buffer, 1:], pool, plan.write[row], slice(None))
        return [state, Transfer(outs.at[buffer], all_outs.at[row])]

    def compute(_: Array, buffer: Array) -> None:
        total = jnp.sum(windows[buffer].astype(jnp.float32) * taps, axis=0)
        outs[buffer] = jax.nn.silu(total).astype(outs.dtype)

    Ring(plan.num_decodes[0], load, store, semaphores).stream(compute)
