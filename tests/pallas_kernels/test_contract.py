"""Every back end of every op against its reference. GPU and TPU kernels are interpreted on a CPU."""

import dataclasses
import re

import chex
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.experimental.pallas import tpu as pltpu

from hybridserve.pallas_kernels import page_write, paged_attention, recurrent_prefill
from hybridserve.pallas_kernels.common import mosaic_tpu
from hybridserve.pallas_kernels.common.check import TOLERANCE
from hybridserve.pallas_kernels.common.examples import (
    MIXED,
    decodes,
    pool_for,
    pool_pair,
    prefill,
    state_pool,
    states_in,
)
from hybridserve.pallas_kernels.common.op import Backend
from hybridserve.pallas_kernels.common.rows import NULL_SLOT, BlockTable, Rows, StateSlots, Windows
from hybridserve.pallas_kernels.common.shapes import AttentionShape, ConvShape, RecurrentShape
from hybridserve.pallas_kernels.common.states import PoolPair, StatePool
from tests.pallas_kernels.cases import (
    FAMILY,
    FP8,
    MMA,
    MMA_OPS,
    SCENARIOS,
    SHAPES,
    SPECIAL_CASES,
    TINY_PAGE,
    grown,
    shapes_for,
    takes,
)
from tests.pallas_kernels.checks import assert_matches_reference, silent_interpreter

BACKENDS = {"xla": Backend("xla"), "gpu": Backend("gpu", True), "tpu": Backend("tpu", True)}
MMA_SHAPES = "tiny", "wide", "wide_k1", "wide_k2", "wide_kda", "wide_mamba_256"
IDLE_STEPS = {"no_rows": (0, 0), "only_ended_requests": (0, 2), "only_decodes": (2, 2)}
"""What a data-parallel rank may bring to any bucket: how many rows are live, and how many are listed."""


def scenarios_for(op, shape_name, shape):
    """The tiny shapes meet every kind of batch. Each of the others meets the one that runs most of the op."""
    if shape_name == "tiny" and op.name == "latent_attention":  # its planning is paged_attention's
        return "decodes", "mixed", "poisoned_neighbours"
    if shape_name == "tiny":
        return SCENARIOS
    if shape_name == "tiny_k2":
        return "decodes", "mixed", "poisoned_neighbours"
    if shape.window > 1 and "window" not in op.serves:  # to this op, a window only moves the prefill rows
        return ()
    return ("mixed",) if "prefill" in op.serves else ("decodes",)


def combinations():
    for op in FAMILY:
        for shape_name, shape in shapes_for(op).items():
            for name in scenarios_for(op, shape_name, shape):
                if op.applies_to(shape, SCENARIOS[name]):
                    yield op, shape_name, name, SCENARIOS[name]
    yield from SPECIAL_CASES


def on_worker_of(op):
    """Keeps an op's tests in one process, which then compiles each reference once."""
    return pytest.mark.xdist_group(op.name)


def for_ops(ops):
    return pytest.mark.parametrize("op", [pytest.param(op, id=op.name, marks=on_worker_of(op)) for op in ops])


def in_the_mixed_bucket(op, scenario):
    """Pads the example to the shapes of `MIXED`'s, so that the two share their programs."""

    def padded(array, like, value):
        widths = [(0, wanted - size) for size, wanted in zip(array.shape, like.shape, strict=True)]
        return np.pad(array, widths, constant_values=value)

    def example(shape, scenario):
        pool, *inputs, last = op.example(shape, scenario)
        mixed = op.example(shape, MIXED.widened(shape.window, op.serves))
        if isinstance(last, BlockTable):
            last = dataclasses.replace(last, pages=padded(last.pages, mixed[-1].pages, last.pages.max()))

        def padded_states(pool, like, value):
            return state_pool(padded(states_in(pool)[0], states_in(like)[0], value), shape.page)

        if isinstance(pool, PoolPair):
            halves = (
                padded_states(pool.first, mixed[0].first, np.nan),
                padded_states(pool.second, mixed[0].second, 0),
            )
            return pool_pair(*halves), *inputs, last
        if isinstance(pool, StatePool):
            return padded_states(pool, mixed[0], np.nan), *inputs, last
        return padded(pool, mixed[0], np.nan), *inputs, last

    bucket = {"padded_tokens": MIXED.padded_tokens, "padded_rows": MIXED.padded_rows}
    return dataclasses.replace(op, example=example), dataclasses.replace(scenario, **bucket)


