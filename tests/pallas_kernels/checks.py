"""The assertions that every kernel's tests share."""

import contextlib

import jax

from hybridserve.pallas_kernels.common.check import compare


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
