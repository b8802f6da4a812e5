"""`hybridserve audit`, through the real command, on engines with and without faults."""

import json
import re
import sys
import time
from unittest import mock

import pytest

from hybridserve.cache.pages import PagedGroup
from hybridserve.cli import main
from hybridserve.engine.scheduler import Scheduler
from hybridserve.runner.executor import Executor
from hybridserve.tiers.stores.folder import FolderStore
from hybridserve.tools.audit.cases import TIERS, Kind
from hybridserve.tools.audit.saved import load
from hybridserve.tools.audit.workload import Workload
from tests.commands import record_lifetimes
from tests.engines import on_worker_of, options_for, pool_options, shared_programs
from tests.recorded import FIXTURES, MODELS
from tests.tools import faults
from tests.tools.stores import stand_in_for_stores

pytestmark = on_worker_of("qwen3_5")
MTP = "qwen3_5+mtp2"
DTYPES = ["float32", pytest.param("bfloat16", marks=pytest.mark.slow)]


@pytest.fixture
def command(monkeypatch, capsys, tmp_path):
    """Returns the exit code, and all that was printed."""
    monkeypatch.chdir(tmp_path)

    def run(*arguments):
        monkeypatch.setattr(sys, "argv", ["hybridserve", "audit", *map(str, arguments)])
        capsys.readouterr()
        with pytest.raises(SystemExit) as exit_:
            main()
        out, err = capsys.readouterr()
        return exit_.value.code, err + out

    return run


@pytest.fixture
def audit(command, monkeypatch):
    """The command on shared programs. `audit.events` lists each executor's building and closing."""

    def run(*arguments, name=MTP, **options):
        options = options_for(name) | options
        model = options.pop("model")
        flags = [
            f"--{key.replace('_', '-')}={json.dumps(value) if isinstance(value, dict) else value}"
            for key, value in options.items()
        ]
        with shared_programs(name):
            return command(*arguments) if "--replay" in arguments else command(model, *flags, *arguments)

    run.events = record_lifetimes(monkeypatch)
    return run


def results(text):
    """The table's last column."""
    return dict(re.findall(r"^([a-z-]+)(?: +[-+.\de]+|  +inf){7}  (.+)$", text, re.MULTILINE))


@pytest.mark.parametrize("dtype", DTYPES)
def test_the_real_engine_passes_with_every_kind_of_case_exercised(audit, tmp_path, dtype):
    code, text = audit(dtype=dtype)
    assert code == 0 and "PASSED. All" in text, text
    assert results(text) == {kind: "ok" for kind in Kind if kind not in TIERS}
    assert ("chunking the cold run differently" in text) == (dtype == "bfloat16")
    assert audit.events == ["build", "close", "build", "close"], "the weights were held twice"
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize(
    ("fault", "kind"),
    [
        (faults.groups_not_aligned, Kind.PAGES),
        (faults.snapshot_one_token_off, Kind.WINDOWS),
        (faults.rejected_token_folded, Kind.REPLY_ENDS),
        (faults.accepted_counts_by_row, Kind.BURSTS),
    ],
)
def test_a_silent_fault_is_caught_by_a_wrong_answer(audit, monkeypatch, tmp_path, fault, kind, dtype):
    fault(monkeypatch)
    code, text = audit("--only", kind, dtype=dtype)
    assert code == 1 and results(text)[kind].startswith("FAULT"), text
    saved = json.loads((tmp_path / "audit-fault.json").read_text())
    assert "a logprob is" in saved["fault"] and saved["answer"] != saved["cold_answer"]


def test_a_saved_case_fails_again_until_the_fault_is_mended(audit, monkeypatch, tmp_path):
    with monkeypatch.context() as broken:
        faults.snapshot_one_token_off(broken)
        _, first = audit("--only", "windows", "--save", "case.json")
        code, again = audit("--replay", "case.json")
    saved = json.loads((tmp_path / "case.json").read_text())
    assert code == 1 and saved["fault"] in first and saved["fault"] in again
    assert saved["format_version"] == 2 and "mtp" in str(saved["options"]["speculative_config"])
    assert (saved["request"], len(saved["case"]["asks"])) == (1, 2), "a prompt, and the same again"
    assert audit("--replay", "case.json")[0] == 0


@pytest.mark.parametrize("version", [1, 2])
def test_a_case_saved_in_each_format_still_replays(audit, version):
    code, text = audit("--replay", FIXTURES / "audit" / f"format-{version}.json", MODELS["qwen3_5"])
    assert code == 0 and "PASSED. The saved fault did not recur" in text, text


def test_a_replay_on_a_local_copy_keeps_the_saved_overrides_and_drops_the_revision(audit, tmp_path):
    record = json.loads((FIXTURES / "audit" / "format-2.json").read_text())
    record["options"] |= {"revision": "v1", "hf_overrides": {"sliding_window": 4}}
    (tmp_path / "pinned.json").write_text(json.dumps(record))
    code, text = audit("--replay", tmp_path / "pinned.json", MODELS["qwen3_5"])
    assert code == 2 and "hf_overrides sets sliding_window" in text, text


def test_each_configured_tier_has_a_row_with_its_own_hits(audit, tmp_path):
    only = "--only", "preemptions", "--only", "host", "--only", "storage"
    code, text = audit("--hicache-storage", tmp_path, *only)
    assert code == 0 and "PASSED. All" in text, text
    assert re.findall(r"^(host|storage) +20 +11 ", text, re.MULTILINE) == list(TIERS), text


