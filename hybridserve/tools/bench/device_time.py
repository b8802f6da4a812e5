"""Times a program on the device, leaving out the host's time to launch it."""

import collections
import tempfile
import time
from collections.abc import Callable
from pathlib import Path

import jax
from jax.profiler import ProfileData, ProfileOptions

_SECONDS_PER_TIMING = 0.2
_PROFILED_CALLS = 10


def seconds_by_kernel[Carried](step: Callable[[Carried], Carried], carried: Carried) -> dict[str, float]:
    """For one call, longest first. Only a GPU tells kernels apart: its short ones outrun the host."""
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
    """A GPU's other lines repeat the streams' events, by operation and by module."""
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
