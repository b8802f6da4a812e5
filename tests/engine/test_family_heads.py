"""The MTP heads of the families whose fixtures have none, added to copies in their published layouts."""

import functools
import json
import shutil

import pytest

from hybridserve import LLM
from hybridserve.evals.run import configurations
from hybridserve.models.checkpoint.files import open_tensors, read_model_config
from hybridserve.options import EngineOptions
from hybridserve.setup.model import plan_model
from hybridserve.tools.convert import convert
from tests.engine.test_speculation import recorded_drafts
from tests.engines import BLOCK, close_all, engine, fill_pools_with_nan
from tests.models.editing import edit_config, edit_tensors
from tests.recorded import FIXTURES, MODELS, answer_of, assert_answers, cases, greedy, ids, replay, seeded
from tests.references.mtp_heads import LAYOUTS, head_tensors

MTP = {"method": "mtp"}
GLM_HEAD = "model.language_model.layers.5."
for_families = pytest.mark.parametrize("family", LAYOUTS)
UNLIKE = "glm5_next", "qwen4_exp"
"""Their heads run code that Qwen3.5's does not: latent attention, and streams."""


def exhaustive(*values):
    return pytest.param(*values, marks=pytest.mark.exhaustive)


def add_settings(folder, settings):
    edit_config(folder, lambda config: config.get("text_config", config).update(settings) or config)


@pytest.fixture(scope="module")
def with_head(tmp_path_factory):
    @functools.cache
    def folder_of(family):
        folder = shutil.copytree(FIXTURES / family, tmp_path_factory.mktemp(family) / "model")
        edit_tensors(folder, lambda tensors: tensors | head_tensors(FIXTURES / family))
        add_settings(folder, LAYOUTS[family].config)
        return folder

    return folder_of


@pytest.fixture
def copy_of(with_head, tmp_path):
    return lambda family: shutil.copytree(with_head(family), tmp_path / "copy")


@pytest.fixture
def engine_of(with_head, monkeypatch):
    def start(family, variant="", **options):
        monkeypatch.setitem(MODELS, f"{family}_head", str(with_head(family)))
        llm = engine(f"{family}_head+mtp2{variant}", decode_bucket=False, **options)
        fill_pools_with_nan(llm)
        return llm

    return start


def planned(folder, **options):
    """The tensors that would be read, with their types on the device."""
    _, loads = plan_model(read_model_config(folder), EngineOptions(**options), folder)
    return {
        name: load.param.get_value().dtype.name
        for load in loads
        for name in load.param.source.stored(load.spelling)
    }


def head_names(folder):
    headless = FIXTURES / read_model_config(folder).family
    return open_tensors(folder).shapes.keys() - open_tensors(headless).shapes.keys()


def drafts_cases(family):
    return json.loads((FIXTURES / family / "drafts.json").read_text())


def assert_recorded_drafts(llm, case, cached):
    prompt, length = case["prompt_token_ids"], len(case["token_ids"])
    with recorded_drafts() as drafts:
        (output,) = llm.generate(ids(prompt), greedy(length))
    assert_answers(output, case)
    assert output.num_cached_tokens == cached and len(drafts) > length // 2
    done = {at: at - len(prompt) for at in drafts}
    assert drafts == {at: case["drafts"][n - 1][: length - n] for at, n in done.items()}


@pytest.mark.slow
@pytest.mark.parametrize(
    ("family", "variant"),
    [
        *((family, "") for family in UNLIKE),
        *(exhaustive(family, "") for family in LAYOUTS if family not in UNLIKE),
        *(exhaustive(family, "_sidecar") for family in UNLIKE),
        *(exhaustive(family, "@1x2") for family in LAYOUTS),
    ],
)
def test_a_head_drafts_as_transformers_layers_do_and_changes_no_answer(engine_of, family, variant):
    """Cold, in chunks, and after a hit that ends inside a page."""
    short, long = drafts_cases(family)
    llm = engine_of(family, variant, step_tokens=23)
    for case in short, long:
        assert_recorded_drafts(llm, case, cached=0)
    llm.reset_prefix_cache()
    llm.generate(ids(long["prompt_token_ids"][: BLOCK + 1]), greedy(1))
    assert_recorded_drafts(llm, long, cached=BLOCK + 1)
    close_all()
    replay(engine_of(family, variant), cases(family))


@pytest.mark.slow
@pytest.mark.exhaustive
@pytest.mark.parametrize("family", UNLIKE)
def test_accepted_drafts_leave_seeded_text_as_it_is(engine_of, family):
    prompts, llm = [ids(case["prompt_token_ids"]) for case in cases(family)[2:6]], engine_of(family)
    drafted = llm.generate(prompts, seeded(20))
    assert llm.stats().accepted_tokens > 0
    for output, plain in zip(drafted, engine(family).generate(prompts, seeded(20)), strict=True):
        assert_answers(output, answer_of(plain))


