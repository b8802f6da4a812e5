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
from hybridserve.pallas_kernels.rows import PageTable
from hybridserve.pallas_kernels.shapes import DeltaShape
from tests.pallas_kernels.cases import FAMILY, SCENARIOS, SHAPES, SPECIAL_CASES, shapes_for

BACKENDS = {"xla": Backend("xla"), "gpu": Backend("gpu", True), "tpu": Backend("tpu", True)}
QUICK = {("tiny", "mixed"), ("wide", "mixed"), ("tiny", "decodes"), ("tiny_k2", "mixed")}


def combinations():
    for op in FAMILY:
        for shape_name, shape in shapes_for(op, SHAPES):
            for name, scenario in SCENARIOS.items():
                kinds = {row.kind for row in scenario.widened(shape.window, op.serves).rows}
                every_scenario = shape_name == "tiny" or (shape_name == "tiny_k2" and "window" in kinds)
                if kinds & set(op.serves) and (every_scenario or name in ("mixed", "decodes")):
                    yield op, shape_name, name, scenario
    yield from SPECIAL_CASES


def cases():
    for op, shape_name, name, scenario in combinations():
        for backend in BACKENDS.values():
            quick = (shape_name, name) in QUICK or (backend.name == "xla" and shape_name.startswith("tiny"))
            yield pytest.param(
                op,
                backend,
                SHAPES[FAMILY[op]][shape_name],
                scenario,
                id=f"{op.name}-{backend.name}-{shape_name}-{name}",
                marks=() if quick else pytest.mark.slow,
            )


def example_of(op, size, scenario=MIXED):
    shape = next(shape for name, shape in shapes_for(op, SHAPES) if name.startswith(size))
    return op.example(shape, scenario.widened(shape.window, op.serves))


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
    pool, *inputs = example_of(op, size)
    pool = jax.ShapeDtypeStruct(((1 << 28) // pool[0].nbytes, *pool.shape[1:]), pool.dtype)
    run = jax.jit(op.implementation(Backend("xla")), donate_argnums=() if op is paged_attention.OP else (0,))
    assert run.lower(pool, *inputs).compile().memory_analysis().temp_size_in_bytes < 1 << 26


@pytest.mark.parametrize("op", FAMILY, ids=lambda op: op.name)
def test_one_trace_serves_any_rows_of_a_bucket(op):
    many, fewer = (example_of(op, "tiny", dataclasses.replace(MIXED, rows=MIXED.rows[:n])) for n in (5, 3))
    many, fewer = ((many[0], *args[1:]) for args in (many, fewer))
    if isinstance(many[-1], PageTable):
        fewer = *fewer[:-1], many[-1]
    chex.clear_trace_counter()
    run = jax.jit(chex.assert_max_traces(lambda *args: op.implementation(Backend("xla"))(*args), n=1))
    expected = jax.eval_shape(op.implementation(Backend("reference")), *many)
    chex.assert_trees_all_equal_shapes_and_dtypes(run(*many), run(*fewer), expected)
