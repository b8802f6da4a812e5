"""Compile-only JAX devices, for compiling for a GPU or TPU on a machine that has none."""

import functools
import importlib.util
import os
import sys

import jax
from jax.experimental import topologies

from hybridserve.tools.plan.chips import Chip

_MODULES = {"gpu": ("jax_cuda13_plugin", "nvidia.cu13"), "tpu": ("libtpu",)}
_PACKAGES = {"gpu": "jax-cuda13-plugin jax-cuda13-pjrt 'nvidia-cuda-nvcc>=13,<14'", "tpu": "libtpu"}
_GPUS_IN_A_HOST = 8
_FEWEST_TPU_CHIPS = 4
"""libtpu cannot describe less than a whole host."""

# What the compiler needs to know about a Hopper GPU, as a GpuTargetConfigProto. Without CUDA's versions,
# it would keep out of a command buffer much that belongs there on a chip.
_HOPPER = """
platform_name: "CUDA"  device_description_str: "NVIDIA {name}"
gpu_device_info {{
  cuda_compute_capability {{ major: 9  feature_extension: ACCELERATED_FEATURES }}
  core_count: {chip.hopper_cores}  fpus_per_core: 128  clock_rate_ghz: 1.98
  threads_per_warp: 32  threads_per_block_limit: 1024  threads_per_core_limit: 2048
  registers_per_core_limit: 65536  registers_per_block_limit: 65536
  shared_memory_per_block: 49152  shared_memory_per_block_optin: 232448
  shared_memory_per_core: 233472  l2_cache_size: 52428800
  block_dim_limit_x: 2147483647  block_dim_limit_y: 65535  block_dim_limit_z: 65535
  device_memory_size: {chip.memory}  memory_bandwidth: {chip.bytes_per_second:.0f}
  driver_version: "13.0.0"  runtime_version: "13.0.0"  compile_time_toolkit_version: "13.0.0"
}}
runtime_version {{ major: 13  minor: 0 }}
"""


def leave_hardware_alone() -> None:
    """Keeps JAX on the CPU, and libtpu from asking a cloud metadata server what machine this is."""
    jax.config.update("jax_platforms", "cpu")
    os.environ.update(
        TPU_SKIP_MDS_QUERY="1",
        TPU_WORKER_HOSTNAMES="localhost",
        TPU_ACCELERATOR_TYPE="v6e-8",  # any will do, since the topology says what to compile for
        ALLOW_MULTIPLE_LIBTPU_LOAD="1",  # this process holds no chip
    )


def require_compiler(chip: Chip) -> None:
    if chip.platform == "gpu" and not chip.hopper_cores:
        raise ValueError(
            f"With no device, JAX compiles GPU kernels only for Hopper, and not for {chip.name}."
        )
    if not all(map(_is_installed, _MODULES[chip.platform])):
        where = "" if sys.platform == "linux" else ", which exists only for Linux"
        raise ValueError(
            f"Compiling for {chip.name} needs its compiler{where}: pip install {_PACKAGES[chip.platform]}"
        )


def devices(chip: Chip, count: int) -> list[jax.Device]:
    require_compiler(chip)
    leave_hardware_alone()
    if chip.platform == "gpu":
        return _gpus(chip, hosts=-(-count // _GPUS_IN_A_HOST))[:count]
    return _tpus(chip.slice_for(max(count, _FEWEST_TPU_CHIPS)))[:count]


@functools.cache
def _gpus(chip: Chip, hosts: int) -> list[jax.Device]:
    target = _HOPPER.format(chip=chip, name=chip.name.upper())
    topology = f"1x{hosts}x{_GPUS_IN_A_HOST}"
    return topologies.get_topology_desc(chip.name, "cuda", target_config=target, topology=topology).devices


@functools.cache
def _tpus(topology: str) -> list[jax.Device]:
    return topologies.get_topology_desc(topology, "tpu").devices


def _is_installed(module: str) -> bool:
    try:
        return importlib.util.find_spec(module) is not None
    except ModuleNotFoundError:  # its parent
        return False
