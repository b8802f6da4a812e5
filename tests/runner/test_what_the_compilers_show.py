"""Qwen3.5-4B's step, compiled for a full device: that is when a compiler trades time for memory."""

import itertools
import re
import subprocess
import sys

import jax
import pytest

from hybridserve.runner.batch import SamplerKind
from hybridserve.tools.plan.chips import CHIPS
from hybridserve.tools.plan.compiled import compiler_for
from scripts import inspect_generation
from scripts.hlo import moved, quantised_readers
from scripts.inspect_gpu_step import DENSE, compiler_of
from tests.deviceless import MMA_GPUS
from tests.runner.test_whole_step_compiles import SMALL, SMALL_STEPS, planned

pytestmark = pytest.mark.compile
LAYERS, PROJECTIONS = 4, 4
"""Each mixer and each MLP has one matmul in, and one out."""


def entry_of(program):
    return program.as_text().partition("\nENTRY")[2].partition("\n")[2]


def test_gpu_steps_keep_their_limits_on_launches_traffic_spills_and_copies():
    """In a process of its own, since Mosaic and JAX would otherwise reuse kernels and dump nothing."""
    done = subprocess.run([sys.executable, "-m", "scripts.inspect_gpu_step"], capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr[-2000:]
    for kernel in (
        "recurrent_decode",
        "recurrent_scan",
        "recurrent_solve",
        "paged_attention",
        "causal_conv_tiles",
    ):
        assert kernel in done.stdout


def generations_and_models():
    """CI compiles each model for one GPU. The tests of the experts' kernels take every generation."""
    in_ci = set(zip(("a100", "rtx5090", "rtx3090"), inspect_generation.MODELS, strict=True))
    for case in itertools.product((*MMA_GPUS, "h100"), inspect_generation.MODELS):
        yield pytest.param(*case, marks=[pytest.mark.exhaustive] * (case not in in_ci))


@pytest.mark.parametrize(("gpu", "model"), list(generations_and_models()))
def test_each_generation_compiles_whole_steps_with_no_fallback_spill_or_widened_weight(gpu, model):
    command = sys.executable, "-m", "scripts.inspect_generation", gpu, f"--model={model}"
    done = subprocess.run(command, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr[-2000:]
    assert "for sm_{}{}".format(*CHIPS[gpu].gpu.capability) in done.stdout
    matmul = "matvec" if model == DENSE else "grouped_matmul"
    assert all(kind in done.stdout for kind in ("paged_attention", "recurrent_scan", matmul))


def test_a_widened_copy_of_quantised_weights_would_be_seen():
    compiler = compiler_of("qwen3.5-27b-int4", ("full_attention",), kernels="xla", max_num_seqs=1)
    assert quantised_readers(compiler.program("forward", *compiler.shapes.buckets.decoding(1).variant))


@pytest.mark.parametrize("target", ["h100", "v6e"])
def test_each_matrix_is_multiplied_once_as_it_lies_and_sampling_sorts_no_vocabulary(target):
    plan = planned(SMALL, target, LAYERS, **SMALL_STEPS)
    compiler, _ = compiler_for(plan)
    matrices = [w for w in jax.tree.leaves(plan.model.target.blocks) if w.dtype == "bfloat16"]
    assert len(matrices) == LAYERS * PROJECTIONS

    step = compiler.program("forward", *plan.sizes.buckets.decoding(8).variant)
    assert not moved(step, compiler)
    if target == "h100":
        entry = entry_of(step)
        for name in re.findall(r"(%weights\S+) = bf16\S+ parameter", entry):
            assert entry.count(name) == 2, f"{name} is read more than once"
        assert len(re.findall(r"%weights\S+ = bf16\S+ parameter", entry)) == len(matrices) + 1

        # A lone token's row of the embedding is looked up in several kernels, so only the matrices count.
        lone = entry_of(compiler.program("forward", *plan.sizes.buckets.decoding(1).variant))
        shapes = "|".join(r"\[{},{}\]".format(*matrix.shape) for matrix in matrices)
        names = re.findall(rf"(%weights\S+) = bf16(?:{shapes})\S* parameter", lone)
        assert len(names) == len(matrices)
        assert not [name for name in names if lone.count(name) != 2], "read more than once"
        assert not re.findall(rf"= f32(?:{shapes})", entry + lone), "converted"

    sampler = compiler.program("sample", 8, SamplerKind.SEARCH)
    assert not moved(sampler, compiler)
    sorted_ = [line for line in sampler.as_text().splitlines() if re.search(r" sort\(|Sort|TopK", line)]
    assert sorted_ and not [line for line in sorted_ if str(plan.model.target.embedding.vocab_size) in line]
