"""Picks the device, and sets up JAX's memory and its store of compiled programs."""

import os
from pathlib import Path
from typing import NamedTuple

import jax
from jax._src import xla_bridge  # JAX has no public way to ask whether it has claimed a device

_FRACTION_VARIABLES = "XLA_CLIENT_MEM_FRACTION", "XLA_PYTHON_CLIENT_MEM_FRACTION"
_JAX_DEFAULT_FRACTION = 0.75


class Memory(NamedTuple):
    total: int
    limit: int
    """How much of it JAX may allocate."""
    in_use: int


def cache_folder() -> Path:
    return Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "hybridserve"


def claim_device(utilization: float) -> jax.Device:
    """The first local device. What the user has set up in JAX already is left as it is."""
    if not xla_bridge.backends_are_initialized() and not any(
        name in os.environ for name in _FRACTION_VARIABLES
    ):
        os.environ[_FRACTION_VARIABLES[-1]] = str(utilization)
    if jax.config.jax_compilation_cache_dir is None:
        jax.config.update("jax_compilation_cache_dir", str(cache_folder() / "programs"))
        jax.config.update("jax_persistent_cache_min_compile_time_secs", 0.1)
    return jax.local_devices()[0]


def memory_of(device: jax.Device) -> Memory | None:
    stats = device.memory_stats() or {}
    if "bytes_limit" not in stats:
        return None
    fraction = 1.0
    if device.platform == "gpu":
        given = (float(os.environ[name]) for name in _FRACTION_VARIABLES if name in os.environ)
        fraction = next(given, _JAX_DEFAULT_FRACTION)
    return Memory(int(stats["bytes_limit"] / fraction), stats["bytes_limit"], stats["bytes_in_use"])
