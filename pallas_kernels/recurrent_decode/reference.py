"""The recurrence itself, token by token, over the decode rows."""

import jax.numpy as jnp
from jaxtyping import Array

from hybridserve.pallas_kernels.common import linear_recurrence
from hybridserve.pallas_kernels.common.gates import GatedNorm, Gates
from hybridserve.pallas_kernels.common.recurrence import scan_tokens
from hybridserve.pallas_kernels.common.rows import Rows, StateSlots
from hybridserve.pallas_kernels.common.states import StatePool
from hybridserve.pallas_kernels.recurrent_decode.unfused import unfused


def run(
    pool: StatePool,
    q: Array,
    k: Array,
    v: Array,
    gates: Gates,
    norm: GatedNorm | None,
    rows: Rows,
    slots: StateSlots,
) -> tuple[StatePool, Array]:
    return unfused(_update, pool, q, k, v, gates, norm, rows, slots)


def _update(
    pool: StatePool, q: Array, k: Array, v: Array, g: Array, beta: Array | None, rows: Rows, slots: StateSlots
) -> tuple[StatePool, Array]:
    serves = jnp.arange(len(rows.starts)) < rows.num_decodes
    return scan_tokens(linear_recurrence.step, pool, (q, k, v, g, beta), rows, slots, serves)
