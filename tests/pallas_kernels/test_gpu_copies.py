"""Copies with `cp.async`: their waits in the interpreter, and their instructions as compiled."""

import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

from hybridserve.pallas_kernels.common import mosaic_gpu
from hybridserve.pallas_kernels.common.gpu_copies import AsyncCopies
from scripts import gpu_dumps
from tests import deviceless
from tests.pallas_kernels.checks import silent_interpreter

MATRIX = np.arange(2 * 96 * 384).reshape(2, 96, 384).astype(np.uint16).view(np.int16)
VECTOR = np.arange(256, dtype=np.float32)
ROW = np.array([19], np.int32)


def copied(row, matrix, vector, *, interpret, pending=1):
    """Copies a window of the matrix, and then a run of the vector, and reads each after its own wait."""

    def kernel(row_ref, matrix_ref, vector_ref, window_out, run_out, window, run, scratch):
        copies = AsyncCopies(scratch)
        copies.start((matrix_ref.at[1, pl.ds(row_ref[0], 64), 128:256], window), (vector_ref.at[64:128], run))
        copies.wait(pending)
        mosaic_gpu.store(window_out, plgpu.load(window, layout=plgpu.Layout.WGMMA))
        copies.wait()
        mosaic_gpu.store(run_out, mosaic_gpu.load(run, plgpu.Layout.WGMMA.reduce(1)))

    swizzled = plgpu.TilingTransform((8, 64)), plgpu.SwizzleTransform(128)
    return plgpu.kernel(
        kernel,
        out_type=(jax.ShapeDtypeStruct((64, 128), jnp.int16), jax.ShapeDtypeStruct((64,), jnp.float32)),
        scratch_types=[
            plgpu.SMEM((64, 128), jnp.int16, transforms=swizzled),
            plgpu.SMEM((64,), jnp.float32),
            AsyncCopies.scratch(interpret),
        ],
        kernel_name="copied",
        compiler_params=mosaic_gpu.compiler_params(),
        interpret=mosaic_gpu.interpret_params(interpret),
    )(row, matrix, vector)


def assert_copied(window, run):
    np.testing.assert_array_equal(window, MATRIX[1, 19:83, 128:256])
    np.testing.assert_array_equal(run, VECTOR[64:128])


def test_a_wait_covers_all_but_the_latest_copies(capfd):
    with silent_interpreter(capfd):
        assert_copied(*copied(ROW, MATRIX, VECTOR, interpret=True))


def test_a_read_after_too_short_a_wait_is_caught(capfd):
    with pytest.raises(Exception, match=r"(?i)race|interpreter complained"), silent_interpreter(capfd):
        jax.block_until_ready(copied(ROW, MATRIX, VECTOR, interpret=True, pending=2))


def compiled_ptx(chip):
    run = jax.jit(lambda *arrays: copied(*arrays, interpret=False))
    (kernel,) = gpu_dumps.kernels_of(run.lower(*deviceless.placed_on(chip, (ROW, MATRIX, VECTOR))))
    return kernel.ptx


@pytest.mark.compile
@pytest.mark.parametrize("chip", ["h100", "rtx3090"])
def test_a_chip_copies_16_bytes_at_a_time_and_in_a_group_for_each_copy(chip):
    ptx = deviceless.compiled_for(chip, compiled_ptx, chip)

    steps = re.findall(r"cp\.async\.(cg(?=.*, 16;)|\w+_group ?\d*)", re.sub(r"[ \t]+", " ", ptx))
    assert steps == ["cg"] * 8 + ["commit_group", "cg", "commit_group", "wait_group 1", "wait_group 0"]
