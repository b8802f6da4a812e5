"""Compile-only JAX devices, for compiling for a GPU or TPU on a machine that has none."""

import contextlib
import functools
import importlib.util
import os
import sys
from collections.abc import Iterator
from unittest import mock

import jax
from jax.experimental import topologies

from hybridserve.tools.plan.chips import Chip

_MODULES = {"gpu": ("jax_cuda13_plugin", "nvidia.cu13"), "tpu": ("libtpu",)}
_PACKAGES = {"gpu": "jax-cuda13-plugin jax-cuda13-pjrt 'nvidia-cuda-nvcc>=13,<14'", "tpu": "libtpu"}
_GPUS_IN_A_HOST = 8
_FEWEST_TPU_CHIPS = 4
"""libtpu cannot describe less than a whole host."""

# What the compiler needs to know about a GPU, as a GpuTargetConfigProto. Without CUDA's versions,
# it would keep out of a command buffer much that belongs there on a chip.
_TARGET = """
platform_name: "CUDA"  device_description_str: "NVIDIA {name}"
gpu_device_info {{
  cuda_compute_capability {{ major: {gpu.capability[0]}  minor: {gpu.capability[1]}  {features} }}
  core_count: {gpu.cores}  fpus_per_core: 128  clock_rate_ghz: 1.98
  threads_per_warp: 32  threads_per_block_limit: 1024  threads_per_core_limit: {threads}
  registers_per_core_limit: 65536  registers_per_block_limit: 65536
  shared_memory_per_block: 49152  shared_memory_per_block_optin: {gpu.shared_memory}
  shared_memory_per_core: {shared_memory_per_core}  l2_cache_size: 52428800
  block_dim_limit_x: 2147483647  block_dim_limit_y: 65535  block_dim_limit_z: 65535
  device_memory_size: {memory}  memory_bandwidth: {chip.bytes_per_second:.0f}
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


@contextlib.contextmanager
def compiling_for(chip: Chip) -> Iterator[None]:
    """Tells Mosaic GPU the chip's generation and shared memory. With no device, it assumes an H100's.

    A process can compile for only one generation, since Mosaic keeps the first one's passes.
    """
    if chip.gpu is None:
        yield
        return
    from jax.experimental.mosaic.gpu import core, utils

    with (
        mock.patch.object(utils, "_infer_arch", return_value=chip.gpu.capability),
        core.artificial_shared_memory_limit(chip.gpu.shared_memory),
    ):
        yield


@functools.cache
def _gpus(chip: Chip, hosts: int) -> list[jax.Device]:
    assert chip.gpu
    target = _TARGET.format(
        chip=chip,
        gpu=chip.gpu,
        memory=chip.memory * 5 // 4,  # with no allocator to ask, XLA takes 80% of this as its limit
        name=chip.name.upper(),
        features="feature_extension: ACCELERATED_FEATURES" if chip.gpu.capability >= (9, 0) else "",
        threads=2048 if chip.gpu.shared_memory > 128 << 10 else 1536,
        shared_memory_per_core=chip.gpu.shared_memory + 1024,  # CUDA keeps that much of each block's
    )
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
