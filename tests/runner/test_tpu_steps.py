"""Each family's step at real shapes and default sizes, lowered for each TPU with no libtpu."""

import dataclasses
import json

import pytest
import transformers

from hybridserve.models.families import FAMILIES, read_config
from hybridserve.options import EngineOptions
from hybridserve.runner.compiler import trace
from hybridserve.tools.plan.chips import CHIPS
from hybridserve.tools.plan.compiled import largest_programs
from hybridserve.tools.plan.fit import make_plan
from hybridserve.tools.presets import PRESETS
from scripts.tpu_lowering import KINDS, lowered_kernels, lowering_for, shapes_of
from tests.models.families.test_real_shapes import BOTH, CHANGES

SAVED = CHANGES | {"llama": {"num_hidden_layers": 1}}
QWEN = "qwen3.5-4b", "qwen3.5-397b-a17b-fp8", "qwen3.6-27b-nvfp4", "qwen3.5-35b-a3b-gptq-int4"
WAYS = [{}, {"speculates": True}, {"tensor_parallel_size": 2, "kv_cache_dtype": "fp8"}]
"""Each family is lowered in each way on one chip, and each chip gets each way with several families."""


def config_of(family):
    if family in QWEN:
        return read_config(PRESETS[family] | BOTH)
    return read_config(json.loads(transformers.CONFIG_MAPPING[family](**SAVED[family]).to_json_string(False)))


def planned(config, chip, speculates=False, **options):
    drafter = {
        "method": "mtp" if config.family.startswith("qwen3_5") else "ngram",
        "num_speculative_tokens": 2,
    }
    options = EngineOptions(dtype="bfloat16", speculative_config=drafter if speculates else None, **options)
    plan = make_plan(config, options, dataclasses.replace(CHIPS[chip], memory=96 << 30))
    assert plan.refusal is None
    return plan


def steps():
    for index, family in enumerate([*QWEN, *SAVED]):
        for at, chip in enumerate(KINDS):
            yield pytest.param(family, chip, WAYS[(index + at) % len(WAYS)], id=f"{family}-{chip}")


@pytest.mark.slow
@pytest.mark.parametrize(("family", "chip", "way"), list(steps()))
def test_the_step_lowers_with_every_kernel_and_each_fits_on_the_chip(family, chip, way):
    plan = planned(config_of(family), chip, **way)
    with lowering_for(chip, plan.model.layout) as mesh:
        shapes = shapes_of(plan, mesh)
        programs = largest_programs(shapes)
        if family not in QWEN:  # its only kernel is a quantised head's
            del programs["sample"]
        kernels = [k for name, at in programs.items() for k in lowered_kernels(trace(shapes, name, *at))]
    assert not [choice.reason for choice in shapes.kernels.choices if choice.reason]
    assert len(kernels) >= len(shapes.kernels.choices) > 0
    assert not [kernel for kernel in kernels if not kernel.fits]


def test_every_family_is_among_those_lowered():
    assert {FAMILIES[name] for name in (*SAVED, *(PRESETS[preset]["model_type"] for preset in QWEN))} == set(
        FAMILIES.values()
    )


@pytest.mark.parametrize(
    ("chip", "asked", "tokens"), [("v6e", None, 128), ("v6e", 16, 16), ("h100", None, 16)], ids=str
)
def test_a_tpus_pages_are_larger_unless_a_size_is_given(chip, asked, tokens):
    assert planned(config_of(QWEN[0]), chip, block_size=asked).sizes.page_size == tokens
