"""Compares a back end with its op's reference. Tests, start-up and `doctor` all use this."""

import dataclasses
from typing import Any

import jax
import numpy as np

from hybridserve.pallas_kernels.common.examples import Scenario, pool_for, states_in
from hybridserve.pallas_kernels.common.op import Backend, Op
from hybridserve.pallas_kernels.common.qkv import Queries
from hybridserve.pallas_kernels.common.shapes import AttentionShape
from hybridserve.pallas_kernels.common.states import PoolPair, StatePool

TOLERANCE = {"float32": 2e-5, "bfloat16": 2e-2, "float16": 4e-3}
"""The largest error allowed, as a fraction of the reference's largest magnitude."""
_UNTUNED = {"xla_gpu_autotune_level": 0, "xla_gpu_enable_triton_gemm": False}
"""A reference runs once, so tuning its matmuls would only delay the start."""


@dataclasses.dataclass(frozen=True)
class KernelComparison:
    error: float
    tolerance: float

    @property
    def passed(self) -> bool:
        return self.error <= self.tolerance


def compare(op: Op[Any], backend: Backend, shape: Any, scenario: Scenario) -> KernelComparison:
    """Runs both on one example, and compares the whole pool and the rows' outputs.

    The example is NaN wherever the op must not look, so a stray read shows as a NaN that the
    reference lacks, and a stray write as a number where it has NaN.
    """
    shape = op.as_served(shape, backend) if op.as_served else shape
    scenario = scenario.widened(shape.window, op.serves)
    args = op.example(shape, scenario)
    reference = op.implementation(Backend("reference"))
    if backend.is_on_a_gpu:
        reference = jax.jit(reference, compiler_options=_UNTUNED)
    with jax.default_matmul_precision("highest"):
        expected = reference(*args)
    actual = op.implementation(backend)(pool_for(backend.name, args[0]), *args[1:])
    defined = op.live_outputs(scenario) if op.live_outputs else scenario.mask(*op.serves)
    errors = []
    pool_shapes = [pool.shape for pool in _arrays(args[0])]
    for got, want in zip(_arrays(actual), _arrays(expected), strict=True):
        if (got.shape, got.dtype) != (want.shape, want.dtype):
            raise TypeError(f"{op.name} gave {got.dtype}{got.shape}, not {want.dtype}{want.shape}")
        is_pool = want.shape in pool_shapes
        part = slice(None) if is_pool else defined[: len(want)]
        got, want = got[part], want[part]
        if is_pool and _is_rounded_for_the_pool(shape):
            # Two right results may round to neighbouring numbers of the narrower type.
            got = np.where(np.nextafter(want, got) == got, want, got)
        errors.append(_error(got.astype(np.float32), want.astype(np.float32)))
    return KernelComparison(max(errors), TOLERANCE[np.dtype(shape.dtype).name])


def _is_rounded_for_the_pool(shape: Any) -> bool:
    """Whether the op computes what it stores, and in a finer type than the pool's."""
    if isinstance(shape, AttentionShape):
        return shape.kv_dtype != shape.dtype and bool(shape.normed or shape.rotated or shape.scaled)
    return getattr(shape, "state_dtype", "float32") != "float32"


def _arrays(results: Any) -> list[np.ndarray]:
    """A pool of states counts as its states, or as NaN if the op wrote to another layer's page."""

    def array(result: Any) -> np.ndarray:
        if isinstance(result, Queries):
            return np.asarray(result.by_token())
        if not isinstance(result, StatePool):
            return np.asarray(result)
        states, others_are_intact = states_in(result)
        return states if others_are_intact else np.full_like(states, np.nan)

    leaves = jax.tree.leaves(results, is_leaf=lambda x: isinstance(x, StatePool | PoolPair | Queries))
    return [
        array(x)
        for leaf in leaves
        for x in ((leaf.first, leaf.second) if isinstance(leaf, PoolPair) else (leaf,))
    ]


def _error(actual: np.ndarray, expected: np.ndarray) -> float:
    known = ~np.isnan(expected)
    if (np.isnan(actual) == known).any():
        return float("inf")
    if not known.any():
        return 0.0
    return float(np.abs(actual - expected)[known].max() / max(np.abs(expected[known]).max(), 1e-30))
