"""Times a kernel beside its XLA form and the roofline of the device, as measured in the same run."""

import collections
import tempfile
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax.profiler import ProfileData, ProfileOptions

from hybridserve.pallas_kernels.common import examples
from hybridserve.pallas_kernels.common.examples import Scenario
from hybridserve.pallas_kernels.common.op import Backend, Op, Work

type Timer = Callable[[], dict[str, float]]
"""Times one call, and returns the seconds of each kernel in it."""


class Peak(NamedTuple):
    bytes_per_second: float
    flops_per_second: float

    def seconds_for(self, work: Work) -> float:
        return max(work.bytes / self.bytes_per_second, work.flops / self.flops_per_second)


def measure_peak(size: int) -> Peak:
    """Measures bandwidth with an in-place pass over an array, and FLOP/s with a bfloat16 matmul."""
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
    """Compiles a timer for each back end. A timer holds device memory only while it runs."""
    pool, *inputs = op.example(shape, scenario)
    return [
        _timer(op.implementation(backend), examples.pool_for(backend.name, pool), inputs)
        for backend in backends
    ]


def _timer(run: Callable[..., Any], pool: Any, inputs: list[Any]) -> Timer:
    def call(pool: Any, inputs: list[Any]) -> tuple[Any, Any]:
        results = run(pool, *inputs)
        if isinstance(results, tuple):
            return results
        return (results, None) if results.shape == pool.shape else (pool, results)

    # The pool is updated in place, as in a step.
    compiled = jax.jit(call, donate_argnums=0).lower(pool, inputs).compile()

    def timer() -> dict[str, float]:
        placed = jax.device_put(inputs)
        start = jax.tree.map(jnp.array, pool), None
        return seconds_by_kernel(lambda carried: compiled(carried[0], placed), start)

    return timer


_SECONDS_PER_TIMING = 0.2
_PROFILED_CALLS = 10


def seconds_by_kernel[Carried](step: Callable[[Carried], Carried], carried: Carried) -> dict[str, float]:
    """Times one call by kernel, longest first. A GPU needs its profiler, as kernels outrun the host."""
    if jax.default_backend() != "gpu":
        return {"all": seconds_per_call(step, carried)}
    carried, options = jax.block_until_ready(step(carried)), ProfileOptions()
    options.python_tracer_level = 0
    with tempfile.TemporaryDirectory() as folder:
        with jax.profiler.trace(folder, profiler_options=options):
            for _ in range(_PROFILED_CALLS):
                carried = step(carried)
            jax.block_until_ready(carried)
        (trace,) = Path(folder).rglob("*.xplane.pb")
        totals = kernel_seconds(ProfileData.from_file(str(trace)))
    return {name: seconds / _PROFILED_CALLS for name, seconds in totals.items()}


def kernel_seconds(profile: ProfileData) -> dict[str, float]:
    """Sums a profile's time by kernel. Only streams count, since the other lines repeat their events."""
    totals: dict[str, float] = collections.defaultdict(float)
    gpus = (plane for plane in profile.planes if plane.name.startswith("/device:GPU"))
    streams = (line for gpu in gpus for line in gpu.lines if line.name.startswith("Stream"))
    for stream in streams:
        for event in stream.events:
            totals[event.name] += event.duration_ns / 1e9
    if not totals:
        raise RuntimeError("JAX's profiler saw no kernel on the GPU. It needs CUPTI, and no other profiler.")
    return dict(sorted(totals.items(), key=lambda pair: -pair[1]))


def seconds_per_call[Carried](step: Callable[[Carried], Carried], carried: Carried) -> float:
    """Calls are queued without waiting, so this is the device's time if a call outlasts its launch."""
    carried, calls = jax.block_until_ready(step(carried)), 1
    while True:
        start = time.perf_counter()
        for _ in range(calls):
            carried = step(carried)
        jax.block_until_ready(carried)
        if (elapsed := time.perf_counter() - start) > _SECONDS_PER_TIMING:
            return elapsed / calls
        calls *= 4
