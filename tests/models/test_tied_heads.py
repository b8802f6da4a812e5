"""`tie_word_embeddings` follows transformers' rule: what the files hold wins over what the config says."""

import shutil

import numpy as np
import pytest

from hybridserve.tools.convert import convert
from tests.models.editing import assert_same_weights, edit_config, edit_tensors, loaded
from tests.models.families.test_variants import one_program
from tests.models.fp8 import quantise, write_fp8
from tests.recorded import FAMILIES, MODELS, cases, replay, shortened

HEAD, LLAMA, MOE = "lm_head.weight", MODELS["llama"], MODELS["qwen3_5_moe"]
WARNING = "lm_head.weight differs from the embedding"


def copy_of(source, folder, *, tied, change=lambda tensors: tensors):
    def declared(config):
        config.get("text_config", {})["tie_word_embeddings"] = config["tie_word_embeddings"] = tied
        return config

    shutil.copytree(source, folder)
    edit_config(folder, declared)
    edit_tensors(folder, change)
    return folder


def embedding_in(tensors):
    (name,) = (name for name in tensors if name.endswith(("embed_tokens.weight", ".embeddings.weight")))
    return name


def with_a_head(tensors):
    return {HEAD: tensors[embedding_in(tensors)][::-1].copy()} | tensors


def test_a_head_that_differs_gives_the_answers_of_transformers(tmp_path, caplog):
    """Transformers unties this copy, so its answers are those recorded for the untied original."""
    with one_program(copy_of(LLAMA, tmp_path / "tied", tied=True)) as llm:
        replay(llm, [shortened(case, 4) for case in cases("llama")[:2]])
    assert caplog.text.count(WARNING) == 1


@pytest.mark.parametrize("family", FAMILIES)
def test_every_family_loads_a_head_that_differs(family, tmp_path):
    tied, untied = (
        copy_of(MODELS[family], tmp_path / str(tied), tied=tied, change=with_a_head) for tied in (True, False)
    )
    assert_same_weights(loaded(tied), loaded(untied))


@pytest.mark.parametrize(("dtype", "last"), [("bfloat16", 0), ("float32", 0), ("bfloat16", 1)])
def test_a_stored_copy_is_tied_unless_one_number_differs(dtype, last, tmp_path, caplog):
    def copied(tensors):
        tensors[HEAD] = tensors[embedding_in(tensors)].astype(dtype)
        tensors[HEAD][-1, -1] += last
        return tensors

    model = loaded(copy_of(LLAMA, tmp_path / "copy", tied=True, change=copied))
    assert (model.target.head is not None, WARNING in caplog.text) == (bool(last), bool(last))


@pytest.mark.parametrize("family", ["llama", "qwen3_5_moe", "nemotron_h"])
def test_a_head_stored_alone_is_the_embedding(family, tmp_path):
    def alone(name_of):
        def change(tensors):
            name, head = name_of(tensors), tensors.pop(HEAD)
            del tensors[embedding_in(tensors)]
            return tensors | {name: head}

        return change

    head = copy_of(MODELS[family], tmp_path / "head", tied=True, change=alone(lambda _: HEAD))
    embedding = copy_of(MODELS[family], tmp_path / "embedding", tied=True, change=alone(embedding_in))
    assert_same_weights(loaded(head), loaded(embedding))
    if family == "llama":
        convert(str(head), str(tmp_path / "out"))
        assert_same_weights(loaded(tmp_path / "out"), loaded(embedding))


@pytest.mark.parametrize(("top", "nested"), [(True, False), (False, True)])
def test_either_level_of_the_config_ties(top, nested, tmp_path):
    folder = shutil.copytree(MODELS["qwen3_5"], tmp_path / "copy")
    edit_config(
        folder,
        lambda c: (
            c
            | {"tie_word_embeddings": top, "text_config": c["text_config"] | {"tie_word_embeddings": nested}}
        ),
    )
    assert_same_weights(loaded(folder), loaded(MODELS["qwen3_5"]))


def test_a_draft_model_uses_its_own_head(tmp_path):
    draft = {"method": "draft_model", "model": str(copy_of(LLAMA, tmp_path / "tied", tied=True))}
    assert_same_weights(loaded(LLAMA, speculative_config=draft).drafter, loaded(LLAMA))


def test_a_conversion_keeps_the_head_for_the_model_and_for_mtp(tmp_path):
    convert(str(copy_of(MOE, tmp_path / "tied", tied=True)), str(tmp_path / "out"), "int8")
    mtp = {"speculative_config": {"method": "mtp"}}
    assert_same_weights(loaded(tmp_path / "out", **mtp), loaded(MOE, quantization="int8", **mtp))


@pytest.mark.parametrize("tied", [True, False])
def test_a_head_in_block_fp8_is_used(tied, tmp_path):
    fp8, _ = write_fp8(LLAMA, tmp_path, block=(48, 32))
    head = np.random.default_rng(0).normal(size=loaded(LLAMA).target.head.kernel.shape)
    stored, scales, numbers = quantise(head, (48, 32), np.random.default_rng(1))
    both = {HEAD: stored, f"{HEAD}_scale_inv": scales}
    folder = copy_of(fp8, tmp_path / "head", tied=tied, change=lambda tensors: tensors | both)
    convert(str(folder), str(tmp_path / "out"))
    for model in folder, tmp_path / "out":
        own = loaded(model, dtype="float32", tensor_parallel_size=2).target.head.kernel
        np.testing.assert_array_equal(own[...], numbers)
