"""What one engine stores, another finds, in any process and on any mesh, unless its numbers differ."""

import json
import shutil
import signal
import subprocess
import sys
from pathlib import Path

import pytest

from hybridserve import LLM
from hybridserve.cache.transfers import CHUNK
from hybridserve.models.checkpoint import fingerprint
from tests.engines import close_all, engine, on_worker_of, options_for
from tests.models.editing import edit_config, edit_tensors, shard
from tests.recorded import FIXTURES, MODELS, answer_of, assert_answers, greedy, ids, seeded, shortened
from tests.tiers.conversations import (
    assert_comes_back,
    cached_with_the_cold_answer,
    conversation,
    on_storage,
    served,
    store_first_turn,
)
from tests.tiers.engine_script import HOST_BYTES, NAME

ROOT = Path(__file__).parents[2]


def in_a_new_process(*orders, exit_code=0):
    command = [sys.executable, "-m", "tests.tiers.engine_script", json.dumps(orders)]
    ended = subprocess.run(command, cwd=ROOT, capture_output=True, text=True)
    assert ended.returncode == exit_code, ended.stderr
    assert "Traceback" not in ended.stderr
    return json.loads(ended.stdout)


def change_one_number(tensors):
    tensors[max(tensors)].flat[-1] += 1
    return tensors


@pytest.mark.slow
def test_a_budget_bounds_the_process_and_a_folder_outlives_exits_and_kills(tmp_path):
    """One test, since each process costs a start-up."""
    expected, interrupted = conversation(NAME), conversation(NAME, CHUNK + 1)
    memory = in_a_new_process(["overfill_the_host_tier"], ["serve_and_exit", str(tmp_path), expected.first])
    print(f"A host tier of {HOST_BYTES:,} bytes holds {memory['held']:,}; memory grew by {memory['grown']:,}")
    assert 0.9 * HOST_BYTES < memory["held"] <= HOST_BYTES
    assert memory["grown"] < 1.4 * HOST_BYTES

    cached, tier, drafts, answer = in_a_new_process(
        ["serve_and_die_while_writing", str(tmp_path), expected.second, interrupted.first],
        exit_code=-signal.SIGKILL,
    )
    assert (cached, tier, tuple(drafts)) == (expected.cached, "storage", expected.drafts)
    assert answer["token_ids"] == expected.answer["token_ids"]
    assert answer["logprobs"] == pytest.approx(expected.answer["logprobs"], abs=1e-3)

    assert list(tmp_path.rglob("*.part"))
    llm = on_storage(NAME, tmp_path)
    assert not list(tmp_path.rglob("*.part"))
    assert cached_with_the_cold_answer(llm, interrupted) == 0
    assert cached_with_the_cold_answer(llm, expected) == len(expected.second) - 1
    assert llm._engine.tiers.reader.damaged == 0


@pytest.mark.slow
@pytest.mark.parametrize(("writer", "reader"), [(NAME, f"{NAME}@4x2"), (f"{NAME}@4x2", NAME)])
def test_another_mesh_hits(writer, reader, tmp_path):
    expected = conversation(NAME)
    served(on_storage(writer, tmp_path), expected.first)
    close_all()
    assert_comes_back(on_storage(reader, tmp_path), expected, "storage")


@pytest.mark.slow
def test_other_pages_on_more_devices_than_kv_heads_hit_and_are_hit(tmp_path):
    expected = store_first_turn("qwen3_5", tmp_path)
    options = options_for("qwen3_5@1x4") | {"max_num_seqs": 1, "max_num_batched_tokens": 16, "block_size": 64}
    with LLM(**options, hicache_storage=tmp_path) as llm:
        (output,) = llm.generate(ids(expected.second), seeded(1))
    assert (output.num_cached_tokens, output.cache.tier) == (expected.cached, "storage")
    assert_answers(output, shortened(expected.answer, 1))
    assert cached_with_the_cold_answer(on_storage("qwen3_5", tmp_path), expected) == len(expected.second) - 1


@on_worker_of("qwen3_5")
def test_only_the_same_numbers_in_the_same_types_with_the_same_salt_hit(tmp_path):
    store, prompt = tmp_path / "store", list(range(3, 20))

    def cached(salt=None, **options):
        llm = engine("qwen3_5", hicache_size=0, hicache_storage=store, **options)
        (output,) = llm.generate(ids(prompt, cache_salt=salt), greedy(1))
        close_all()
        return output.num_cached_tokens

    def identity(**options):
        """What every key is derived from. Reading it saves compiling steps for another model."""
        return engine("qwen3_5", hicache_size=0, hicache_storage=store, **options)._engine.tiers._owners

    assert [cached(), cached(), cached("a"), cached("a"), cached("b")] == [0, 16, 0, 16, 0]
    assert cached(load_format="dummy") == cached(load_format="dummy", seed=7) == 0
    other_types = (
        {"dtype": "bfloat16", "kv_cache_dtype": "float32"},
        {"kv_cache_dtype": "bfloat16"},
        {"kv_cache_dtype": "float16"},
        {"mamba_ssm_cache_dtype": "bfloat16"},
        {"quantization": "fp8"},
        {"quantization": "int8"},
    )
    assert len({tuple(identity(**types)) for types in ({}, {}, *other_types)}) == 1 + len(other_types)
    close_all()

    copy = shutil.copytree(MODELS["qwen3_5"], tmp_path / "copy")
    assert cached(model=copy) == 16
    edit_tensors(copy, change_one_number)
    assert cached(model=copy) == 0
    before = identity(model=copy)
    edit_config(copy, lambda config: config | {"text_config": config["text_config"] | {"rms_norm_eps": 1e-5}})
    assert identity(model=copy) != before


def test_weights_are_hashed_again_only_once_a_file_is_rewritten(tmp_path, monkeypatch):
    copy, receipts = shutil.copytree(MODELS["llama"], tmp_path / "copy"), tmp_path / "receipts"
    original, file = fingerprint.of_weights(copy, receipts), copy / "model.safetensors"
    with monkeypatch.context() as patched:
        patched.delattr(fingerprint, "open_tensors")
        assert fingerprint.of_weights(copy, receipts) == original

    def flip_a_bit():
        """In place, and with the old modification time, as `rsync --inplace --times` would."""
        content = bytearray(file.read_bytes())
        content[-2] ^= 1
        file.write_bytes(content)
        shutil.copystat(Path(MODELS["llama"], file.name), file)

    flip_a_bit()
    assert fingerprint.of_weights(copy, receipts) != original
    flip_a_bit()
    shard(copy)
    assert fingerprint.of_weights(copy, receipts) == original


@on_worker_of("recall")
def test_the_first_stored_format_still_hits(tmp_path):
    sample = shutil.copytree(FIXTURES / "tiers" / "format-1", tmp_path / "sample")
    prompt = json.loads((FIXTURES / "tiers" / "format-1.json").read_text())["prompt_token_ids"]
    cold, cold_drafts = served(engine(NAME), prompt)
    close_all()
    output, drafts = served(on_storage(NAME, sample), prompt)
    assert (output.num_cached_tokens, output.cache.tier, drafts) == (len(prompt) - 1, "storage", cold_drafts)
    assert len(prompt) - 1 > CHUNK
    assert_answers(output, answer_of(cold))