def test_tiers_are_audited_by_default_and_one_that_never_hits_is_not_passed(audit, monkeypatch):
    monkeypatch.setattr(Workload, "cases", lambda workload: [next(workload._evictions(Kind.HOST))])
    code, text = audit("--hicache-size", 1e-6)
    assert code == 0 and "PASSED IN PART" in text and "host tier is configured but NEVER HIT" in text
    assert results(text)["host"].startswith("NOT EXERCISED: no hit from this tier") and "storage" not in text


def test_a_wrong_chunk_from_the_host_tier_is_caught(audit, monkeypatch):
    faults.first_chunk_restored_everywhere(monkeypatch)
    code, text = audit("--hicache-size", 0.1, "--only", "host")
    assert code == 1 and "length 517" in text and "cached in the host tier" in text, text


def test_a_storage_fault_is_saved_with_no_password_and_replays_alike(audit, monkeypatch, tmp_path):
    url, locations = "redis://:hunter2@127.0.0.1:1", stand_in_for_stores(monkeypatch, tmp_path / "store")
    monkeypatch.setattr(Workload, "cases", lambda workload: [next(workload._evictions(Kind.STORAGE))])
    faults.state_not_restored(monkeypatch)
    code, first = audit("--hicache-storage", url, "--only", "storage")
    saved = (tmp_path / "audit-fault.json").read_text()
    assert code == 1 and "cached in the storage tier" in first and "hunter2" not in first + saved
    code, again = audit("--replay", "audit-fault.json")
    assert code == 1 and json.loads(saved)["fault"] in again
    assert len(locations) == 2 and "redis" not in locations[1], (
        "only the first engine of each run has a store"
    )


def test_waiting_for_a_slow_store_takes_none_of_a_cases_steps(audit, monkeypatch, tmp_path):
    has = FolderStore.has
    monkeypatch.setattr(FolderStore, "has", lambda *given: time.sleep(0.02) or has(*given))
    monkeypatch.setattr("hybridserve.tiers.tiers._IDLE_SECONDS", 0)
    monkeypatch.setattr("hybridserve.tools.audit.driver._STEPS_PER_TOKEN", 1)
    monkeypatch.setattr(Workload, "cases", lambda workload: [next(workload._evictions(Kind.STORAGE))])
    code, text = audit("--hicache-size", 0, "--hicache-storage", tmp_path, "--only", "storage")
    assert code == 0, text


def test_an_exception_from_the_engine_is_a_fault_and_no_traceback(audit, monkeypatch, tmp_path):
    monkeypatch.setattr(Executor, "launch", mock.Mock(side_effect=ValueError("no such page")))
    code, text = audit()
    assert code == 1 and "the engine raised ValueError: no such page" in text
    assert results(text)["bursts"] == "NOT EXERCISED: not reached"
    assert (tmp_path / "audit-fault.json").exists()


def test_a_leaked_page_is_a_fault(audit, monkeypatch):
    close = PagedGroup.close
    monkeypatch.setattr(
        PagedGroup, "close", lambda group, allocation: (close(group, allocation), group.pool.take())
    )
    code, text = audit("--only", "windows")
    assert code == 1 and "InvariantError" in text


def test_an_engine_that_stalls_is_a_fault(audit, monkeypatch):
    monkeypatch.setattr(Scheduler, "schedule", lambda _: None)
    code, text = audit("--only", "windows")
    assert code == 1 and "had not finished" in text


def test_what_never_happened_is_not_passed(audit, monkeypatch):
    monkeypatch.setattr(Scheduler, "force_preemption", lambda _: None)
    monkeypatch.setattr(PagedGroup, "latest_resumable", lambda *_: 0)
    code, text = audit("--only", "preemptions")
    assert code == 0 and "PASSED IN PART" in text
    assert results(text) == {"preemptions": "NOT EXERCISED: no cache hit, no preemption"}


def test_cases_shrink_to_a_small_pool(audit):
    code, text = audit("--only", "kernel-chunks", "--only", "bursts", **pool_options(MTP, pages=4))
    assert code == 0, text
    assert results(text) == {
        "kernel-chunks": "NOT EXERCISED: nothing fits the context",
        "bursts": "NOT EXERCISED: no cache hit",  # they ran, but the pool has no room for a snapshot
    }


@pytest.mark.slow
def test_a_model_with_a_template_is_given_real_chats_and_stop_strings(audit):
    code, text = audit("--only", "chats", "--only", "reply-ends", name="recall+mtp1")
    assert code == 0 and "PASSED. All 37 answers" in text, text


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ([], "Name a model"),
        (["demo", "--only", "page"], "--only must be one of windows, pages"),
        (["demo", "--only", "storage", "--hicache-size", 1], "--only storage needs that tier"),
        (["demo", "--save", "missing/case.json"], "could not be written to missing/case.json"),
        (["--replay", "later.json", "--only", "pages"], "--only does not go with it"),
        (["--replay", "later.json"], "its format is version 3"),
        (["--replay", "other.json"], "it has no 'format_version'"),
        (["--replay", "missing.json"], "Cannot read missing.json"),
    ],
)
def test_a_bad_argument_gets_one_sentence(command, tmp_path, arguments, message):
    (tmp_path / "later.json").write_text('{"format_version": 3}')
    (tmp_path / "other.json").write_text("{}")
    code, text = command(*arguments)
    assert code == 2 and message in text and text.count("\n") == 1


@pytest.mark.parametrize("store", [None, "redis://127.0.0.1"])
def test_a_saved_case_opens_with_settings_that_its_store_did_not_heed(tmp_path, store):
    record = json.loads((FIXTURES / "audit" / "format-2.json").read_text())
    record["options"] |= {"hicache_storage": store, "hicache_storage_size": 5.0, "hicache_timeout": 3.0}
    (path := tmp_path / "case.json").write_text(json.dumps(record))
    assert load(path).options.hicache_storage == store
