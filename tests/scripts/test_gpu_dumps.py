import jax
import jax.numpy as jnp
import pytest
from jax.experimental.pallas import mosaic_gpu as plgpu

from scripts.gpu_dumps import kernels_in, kernels_of
from tests import deviceless


def code(name):
    return f"//\n.version 9.0\n.target sm_90a\n.visible .entry {name}_mosaic_gpu_kernel(\n"


def report(name, stores, loads):
    return (
        f"ptxas info    : Compiling entry function '{name}_mosaic_gpu_kernel' for 'sm_90a'\n"
        f"    8 bytes stack frame, {stores} bytes spill stores, {loads} bytes spill loads\n"
    )


def test_spills_go_to_their_kernel_when_two_threads_print_in_turns():
    kernels = kernels_in(code("scan") + code("conv") + report("conv", 0, 0) + report("scan", 4, 12))
    assert [(kernel.name, kernel.spilled_bytes) for kernel in kernels] == [("conv", 0), ("scan", 16)]
    assert [kernel.ptx.count(kernel.name) for kernel in kernels] == [1, 1]


def test_a_kernel_with_no_report_is_not_taken_for_one_with_no_spill():
    with pytest.raises(ValueError, match="shorter"):
        kernels_in(code("scan"))


def kernels_that_hold(columns):
    def normalise(x_ref, out_ref):
        x = plgpu.load(x_ref, layout=plgpu.Layout.WGMMA, optimized=False)
        out_ref[...] = x / jax.lax.broadcast_in_dim(x.sum(axis=1), x.shape, [0])

    x = jax.ShapeDtypeStruct((64, columns), jnp.float32)
    return kernels_of(jax.jit(plgpu.kernel(normalise, out_type=x)).lower(*deviceless.placed_on("h100", (x,))))


@pytest.mark.compile
@pytest.mark.parametrize(("columns", "spills"), [(8, False), (640, True)])
def test_a_real_spill_is_seen(columns, spills):
    """A thread holds half a row, and has 255 registers."""
    (kernel,) = kernels_that_hold(columns)
    assert bool(kernel.spilled_bytes) == spills and ".target sm_90a" in kernel.ptx