def is_quick(op, backend, shape_name, name):
    """Interpreting is slow, so by default each kernel meets only the batch that runs most of it."""
    if backend.name == "xla":
        return shape_name.startswith("tiny")
    return (shape_name, name) == ("tiny" if takes(op, SHAPES[FAMILY[op]]["tiny"]) else "tiny_k2", "mixed")


def cases():
    for op, shape_name, name, scenario in combinations():
        for backend_name, backend in (BACKENDS | ({"mma": MMA} if op in MMA_OPS else {})).items():
            quick = is_quick(op, backend, shape_name, name)
            # The two GPU kernels share their plan, so the second meets fewer cases.
            repeats = backend is MMA and (
                shape_name not in MMA_SHAPES or name not in ("mixed", "poisoned_neighbours")
            )
            shares = backend.name == "xla" and name == "poisoned_neighbours"
            yield pytest.param(
                *(in_the_mixed_bucket(op, scenario) if shares else (op, scenario)),
                backend,
                SHAPES[FAMILY[op]][shape_name],
                shape_name.startswith("tiny") and name in ("decodes", "mixed"),
                id=f"{op.name}-{backend_name}-{shape_name}-{name}",
                marks=[on_worker_of(op) if quick else pytest.mark.slow] + [pytest.mark.exhaustive] * repeats,
            )


def example_of(op, size, scenario=MIXED):
    shape = next(shape for name, shape in shapes_for(op).items() if name.startswith(size))
    return op.example(shape, scenario.widened(shape.window, op.serves))


def idled(op, scenario, live, listed):
    """The example with only its first rows left. No array changes its shape, so nothing compiles again."""

    def only_live(values, padding):
        return np.where(np.arange(len(values)) < live, values, np.int32(padding))

    def idle(part):
        match part:
            case Rows():
                starts = np.where(np.arange(len(part.starts)) < listed, part.starts, scenario.padded_tokens)
                counts = np.int32(min(part.num_decodes, listed)), np.int32(listed)
                return Rows(*counts, starts, only_live(part.lengths, 0), part.decode_only, part.window)
            case StateSlots(read, write, snapshot):
                return StateSlots(
                    *(only_live(x, NULL_SLOT) for x in (read, write)), np.full_like(snapshot, NULL_SLOT)
                )
            case Windows(count, accepted, lengths, read, write):
                slots = (only_live(x, NULL_SLOT) for x in (read, write))
                return Windows(
                    np.int32(min(count, listed)), only_live(accepted, 0), only_live(lengths, 0), *slots
                )
        return part

    return dataclasses.replace(op, example=lambda shape, _: tuple(map(idle, op.example(shape, scenario))))


@pytest.mark.parametrize(("op", "scenario", "backend", "shape", "also_idle"), list(cases()))
def test_output_and_pool_match_the_reference(op, scenario, backend, shape, also_idle, capfd):
    assert_matches_reference(op, backend, shape, scenario, capfd)

    if also_idle:  # here, because the programs are at hand
        scenario = scenario.widened(shape.window, op.serves)
        for name, (live, listed) in IDLE_STEPS.items():
            rest = dataclasses.replace(scenario, rows=scenario.rows[:live])
            idle = idled(op, scenario, live, listed)
            if live or op.name.endswith("attention"):
                assert_matches_reference(idle, backend, shape, rest, capfd)
                continue
            pool, *inputs = idle.example(shape, rest)
            pool = pool_for(backend.name, pool)
            with silent_interpreter(capfd):
                result = np.asarray(jax.tree.leaves(op.implementation(backend)(pool, *inputs))[0])
            assert result.tobytes() == jax.tree.leaves(pool)[0].tobytes(), name


