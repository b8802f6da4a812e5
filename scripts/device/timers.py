"""Times queued calls by the clock, and a GPU's kernels by its profiler. Both are for use inside `alone`."""

import collections
import functools
import re
import statistics
import tempfile
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax.profiler import ProfileData, ProfileOptions

from hybridserve.pallas_kernels.common.op import Work
from scripts.device.machine import Machine
from scripts.device.processes import alone

type Launch = Callable[[], Any]
"""Queues one call, and returns some of its results without waiting for them."""


class KernelTime(NamedTuple):
    """In one call."""

    seconds: float
    launches: float


def seconds_per_call(launch: Launch, calls: int) -> float:
    """The device's time, or the host's if a launch outlasts its call."""
    jax.block_until_ready(launch())
    start = time.perf_counter()
    for _ in range(calls - 1):
        launch()
    jax.block_until_ready(launch())
    return (time.perf_counter() - start) / calls


def host_seconds(launch: Launch, calls: int = 9) -> float:
    """How long a launch holds the host's thread, with nothing queued before it."""
    times = []
    for _ in range(calls):
        start = time.perf_counter()
        results = launch()
        times.append(time.perf_counter() - start)
        jax.block_until_ready(results)
    return statistics.median(times)


def device_seconds(launch: Launch, calls: int) -> float:
    """The time of a call's kernels alone."""
    return sum(kernel.seconds for kernel in by_kernel(launch, calls).values())


def by_kernel(launch: Launch, calls: int) -> dict[str, KernelTime]:
    """A call's kernels, longest first. Only a GPU's can be told apart, and only they outrun the host."""
    if jax.default_backend() != "gpu":
        return {"all": KernelTime(seconds_per_call(launch, calls), 1)}
    return kernels_in(profile_of(launch, calls), calls)


def profile_of(launch: Launch, calls: int) -> ProfileData:
    jax.block_until_ready(launch())
    options = ProfileOptions()
    options.python_tracer_level = 0
    with tempfile.TemporaryDirectory() as folder:
        with jax.profiler.trace(folder, profiler_options=options):
            for _ in range(calls - 1):
                launch()
            jax.block_until_ready(launch())
        (trace,) = Path(folder).rglob("*.xplane.pb")
        return ProfileData.from_file(str(trace))


def kernels_in(profile: ProfileData, calls: int) -> dict[str, KernelTime]:
    """Joins kernels whose names differ only in XLA's numbering. Lines other than streams repeat events."""
    durations = collections.defaultdict(list)
    gpus = (plane for plane in profile.planes if plane.name.startswith("/device:GPU"))
    streams = (line for gpu in gpus for line in gpu.lines if line.name.startswith("Stream"))
    for stream in streams:
        for event in stream.events:
            durations[re.sub(r"([_.]\d+)+$", "", event.name)].append(event.duration_ns / 1e9)
    if not durations:
        raise RuntimeError("JAX's profiler saw no kernel on the GPU. It needs CUPTI, and no other profiler.")
    kernels = {name: KernelTime(sum(each) / calls, len(each) / calls) for name, each in durations.items()}
    return dict(sorted(kernels.items(), key=lambda pair: -pair[1].seconds))


class Peak(NamedTuple):
    bytes_per_second: float
    flops_per_second: float
    """In bfloat16."""

    def seconds_for(self, work: Work) -> float:
        return max(work.bytes / self.bytes_per_second, work.flops / self.flops_per_second)

    def __str__(self) -> str:
        return f"{self.bytes_per_second / 1e9:,.0f} GB/s and {self.flops_per_second / 1e12:,.1f} TFLOP/s"


@functools.cache
def measure_peak(machine: Machine) -> Peak:
    """In a turn of its own, times a pass over an array and a matmul. Zeros would run faster."""
    size = 256 if machine.tiny else 8192
    data = jax.random.normal(jax.random.key(0), (4 * size, size), jnp.float32)
    matrix = data[:size].astype(jnp.bfloat16)
    negate = jax.jit(jnp.negative, donate_argnums=0).lower(data).compile()
    multiply = jax.jit(lambda x: x @ x.T).lower(matrix).compile()

    def copy() -> jax.Array:
        nonlocal data
        data = negate(data)
        return data

    with alone():
        copying = min(seconds_per_call(copy, 50) for _ in range(3))
        multiplying = min(seconds_per_call(lambda: multiply(matrix), 10) for _ in range(3))
    return Peak(2 * data.nbytes / copying, 2 * size**3 / multiplying)