@pytest.mark.slow
@pytest.mark.exhaustive
@pytest.mark.parametrize("tier", ["host", "storage"])
@for_families
def test_a_hit_from_a_lower_tier_gives_the_same_drafts(engine_of, tmp_path, family, tier):
    case = drafts_cases(family)[1]
    lower = {"hicache_storage": str(tmp_path)} if tier == "storage" else {"hicache_size": 0.05}
    options = {"enable_hierarchical_cache": True} | lower
    llm = engine_of(family, **options)
    assert_recorded_drafts(llm, case, cached=0)
    llm.reset_prefix_cache()
    if tier == "storage":
        close_all()
        llm = engine_of(family, **options)
    fill_pools_with_nan(llm)
    assert_recorded_drafts(llm, case, cached=len(case["prompt_token_ids"]) - 1)


@for_families
def test_a_head_reads_all_but_its_indexer_and_only_when_it_drafts(with_head, family):
    plain, drafting = planned(with_head(family)), planned(with_head(family), speculative_config=MTP)
    assert plain == planned(FIXTURES / family)
    assert drafting.keys() - plain.keys() == {
        n for n in head_names(with_head(family)) if ".indexer." not in n
    }


@for_families
def test_quantising_while_loading_keeps_the_projection_of_a_heads_inputs(with_head, family):
    types = planned(with_head(family), speculative_config=MTP, quantization="int8", tensor_parallel_size=2)
    assert "int8" not in {types[f"{module}.weight"] for module in LAYOUTS[family].mixing}
    assert {types[n] for n in head_names(with_head(family)) if n.endswith("o_proj.weight")} == {"int8"}


@pytest.mark.slow
@pytest.mark.parametrize(
    "family",
    ["glm5_next", *(exhaustive(f) for f in LAYOUTS if f != "glm5_next")],
)
def test_convert_keeps_the_whole_head(with_head, tmp_path, family):
    convert(str(source := with_head(family)), str(tmp_path), "fp8")
    assert head_names(source) <= open_tensors(tmp_path).shapes.keys()
    assert planned(tmp_path, speculative_config=MTP) == planned(
        source, speculative_config=MTP, quantization="fp8"
    )


def test_an_fp8_skip_list_reaches_a_head_that_is_one_more_layer(copy_of):
    """The published list spells layers without `language_model`."""
    folder = copy_of("glm5_next")
    skipped = [f"model.layers.{n}" for n in range(5)] + ["mlp", "model.layers.5.self_attn"]
    settings = {"quant_method": "fp8", "weight_block_size": [128, 128], "modules_to_not_convert": skipped}
    add_settings(folder, {"quantization_config": settings})
    with pytest.raises(ValueError, match=f"lacks the tensor {GLM_HEAD}eh_proj.weight_scale_inv."):
        planned(folder, speculative_config=MTP)
    skipped.append("model.layers.5.eh_proj")
    add_settings(folder, {"quantization_config": settings})
    assert f"{GLM_HEAD}eh_proj.weight" in planned(folder, speculative_config=MTP)


def test_only_the_declared_layers_past_the_last_are_taken_for_a_head(copy_of):
    folder, norm = copy_of("glm5_next"), "model.language_model.layers.6.enorm.weight"
    edit_tensors(folder, lambda tensors: tensors | {norm: tensors[f"{GLM_HEAD}enorm.weight"]})
    with pytest.raises(ValueError, match=f"has the tensor {norm}, which"):
        LLM(folder)
    add_settings(folder, {"num_nextn_predict_layers": 2})
    assert norm not in planned(folder, speculative_config=MTP)
    add_settings(folder, {"num_nextn_predict_layers": 0})
    with pytest.raises(ValueError, match=f"has the tensors {GLM_HEAD}"):
        LLM(folder)


def test_a_head_that_no_config_declares_may_be_absent(tmp_path, caplog):
    folder = FIXTURES / "qwen3_next"
    with pytest.raises(ValueError, match=r"lacks the tensors mtp\.fc\.weight, "):
        LLM(folder, speculative_config=MTP)
    assert list(configurations(EngineOptions(), read_model_config(folder), ())) == ["cold", "cache"]
    assert "lists no MTP head" in caplog.text
    convert(str(folder), str(tmp_path))
    assert planned(tmp_path) == planned(folder)


@pytest.mark.parametrize(
    "settings", [{"mtp_hybrid_override_pattern": "M*E"}, {"mtp_layers_block_type": ["attention", "mlp"]}]
)
def test_a_head_of_other_layers_is_refused_and_its_model_is_not(copy_of, settings):
    add_settings(folder := copy_of("nemotron_h"), settings)
    with pytest.raises(
        ValueError, match=f"nemotron_h checkpoint cannot run: config.json sets {next(iter(settings))}"
    ):
        LLM(folder, speculative_config=MTP)
    assert planned(folder) == planned(FIXTURES / "nemotron_h")
    assert list(configurations(EngineOptions(), read_model_config(folder), ())) == ["cold", "cache"]
