"""A linear recurrence for windows of drafts, on one state per request, read once and written once.

    run(pool, q, k, v, gates, windows) -> (pool, out)

The arguments are `recurrent_decode`'s, with [R, 2W] for T, as `Windows` explains. `out` is [R, W, ...]: only
the new window has outputs, so the previous one's queries are not looked at.
"""

from typing import Any

import numpy as np

from hybridserve.pallas_kernels.common import linear_recurrence
from hybridserve.pallas_kernels.common.examples import Scenario
from hybridserve.pallas_kernels.common.op import Op, Work
from hybridserve.pallas_kernels.common.shapes import RecurrentShape


def _example(shape: RecurrentShape, scenario: Scenario) -> tuple[Any, ...]:
    rng = np.random.default_rng(0)
    pool, slots = scenario.states(rng, shape.state, shape.state_dtype, shape.page)
    inputs = linear_recurrence.gated_inputs(
        rng, shape, scenario.window_mask().size, scenario.window_activations
    )
    return pool, *inputs, scenario.windows(slots)


def _work(shape: RecurrentShape, scenario: Scenario) -> Work:
    return Work(*linear_recurrence.least_work(shape, scenario.of_kind("window")))


def _live_outputs(scenario: Scenario) -> np.ndarray:
    return scenario.window_mask()[:, scenario.window :]


OP = Op(
    "recurrent_verify",
    _example,
    _work,
    serves=("window",),
    live_outputs=_live_outputs,
    gpu_checks=linear_recurrence.gpu_checks,
)
