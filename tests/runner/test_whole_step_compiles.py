"""The whole step at real models' shapes, through the real GPU and TPU compilers, with no device.

A TPU's compiler is slow on many layers, tokens or rows, so a test has no more of them than it needs.
"""

import dataclasses

import pytest

from hybridserve.models.families import read_config
from hybridserve.options import EngineOptions
from hybridserve.runner.batch import SamplerKind
from hybridserve.tools.plan import report
from hybridserve.tools.plan.chips import CHIPS
from hybridserve.tools.plan.compiled import (
    collectives,
    compile_step,
    compiler_for,
    kernel_calls,
    resident_bytes,
)
from hybridserve.tools.plan.fit import find_config, make_plan
from hybridserve.tools.presets import PRESETS
from scripts.hlo import moved
from tests.recorded import MODELS
from tests.runner.programs import nbytes

pytestmark = pytest.mark.compile

SMALL, LARGE = "qwen3.5-4b", "qwen3.5-397b-a17b-fp8"
MTP = {"speculative_config": {"method": "mtp", "num_speculative_tokens": 2}}
SMALL_STEPS = {"max_num_batched_tokens": 256, "max_num_seqs": 8}
PAGES, SLOTS = 700, 7
SCALE = {"h100": 10, "v5e": 1, "v6e": 1}


def planned(preset, target, layers, memory=None, **options):
    config = read_config(PRESETS[preset] | {"num_hidden_layers": layers, "layer_types": None})
    chip = dataclasses.replace(CHIPS[target], memory=memory or CHIPS[target].memory)
    return make_plan(config, EngineOptions(**options), chip)


def small(target, times, **options):
    """Four layers of the 4B, with pools of a given size."""
    steps = {"max_num_batched_tokens": 2048, "max_num_seqs": 64}
    plan, scale = planned(SMALL, target, 4, **steps | options), times * SCALE[target]
    sizes = dataclasses.replace(plan.sizes, num_pages=scale * PAGES, num_slots=scale * SLOTS)
    return dataclasses.replace(plan, sizes=sizes)


def checked_step(plan):
    """Compiles as `plan --compile` does, and checks what must hold of every model's step."""
    step, (compiler, _) = compile_step(plan), compiler_for(plan)
    print("\n".join(report.comparison(plan, step)))
    assert not [choice.reason for choice in step.kernels.choices if choice.reason]
    for name, program in step.programs.items():
        assert not moved(program.compiled, compiler), name
        aliased = program.compiled.memory_analysis().alias_size_in_bytes
        assert name in ("sample", "score_prompt") or aliased >= nbytes(compiler.shapes.state.pools), name
    assert step.footprint.scratch <= plan.footprint.scratch
    assert step.footprint.total <= plan.allowed
    assert plan.footprint.total == pytest.approx(step.footprint.total, rel=0.05)
    assert plan.footprint.without_pools == pytest.approx(step.footprint.without_pools, rel=0.05)
    return step


@pytest.mark.parametrize("target", SCALE)
def test_the_step_holds_our_kernels_and_leaves_the_pools_in_place(target):
    """A mixed step has every kernel in it."""
    temporary = []
    for times in 1, 10:
        plan = small(target, times, **{} if target == "h100" else SMALL_STEPS)
        (compiler, _), buckets = compiler_for(plan), plan.sizes.buckets
        step = compiler.program("forward", *buckets.mixed(buckets.max_tokens).variant)
        analysis, pools = step.memory_analysis(), nbytes(compiler.shapes.state.pools)
        print(f"{target}: pools {pools:,}, temporary {analysis.temp_size_in_bytes:,}")
        assert kernel_calls(step) >= 3 * 3 + 2
        assert pools <= analysis.alias_size_in_bytes < 1.05 * (pools + nbytes(compiler.shapes.state.buffers))
        assert analysis.temp_size_in_bytes < plan.footprint.scratch
        assert not moved(step, compiler)
        temporary.append(analysis.temp_size_in_bytes)
    assert temporary[1] <= 1.02 * temporary[0]


