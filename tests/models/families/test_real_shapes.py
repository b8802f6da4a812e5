"""Each family's step at real shapes, through the real GPU and TPU compilers, with no device.

The configs are transformers' defaults as it saves them, cut down to one layer of each kind.
"""

import itertools
import json

import pytest
import transformers

from hybridserve.models.families import read_config
from hybridserve.models.weights import weight_bytes
from hybridserve.options import EngineOptions
from hybridserve.tools.plan.chips import CHIPS
from hybridserve.tools.plan.compiled import compiler_for, kernel_calls
from hybridserve.tools.plan.fit import make_plan
from scripts.hlo import moved
from tests.runner.programs import nbytes

pytestmark = pytest.mark.compile

BOTH = {"num_hidden_layers": 2, "layer_types": ["linear_attention", "full_attention"]}
DENSE_THEN_SPARSE = {"mlp_layer_types": ["dense", "sparse"]}
CHANGES = {
    "qwen3_next": BOTH,
    # The default has no indexer and no n-gram table.
    "qwen4_exp_text": BOTH
    | {"indexer_n_heads": 4, "indexer_kv_heads": 1, "indexer_head_dim": 128, "indexer_budget": 2048}
    | {"indexer_compress_ratio": 4, "ple_layer_ids": [1], "eos_token_id": 2}
    | {"rope_parameters": {"rope_type": "default", "rope_theta": 1e7, "partial_rotary_factor": 0.25}},
    # The default experts are 7,688 wide, and the default Mamba heads of the last 8, which no release has.
    "nemotron_h": {"moe_intermediate_size": 2688, "moe_latent_size": 1024},
    "granitemoehybrid": BOTH | {"intermediate_size": 768},
    "falcon_h1": {"num_hidden_layers": 1, "mamba_d_ssm": 4096, "mamba_n_heads": 32, "mamba_n_groups": 2},
    "kimi_linear": BOTH | DENSE_THEN_SPARSE,
    "glm5_next_text": BOTH | DENSE_THEN_SPARSE,
}
SPECULATING = {
    "h100": ("qwen4_exp_text", "kimi_linear", "nemotron_h"),
    "v6e": ("glm5_next_text", "falcon_h1"),
}
"""Each family speculates on one device or on neither, so that both forms of each layer are compiled."""
IN_CI = {"h100": ("qwen4_exp_text",), "v6e": ("falcon_h1",)}


def compilations():
    for family, target in itertools.product(CHANGES, SPECULATING):
        marks = [] if family in IN_CI[target] else [pytest.mark.exhaustive]
        yield pytest.param(family, target, family in SPECULATING[target], marks=marks)


@pytest.mark.parametrize(("family", "target", "speculates"), list(compilations()))
def test_the_step_holds_our_kernels_and_copies_no_pool(family, target, speculates):
    saved = transformers.CONFIG_MAPPING[family](**CHANGES[family]).to_json_string(use_diff=False)
    options = EngineOptions(
        dtype="bfloat16",
        max_num_seqs=8,
        max_num_batched_tokens=2048 if target == "h100" else 256,
        speculative_config={"method": "ngram", "num_speculative_tokens": 2} if speculates else None,
    )
    plan = make_plan(read_config(json.loads(saved)), options, CHIPS[target])
    assert plan.refusal is None
    (compiler, kernels), buckets = compiler_for(plan), plan.sizes.buckets
    assert not [choice.reason for choice in kernels.choices if choice.reason]

    step = compiler.program("forward", *buckets.mixed(buckets.max_tokens).variant)
    memory, pools = step.memory_analysis(), nbytes(compiler.shapes.state.pools)
    print(
        f"{family} on {target}: {kernel_calls(step)} kernels; pools {pools:,}; scratch "
        f"{memory.temp_size_in_bytes:,}; in host memory {memory.host_argument_size_in_bytes:,}"
    )
    for_other_sizes = "gated_norm", "matvec", "gated_matmul"
    assert kernel_calls(step) >= sum(choice.op.name not in for_other_sizes for choice in kernels.choices)
    assert not moved(step, compiler, weights=False)
    assert memory.alias_size_in_bytes >= pools
    assert memory.temp_size_in_bytes < plan.footprint.scratch
    on_host = weight_bytes(plan.model, on_host=True)
    assert ("host-call" in step.as_text()) == bool(on_host)
    if target != "h100":  # JAX knows of no host memory for a GPU that is not there
        assert memory.host_argument_size_in_bytes >= on_host
