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
from tests import deviceless
from tests.ptx.block import run_kernel

_KERNEL = plgpu.kernel
_CORES = 2
_COMPILED = {}
"""By the lowered program. Mosaic dumps a kernel only once in a process."""


def compare_emulated(chip, op, shape, scenario):
    return deviceless.compiled_for(chip, _compare, chip, op.name, shape, scenario)


def _compare(chip, op_name, shape, scenario):
    op = importlib.import_module(f"hybridserve.pallas_kernels.{op_name}").OP
    gpu = dataclasses.replace(Gpu.of(deviceless.device(chip), prefers_mma=True), cores=_CORES)
    with emulating(chip):
        return compare(op, Backend("gpu", gpu=gpu), shape, scenario)


def emulating(chip):
    """A context in which a traced `plgpu.kernel` is emulated. The process must compile for `chip`."""
    return mock.patch.object(plgpu, "kernel", functools.partial(_emulated_kernel, chip))


def _emulated_kernel(chip, body, *, out_type=(), grid=(), **options):
    kernel = _KERNEL(body, out_type=out_type, grid=grid, **options)

    def call(*arguments):
        traced, arguments = jax.make_jaxpr(kernel)(*arguments), jax.tree.leaves(arguments)
        updated = traced.consts  # each a `jax.new_ref` that the kernel's body names

        def pure(arguments, values):
            refs = list(map(jax.new_ref, values))
            return jax.core.eval_jaxpr(traced.jaxpr, refs, *arguments), list(map(jax.freeze, refs))

        inputs = arguments, [ref[...] for ref in updated]
        lowered = jax.jit(pure, keep_unused=True).lower(*deviceless.placed_on(chip, inputs))
        if (text := lowered.as_text()) not in _COMPILED:
            _COMPILED[text] = _compile(lowered)
        run = functools.partial(_on_host, *_COMPILED[text], grid, out_type)
        results, values = jax.pure_callback(run, (out_type, inputs[1]), *inputs)
        for ref, value in zip(updated, values, strict=True):
            ref[...] = value
        return results

    return call


def _on_host(code, order, shared_bytes, grid, out_type, arguments, values):
    def unwritten(array):
        return (
            np.full(array.size * array.dtype.itemsize, 0xFF, np.uint8).view(array.dtype).reshape(array.shape)
        )

    results, values = jax.tree.map(unwritten, out_type), list(map(np.array, values))
    arrays = [*map(np.array, arguments), *values, *jax.tree.leaves(results)]
    run_kernel(code, [arrays[index] for index in order], grid, shared_bytes)
    return results, values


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
