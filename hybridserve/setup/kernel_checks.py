"""Checks each kernel on the chip before it serves, and remembers those that passed."""

import contextlib
import dataclasses
import functools
import hashlib
from pathlib import Path
from typing import Any

import jax

from hybridserve import pallas_kernels
from hybridserve.pallas_kernels.common.check import compare
from hybridserve.pallas_kernels.common.examples import DECODES, MIXED, Scenario
from hybridserve.pallas_kernels.common.op import Backend, Op

_CONTEXT_SCALE = 5
"""Makes the examples' contexts long enough for attention to split them."""


def checks_of(op: Op[Any], backend: Backend, shape: Any) -> list[tuple[Any, Scenario]]:
    if op.gpu_checks and backend.is_on_a_gpu:
        return op.gpu_checks(shape, backend.gpu)
    return [(shape, DECODES), (shape, MIXED)] if op.applies_to(shape, DECODES) else [(shape, MIXED)]


def problem_with(op: Op[Any], backend: Backend, shape: Any) -> str | None:
    """Runs a back end against its reference at this shape, and returns what went wrong, if anything."""
    for checked, scenario in checks_of(op, backend, shape):
        rows = tuple(dataclasses.replace(row, context=_CONTEXT_SCALE * row.context) for row in scenario.rows)
        try:
            comparison = compare(op, backend, checked, dataclasses.replace(scenario, rows=rows))
        except Exception as error:  # compilers raise many kinds, and each means that the kernel cannot serve
            return f"it raised {type(error).__name__}: {next(iter(str(error).splitlines()), '')[:200]}"
        if not comparison.passed:
            return f"it differs from its reference by {comparison.error:.2g}, over {comparison.tolerance:.2g}"
    return None


def remembered_problem(
    folder: Path, device: jax.Device, op: Op[Any], backend: Backend, shape: Any
) -> str | None:
    """`problem_with`, with a pass kept on disk until the kernels, JAX, the driver or the chip change."""
    subject = op.name, backend, shape, device.device_kind, device.client.platform_version, jax.__version__
    receipt = folder / hashlib.sha256(repr(subject).encode() + _kernel_sources()).hexdigest()
    if receipt.exists():
        return None
    problem = problem_with(op, backend, shape)
    if problem is None:
        with contextlib.suppress(OSError):  # with a read-only home, each start checks again
            folder.mkdir(parents=True, exist_ok=True)
            receipt.touch()
    return problem


@functools.cache
def _kernel_sources() -> bytes:
    return b"".join(path.read_bytes() for path in sorted(Path(pallas_kernels.__file__).parent.rglob("*.py")))
