"""Setting speculation up: what is read, what is refused, and what it costs in memory."""

import json
import shutil

import chex
import jax
import numpy as np
import pytest

from hybridserve import LLM
from hybridserve.models.checkpoint.files import DEMO_FOLDER
from hybridserve.models.families import read_config
from hybridserve.options import EngineOptions
from hybridserve.setup.memory import unit_bytes
from hybridserve.setup.model import abstract_model
from hybridserve.tools.presets import PRESETS
from tests.engines import eagle_head
from tests.models.editing import edit_config, edit_tensors, flatten
from tests.recorded import MODELS

MTP = {"method": "mtp"}


@pytest.fixture
def folder(tmp_path):
    return shutil.copytree(MODELS["qwen3_5"], tmp_path / "model")


def model_of(model, speculative_config=MTP, **options):
    llm = LLM(model, speculative_config=speculative_config, kv_cache_memory_bytes=1 << 20, **options)
    return llm._engine.executor.model


def rename_depth(folder):
    def change(config):
        return config | {"num_nextn_predict_layers": config["text_config"].pop("mtp_num_hidden_layers")}

    edit_config(folder, change)


def add_a_layer(folder):
    edit_config(
        folder, lambda config: config | {"text_config": config["text_config"] | {"mtp_num_hidden_layers": 2}}
    )
    edit_tensors(
        folder, lambda t: t | {k.replace(".0.", ".1."): 0 * v for k, v in t.items() if "mtp.layers" in k}
    )


@pytest.mark.parametrize(
    ("rewrite", "method"), [(flatten, "nextn"), (rename_depth, "qwen3_next_mtp"), (add_a_layer, "NEXTN")]
)
def test_other_spellings_give_the_same_head(folder, rewrite, method):
    rewrite(folder)
    models = model_of(folder, {"method": method}), model_of(MODELS["qwen3_5"])
    assert [model.drafts for model in models] == [1, 1]
    chex.assert_trees_all_equal(
        *([np.asarray(w) for w in jax.tree.leaves(model.drafter)] for model in models)
    )


@pytest.mark.parametrize(
    ("dropped", "cause"),
    [
        ("mtp.fc", "lacks the tensor mtp.fc.weight."),
        ("mtp.", r"lacks the tensors mtp.fc.weight, mtp.* and 10 more"),
    ],
)
def test_missing_head_tensors_are_named(folder, dropped, cause):
    edit_tensors(folder, lambda tensors: {k: v for k, v in tensors.items() if not k.startswith(dropped)})
    with pytest.raises(ValueError, match=cause):
        model_of(folder)
    assert model_of(folder, None).drafter is None


@pytest.mark.parametrize(
    ("model", "config", "cause"),
    [
        ("llama", MTP, "has no MTP head"),
        ("recall", MTP | {"num_speculative_tokens": 0}, "num_speculative_tokens must be .* at most 8, not 0"),
        ("recall", MTP | {"num_speculative_tokens": 9}, "num_speculative_tokens must be .* at most 8, not 9"),
        ("recall", MTP | {"num_speculative_token": 1}, "did you mean 'num_speculative_tokens'"),
        ("recall", MTP | {"draft_cache": "shared"}, "draft_cache must be one of packed, sidecar"),
        ("recall", MTP | {"model": "demo"}, "mtp takes no model"),
        (
            "recall",
            {"method": "medusa"},
            "method must be one of mtp, draft_model, eagle3, ngram, not 'medusa'",
        ),
        ("recall", {}, 'needs a "method"'),
        ("recall", ["mtp"], "must be a dict"),
        ("recall", {"method": "eagle3"}, 'needs a "model"'),
        (
            "recall",
            {"method": "ngram", "prompt_lookup_min": 3, "prompt_lookup_max": 2},
            "prompt_lookup_max must be",
        ),
        ("recall", {"model": MODELS["qwen3_5"]}, "vocabulary has 256 tokens, and the model's has 640"),
        ("recall", {"model": "demo", "draft_cache": "packed"}, "draft_cache must be sidecar"),
        ("recall", {"model": "./nowhere"}, "In the draft model ./nowhere: There is no folder"),
        ("recall", {"model": "~nobody-here/draft"}, "There is no folder"),
        ("qwen3_5", {"method": "eagle3", "model": MODELS["llama"]}, "use the method draft_model"),
    ],
)
def test_an_unusable_setting_fails_at_start_up_and_names_the_cause(model, config, cause):
    with pytest.raises(ValueError, match=cause):
        model_of(MODELS[model], config)


def test_a_step_must_hold_a_window():
    with pytest.raises(ValueError, match=r"max_num_batched_tokens must hold .* at least 5"):
        model_of("demo", MTP | {"num_speculative_tokens": 4}, max_num_batched_tokens=4)


def test_a_draft_model_with_other_tokens_is_refused(tmp_path):
    path = shutil.copytree(DEMO_FOLDER, tmp_path / "draft") / "tokenizer.json"
    tokenizer = json.loads(path.read_text())
    vocab = tokenizer["model"]["vocab"]
    vocab["a"], vocab["b"] = vocab["b"], vocab["a"]
    path.write_text(json.dumps(tokenizer))
    with pytest.raises(ValueError, match="another vocabulary"):
        model_of("demo", {"model": path.parent})


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        ({"norm_output": True}, "sets norm_output to True"),
        ({"eagle_config": {"use_aux_hidden_state": False}}, "sets use_aux_hidden_state to False"),
        ({"eagle_aux_hidden_state_layer_ids": [1, 2, 9]}, "three of the model's 8 layers"),
        ({"eagle_config": [1]}, "eagle_config in config.json must be a JSON object"),
        ({"target_hidden_size": 128}, "hidden size of 128"),
        ({"vocab_size": 300}, "vocabulary has 300"),
    ],
)
def test_an_eagle_head_for_other_mathematics_is_refused(tmp_path, change, cause):
    head = shutil.copytree(eagle_head("qwen3_5", "eagle"), tmp_path / "head")
    edit_config(head, lambda config: config | change)
    with pytest.raises(ValueError, match=cause):
        model_of(MODELS["qwen3_5"], {"method": "eagle3", "model": head})


@pytest.mark.parametrize("k", [1, 2, 4, 8])
def test_a_slot_grows_by_the_windows_inputs_alone(k):
    """A running request's one slot, at Qwen3.5-4B's shapes."""
    config = read_config(PRESETS["qwen3.5-4b"])
    plain, drafting = (
        unit_bytes(abstract_model(config, EngineOptions(speculative_config=speculation))).state
        for speculation in (None, MTP | {"num_speculative_tokens": k})
    )
    hidden, inputs_per_token = 2 * 2560, 24 * 2 * (8192 + 128)  # the 64 gates are kept in a run of 128
    padding = (24 + 2) * 2 * 8 * 128  # each layer's inputs, and the head's two parts, fill whole tiles
    print(f"k={k}: {drafting:,} bytes a request, {drafting / plain:.3f} of {plain:,}")
    assert 0 <= drafting - plain - hidden - (k + 1) * (inputs_per_token + hidden) <= padding