def test_a_kernel_that_leaves_a_copy_in_flight_is_caught(capfd):
    """Its values are right, so only the interpreter can tell. This fails if it stops telling."""

    def copy_twice(waits):
        def kernel(plan, source, out, spare, semaphores):
            copies = [
                pltpu.make_async_copy(source, to, semaphores.at[n]) for n, to in enumerate((out, spare))
            ]
            for copy in copies:
                copy.start()
            for copy in copies[:waits]:
                copy.wait()

        ones = np.ones((8, 128), np.float32)
        (out,) = mosaic_tpu.launch(
            kernel,
            name="copy_twice",
            plan=np.zeros(1, np.int32),
            inputs=[(ones, mosaic_tpu.IN_HBM)],
            outputs=[(ones, mosaic_tpu.IN_HBM)],
            scratch=[pltpu.VMEM(ones.shape, ones.dtype), pltpu.SemaphoreType.DMA((2,))],
            interpret=True,
        )
        np.testing.assert_array_equal(out, ones)

    with silent_interpreter(capfd):
        copy_twice(waits=2)
    with pytest.raises(AssertionError, match="the interpreter complained"), silent_interpreter(capfd):
        copy_twice(waits=1)


@pytest.mark.parametrize("backend", ["reference", *BACKENDS])
def test_keys_and_values_beyond_fp8s_range_saturate(backend):
    shape = AttentionShape(1, 1, 4, 16, "float32", FP8)
    pages, qkv, *rest = page_write.OP.example(shape, decodes(0))
    k = np.array([[470, 1e9, np.inf, 1.06]], np.float32)
    qkv = dataclasses.replace(qkv, values=np.concatenate([k, k, -k], axis=1))

    pages, _ = page_write.OP.implementation(BACKENDS.get(backend, Backend(backend)))(pages, qkv, *rest)

    written = np.asarray(pages, np.float32)
    assert written[~np.isnan(written)].tolist() == [448, 448, 448, 1, -448, -448, -448, -1]


