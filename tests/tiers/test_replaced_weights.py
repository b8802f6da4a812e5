"""A key names the weights that were loaded, even while a trainer writes new ones over them."""

import itertools
import shutil

import pytest

from hybridserve import LLM
from hybridserve.models.checkpoint import fingerprint, loading
from hybridserve.models.checkpoint.files import TensorFiles
from hybridserve.setup import startup
from hybridserve.tools.convert import convert
from tests.engines import SMALL, close_all, engine, on_worker_of
from tests.models.editing import edit_config, edit_tensors
from tests.models.families.test_variants import one_program
from tests.recorded import MODELS, cases, greedy, ids, replay, shortened

LLAMA, TINY = MODELS["llama"], SMALL | {"kv_cache_memory_bytes": 1 << 20, "max_model_len": 64}
CASES = [shortened(case, 4) for case in cases("llama")[-4:]]
WARNING = "changed after it was loaded"


def other_values(tensors):
    return {name: -tensor if "v_proj" in name else tensor for name, tensor in tensors.items()}


def once_after(monkeypatch, owner, name, event):
    original, calls = getattr(owner, name), itertools.count()

    def patched(*arguments):
        result = original(*arguments)
        if next(calls) == 0:
            event()
        return result

    monkeypatch.setattr(owner, name, patched)


@pytest.fixture
def copy(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    return shutil.copytree(LLAMA, tmp_path / "copy")


@on_worker_of("llama")
def test_weights_replaced_before_hashing_leave_nothing_under_the_new_weights_keys(
    copy, tmp_path, monkeypatch, caplog
):
    storage = {"hicache_size": 0, "hicache_storage": tmp_path / "store"}
    edit_tensors(copy, other_values)
    once_after(
        monkeypatch, startup, "build_executor", lambda: shutil.copy(f"{LLAMA}/model.safetensors", copy)
    )
    with one_program(copy, **storage) as llm:
        llm.generate([ids(case["prompt_token_ids"]) for case in CASES], greedy(1))
    receipts = list(tmp_path.glob("cache/*/fingerprints/*"))

    outputs = replay(engine("llama", model=copy, **storage), CASES)
    assert [output.cache.tier for output in outputs].count("storage") == 0
    assert WARNING in caplog.text and not receipts


@on_worker_of("llama")
@pytest.mark.parametrize("changed", ["weights", "config", "draft"])
def test_what_changes_during_hashing_shares_nothing_and_leaves_no_receipt(
    changed, copy, tmp_path, monkeypatch, caplog
):
    name, options = "llama", {"model": copy}
    if changed == "draft":
        name, options = "llama+llama1", {"speculative_config": {"model": str(copy)}}
        engine("llama", hicache_storage=tmp_path / "other")  # leaves the target's receipt

    def identities():
        llm = engine(name, hicache_size=0, hicache_storage=tmp_path / "store", **options)
        owners = llm._engine.tiers._owners
        close_all()
        return owners

    def rewrite():
        if changed == "config":
            edit_config(copy, lambda config: config)
        else:
            shutil.copy(f"{LLAMA}/model.safetensors", tmp_path / "new")
            (tmp_path / "new").replace(copy / "model.safetensors")

    close_all()
    before = set(tmp_path.glob("cache/*/fingerprints/*"))
    once_after(monkeypatch, fingerprint, "_of_tensor", rewrite)
    first = identities()
    assert WARNING in caplog.text
    assert set(tmp_path.glob("cache/*/fingerprints/*")) == before
    second = identities()
    assert first[-1] != second[-1] and first[:-1] == second[:-1]
    assert identities() == second


@pytest.mark.parametrize("changed", ["weights", "config", "draft", "conversion"])
def test_what_changes_while_it_loads_is_refused(changed, copy, tmp_path, monkeypatch):
    model, options = copy, {}
    if changed == "draft":
        model, options = LLAMA, {"speculative_config": {"model": str(copy)}}
    if changed == "conversion":
        convert(LLAMA, str(model := tmp_path / "converted"))

    def change():
        if changed == "conversion":
            edit_tensors(copy, other_values)
            shutil.rmtree(model)
            convert(str(copy), str(model))
        elif changed == "config":
            edit_config(copy, lambda config: config | {"rms_norm_eps": 0.1})
        else:
            edit_tensors(copy, other_values)

    once_after(monkeypatch, startup, "choose_kernels", change)
    with pytest.raises(ValueError, match="changed while it was being read"):
        LLM(model, **TINY, **options)


def test_a_config_that_changes_before_the_weights_are_opened_is_refused(copy, monkeypatch):
    once_after(
        monkeypatch, startup, "open_model", lambda: edit_config(copy, lambda c: c | {"rms_norm_eps": 0.1})
    )
    with pytest.raises(ValueError, match="changed while it was being read"):
        LLM(copy, **TINY)


def test_a_tower_whose_file_changes_while_it_loads_is_refused(tmp_path, monkeypatch):
    folder = shutil.copytree(MODELS["qwen3_5"], tmp_path / "copy")
    with LLM(folder, **TINY) as llm:
        once_after(monkeypatch, loading, "load_weights", lambda: edit_tensors(folder, other_values))
        with pytest.raises(ValueError, match="files have changed since the engine started"):
            llm._engine.executor.load_tower()


def test_a_conversion_whose_source_changes_is_left_unfinished(copy, tmp_path, monkeypatch):
    edit_tensors(new := shutil.copytree(copy, tmp_path / "new"), other_values)
    once_after(
        monkeypatch,
        TensorFiles,
        "read",
        lambda: (new / "model.safetensors").replace(copy / "model.safetensors"),
    )
    with pytest.raises(ValueError, match="changed while it was being read"):
        convert(str(copy), str(tmp_path / "out"))
    with pytest.raises(ValueError, match="was interrupted"):
        LLM(tmp_path / "out")
