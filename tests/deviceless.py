"""GPUs and TPUs that can be compiled for, but not run on."""

import functools

import jax
from jax.experimental import topologies

# What the compiler needs to know about an H100, as a GpuTargetConfigProto.
H100 = """
platform_name: "CUDA"  device_description_str: "NVIDIA H100 80GB HBM3"
gpu_device_info {
  cuda_compute_capability { major: 9  feature_extension: ACCELERATED_FEATURES }
  core_count: 132  fpus_per_core: 128  clock_rate_ghz: 1.98
  threads_per_warp: 32  threads_per_block_limit: 1024  threads_per_core_limit: 2048
  registers_per_core_limit: 65536  registers_per_block_limit: 65536
  shared_memory_per_block: 49152  shared_memory_per_block_optin: 232448
  shared_memory_per_core: 233472  l2_cache_size: 52428800
  block_dim_limit_x: 2147483647  block_dim_limit_y: 65535  block_dim_limit_z: 65535
  device_memory_size: 84978434048  memory_bandwidth: 3352320000000
}
"""
TPU_TOPOLOGIES = {"v5e": "v5e:2x2", "v6e": "v6e:2x4", "tpu7x": "tpu7x:2x2x1"}  # a tpu7x chip is two devices
BACKEND_OF = {"h100": "gpu", "v5e": "tpu", "v6e": "tpu", "tpu7x": "tpu"}


@functools.cache
def _host(name):
    if name == "h100":
        return topologies.get_topology_desc("h100", "cuda", target_config=H100, topology="1x1x8").devices
    return topologies.get_topology_desc(TPU_TOPOLOGIES[name], "tpu").devices


def devices(name, count):
    """Devices of one host, which has 8, or 4 of the v5e."""
    assert count <= len(_host(name)), f"a host has only {len(_host(name))} of {name}"
    return list(_host(name)[:count])


def device(name):
    return devices(name, 1)[0]


def placed_on(name, tree):
    """The shapes of `tree`, as arguments that make `lower` compile for that device."""
    sharding = jax.sharding.make_single_device_sharding(device(name))
    return jax.tree.map(lambda x: jax.ShapeDtypeStruct(x.shape, x.dtype, sharding=sharding), tree)
