"""GPUs and TPUs that can be compiled for, but not run on, by name."""

import functools
import importlib
import multiprocessing
from concurrent.futures import ProcessPoolExecutor

import jax

from hybridserve.pallas_kernels.common.gpus import Gpu
from hybridserve.pallas_kernels.common.op import Backend
from hybridserve.tools.plan import deviceless
from hybridserve.tools.plan.chips import CHIPS
from scripts import gpu_dumps

BACKEND_OF = {name: CHIPS[name].platform for name in ("h100", "v5e", "v6e", "tpu7x")}
MMA_GPUS = "a100", "rtx3090", "rtx4090", "b200", "rtx5090", "dgx-spark"
"""One of each compute capability that multiplies with `mma`."""


def devices(name, count):
    return deviceless.devices(CHIPS[name], count)


def device(name):
    return devices(name, 1)[0]


def placed_on(name, tree):
    """The shapes of `tree`, as arguments that make `lower` compile for that device."""
    sharding = jax.sharding.make_single_device_sharding(device(name))
    return jax.tree.map(lambda x: jax.ShapeDtypeStruct(x.shape, x.dtype, sharding=sharding), tree)


def compiled_for(name, function, *arguments):
    """Calls a module's `function` in the process that compiles for that GPU, and returns its result.

    An H100 has one too, since Mosaic would not dump a kernel that another test had compiled.
    """
    return _process_for(name).submit(_call_for, name, function, *arguments).result()


def gpu_kernels(name, op, arguments, *, tiles=(), prefers_mma=False, donate=()):
    """Compiles an op for that GPU. It raises if a kernel needs more shared memory than the GPU has."""
    shapes = jax.tree.map(lambda x: jax.ShapeDtypeStruct(x.shape, x.dtype), arguments)
    return compiled_for(name, _gpu_kernels, name, op.name, shapes, tiles, prefers_mma, donate)


@functools.cache
def _process_for(name):
    return ProcessPoolExecutor(1, multiprocessing.get_context("spawn"))


def _call_for(name, function, *arguments):
    with deviceless.compiling_for(CHIPS[name]):
        return function(*arguments)


def _gpu_kernels(name, op_name, arguments, tiles, prefers_mma, donate):
    op = importlib.import_module(f"hybridserve.pallas_kernels.{op_name}").OP
    backend = Backend("gpu", tiles=tiles, gpu=Gpu.of(device(name), prefers_mma))
    run = jax.jit(op.implementation(backend), donate_argnums=donate)
    return gpu_dumps.kernels_of(run.lower(*placed_on(name, arguments)))
