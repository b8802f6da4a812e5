"""The vision tower at Qwen3.5-4B's shapes: the room left for it, and what the compilers make of it."""

import dataclasses

import jax
import pytest

from hybridserve.models.checkpoint import dummy
from hybridserve.models.families import read_config
from hybridserve.models.weights import weight_bytes
from hybridserve.options import EngineOptions
from hybridserve.setup.devices import mesh_of
from hybridserve.setup.model import abstract_model, plan_tower
from hybridserve.setup.startup import open_model
from hybridserve.tools.plan import report
from hybridserve.tools.plan.chips import CHIPS
from hybridserve.tools.plan.compiled import compiler_for
from hybridserve.tools.plan.fit import make_plan
from hybridserve.tools.presets import PRESETS
from scripts.hlo import moved

GIB = 1 << 30
TOWER = {"depth": 24, "hidden_size": 1024, "intermediate_size": 4096, "num_heads": 16}


def planned(target, tower=TOWER, **options):
    layers = {"num_hidden_layers": 4, "layer_types": None}
    config = read_config(PRESETS["qwen3.5-4b"] | layers | {"vision_config": tower})
    return make_plan(config, EngineOptions(**options), CHIPS[target])


def test_the_pools_leave_room_for_the_tower_unless_it_is_not_wanted():
    def pools(**options):
        return planned("h100", **options).footprint.cache

    tower = weight_bytes(planned("h100").model.tower())
    assert tower == pytest.approx(2 * 333.5e6, rel=0.005)
    without = pools(tower=None)
    assert pools(language_model_only=True) == without
    assert without - 4 * GIB < pools() < pools(max_image_tokens=1024) < without - tower


def test_plan_shows_that_room():
    assert any(line.split()[:1] == ["images"] for line in report.estimate("", planned("h100"), 1000, None))


def test_a_tower_can_have_dummy_weights():
    options = EngineOptions(load_format="dummy")
    model = abstract_model(open_model("demo")[1], options)
    tower = plan_tower(model, options, None)(mesh_of(jax.devices()[:1], model.layout))
    assert float(tower.patch_kernel[...].std()) == pytest.approx(dummy.SPREAD, rel=0.1)


def test_the_published_sections_take_turns():
    assert planned("h100").model.vision.text_axes == (0, 1, 2) * 10 + (0, 1)


@pytest.mark.compile
@pytest.mark.slow
@pytest.mark.exhaustive
@pytest.mark.parametrize("target", ["h100", "v6e"])
def test_the_largest_image_compiles_within_its_allowance(target):
    plan = planned(target, max_num_batched_tokens=256, max_num_seqs=8)
    plan = dataclasses.replace(plan, sizes=dataclasses.replace(plan.sizes, num_pages=4000, num_slots=70))
    (compiler, _), buckets = compiler_for(plan), plan.sizes.buckets
    scratch = compiler.program("encode_image", buckets.max_image_tokens).memory_analysis().temp_size_in_bytes
    allowed = plan.model.tower().scratch_bytes(buckets.max_image_tokens)
    print(f"{target}: scratch {scratch:,} of {allowed:,}")
    assert scratch <= allowed
    compiler.program("place_image")
    assert not moved(compiler.program("forward", *buckets.mixed(buckets.max_tokens).variant), compiler)
