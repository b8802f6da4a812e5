"""The recurrence itself, token by token, over the prefill rows."""

import jax.numpy as jnp
from jaxtyping import Array

from hybridserve.pallas_kernels.common import linear_recurrence
from hybridserve.pallas_kernels.common.recurrence import scan_tokens
from hybridserve.pallas_kernels.common.rows import Rows, StateSlots
from hybridserve.pallas_kernels.common.states import StatePool


def run(
    pool: StatePool, q: Array, k: Array, v: Array, g: Array, beta: Array | None, rows: Rows, slots: StateSlots
) -> tuple[StatePool, Array]:
    inputs = q, k, v, g, beta
    serves = jnp.arange(len(rows.starts)) >= rows.num_decodes
    return scan_tokens(linear_recurrence.step, pool, inputs, rows, slots, serves)
