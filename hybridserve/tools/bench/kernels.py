"""Times a kernel beside its XLA form and the roofline of the device, as measured in the same run."""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from hybridserve.pallas_kernels.common import examples
from hybridserve.pallas_kernels.common.examples import Scenario
from hybridserve.pallas_kernels.common.op import Backend, Op, Work
from hybridserve.tools.bench.device_time import seconds_by_kernel, seconds_per_call

type Timer = Callable[[], dict[str, float]]
"""Gives the seconds of one call, by kernel."""


class Peak(NamedTuple):
    bytes_per_second: float
    flops_per_second: float

    def seconds_for(self, work: Work) -> float:
        return max(work.bytes / self.bytes_per_second, work.flops / self.flops_per_second)


def measure_peak(size: int) -> Peak:
    """From an in-place pass over a large array, and a bfloat16 product of `size` square."""
    data, matrix = jnp.zeros(4 * size * size, jnp.float32), jnp.ones((size, size), jnp.bfloat16)
    moved = 2 * data.nbytes
    copy = seconds_per_call(jax.jit(lambda x: x + 1, donate_argnums=0), data)
    product = seconds_per_call(jax.jit(lambda x: x @ x.T / size), matrix)
    return Peak(moved / copy, 2 * size**3 / product)


def workloads(op: Op[Any], shape: Any, *, small: bool) -> dict[str, Scenario]:
    batch, context, prompt = (8, 512, 256) if small else (64, 2048, 8192)
    found = {}
    if op.applies_to(shape, examples.DECODES):
        found[f"{batch} decodes at {context}"] = examples.decodes(*[context] * batch)
    if op.name == "paged_attention":
        found[f"1 decode at {16 * context}"] = examples.decodes(16 * context)
    if "prefill" in op.serves and (shape.window == 1 or not found):
        found[f"prefill of {prompt}"] = examples.prefill(prompt)
    return {label: rows.widened(shape.window, op.serves) for label, rows in found.items()}


def time_op(op: Op[Any], backends: list[Backend], shape: Any, scenario: Scenario) -> list[float]:
    """Seconds per call for each back end."""
    return [sum(timer().values()) for timer in timers(op, backends, shape, scenario)]


def timers(op: Op[Any], backends: list[Backend], shape: Any, scenario: Scenario) -> list[Timer]:
    """One for each back end, compiled already. None holds the device's memory until it is called."""
    pool, *inputs = op.example(shape, scenario)
    return [_timer(op.implementation(backend), pool, inputs) for backend in backends]


def _timer(run: Callable[..., Any], pool: Any, inputs: list[Any]) -> Timer:
    def call(pool: jax.Array, inputs: list[Any]) -> tuple[jax.Array, list[jax.Array]]:
        results = jax.tree.leaves(run(pool, *inputs))
        return (results[0], results[1:]) if results[0].shape == pool.shape else (pool, results)

    # The pool is updated in place, as in a step.
    compiled = jax.jit(call, donate_argnums=0).lower(pool, inputs).compile()

    def timer() -> dict[str, float]:
        placed = jax.device_put(inputs)
        return seconds_by_kernel(lambda carried: compiled(carried[0], placed), (jnp.array(pool), None))

    return timer
