"""Every back end of every op against its reference. GPU and TPU kernels are interpreted on a CPU."""

import dataclasses

import chex
import jax
import numpy as np
import pytest

from hybridserve.pallas_kernels import gated_delta_prefill, paged_attention
from hybridserve.pallas_kernels.check import compare
from hybridserve.pallas_kernels.examples import MIXED, prefill
from hybridserve.pallas_kernels.op import Backend
from hybridserve.pallas_kernels.shapes import DeltaShape
from tests.pallas_kernels.cases import FAMILY, SCENARIOS, SHAPES

BACKENDS = {"xla": Backend("xla"), "gpu": Backend("gpu", True), "tpu": Backend("tpu", True)}
QUICK = {("tiny", "mixed"), ("wide", "mixed"), ("tiny", "decodes")}


def cases():
    for op, family in FAMILY.items():
        for shape_name, shape in SHAPES[family].items():
            for name, scenario in SCENARIOS.items():
                if scenario.layout().decode_only and "decode" not in op.serves:
                    continue
                if shape_name != "tiny" and name not in ("mixed", "decodes"):
                    continue
                for backend in BACKENDS.values():
                    quick = (shape_name, name) in QUICK or (backend.name, shape_name) == ("xla", "tiny")
                    yield pytest.param(
                        op,
                        backend,
                        shape,
                        scenario,
                        id=f"{op.name}-{backend.name}-{shape_name}-{name}",
                        marks=() if quick else pytest.mark.slow,
                    )


@pytest.mark.parametrize(("op", "backend", "shape", "scenario"), list(cases()))
def test_output_and_pool_match_the_reference(op, backend, shape, scenario):
    comparison = compare(op, backend, shape, scenario)
    assert comparison.passed, comparison


@pytest.mark.parametrize(
    "backend", ["xla", *(pytest.param(name, marks=pytest.mark.slow) for name in ("gpu", "tpu"))]
)
def test_a_chunk_of_one_repeated_token_stays_accurate(backend):
    """Equal keys, full updates and no decay make the chunk's triangular system as hard as it gets."""

    def example(shape, scenario):
        pool, q, k, v, g, beta, *places = gated_delta_prefill.OP.example(shape, scenario)
        return pool, q, np.broadcast_to(k[0], k.shape), v, 0 * g, np.full_like(beta, 0.99), *places

    op = dataclasses.replace(gated_delta_prefill.OP, example=example)
    comparison = compare(op, BACKENDS[backend], SHAPES[DeltaShape]["tiny"], prefill(64))
    assert comparison.passed, comparison


@pytest.mark.parametrize("size", ["tiny", "wide"])
@pytest.mark.parametrize("op", FAMILY, ids=lambda op: op.name)
def test_the_xla_form_does_not_copy_its_pool(op, size):
    """XLA copies a pool if a read of it is not ordered before the write, and fusion varies with shape."""
    pool, *inputs = op.example(SHAPES[FAMILY[op]][size], MIXED)
    pool = jax.ShapeDtypeStruct(((1 << 28) // pool[0].nbytes, *pool.shape[1:]), pool.dtype)
    run = jax.jit(op.implementation(Backend("xla")), donate_argnums=() if op is paged_attention.OP else (0,))
    assert run.lower(pool, *inputs).compile().memory_analysis().temp_size_in_bytes < 1 << 26


@pytest.mark.parametrize("op", FAMILY, ids=lambda op: op.name)
def test_one_trace_serves_any_rows_of_a_bucket(op):
    shape = SHAPES[FAMILY[op]]["tiny"]
    *inputs, rows, places = op.example(shape, MIXED)
    chex.clear_trace_counter()

    @jax.jit
    @chex.assert_max_traces(n=1)
    def run(rows):
        return op.implementation(Backend("xla"))(*inputs, rows, places)

    fewer = dataclasses.replace(MIXED, rows=MIXED.rows[:3]).layout()
    expected = jax.eval_shape(op.implementation(Backend("reference")), *inputs, rows, places)
    chex.assert_trees_all_equal_shapes_and_dtypes(run(rows), run(fewer), expected)
