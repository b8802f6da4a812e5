"""The convolution for windows of drafts on a TPU: the decode kernel's stream, with two windows a row.

Once the previous window is convolved, the inputs that the state keeps are moved up against the new
window, over the rejected ones. There they are both that window's history and the state to write.
"""

import functools

from jax.experimental import pallas as pl
from jaxtyping import Array

from hybridserve.pallas_kernels.causal_conv import tpu
from hybridserve.pallas_kernels.causal_conv.tpu_decode import Convolve, stream_rows
from hybridserve.pallas_kernels.causal_conv_verify.kept import with_kept_windows
from hybridserve.pallas_kernels.common.conv_inputs import ConvInputs
from hybridserve.pallas_kernels.common.op import Ref
from hybridserve.pallas_kernels.common.rows import Windows
from hybridserve.pallas_kernels.common.states import PoolPair, StatePool

unsupported = tpu.unsupported


def run(
    pools: PoolPair,
    x: Array,
    inputs: ConvInputs,
    weight: Array,
    windows: Windows,
    bias: Array | None = None,
    *,
    interpret: bool,
) -> tuple[PoolPair, tuple[Array, ...]]:
    convolve = functools.partial(_convolve, weight, bias, windows, interpret)
    return with_kept_windows(convolve, pools, x, inputs, windows)


def _convolve(
    weight: Array, bias: Array | None, windows: Windows, interpret: bool, pool: StatePool, x: Array
) -> tuple[StatePool, Array]:
    window, history = x.shape[1] // 2, len(weight) - 1
    weight = tpu.with_bias(weight, bias)

    def compute(plan: Windows, row: Array, inputs: Ref, convolve: Convolve, out: Ref) -> None:
        out[:window] = convolve(inputs[: history + window])
        inputs[window : window + history] = inputs[pl.ds(plan.accepted[row], history)]
        out[window:] = convolve(inputs[window:])

    return stream_rows(
        compute, pool, x, weight, name="causal_conv_verify", plan=windows, window=window, interpret=interpret
    )
