"""Checks an op against its reference with its GPU kernels compiled for a chip, and their PTX emulated."""

import dataclasses
import functools
import importlib
import os
import re
import tempfile
from pathlib import Path
from unittest import mock

import jax
import numpy as np
from jax.experimental.pallas import mosaic_gpu as plgpu

from hybridserve.pallas_kernels.common.check import compare
from hybridserve.pallas_kernels.common.gpus import Gpu
from hybridserve.pallas_kernels.common.op import Backend
from tests import deviceless, ptx

_KERNEL = plgpu.kernel
_CORES = 2
_COMPILED = {}
"""By the lowered program. Mosaic dumps a kernel only once in a process."""


def compare_emulated(chip, op, shape, scenario):
    """The op's kernels must take every array as an argument, and none as a `jax.new_ref`."""
    return deviceless.compiled_for(chip, _compare, chip, op.name, shape, scenario)


def _compare(chip, op_name, shape, scenario):
    op = importlib.import_module(f"hybridserve.pallas_kernels.{op_name}").OP
    gpu = dataclasses.replace(Gpu.of(deviceless.device(chip), prefers_mma=True), cores=_CORES)
    with emulating(chip):
        return compare(op, Backend("gpu", gpu=gpu), shape, scenario)


def emulating(chip):
    """A context in which a traced `plgpu.kernel` is emulated. The process must compile for `chip`."""
    return mock.patch.object(plgpu, "kernel", functools.partial(_emulated_kernel, chip))


def _emulated_kernel(chip, body, *, out_type, grid=(), **options):
    kernel = jax.jit(_KERNEL(body, out_type=out_type, grid=grid, **options), keep_unused=True)

    def on_host(code, order, shared_bytes, *arguments):
        nan = jax.tree.map(lambda x: np.full(x.size * x.dtype.itemsize, 0xFF, np.uint8), out_type)
        results = jax.tree.map(lambda bits, x: bits.view(x.dtype).reshape(x.shape), nan, out_type)
        arrays = [*map(np.array, arguments), *jax.tree.leaves(results)]
        ptx.run(code, [arrays[index] for index in order], grid, shared_bytes)
        return results

    def call(*arguments):
        lowered = kernel.lower(*deviceless.placed_on(chip, arguments))
        if (text := lowered.as_text()) not in _COMPILED:
            _COMPILED[text] = _compile(lowered)
        run = functools.partial(on_host, *_COMPILED[text])
        return jax.pure_callback(run, out_type, *jax.tree.leaves(arguments))

    return call


def _compile(lowered):
    """A kernel's PTX, the array that each of its parameters stands for, and its bytes of shared memory."""
    with tempfile.TemporaryDirectory() as folder, mock.patch.dict(os.environ, MOSAIC_GPU_DUMP_TO=folder):
        lowered.compile({"xla_dump_to": folder})
        (code,), (passes,) = (
            [x.read_text() for x in Path(folder).glob(kind)] for kind in ("*.ptx", "*passes.log")
        )
    launch = re.search(r"gpu.launch_func .* dynamic_shared_memory_size %c(\d+)_i32 args\((.*?)\)", passes)
    loads = r"llvm.getelementptr %\w+\[(\d+)\] .*\n\s*(%\d+) = llvm.load"
    host = passes[passes.rindex("func.func", 0, launch.start()) : launch.start()]
    indices = {pointer: int(index) for index, pointer in re.findall(loads, host)}
    # The first array needs no offset.
    return code, [indices.get(pointer, 0) for pointer in re.findall(r"%\d+", launch[2])], int(launch[1])
