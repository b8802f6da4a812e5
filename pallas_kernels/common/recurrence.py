"""Reads and writes state slots in the simplest way, for the references of all recurrent ops.

A state is float32 from when it is read until it is stored.
"""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jaxtyping import Array

from hybridserve.pallas_kernels.common.rows import NULL_SLOT, Rows, StateSlots, Windows, locate_tokens
from hybridserve.pallas_kernels.common.states import StatePool


def scan_tokens(
    step: Callable[[Array, Any], tuple[Array, Array]],
    pool: StatePool,
    inputs: tuple[Any, ...],
    rows: Rows,
    slots: StateSlots,
    serves: Array,
) -> tuple[StatePool, Array]:
    """Runs `step(state, token_inputs) -> (state, output)` along each row that `serves` marks."""
    tokens = locate_tokens(rows, len(inputs[0]))

    def store(pool: StatePool, slot: Array, state: Array, wanted: Array) -> StatePool:
        return pool.store(jnp.where(wanted, slot, NULL_SLOT), state)

    def advance(carry: tuple[StatePool, Array], token: Any) -> tuple[tuple[StatePool, Array], Array]:
        (pool, state), ((row, offset, live), snapshot, token_inputs) = carry, token
        start = pool.load(slots.read[row]).astype(jnp.float32)
        state, output = step(jnp.where(offset == 0, start, state), token_inputs)
        live &= serves[row]
        pool = store(pool, snapshot, state, live)
        pool = store(pool, slots.write[row], state, live & (offset == rows.lengths[row] - 1))
        return (pool, state), output

    per_token = tokens, slots.snapshot[: len(inputs[0])], inputs
    (pool, _), outputs = jax.lax.scan(advance, (pool, jnp.zeros(pool.shape, jnp.float32)), per_token)
    return pool, outputs


def scan_windows(
    step: Callable[[Array, Any], tuple[Array, Array]],
    pool: StatePool,
    inputs: tuple[Any, ...],
    windows: Windows,
) -> tuple[StatePool, Array]:
    """Runs `step` through each row's accepted tokens, keeps that state, and goes on through its window."""
    window = inputs[0].shape[1] // 2

    def advance(state: Array, token: Any) -> tuple[Array, Array]:
        live, token_inputs = token
        after, output = step(state, token_inputs)
        return jnp.where(live, after, state), output

    def run_row(row: Any) -> tuple[Array, Array]:
        read, accepted, length, row_inputs = row
        state, offset = pool.load(read).astype(jnp.float32), jnp.arange(window)
        state, earlier = jax.lax.scan(
            advance, state, (offset < accepted, jax.tree.map(lambda x: x[:window], row_inputs))
        )
        _, later = jax.lax.scan(
            advance, state, (offset < length, jax.tree.map(lambda x: x[window:], row_inputs))
        )
        return state, jnp.concatenate([earlier, later])

    states, outputs = jax.lax.map(run_row, (windows.read, windows.accepted, windows.lengths, inputs))
    return pool.store(windows.write, states), outputs
