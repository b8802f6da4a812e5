"""Picks the devices, and sets up JAX's memory and its cache of compiled programs."""

import functools
import os
from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import numpy as np
from jax._src import distributed as jax_distributed
from jax._src import xla_bridge  # JAX has no public way to ask whether it has claimed a device
from jax._src.lib import _jax
from jax.experimental import mesh_utils
from jax.sharding import Mesh

from hybridserve.models.sharding import MESH_AXES, Layout
from hybridserve.setup.program_cache import use_program_cache
from hybridserve.utils import checks, host_memory
from hybridserve.utils.folders import cache_folder

_FRACTION_VARIABLES = "XLA_CLIENT_MEM_FRACTION", "XLA_PYTHON_CLIENT_MEM_FRACTION"
_JAX_DEFAULT_FRACTION = 0.75


class Memory(NamedTuple):
    """A device's memory, in bytes."""

    total: int
    limit: int
    """How much of it JAX may allocate."""
    in_use: int


def claim_device(utilization: float) -> jax.Device:
    """Starts JAX, and returns the first local device. Settings that the user has made are kept."""
    if not xla_bridge.backends_are_initialized():
        host_memory.raise_pinned_cap()
        if not any(name in os.environ for name in _FRACTION_VARIABLES):
            os.environ[_FRACTION_VARIABLES[-1]] = str(utilization)
    device = jax.local_devices()[0]
    # Only host 0 writes the cache. GPU hosts autotune together, so after its hit the rest would hang.
    tunes_together = device.platform == "gpu" and jax.process_count() > 1
    if not tunes_together:
        use_program_cache(cache_folder() / "programs")
    return device


def chosen_devices(devices: Any, mesh: Any, options: dict[str, Any]) -> list[jax.Device] | None:
    """Checks the keywords `devices` and `mesh`. If `options` lack tensor_parallel_size, it uses them all."""
    if mesh is not None:
        if devices is not None:
            raise ValueError("Give devices or mesh, and not both.")
        if not isinstance(mesh, Mesh):
            raise ValueError(f"mesh must be a jax.sharding.Mesh of real devices, not {mesh!r}.")
        devices = mesh.devices
    if devices is None:
        return None
    chosen = list(np.ravel(devices)) if isinstance(devices, list | tuple | np.ndarray) else [devices]
    if not (chosen and all(isinstance(device, jax.Device) for device in chosen)):
        raise ValueError(
            f"devices must be a list of JAX devices, such as jax.devices()[:2], not {devices!r}."
        )
    if len(set(chosen)) < len(chosen) or len({device.device_kind for device in chosen}) > 1:
        raise ValueError(f"The devices must all be different, and of one kind, unlike {chosen}.")
    if foreign := [device for device in chosen if device.process_index != jax.process_index()]:
        raise ValueError(f"The devices must be this process's own, unlike {foreign[0]}.")
    ranks = checks.integer("data_parallel_size", options.get("data_parallel_size", 1), low=1)
    options.setdefault("tensor_parallel_size", max(len(chosen) // ranks, 1))
    return chosen


def claim_mesh(
    layout: Layout,
    utilization: float,
    hosts: int = 1,
    *,
    may_interpret: bool = False,
    chosen: Sequence[jax.Device] | None = None,
) -> Mesh:
    """The engine's mesh: over the `chosen` devices, one host's first ones, or all those of several hosts.

    A CPU simulates as many as are wanted, if JAX has not started yet.
    """
    if layout.devices > 1 and not xla_bridge.backends_are_initialized() and not _cpu_devices_are_set():
        jax.config.update("jax_num_cpu_devices", max(layout.devices // hosts, 1))
    if may_interpret and layout.devices > 1:
        # Each simulated device waits for the interpreter on a thread of XLA's, and that needs threads too.
        os.environ.setdefault("PJRT_NPROC", str(max(os.cpu_count() or 1, layout.devices + 2)))
    device = claim_device(utilization)
    if chosen:
        if len(chosen) != layout.devices:
            raise ValueError(
                f"tensor_parallel_size times data_parallel_size is {layout.devices}, but {len(chosen)} "
                "devices were given."
            )
        return mesh_of(chosen, layout)
    if hosts > 1:
        if jax.device_count() != layout.devices:
            raise ValueError(
                f"tensor_parallel_size times data_parallel_size is {layout.devices}, but it must be all "
                f"{jax.device_count()} devices ({device.device_kind}) of the {hosts} hosts."
            )
        return mesh_of(jax.devices(), layout)
    if len(devices := jax.local_devices()) < layout.devices:
        on_cpu = device.platform == "cpu"
        simulate = f"; set JAX_NUM_CPU_DEVICES={layout.devices} to simulate them" * on_cpu
        raise ValueError(
            f"tensor_parallel_size times data_parallel_size is {layout.devices} devices, but JAX has "
            f"{len(devices)} ({devices[0].device_kind}){simulate}."
        )
    return mesh_of(devices, layout)


def mesh_of(devices: Sequence[jax.Device], layout: Layout) -> Mesh:
    """A mesh in which each rank's devices are neighbours: by a TPU's links, or else in JAX's order."""
    used, shape = devices[: layout.devices], (layout.data, layout.tensor)
    if layout.devices > 1 and used[0].platform == "tpu":
        return Mesh(mesh_utils.create_device_mesh(shape, used, allow_split_physical_axes=True), MESH_AXES)
    return Mesh(np.array(used).reshape(shape), MESH_AXES)


def bind_cpu_collectives(address: str) -> None:
    """Makes Gloo listen on `address`. Other hosts may not reach what this machine's name resolves to."""
    if not xla_bridge.backends_are_initialized() and jax.config.jax_cpu_collectives_implementation == "gloo":
        xla_bridge.register_backend_factory(
            "cpu", functools.partial(_cpu_client, address), fail_quietly=False
        )


def _cpu_client(address: str) -> Any:
    client = jax_distributed.global_state.client
    return xla_bridge.make_cpu_client(_jax.make_gloo_tcp_collectives(client, hostname=address))


def _cpu_devices_are_set() -> bool:
    return jax.config.jax_num_cpu_devices > 0 or "platform_device_count" in os.environ.get("XLA_FLAGS", "")


def memory_of(device: jax.Device) -> Memory | None:
    stats = device.memory_stats() or {}
    if "bytes_limit" not in stats:
        return None
    fraction = 1.0
    if device.platform == "gpu":
        given = (float(os.environ[name]) for name in _FRACTION_VARIABLES if name in os.environ)
        fraction = next(given, _JAX_DEFAULT_FRACTION)
    return Memory(int(stats["bytes_limit"] / fraction), stats["bytes_limit"], stats["bytes_in_use"])