@pytest.mark.parametrize("dtype", ["bfloat16", "float16", "float32"])
def test_a_gpu_with_no_fp8_instructions_stores_every_number_as_numpy_rounds_it(dtype):
    numbers = np.arange(1 << 16, dtype=np.uint16)
    if dtype == "float32":  # each tie, and its two neighbours
        ties = np.arange(1 << 13, dtype=np.uint32) << 19
        numbers = np.resize(np.concatenate([ties - 1, ties, ties + 1]), len(numbers))
    numbers = numbers.view(jnp.dtype(dtype))
    shape = AttentionShape(0, 1, len(numbers) // 2, 8, dtype, FP8)
    pages, qkv, norms, rotation, rows, table = page_write.OP.example(shape, decodes(0))
    qkv = dataclasses.replace(qkv, values=numbers[None])

    pages, _ = page_write.OP.implementation(MMA)(pages, qkv, norms, rotation, rows, table)

    written = np.asarray(pages)[table.pages[table.owners[0], 0], 0, 0]
    with np.errstate(invalid="ignore"):
        expected = np.clip(numbers.astype(np.float32), -448, 448).astype(FP8)
    np.testing.assert_array_equal(written.view(np.uint8) & 0x7F, expected.view(np.uint8) & 0x7F)
    known = ~np.isnan(expected)
    np.testing.assert_array_equal(np.signbit(written)[known], np.signbit(expected)[known])


@pytest.mark.parametrize(
    ("backend", "state_dtype"),
    [
        ("xla", "bfloat16"),
        pytest.param("gpu", "float16", marks=pytest.mark.slow),
        pytest.param("tpu", "bfloat16", marks=pytest.mark.slow),
    ],
)
@for_ops(op for op in FAMILY if FAMILY[op] is RecurrentShape)
def test_a_16_bit_state_is_rounded_only_when_it_is_stored(op, backend, state_dtype):
    """So outputs are as exact as with a float32 pool, and each stored number is off by one rounding."""
    shape = RecurrentShape(1, 2, 16, 8, "float32", 3 if "window" in op.serves else 1, page=TINY_PAGE)
    scenario = MIXED.widened(shape.window, op.serves)
    pool, *inputs = op.example(dataclasses.replace(shape, state_dtype=state_dtype), scenario)
    exact_pool, exact = op.implementation(Backend("reference"))(
        StatePool.dense(states_in(pool)[0].astype(np.float32)), *inputs
    )

    pool, out = op.implementation(BACKENDS[backend])(pool_for(backend, pool), *inputs)

    live = (op.live_outputs(scenario) if op.live_outputs else scenario.mask(*op.serves))[: len(out)]
    assert pool.dtype == state_dtype
    for got, want, rounding in (
        (out[live], exact[live], 0),
        (states_in(pool)[0], exact_pool.pages, jnp.finfo(state_dtype).eps / 2),
    ):
        allowed = TOLERANCE["float32"] * np.nanmax(np.abs(want))
        np.testing.assert_allclose(np.asarray(got, np.float32), want, rtol=float(rounding), atol=allowed)


@pytest.mark.parametrize(
    "backend", ["xla", *(pytest.param(name, marks=pytest.mark.slow) for name in ("gpu", "tpu"))]
)
def test_a_chunk_of_one_repeated_token_stays_accurate(backend, capfd):
    """Equal keys, full updates and no decay make the chunk's triangular system as hard as it gets."""

    def example(shape, scenario):
        pool, q, k, v, g, beta, *places = recurrent_prefill.OP.example(shape, scenario)
        return pool, q, np.broadcast_to(k[0], k.shape), v, 0 * g, np.full_like(beta, 0.99), *places

    op = dataclasses.replace(recurrent_prefill.OP, example=example)
    assert_matches_reference(op, BACKENDS[backend], SHAPES[RecurrentShape]["tiny"], prefill(64), capfd)


@pytest.mark.parametrize(
    ("op", "size", "tiled"),
    [
        pytest.param(op, size, tiled, id=f"{op.name}-{size}" + "-tiled" * tiled, marks=on_worker_of(op))
        for op in FAMILY
        for size in ["tiny", "wide"] + [name for name in ("wide_k1", "wide_mamba") if name in shapes_for(op)]
        for tiled in [False] + [True] * (size == "wide" and FAMILY[op] in (RecurrentShape, ConvShape))
    ],
)
def test_the_xla_form_does_not_copy_its_pool(op, size, tiled):
    """XLA copies a pool if a read of it is not ordered before the write, or to widen FP8. Fusion varies."""
    pool, *inputs = example_of(op, size)
    pool, pages = grown(pool, 1 << 28, tiled)
    run = jax.jit(op.implementation(Backend("xla")), donate_argnums=() if op is paged_attention.OP else (0,))
    compiled = run.lower(pool, *inputs).compile()
    assert compiled.memory_analysis().temp_size_in_bytes < 1 << 26
    assert not re.search(rf"= f8\w+\[{pages.shape[0]},\S+ convert\(", compiled.as_text())  # a pass, in place


@for_ops(FAMILY)
def test_the_xla_form_calls_no_lapack_on_a_cpu(op):
    """Its threads spin beside XLA's, which makes a step several times slower when the cores are shared."""
    traced = jax.jit(op.implementation(Backend("xla"))).trace(*example_of(op, "tiny"))
    assert not re.findall(r"lapack_\w+", traced.lower(lowering_platforms=("cpu",)).as_text())


@for_ops(FAMILY)
def test_one_trace_serves_any_rows_of_a_bucket(op):
    many, fewer = (example_of(op, "tiny", dataclasses.replace(MIXED, rows=MIXED.rows[:n])) for n in (5, 3))
    many, fewer = ((many[0], *args[1:]) for args in (many, fewer))
    if isinstance(many[-1], BlockTable):
        fewer = *fewer[:-1], many[-1]
    chex.clear_trace_counter()
    run = jax.jit(chex.assert_max_traces(lambda *args: op.implementation(Backend("xla"))(*args), n=1))
    expected = jax.eval_shape(op.implementation(Backend("reference")), *many)
    chex.assert_trees_all_equal_shapes_and_dtypes(run.eval_shape(*many), run.eval_shape(*fewer), expected)
