"""The assertions that every kernel's tests share."""

import contextlib
import dataclasses
import functools

import jax

from hybridserve.pallas_kernels.common.check import compare
from hybridserve.pallas_kernels.common.gpus import H100
from hybridserve.pallas_kernels.common.mosaic_gpu import interpret_params
from hybridserve.pallas_kernels.paged_attention import gpu as attention
from hybridserve.pallas_kernels.paged_attention import gpu_merge, gpu_wgmma
from tests.pallas_kernels.cases import MMA


@contextlib.contextmanager
def silent_interpreter(capfd):
    """Fails on anything printed, since the TPU interpreter only prints when a copy is left in flight."""
    yield
    jax.effects_barrier()
    printed = capfd.readouterr().out
    assert not printed, f"the interpreter complained: {printed}"


def assert_matches_reference(op, backend, shape, scenario, capfd):
    with silent_interpreter(capfd):
        comparison = compare(op, backend, shape, scenario)
    assert comparison.passed, (comparison, scenario)


def with_a_chips_schedule(monkeypatch, run, form, blocks):
    """An attention op's `run`, interpreted with several blocks and with the ring that a chip has."""
    if form == "mma":
        monkeypatch.setattr(attention, "_INTERPRETED_BLOCKS", blocks)
        return functools.partial(run, gpu=MMA.gpu, interpret=True)
    for module in (gpu_wgmma, gpu_merge):
        monkeypatch.setattr(module, "interpret_params", lambda _: interpret_params(True))
    return functools.partial(run, gpu=dataclasses.replace(H100, cores=blocks), interpret=False)
