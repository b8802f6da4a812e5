"""The convolution as a window that slides one token at a time."""

import functools

import jax
import jax.numpy as jnp
from jaxtyping import Array

from hybridserve.pallas_kernels.common.conv_inputs import ConvInputs
from hybridserve.pallas_kernels.common.recurrence import scan_tokens
from hybridserve.pallas_kernels.common.rows import Rows, StateSlots
from hybridserve.pallas_kernels.common.states import StatePool


def step(weight: Array, bias: Array | None, state: Array, token: tuple[Array]) -> tuple[Array, Array]:
    window = jnp.concatenate([state.reshape(len(state), -1), token[0][None]])
    out = jax.nn.silu(jnp.sum(window.astype(jnp.float32) * weight, axis=0) + (0 if bias is None else bias))
    return window[1:].reshape(state.shape), out.astype(token[0].dtype)


def run(
    pool: StatePool,
    x: Array,
    inputs: ConvInputs,
    weight: Array,
    rows: Rows,
    slots: StateSlots,
    bias: Array | None = None,
) -> tuple[StatePool, tuple[Array, ...]]:
    serves = jnp.ones(len(rows.starts), bool)
    pool, out = scan_tokens(
        functools.partial(step, weight, bias), pool, (inputs.gather(x),), rows, slots, serves
    )
    return pool, inputs.split(out)
