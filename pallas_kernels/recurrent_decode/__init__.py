"""A linear recurrence for decode rows, with its gates: each state is read once and written once, by slot.

    run(pool, q, k, v, gates, norm, rows, slots) -> (pool, out)

    gates   the `Gates` from which g and beta follow, and Mamba-2's skip
    norm    a `GatedNorm` for the output, or None

The others are `linear_recurrence`'s. Only the first R tokens are looked at, and `out` has R entries.
"""

import dataclasses
from typing import Any

import numpy as np

from hybridserve.pallas_kernels.common import linear_recurrence
from hybridserve.pallas_kernels.common.columns import Columns, View
from hybridserve.pallas_kernels.common.examples import DECODES, Scenario
from hybridserve.pallas_kernels.common.gates import GatedNorm
from hybridserve.pallas_kernels.common.gpus import Gpu
from hybridserve.pallas_kernels.common.op import Op, Work
from hybridserve.pallas_kernels.common.shapes import RecurrentShape


def _example(shape: RecurrentShape, scenario: Scenario) -> tuple[Any, ...]:
    rng, rows, norm = np.random.default_rng(0), scenario.layout(), None
    pool, slots = scenario.states(rng, shape.state, shape.state_dtype, shape.page)
    inputs = linear_recurrence.gated_inputs(rng, shape, scenario.padded_tokens, scenario.activations)
    if rows.decode_only and shape.rule != "mamba2":  # as the layers call it
        run = shape.value_heads // shape.key_heads * shape.value_dim
        values = rng.standard_normal((scenario.padded_tokens, 2 * run * shape.key_heads), np.float32)
        projected: Any = scenario.activations(values, shape.dtype)
        scale: Any = rng.standard_normal(shape.value_dim, np.float32)
        gate = View(projected, Columns(run, run, shape.key_heads, 2 * run))
        norm = GatedNorm(gate, scale, 1e-6, "silu" if shape.rule == "delta" else "sigmoid")
    return pool, *inputs, norm, rows, slots


def _work(shape: RecurrentShape, scenario: Scenario) -> Work:
    return Work(*linear_recurrence.least_work(shape, scenario.of_kind("decode")))


def _gpu_checks(shape: RecurrentShape, gpu: Gpu) -> list[tuple[RecurrentShape, Scenario]]:
    """With a norm, DECODES takes whole heads, so a step of 16 rows stands for the middle sizes."""
    middle = dataclasses.replace(DECODES, padded_tokens=16, padded_rows=16)
    return linear_recurrence.gpu_checks(shape, gpu) + [(shape, middle)] * (shape.rule != "mamba2")


OP = Op("recurrent_decode", _example, _work, serves=("decode",), gpu_checks=_gpu_checks)
