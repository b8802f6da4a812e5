"""The gated delta rule for windows of drafts, on one state per request, read once and written once.

    run(pool, q, k, v, g, beta, windows) -> (pool, out)

The arguments are `gated_delta`'s, with [R, 2W] for T, as `Windows` explains. `out` is [R, W, ...]: only
the new window has outputs, so the previous one's queries are not looked at.
"""

from typing import Any

import numpy as np

from hybridserve.pallas_kernels import gated_delta
from hybridserve.pallas_kernels.examples import Scenario
from hybridserve.pallas_kernels.op import Op, Work
from hybridserve.pallas_kernels.shapes import DeltaShape


def _example(shape: DeltaShape, scenario: Scenario) -> tuple[Any, ...]:
    rng = np.random.default_rng(0)
    pool, slots = scenario.states(rng, shape.state, shape.state_dtype)
    inputs = gated_delta.random_inputs(rng, shape, scenario.window_mask().size)
    return pool, *(scenario.window_activations(*x) for x in inputs), scenario.windows(slots)


def _work(shape: DeltaShape, scenario: Scenario) -> Work:
    return Work(*gated_delta.least_work(shape, scenario.of_kind("window")))


def _live_outputs(scenario: Scenario) -> np.ndarray:
    return scenario.window_mask()[:, scenario.window :]


OP = Op("gated_delta_verify", _example, _work, serves=("window",), live_outputs=_live_outputs)
