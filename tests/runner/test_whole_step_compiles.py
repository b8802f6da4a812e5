"""The whole step at Qwen3.5-4B's shapes, through the real GPU and TPU compilers, with no device."""

import dataclasses
import re

import jax
import pytest

from hybridserve.evals.presets import PRESETS
from hybridserve.models.families import read_config
from hybridserve.options import EngineOptions
from hybridserve.pallas_kernels.dispatch import choose_kernels
from hybridserve.runner import memory
from hybridserve.runner.assembly import abstract_model
from hybridserve.runner.compiler import Compiler, Sizes
from hybridserve.runner.device import mesh_of
from hybridserve.runner.packing import Buckets
from hybridserve.runner.sampling import Effort
from tests import deviceless

pytestmark = pytest.mark.compile

RAW = PRESETS["qwen3.5-4b"]
CONFIG = read_config(RAW)
FOUR_LAYERS = read_config(RAW | {"num_hidden_layers": 4, "layer_types": RAW["layer_types"][:4]})
BUCKETS = Buckets(max_rows=64, max_tokens=2048)
PAGES, SLOTS = 400, 7
SCALE = {"h100": 10, "v5e": 1, "v6e": 1}


def compiler_for(target, times, drafts=0, config=CONFIG):
    speculation = {"method": "mtp", "num_speculative_tokens": drafts} if drafts else None
    scale, buckets = times * SCALE[target], dataclasses.replace(BUCKETS, window=1 + drafts)
    sizes = Sizes(scale * PAGES, 16, scale * SLOTS, config.context_length, buckets)
    model = abstract_model(config, EngineOptions(speculative_config=speculation))
    device = deviceless.device(target)
    kernels = choose_kernels(model.ops(), deviceless.BACKEND_OF[target], device, verify=lambda *_: None)
    return Compiler(model, sizes, kernels, mesh_of([device], model.layout)), memory.working_bytes(
        model, buckets, sizes.max_pages
    )


def kernel_calls(program):
    return len(re.findall(r'custom_call_target="(mosaic_gpu|tpu_custom_call)', program.as_text()))


def copied_pools(program, pools):
    """`copy-done` ends a move to or from a TPU's VMEM, which only a kernel can forbid for its pool."""
    found = set(re.findall(r"= \w+\[([\d,]+)\]\S* (copy|copy-done|transpose)\(", program.as_text()))
    return {
        name
        for layer in pools
        for name, pool in layer.items()
        for op in ("copy", "transpose", *["copy-done"] * (name in ("kv", "conv", "delta")))
        if (",".join(map(str, pool.shape)), op) in found
    }


def nbytes(tree):
    return sum(leaf.size * leaf.dtype.itemsize for leaf in jax.tree.leaves(tree))


@pytest.mark.parametrize("target", deviceless.BACKEND_OF)
def test_the_step_holds_our_kernels_and_leaves_the_pools_in_place(target):
    """A mixed step has every kernel in it."""
    temporary = []
    for times in 1, 10:
        compiler, allowance = compiler_for(target, times)
        step = compiler.forward(BUCKETS.mixed(BUCKETS.max_tokens))
        kernels = kernel_calls(step)
        analysis = step.memory_analysis()
        print(
            f"{target}: pools {nbytes(compiler.state.pools):,}, aliased {analysis.alias_size_in_bytes:,}, ",
            end="",
        )
        print(f"temporary {analysis.temp_size_in_bytes:,}, {kernels} kernel calls")
        assert kernels >= 24 * 3 + 8 * 2
        assert nbytes(compiler.state.pools) <= analysis.alias_size_in_bytes < 1.05 * nbytes(compiler.state)
        assert analysis.temp_size_in_bytes < allowance
        assert not copied_pools(step, compiler.state.pools)
        temporary.append(analysis.temp_size_in_bytes)
    assert temporary[1] <= 1.02 * temporary[0]


@pytest.mark.parametrize("target", ["h100", "v6e"])
def test_the_other_programs_compile_within_their_allowance(target):
    compiler, allowance = compiler_for(target, 10, config=FOUR_LAYERS)
    smallest_pool = min(nbytes(layer.get("kv", layer.get("delta"))) for layer in compiler.state.pools)
    for program in compiler.forward(BUCKETS.decoding(8)), compiler.take_seat():
        assert program.memory_analysis().temp_size_in_bytes < smallest_pool / 2
    for program in compiler.sample(BUCKETS.max_rows, Effort.SEARCH), compiler.score_prompt():
        assert program.memory_analysis().temp_size_in_bytes < allowance


@pytest.mark.parametrize("target", ["h100", "v6e"])
def test_the_speculative_step_holds_our_kernels_and_copies_no_pool(target):
    compiler, allowance = compiler_for(target, 10, drafts=2)
    buckets = dataclasses.replace(BUCKETS, window=3)
    programs = {
        "forward": (compiler.forward(buckets.mixed(256)), 24 * 4 + 8 * 2 + 1),
        "sample": (compiler.sample(buckets.max_rows, Effort.SHORTLIST), 0),
        "propose": (compiler.propose(buckets.max_rows, Effort.ARGMAX), 2),
        "commit": (compiler.commit(), 24 * 2),
    }
    for name, (program, least_calls) in programs.items():
        analysis = program.memory_analysis()
        print(f"{target} {name}: temporary {analysis.temp_size_in_bytes:,}, {kernel_calls(program)} kernels")
        assert kernel_calls(program) >= least_calls
        assert analysis.temp_size_in_bytes < allowance
        assert name == "sample" or analysis.alias_size_in_bytes >= nbytes(compiler.state.pools)
        assert not copied_pools(program, compiler.state.pools)
