"""The grouped MLP's back ends against its reference, and through the real compilers."""

import dataclasses
import functools
import itertools
import math

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.experimental.pallas import mosaic_gpu as plgpu

from hybridserve.pallas_kernels.common.examples import DECODES, MIXED, ExampleRow, Scenario, padded
from hybridserve.pallas_kernels.common.gpus import H100, Gpu
from hybridserve.pallas_kernels.common.op import Backend
from hybridserve.pallas_kernels.grouped_matmul import example_groups, gpu_mma, gpu_wgmma
from hybridserve.pallas_kernels.grouped_matmul.gpu_tile import Grid, room_for_results
from hybridserve.pallas_kernels.grouped_matmul.gpu_tiling import Launch
from hybridserve.pallas_kernels.grouped_matmul.operands import Nonlinearity, abstract_matrix
from hybridserve.pallas_kernels.grouped_mlp import OP, gpu
from hybridserve.pallas_kernels.grouped_mlp.gpu_sort import NOWHERE, Sorting, sort
from hybridserve.pallas_kernels.grouped_mlp.operands import Mlps
from hybridserve.pallas_kernels.select_experts.routing import Routing
from hybridserve.runner.packing import Buckets
from hybridserve.setup.kernel_checks import checks_of
from scripts.gpu_dumps import kernels_of
from tests import deviceless
from tests.pallas_kernels.checks import assert_matches_reference
from tests.pallas_kernels.matmul_forms import mlp

XLA, GPU, TPU = Backend("xla"), Backend("gpu", True), Backend("tpu", True)
MMA = Backend("gpu", True, gpu=dataclasses.replace(H100, prefers_mma=True))
IDLE = Scenario((), 4, 4)
POISONED = Scenario(
    (ExampleRow("prefill", 3), ExampleRow("prefill", 2, poisoned=True), ExampleRow("prefill", 5)), 12, 4
)


CASES = {
    "tiny": (mlp(6, 24, 8, "widened", dtype="float32", chosen=2, shared=True, limit=0.5), POISONED),
    "idle": (mlp(4, 64, 64, dtype="float32", chosen=2), IDLE),
    "decodes": (mlp(4, 256, 128, chosen=2, shared=True), DECODES),
    "decodes_in_fp8": (mlp(4, 256, 256, "in_fp8", chosen=2, shared=True), DECODES),
    "mixed": (mlp(3, 256, 128, chosen=2, shared=True, dtype="float16"), MIXED),
    "mixed_in_fp8": (mlp(3, 256, 256, "in_fp8", chosen=2, shared=True), MIXED),
    "mixed_int8": (mlp(3, 128, 128, "int8", chosen=2), MIXED),
    "relu2_in_fp8": (mlp(2, 128, 512, "in_fp8", gated=False, chosen=1), MIXED),
    "half_blocks_in_fp8": (mlp(4, 128, 192, "in_fp8", chosen=2), POISONED),
    "dense_in_fp8": (mlp(1, 256, 256, "in_fp8", limit=1.0), MIXED),
    "mixed_nvfp4": (mlp(2, 128, 128, "nvfp4", chosen=1, shared=True), MIXED),
    "ragged_inner": (mlp(2, 64, 96, chosen=1), DECODES),
    "dense_widened": (mlp(1, 128, 128, "widened"), DECODES),
}


TINY_NVFP4 = mlp(4, 48, 32, "nvfp4", dtype="float32", chosen=2, shared=True)


def cases():
    for backend in XLA, GPU, TPU:
        yield pytest.param(backend, TINY_NVFP4, POISONED, id=f"{backend.name}-tiny_nvfp4")
    for name in "tiny", "idle", "decodes_in_fp8", "mixed", "relu2_in_fp8", "dense_widened":
        yield pytest.param(MMA, *CASES[name], id=f"gpu-mma-{name}", marks=pytest.mark.slow)
    for name, (shape, scenario) in CASES.items():
        for backend in (XLA, GPU, TPU) if name in ("tiny", "decodes_in_fp8") else (XLA, GPU):
            marks = () if backend == XLA or name in ("tiny", "decodes_in_fp8") else pytest.mark.slow
            yield pytest.param(backend, shape, scenario, id=f"{backend.name}-{name}", marks=marks)


@pytest.mark.parametrize(("backend", "shape", "scenario"), list(cases()))
def test_output_matches_the_reference(backend, shape, scenario, capfd):
    assert_matches_reference(OP, backend, shape, scenario, capfd)


@pytest.mark.slow
@pytest.mark.parametrize("tokens", [1, 16, 32])
def test_tiles_of_a_few_rows(tokens, capfd):
    assert_matches_reference(
        OP, GPU, mlp(3, 128, 128, "in_fp8", chosen=2, shared=True), padded(tokens), capfd
    )


