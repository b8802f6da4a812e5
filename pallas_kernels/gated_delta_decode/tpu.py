"""The gated delta rule for decode rows on a TPU, bound by the bandwidth of HBM.

States stream through a ring of buffers, a block of heads at a time, and are updated there in float32.
"""

import functools
import math
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax.experimental import pallas as pl
from jax.experimental.pallas import tpu as pltpu
from jaxtyping import Array, Float, Int

from hybridserve.pallas_kernels import mosaic_tpu
from hybridserve.pallas_kernels.mosaic_tpu import IN_HBM, Ref, iota, matmul, quotient, remainder
from hybridserve.pallas_kernels.rows import Rows, StateSlots
from hybridserve.pallas_kernels.shapes import DeltaShape
from hybridserve.pallas_kernels.tpu_ring import Ring, Transfer, read_state, write_state

_BLOCK_ELEMENTS = 8 * 128 * 128
_BUFFERS = 8


class _Plan(NamedTuple):
    num_decodes: Int[Array, ""]
    read: Int[Array, "R"]
    write: Int[Array, "R"]


def unsupported(shape: DeltaShape, device: jax.Device) -> str | None:
    narrow = mosaic_tpu.unfilled_lanes("a head", shape.key_dim, shape.value_dim)
    return narrow or mosaic_tpu.unsupported(device, shape.dtype)


def run(
    pool: Array,
    q: Array,
    k: Array,
    v: Array,
    g: Array,
    beta: Array,
    rows: Rows,
    slots: StateSlots,
    *,
    interpret: bool,
) -> tuple[Array, Array]:
    num_rows, key_dim = len(rows.starts), q.shape[-1]
    # A state's rows are independent, so one that is taller than it is wide runs as several heads.
    height = math.gcd(v.shape[-1], key_dim)
    heads = math.prod(v.shape[1:]) // height
    block = mosaic_tpu.largest_divisor(heads, _BLOCK_ELEMENTS // (height * key_dim))
    q, k, v, g, beta = (x[:num_rows] for x in (q, k, v, g, beta))
    vectors = _head_vectors(q, k, v.reshape(num_rows, heads, height), g, beta, block)
    new_pool, out = mosaic_tpu.launch(
        functools.partial(_kernel, dtype=v.dtype),
        name="gated_delta_decode",
        plan=_Plan(rows.num_decodes, slots.read, slots.write),
        pool=pool.reshape(len(pool), heads, height, key_dim),
        inputs=[(vectors, IN_HBM)],
        outputs=[(jax.ShapeDtypeStruct((len(vectors), block, height), jnp.float32), IN_HBM)],
        scratch=[
            pltpu.VMEM((_BUFFERS, *vectors.shape[1:]), jnp.float32),
            pltpu.VMEM((_BUFFERS, block, height, key_dim), jnp.float32),
            pltpu.VMEM((_BUFFERS, block, height), jnp.float32),
            pltpu.SemaphoreType.DMA((_BUFFERS,)),
        ],
        interpret=interpret,
    )
    return new_pool.reshape(pool.shape), out.reshape(v.shape).astype(v.dtype)


def _head_vectors(
    q: Array, k: Array, v: Array, g: Array, beta: Array, block: int
) -> Float[Array, "blocks 5 block key_dim"]:
    """All that a block of heads needs beside its state, laid along the lanes, for one copy to fetch."""
    heads, key_dim = v.shape[1], k.shape[-1]

    def per_head(x: Array) -> Array:
        x = jnp.repeat(x.astype(jnp.float32), heads // x.shape[1], axis=1)
        return jnp.broadcast_to(x, (len(x), heads, key_dim)).reshape(-1, block, key_dim)

    vectors = q, k, mosaic_tpu.pad_axis(v, -1, key_dim), jnp.exp(g)[..., None], beta[..., None]
    return jnp.stack([per_head(x) for x in vectors], axis=1)


def _kernel(
    plan: _Plan,
    all_vectors: Ref,
    pool: Ref,
    all_outs: Ref,
    vectors: Ref,
    states: Ref,
    outs: Ref,
    semaphores: Ref,
    *,
    dtype: Any,
) -> None:
    block = states.shape[1]
    blocks_per_row = pool.shape[1] // block

    def locate(item: Array) -> tuple[Array, Any]:
        return quotient(item, blocks_per_row), pl.ds(remainder(item, blocks_per_row) * block, block)

    def load(item: Array, buffer: Array) -> list[Transfer]:
        row, heads = locate(item)
        state = read_state(pool, plan.read[row], heads, states.at[buffer])
        return [Transfer(all_vectors.at[item], vectors.at[buffer]), state]

    def store(item: Array, buffer: Array) -> list[Transfer]:
        row, heads = locate(item)
        state = write_state(states.at[buffer], pool, plan.write[row], heads)
        return [Transfer(outs.at[buffer], all_outs.at[item]), state]

    def compute(_: Array, buffer: Array) -> None:
        states[buffer], outs[buffer] = _step(states[buffer], vectors[buffer], dtype)

    Ring(plan.num_decodes[0] * blocks_per_row, load, store, semaphores).stream(compute)


def _step(state: Float[Array, "block height key_dim"], vectors: Array, dtype: Any) -> tuple[Array, Array]:
    """Moving data across lanes is the slow operation, and this does it once per register of state."""
    block, height, key_dim = state.shape
    q, k, v, decay, beta = (vectors[index] for index in range(len(vectors)))
    state *= decay[:, None, :]
    # On a diagonal, v reaches its column through the sum that the product with k needs anyway.
    diagonal = iota((1, height, key_dim), 1) == iota((1, height, key_dim), 2)
    error = jnp.sum(jnp.where(diagonal, v[:, None, :], 0) - state * k[:, None, :], axis=-1, keepdims=True)
    state += error * (beta * k)[:, None, :]
    # The MXU reads a state with all of the block's queries in the time it takes for one.
    reads = matmul("hqk,hvk->hqv", jnp.broadcast_to(q, (block, *q.shape)), state, dtype)
    return state, jnp.sum(jnp.where(iota(reads.shape, 0) == iota(reads.shape, 1), reads, 0), axis=0)
