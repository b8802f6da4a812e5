"""The convolution one token at a time, through both windows."""

import functools

from jaxtyping import Array

from hybridserve.pallas_kernels.causal_conv.reference import step
from hybridserve.pallas_kernels.common.recurrence import scan_windows
from hybridserve.pallas_kernels.common.rows import Windows
from hybridserve.pallas_kernels.common.states import StatePool


def run(
    pool: StatePool, x: Array, weight: Array, windows: Windows, bias: Array | None = None
) -> tuple[StatePool, Array]:
    return scan_windows(functools.partial(step, weight, bias), pool, (x,), windows)