@pytest.mark.slow
@pytest.mark.parametrize("weights", ["in_fp8", "int8"])
def test_tiles_of_64_rows(weights, capfd):
    backend = Backend("gpu", True, (("most_rows", 64),))
    assert_matches_reference(OP, backend, mlp(3, 128, 128, weights, chosen=2, shared=True), MIXED, capfd)


@pytest.mark.slow
@pytest.mark.parametrize(("cores", "hidden"), [(5, 384), (8, 2048)], ids=["share tiles", "split inputs"])
def test_several_cores(cores, hidden, monkeypatch, capfd):
    monkeypatch.setattr(Launch, "cores", cores)
    assert_matches_reference(OP, GPU, mlp(2, hidden, 128, "in_fp8", chosen=1), DECODES, capfd)


@pytest.mark.parametrize(("tokens", "groups"), [(6, 3), pytest.param(72, 130, marks=pytest.mark.slow)])
def test_the_sort_gives_each_choice_a_row_in_a_tile_of_its_group(tokens, groups):
    rng, sorting = np.random.default_rng(0), Sorting(tokens, 2, groups, shared=True, most_rows=8)
    popular = np.unique([-1, 0, 1, groups // 2, groups - 1, groups])
    chosen = np.array([rng.choice(popular, 2, replace=False) for _ in range(tokens)], np.int32)
    x = rng.standard_normal((tokens, 64), np.float32)
    rows, places, plan = jax.device_get(
        jax.jit(sort, static_argnums=(2, 3, 4))(x, chosen, sorting, None, True)
    )

    expected, tile_groups = np.full_like(chosen, NOWHERE), [groups] * -(-tokens // 8)
    for group in range(groups):
        size = np.sum(chosen == group)
        expected[chosen == group] = 8 * len(tile_groups) + np.arange(size)
        tile_groups += [group] * -(-size // 8)
    np.testing.assert_array_equal(places, expected)
    assert plan.group[: plan.total[0]].tolist() == tile_groups
    np.testing.assert_array_equal(rows.values[:tokens], x)
    np.testing.assert_array_equal(rows.values[places[places >= 0]], x[np.nonzero(places >= 0)[0]])


def test_counting_is_no_dearer_for_a_prime_number_of_tokens():
    def largest_array(tokens):
        chosen = jax.ShapeDtypeStruct((tokens, 8), "int32")
        sorting = Sorting(tokens, 8, 256, shared=True)
        traced = jax.make_jaxpr(lambda x, chosen: sort(x, chosen, sorting, None, False))(
            jax.ShapeDtypeStruct((tokens, 64), "bfloat16"), chosen
        )
        return max(math.prod(out.aval.shape) for equation in traced.eqns for out in equation.outvars)

    assert largest_array(8191) <= largest_array(8192)


def abstract_arguments(shape, tokens, groups=None):
    array = jax.ShapeDtypeStruct

    def matrix(matmul, groups):
        return abstract_matrix(dataclasses.replace(matmul, groups=groups))

    def mlps(groups):
        return Mlps(
            matrix(shape.gate_up, groups), matrix(shape.down, groups), Nonlinearity(shape.gated, shape.limit)
        )

    x, choices = array((tokens, shape.down.outputs), shape.dtype), (tokens, shape.chosen)
    routing = Routing(array(choices, "int32"), array(choices, "float32"), array((tokens,), "float32"))
    routed = mlps(groups or shape.down.groups)
    return routed, x, routing if shape.chosen else None, mlps(1) if shape.shared else None, x


REAL_SHAPES = {
    "35b": mlp(256, 2048, 512, chosen=8, shared=True),
    "35b-fp8": mlp(256, 2048, 512, "in_fp8", chosen=8, shared=True),
    "35b-int8": mlp(256, 2048, 512, "int8", chosen=8, shared=True),
    "397b-fp8-among-8": mlp(512, 4096, 128, "in_fp8", chosen=10, shared=True),
    "nemotron-nano": mlp(128, 2688, 1856, gated=False, chosen=6),
    "27b-fp8": mlp(1, 5120, 17408, "in_fp8"),
}
UNPACKED = {
    "35b-gptq": mlp(256, 2048, 512, "gptq", chosen=8, shared=True),
    "35b-nvfp4-among-8": mlp(256, 2048, 64, "nvfp4", chosen=8, shared=True),
    "nemotron-nano-nvfp4": mlp(128, 2688, 1856, "nvfp4", gated=False, chosen=6),
    "nemotron-nano-nvfp4-among-2": mlp(128, 2688, 928, "nvfp4", gated=False, chosen=6),
    "27b-nvfp4": mlp(1, 5120, 17408, "nvfp4"),
    "27b-awq-among-8": mlp(1, 5120, 2176, "awq", dtype="float16"),
    "27b-fp8-by-row": mlp(1, 5120, 17408, "fp8_by_row"),
}
EVERY_FORM = REAL_SHAPES | UNPACKED


@pytest.mark.parametrize(
    ("name", "target"),
    [
        *((name, H100) for name in EVERY_FORM),
        *((name, Gpu((8, 6), 82)) for name in ("35b-fp8", "35b-gptq", "nemotron-nano", "27b-nvfp4")),
    ],
)
def test_the_start_up_check_takes_every_tiling_that_a_bucket_does(name, target, monkeypatch):
    def tilings(steps):
        taken = set()

        def run_kernel(matrix, shared, x, plan, tiling, launch, dtype):
            taken.add((dataclasses.replace(tiling, splits=min(tiling.splits, 2)), dtype))
            out = room_for_results(matrix, Grid.of(matrix, x, tiling), tiling, dtype)
            return jax.tree.map(jnp.zeros_like, out)

        for module in gpu_mma, gpu_wgmma:
            monkeypatch.setattr(module, "run_kernel", run_kernel)
        for arguments in steps:
            jax.eval_shape(functools.partial(gpu.run, interpret=False, gpu=target), *arguments)
        return taken

    monkeypatch.setattr(plgpu, "kernel", kernel_of_zeros)
    shape, checks = EVERY_FORM[name], checks_of(OP, Backend("gpu", gpu=target), EVERY_FORM[name])
    buckets = [bucket for window in (1, 2, 3) for bucket in Buckets(256, 8192, window, few=True).all()]
    served = tilings(abstract_arguments(shape, tokens) for tokens in {bucket.tokens for bucket in buckets})
    checked = tilings(
        abstract_arguments(s, step.padded_tokens, example_groups(s.gate_up)) for s, step in checks
    )
    assert served <= checked
    assert max(example_groups(each.gate_up) for each, _ in checks) == shape.down.groups


def kernel_of_zeros(body, out_type, **_):
    return lambda *_: jax.tree.map(lambda out: jnp.zeros(out.shape, out.dtype), out_type)


@pytest.mark.compile
def test_the_sort_does_not_spill_on_choices_that_lanes_cannot_share():
    arguments = deviceless.placed_on("h100", abstract_arguments(REAL_SHAPES["397b-fp8-among-8"], 63))
    assert not any(k.spilled_bytes for k in kernels_of(OP.implementation(Backend("gpu")).lower(*arguments)))


@pytest.mark.compile
@pytest.mark.parametrize("tokens", [1, 96, pytest.param(1024, marks=pytest.mark.exhaustive), 8192])
@pytest.mark.parametrize("name", REAL_SHAPES)
def test_gpu_kernels_compile_with_no_spill_and_multiply_in_the_right_type(name, tokens):
    shape = REAL_SHAPES[name]
    assert OP.unsupported("gpu", shape, deviceless.device("h100")) is None
    arguments = deviceless.placed_on("h100", abstract_arguments(shape, tokens))
    kernels = kernels_of(OP.implementation(Backend("gpu")).lower(*arguments))
    assert not [kernel.name for kernel in kernels if kernel.spilled_bytes]
    operands = ".f32.e4m3.e4m3" if shape.down.fp8_activations else ".f32.bf16.bf16"
    products = [line for kernel in kernels for line in kernel.ptx.splitlines() if "wgmma.mma_async" in line]
    assert products and all(operands in line for line in products)


def compiled_cases():
    """Each generation takes a third of the forms, at one size each. The other cases are exhaustive."""
    names, sizes = ["35b", "35b-fp8", "35b-int8", *UNPACKED], [1, 32, 96, 8192]
    for turn, chip in enumerate([*deviceless.MMA_GPUS, "h100"]):
        for (index, name), tokens in itertools.product(enumerate(names), sizes):
            is_chosen = (index + turn) % 3 == 0 and tokens == sizes[(index // 3 + turn) % len(sizes)]
            yield pytest.param(chip, name, tokens, marks=() if is_chosen else pytest.mark.exhaustive)


@pytest.mark.compile
@pytest.mark.parametrize(("chip", "name", "tokens"), list(compiled_cases()))
def test_every_generation_compiles_every_form_with_no_spill(chip, name, tokens):
    shape = EVERY_FORM[name]
    assert OP.unsupported("gpu", shape, deviceless.device(chip)) is None
    kernels = deviceless.gpu_kernels(chip, OP, abstract_arguments(shape, tokens))
    assert not [kernel.name for kernel in kernels if kernel.spilled_bytes]
    assert sum("mma.sync" in kernel.ptx or "wgmma" in kernel.ptx for kernel in kernels) == 2


@pytest.mark.compile
@pytest.mark.parametrize("target", deviceless.BACKEND_OF)
@pytest.mark.parametrize("name", ["35b", "397b-fp8-among-8"])
def test_no_weights_are_copied(name, target):
    arguments = deviceless.placed_on(target, abstract_arguments(REAL_SHAPES[name], 4))
    compiled = OP.implementation(Backend(deviceless.BACKEND_OF[target])).lower(*arguments).compile()
    assert compiled.memory_analysis().temp_size_in_bytes < arguments[0].down.weights.size / 10