@pytest.mark.parametrize("target", ["h100", "v6e"])
def test_the_other_programs_compile_within_their_allowance(target):
    plan = small(target, 10, max_num_seqs=8)
    compiler, _ = compiler_for(plan)
    smallest_pool = min(map(nbytes, compiler.shapes.state.pages))
    for program in (
        compiler.program("forward", *plan.sizes.buckets.decoding(8).variant),
        compiler.program("add_request"),
    ):
        assert program.memory_analysis().temp_size_in_bytes < smallest_pool / 2
    for program in compiler.program("sample", 8, SamplerKind.SHORTLIST), compiler.program("score_prompt"):
        assert program.memory_analysis().temp_size_in_bytes < plan.footprint.scratch


@pytest.mark.parametrize(
    ("target", "layers", "options"),
    [("h100", 32, {"memory": 16 * 10**9, "max_model_len": 10_000}), ("v6e", 4, SMALL_STEPS)],
    ids=["a 16 GB card", "v6e"],
)
def test_the_speculative_step_holds_our_kernels_and_copies_no_pool(target, layers, options):
    plan = planned(SMALL, target, layers, **MTP, **options)
    assert plan.requests(10_000)
    calls = {name: kernel_calls(program.compiled) for name, program in checked_step(plan).programs.items()}
    attention, recurrent = layers // 4, layers // 4 * 3
    assert calls["forward"] >= 4 * recurrent + 2 * attention + 1
    assert calls["propose"] >= 2 and calls["commit"] >= 2 * recurrent


@pytest.mark.parametrize(
    ("target", "layers", "options"),
    [
        ("h20", 4, SMALL_STEPS | {"memory": 10 * 10**9}),
        pytest.param("h20", 60, {}, marks=pytest.mark.exhaustive),
        ("tpu7x", 4, SMALL_STEPS | {"memory": 10 * 10**9}),
        pytest.param("tpu7x", 60, {}, marks=pytest.mark.exhaustive),
    ],
    ids=["h20, 4 layers", "h20", "tpu7x, 4 layers", "tpu7x"],
)
def test_the_largest_model_fits_eight_devices_as_planned(target, layers, options):
    options = {"memory": 96 * 10**9, "tensor_parallel_size": 8, "gpu_memory_utilization": 0.8} | options
    step = checked_step(planned(LARGE, target, layers, **MTP, **options))
    assert step.footprint.total <= 0.8 * 96e9
    found = {name: collectives(program.compiled) for name, program in step.programs.items()}
    found.pop("score_prompt", None)
    # Looking tokens up in the divided vocabulary adds an all-reduce, and the logits are all that is gathered.
    assert found == {
        "forward": {"all-reduce": 2 * layers + 1},
        "sample": {"all-gather": 1},
        "propose": {"all-reduce": 2 + 1, "all-gather": 1},
        "commit": {},
    }
    assert kernel_calls(step.programs["forward"].compiled) >= (6 + 3) * layers


@pytest.mark.exhaustive
@pytest.mark.parametrize("target", ["h20", "tpu7x"])
def test_ranks_that_share_their_experts_exchange_only_tokens(target):
    layout = {"tensor_parallel_size": 2, "data_parallel_size": 4, "enable_expert_parallel": True}
    steps = {"max_num_batched_tokens": 768, "max_num_seqs": 8}
    plan = planned(LARGE, target, 4, kv_cache_dtype="fp8", **layout, **steps, **MTP)
    compiler, kernels = compiler_for(plan)
    step = compiler.program("forward", *plan.sizes.buckets.mixed(768).variant)
    scratch = step.memory_analysis().temp_size_in_bytes
    print(f"{target}: scratch {scratch:,} of {plan.footprint.scratch:,}, {dict(collectives(step))}")
    assert not [choice.reason for choice in kernels.choices if choice.reason]
    assert not moved(step, compiler)
    assert collectives(step)["all-reduce"] <= 2 * 4 + 1
    assert scratch <= plan.footprint.scratch
    assert resident_bytes(compiler, plan) == pytest.approx(plan.footprint[:3], rel=0.01)


def test_no_program_for_a_mesh_takes_an_empty_constant():
    """jax 0.11.2's compiler crashes on one. A scatter that covers its whole array has one for its indices."""
    options = EngineOptions(tensor_parallel_size=2, kernels="xla", max_model_len=512, **SMALL_STEPS, **MTP)
    compiler, _ = compiler_for(make_plan(find_config(MODELS["qwen3_5"]), options, CHIPS["h100"]))
    assert compiler.shapes.model.vision
    for name, variant in compiler.before_serving(transfers=True):
        assert "tensor<0x" not in compiler.lower(name, *variant).as_text(), name
