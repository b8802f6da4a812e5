"""Mamba-2's gated RMS norm, for a lone token whose channels are all one group.

    run(scale, x, gate, form) -> out

    scale   [channels], float32
    x, out  [1, channels]
    gate    a `View` of [1, channels], whose SiLU multiplies x
    form    the `Form` of the norm

XLA makes one launch of this for any other shape. Here the sum is a scalar, and it makes three.
"""

import dataclasses
from typing import Any

import jax
import numpy as np

from hybridserve.pallas_kernels.common.columns import View
from hybridserve.pallas_kernels.common.examples import Scenario
from hybridserve.pallas_kernels.common.op import Op, Work
from hybridserve.pallas_kernels.common.shapes import GatedNormShape


@jax.tree_util.register_static
@dataclasses.dataclass(frozen=True)
class Form:
    eps: float
    before_gate: bool


def _example(shape: GatedNormShape, scenario: Scenario) -> tuple[Any, ...]:
    rng, channels = np.random.default_rng(0), shape.gate.count
    x: Any = rng.standard_normal((1, channels), np.float32).astype(shape.dtype)
    projected: Any = rng.standard_normal((1, shape.inputs), np.float32).astype(shape.dtype)
    scale = rng.standard_normal(channels, np.float32)
    return scale, x, View(projected, shape.gate), Form(0.5, shape.before_gate)


def _work(shape: GatedNormShape, scenario: Scenario) -> Work:
    return Work(8 * shape.gate.count, shape.gate.count * (4 + 3 * np.dtype(shape.dtype).itemsize))


OP = Op(
    "gated_norm", _example, _work, serves=("decode",), live_outputs=lambda _: np.ones(1, bool), gpu_only=True
)
