"""The launches, on an H100, of the recurrent layers that `scripts/inspect_gpu_step.py` leaves out."""

import functools
import json

import pytest
import transformers

from hybridserve.models.families import read_config
from hybridserve.options import EngineOptions
from hybridserve.tools.plan.chips import CHIPS
from hybridserve.tools.plan.compiled import compiler_for
from hybridserve.tools.plan.fit import make_plan
from scripts.gpu_dumps import dumped
from scripts.inspect_gpu_step import ATTENTION, LAYER_LAUNCHES, RECURRENT

pytestmark = pytest.mark.compile
DENSE = {"granitemoehybrid": {"num_local_experts": 0}, "qwen3_next": {"mlp_only_layers": [0, 1, 2]}}


def launches(family, layers, decodes):
    config = transformers.CONFIG_MAPPING[family](
        num_hidden_layers=len(layers), layer_types=layers, **DENSE[family]
    )
    saved = json.loads(config.to_json_string(use_diff=False))
    plan = make_plan(read_config(saved), EngineOptions(dtype="bfloat16", max_num_seqs=decodes), CHIPS["h100"])
    compiler, _ = compiler_for(plan)
    variant = plan.sizes.buckets.decoding(decodes).variant
    return dumped(compiler, functools.partial(compiler.program, "forward", *variant)).launches


@pytest.mark.parametrize(
    ("family", "decodes"),
    [("granitemoehybrid", 1), pytest.param("qwen3_next", 64, marks=pytest.mark.exhaustive)],
)
def test_mamba_and_an_interleaved_projection_take_no_more_launches_than_qwen3_5s_layer_may(family, decodes):
    with_one, with_two = (launches(family, [*[RECURRENT] * count, ATTENTION], decodes) for count in (1, 2))
    assert 0 < with_two - with_one <= LAYER_LAUNCHES[decodes]
