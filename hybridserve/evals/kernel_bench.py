"""Times a kernel beside its XLA form and the roofline of the device, as measured in the same run."""

import time
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from hybridserve.pallas_kernels import examples
from hybridserve.pallas_kernels.examples import Scenario
from hybridserve.pallas_kernels.op import Backend, Op, Work

_SECONDS_PER_TIMING = 0.2


class Peak(NamedTuple):
    bytes_per_second: float
    flops_per_second: float

    def seconds_for(self, work: Work) -> float:
        return max(work.bytes / self.bytes_per_second, work.flops / self.flops_per_second)


def measure_peak(size: int) -> Peak:
    """From an in-place pass over a large array, and a bfloat16 product of `size` square."""
    data, matrix = jnp.zeros(4 * size * size, jnp.float32), jnp.ones((size, size), jnp.bfloat16)
    moved = 2 * data.nbytes
    copy = _seconds(jax.jit(lambda x: x + 1, donate_argnums=0), data)
    product = _seconds(jax.jit(lambda x: x @ x.T / size), matrix)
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
    """Seconds per call for each back end, with the pool updated in place as in a step."""
    pool, *inputs = op.example(shape, scenario)
    inputs = jax.device_put(inputs)
    return [_time_backend(op.implementation(backend), jnp.array(pool), inputs) for backend in backends]


def _time_backend(run: Callable[..., Any], pool: jax.Array, inputs: list[Any]) -> float:
    def call(pool: jax.Array, inputs: list[Any]) -> tuple[jax.Array, list[jax.Array]]:
        results = jax.tree.leaves(run(pool, *inputs))
        return (results[0], results[1:]) if results[0].shape == pool.shape else (pool, results)

    jitted = jax.jit(call, donate_argnums=0)
    return _seconds(lambda carried: jitted(carried[0], inputs), (pool, None))


def _seconds[Carried](step: Callable[[Carried], Carried], carried: Carried) -> float:
    """Calls are queued without waiting, so that the device is timed and not the host."""
    carried, calls = jax.block_until_ready(step(carried)), 1
    while True:
        start = time.perf_counter()
        for _ in range(calls):
            carried = step(carried)
        jax.block_until_ready(carried)
        if (elapsed := time.perf_counter() - start) > _SECONDS_PER_TIMING:
            return elapsed / calls
        calls *= 4
