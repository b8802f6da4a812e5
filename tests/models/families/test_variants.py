"""Settings and meshes that the tiny checkpoints do not have."""

import json
import shutil

import numpy as np
import pytest
from safetensors.numpy import save_file

from hybridserve import LLM
from hybridserve.models.checkpoint import loading
from hybridserve.models.families import read_config
from hybridserve.models.layers.ngram_hash import hashed_rows
from hybridserve.options import EngineOptions
from hybridserve.setup.model import abstract_model
from hybridserve.setup.sharing import SharedPrograms
from hybridserve.tools.convert import convert
from scripts.fixtures.variants import VARIANTS
from tests.engines import SMALL
from tests.models.editing import edit_config, edit_tensors
from tests.recorded import FIXTURES, MODELS, answer_of, assert_answers, cases, greedy, ids, replay, shortened


def one_program(folder, **options):
    options = SMALL | {"max_num_seqs": 1, "kv_cache_memory_bytes": 4 << 20} | options
    with SharedPrograms(capacity=EngineOptions(**options), decode_bucket=False).in_use():
        return LLM(str(folder), **options)


def config_of(family, **changes):
    config = json.loads((FIXTURES / family / "config.json").read_text())
    config.get("text_config", config).update(changes)
    return config


@pytest.mark.slow
@pytest.mark.parametrize("name", VARIANTS)
def test_a_variant_gives_the_tokens_of_transformers(name, tmp_path):
    variant, recorded = VARIANTS[name], json.loads((FIXTURES / "variants.json").read_text())
    folder = shutil.copytree(MODELS[variant.family], tmp_path / "copy")
    edit_config(folder, lambda _: variant.config())
    edit_tensors(folder, variant.tensors)
    with one_program(folder) as llm:
        replay(llm, [next(case for case in recorded if case["variant"] == name)])


@pytest.mark.slow
@pytest.mark.parametrize("groups", [2, 3, *(pytest.param(n, marks=pytest.mark.exhaustive) for n in (1, 8))])
def test_mamba_heads_keep_their_groups_on_any_mesh_that_is_accepted(groups, tmp_path):
    config = config_of(
        "nemotron_h", hybrid_override_pattern="M*", num_hidden_layers=2, mamba_num_heads=24, n_groups=groups
    )
    model, rng = abstract_model(read_config(config), EngineOptions()), np.random.default_rng(0)
    tensors = {
        name if name.startswith("lm_head") else f"backbone.{name}": rng.normal(0, 0.3, shape).astype(
            "float32"
        )
        for param, _, spelling in loading.plan_random_loads(model, 0)
        for name, shape in param.source.stored(spelling).items()
    }
    save_file(tensors, tmp_path / "model.safetensors")
    (tmp_path / "config.json").write_text(json.dumps(config))

    def served(devices):
        with one_program(tmp_path, tensor_parallel_size=devices) as llm:
            return llm.generate(ids(range(3, 20)), greedy(2))[0]

    if groups == 3:
        for devices in 2, 4:
            with pytest.raises(ValueError, match="cannot share the model's 3 recurrent key heads"):
                served(devices)
    else:
        expected = answer_of(served(1))
        for devices in 2, 4:
            assert_answers(served(devices), expected)


@pytest.mark.slow
@pytest.mark.exhaustive
@pytest.mark.parametrize("family", ["qwen4_exp", "kimi_linear", "granitemoehybrid"])
def test_a_converted_family_answers_on_ranks_that_share_their_experts(family, tmp_path):
    convert(MODELS[family], str(tmp_path / "out"))
    layout = {"data_parallel_size": 2, "tensor_parallel_size": 2, "enable_expert_parallel": True}
    with one_program(tmp_path / "out", **layout) as llm:
        replay(llm, [shortened(case, 4) for case in cases(family)[-2:]])


def test_ngrams_hash_as_on_64_bits_at_a_real_vocabulary():
    rng, head_rows = np.random.default_rng(0), (20_000_003, 20_000_023, 20_000_033, 20_000_047)
    tokens = rng.integers(0, 248_320, (500, 3))
    multipliers = rng.integers(1, (2**63 - 1) // 248_320, 3) | 1
    mixed = np.bitwise_xor.accumulate(tokens * multipliers, axis=1)[:, [1, 1, 2, 2]]
    rows = hashed_rows(tokens.astype("int32"), multipliers.view("uint32").reshape(3, 2), head_rows)
    np.testing.assert_array_equal(rows, mixed % head_rows + np.cumsum((0, *head_rows[:-1])))


@pytest.mark.parametrize(
    ("family", "changes", "options", "words"),
    [
        ("nemotron_h", {"hybrid_override_pattern": "MX"}, {}, "hybrid_override_pattern in config.json"),
        ("nemotron_h", {"mlp_hidden_act": "gelu"}, {}, "mlp_hidden_act"),
        ("nemotron_h", {"n_group": 3}, {}, "3 equal groups from 8 experts"),
        ("granitemoehybrid", {"mamba_d_head": 7}, {}, "mamba_d_head"),
        ("falcon_h1", {"ssm_multipliers": [1, 2]}, {}, "ssm_multipliers in config.json must list 5"),
        ("kimi_linear", {"num_hidden_layers": 7}, {}, "share out the layers 1 to 7"),
        ("kimi_linear", {"mla_use_nope": False}, {}, "mla_use_nope"),
        ("glm5_next", {"indexer_types": ["shared"] * 5}, {}, "none before it"),
        ("glm5_next", {"index_kpool": 16}, {"block_size": 8}, "block_size must be a multiple of 16"),
        ("qwen4_exp", {"eos_token_id": None}, {}, "no eos_token_id"),
        ("qwen3_next", {}, {"tensor_parallel_size": 16}, "8 fused recurrent key heads"),
    ],
)
def test_what_cannot_be_served_is_refused_by_name(family, changes, options, words):
    with pytest.raises(ValueError, match=words):
        abstract_model(read_config(config_of(family, **changes)), EngineOptions(**options))
