"""The causal convolution for windows of drafts. It keeps each window's inputs for the next step.

    run(pools, x, inputs, weight, windows, bias=None) -> (pools, (*parts, gates))

    pools   a `PoolPair`: `causal_conv`'s pool, and one of `ConvShape.window_inputs`
    x       [R, W, inputs.width], the new windows
    parts   as in `causal_conv`, with [R, 2W] for T, as `Windows` explains
    gates   [R, 2W, inputs.gates.count], those columns of both windows

The other arguments are `causal_conv`'s. A row takes its previous window from its read slot, and leaves the
new one in its write slot. The accepted tokens have outputs too, since the recurrence has yet to fold them in.
"""

from typing import Any

import numpy as np

from hybridserve.pallas_kernels.causal_conv import gpu_checks
from hybridserve.pallas_kernels.common.examples import Scenario, pool_pair, state_pool
from hybridserve.pallas_kernels.common.op import Op, Work
from hybridserve.pallas_kernels.common.rows import NULL_SLOT
from hybridserve.pallas_kernels.common.shapes import ConvShape


def _example(shape: ConvShape, scenario: Scenario) -> tuple[Any, ...]:
    rng, inputs, window = np.random.default_rng(0), shape.inputs, shape.window
    pool, slots = scenario.states(rng, shape.state, shape.dtype, shape.page)
    windows, num_slots = scenario.windows(slots), len(pool.pages if pool.table is None else pool.table)

    def both_windows(width: int) -> np.ndarray:
        values = rng.standard_normal((scenario.window_mask().size, width), np.float32)
        return scenario.window_activations(values, shape.dtype)

    sizes = inputs.channels, inputs.gates.count
    previous = np.hstack([both_windows(size)[:, :window].reshape(len(windows.read), -1) for size in sizes])
    kept = np.zeros((num_slots, *shape.window_inputs), shape.dtype)
    used, reads = kept.reshape(num_slots, -1)[:, : previous.shape[1]], windows.read != NULL_SLOT
    used[:] = np.nan
    used[windows.read[reads]] = previous[reads]
    x = both_windows(inputs.width)[:, window:]
    weight = rng.standard_normal((shape.width, shape.channels), np.float32)
    bias = [rng.standard_normal(shape.channels, np.float32)] * shape.bias
    return pool_pair(pool, state_pool(kept, shape.page)), x, inputs, weight, windows, *bias


def _work(shape: ConvShape, scenario: Scenario) -> Work:
    tokens = int(scenario.window_mask().sum())
    vectors = 2 * tokens + len(scenario.of_kind("window")) * (2 * (shape.width - 1) + shape.window)
    return Work(
        2 * tokens * shape.width * shape.channels, vectors * shape.channels * np.dtype(shape.dtype).itemsize
    )


OP = Op(
    "causal_conv_verify",
    _example,
    _work,
    serves=("window",),
    live_outputs=Scenario.window_mask,
    gpu_checks=gpu_checks,
)
