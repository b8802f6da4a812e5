"""The convolution one token at a time, through both windows."""

import functools

from jaxtyping import Array

from hybridserve.pallas_kernels.causal_conv.reference import step
from hybridserve.pallas_kernels.causal_conv_verify.kept import with_kept_windows
from hybridserve.pallas_kernels.common.conv_inputs import ConvInputs
from hybridserve.pallas_kernels.common.recurrence import scan_windows
from hybridserve.pallas_kernels.common.rows import Windows
from hybridserve.pallas_kernels.common.states import PoolPair, StatePool


def run(
    pools: PoolPair, x: Array, inputs: ConvInputs, weight: Array, windows: Windows, bias: Array | None = None
) -> tuple[PoolPair, tuple[Array, ...]]:
    def convolve(pool: StatePool, channels: Array) -> tuple[StatePool, Array]:
        return scan_windows(functools.partial(step, weight, bias), pool, (channels,), windows)

    return with_kept_windows(convolve, pools, x, inputs, windows)
