"""The recurrences on a matrix for each head, which the decode, prefill and verify ops compute.

    run(pool, q, k, v, g, beta, rows, slots) -> (pool, out)

    pool    a `StatePool` of [value_heads, value_dim, key_dim], in `state_dtype`, updated in place
    q, k    [T, key_heads, key_dim], already normalised and scaled
    v, out  [T, value_heads, value_dim]
    g       [T, value_heads], float32: the log of the decay, which is at most 0
    beta    [T, value_heads], float32: the strength of the update

That is the gated delta rule. The arguments' forms select the other two rules:

    kda     g is [T, value_heads, key_dim], a decay for each key channel. No heads share a key.
    mamba2  beta is None, and v is written as it is, with no correction. So q, k and v are C, B and dt * x.

The decode and verify ops take `Gates` in place of g and beta.
"""

from collections.abc import Callable
from typing import Any

import jax.numpy as jnp
import numpy as np
from jaxtyping import Array

from hybridserve.pallas_kernels.common.columns import Columns, View
from hybridserve.pallas_kernels.common.examples import DECODES, ExampleRow, Scenario, crowded
from hybridserve.pallas_kernels.common.gates import Gates
from hybridserve.pallas_kernels.common.gpus import Gpu
from hybridserve.pallas_kernels.common.shapes import RecurrentShape

_CHECKED_NUMBERS = 3 << 25
"""Three times the numbers that a GPU's blocks take in one turn."""


def step(state: Array, token: tuple[Any, ...]) -> tuple[Array, Array]:
    """One token of one request: the definition that every back end must match."""
    (q, k, v, g), beta = (x.astype(jnp.float32) for x in token[:4]), token[4]
    q, k = (jnp.repeat(x, len(v) // len(x), axis=0)[:, None, :] for x in (q, k))
    state *= jnp.exp(g).reshape(len(v), 1, -1)
    correction = v if beta is None else (v - jnp.sum(state * k, axis=-1)) * beta[:, None]
    state += correction[:, :, None] * k
    return state, jnp.sum(state * q, axis=-1).astype(token[2].dtype)


def example(shape: RecurrentShape, scenario: Scenario) -> tuple[Any, ...]:
    rng = np.random.default_rng(0)
    pool, slots = scenario.states(rng, shape.state, shape.state_dtype, shape.page)
    inputs = random_inputs(rng, shape, scenario.padded_tokens)
    return pool, *(x and scenario.activations(*x) for x in inputs), scenario.layout(), slots


def random_inputs(
    rng: np.random.Generator, shape: RecurrentShape, tokens: int
) -> list[tuple[np.ndarray, str] | None]:
    """q, k, v, g and beta, each with its type."""
    # A shared direction makes keys alike, as a trained model's are, which strains a chunk's inverse.
    qk = rng.standard_normal((2, tokens, shape.key_heads, shape.key_dim), np.float32) + 1
    q, k = qk / np.linalg.norm(qk, axis=-1, keepdims=True)
    v = rng.standard_normal((tokens, shape.value_heads, shape.value_dim), np.float32)
    # Heads range from a long memory to a decay whose inverse overflows within one chunk.
    rates = np.geomspace(0.01, 8, shape.value_heads)
    if shape.rule == "kda":  # and so do each head's channels
        rates = rng.permuted(np.tile(np.geomspace(0.01, 20, shape.key_dim), (shape.value_heads, 1)), axis=1)
    g = -rng.random((tokens, *rates.shape)) * rates
    beta = None if shape.rule == "mamba2" else (rng.random((tokens, shape.value_heads)), "float32")
    return [(q, shape.dtype), (k, shape.dtype), (v, shape.dtype), (g, "float32"), beta]


def gated_inputs(
    rng: np.random.Generator, shape: RecurrentShape, tokens: int, placed: Callable[[np.ndarray, str], Any]
) -> tuple[Any, Any, Any, Gates]:
    """q, k, v and their gates. `placed` gives an array its type, and NaN at dead tokens."""
    q, k, v, g = (placed(*x) for x in random_inputs(rng, shape, tokens)[:4] if x)
    heads, group = shape.value_heads, shape.value_heads // shape.key_heads
    # Each key head's gates lie together, as in Qwen3-Next.
    projected = placed(3 * rng.standard_normal((tokens, 2 * heads + 1), np.float32), shape.dtype)
    strength, step = (
        View(projected, Columns(at, group, shape.key_heads, 2 * group)) for at in (1, 1 + group)
    )
    log_rate: Any = np.log(np.geomspace(0.01, 8, heads, dtype=np.float32))
    step_bias, skip = rng.standard_normal((2, heads), np.float32)
    if shape.rule == "kda":
        return q, k, v, Gates(View.whole(g.reshape(*g.shape[:-2], -1)), strength)
    if shape.rule == "mamba2":
        return q, k, v, Gates(step, None, log_rate, step_bias, skip, limits=(0.05, 3.0))
    return q, k, v, Gates(step, strength, log_rate, step_bias)


def gpu_checks(shape: RecurrentShape, gpu: Gpu) -> list[tuple[RecurrentShape, Scenario]]:
    """For decode and verify. Large states get fewer rows, since a reference may hold a state for each."""
    rows = min(max(_CHECKED_NUMBERS // int(np.prod(shape.state)) // 32 * 32, 32), 256)
    return [(shape, DECODES), (shape, crowded(rows))]


def least_work(shape: RecurrentShape, rows: list[ExampleRow]) -> tuple[int, int]:
    """Operations and bytes: two or three products with the state per token, and each state moved once."""
    state = int(np.prod(shape.state))
    tokens = sum(row.accepted + row.length for row in rows)
    states_moved = sum(bool(row.context) + 1 + len(row.snapshots) for row in rows)
    per_token = 2 * (shape.key_heads * shape.key_dim + shape.value_heads * shape.value_dim)
    state_bytes = state * states_moved * np.dtype(shape.state_dtype).itemsize
    decays = 4 * shape.value_heads * shape.key_dim * (shape.rule == "kda")
    products = 2 if shape.rule == "mamba2" else 3
    token_bytes = per_token * np.dtype(shape.dtype).itemsize + decays
    return 2 * products * state * tokens, state_bytes + tokens * token_bytes
