"""How `eval` chooses configurations, judges scores and keeps results. No engine runs."""

import dataclasses
import json
import os
import time

import jax
import jax.numpy as jnp
import pytest

from hybridserve.evals import report
from hybridserve.evals.journal import Journal
from hybridserve.evals.report import compare
from hybridserve.evals.results import EvalResults, SuiteRun, claimed
from hybridserve.evals.run import Stopwatch, configurations
from hybridserve.evals.suites import tool_eval
from hybridserve.evals.suites.base import Outcome
from hybridserve.options import EngineOptions
from hybridserve.setup import startup
from tests.recorded import FIXTURES, MODELS


def results(dtype, cold, cached):
    def run(scores):
        outcomes = [Outcome(str(index), score, str(score), 1) for index, score in enumerate(scores)]
        return SuiteRun(1, 0, 0, 0, 0, 0, outcomes)

    settings = {"model": "m", "suite": {"name": "s"}, "configurations": ["cold", "cache"]}
    return EvalResults(settings, dtype, {"cold": run(cold), "cache": run(cached)})


@pytest.mark.parametrize(
    ("dtype", "cold", "cached", "below"),
    [
        ("float32", [1] * 100, [0] + [1] * 99, True),
        ("float32", [0.2, 0.4, 0.8], [0.0, 0.2, 1.2], False),
        ("float32", [-1.5] * 9, [-1.5001] * 9, False),
        ("bfloat16", [1] * 15, [0] * 4 + [1] * 11, False),
        ("bfloat16", [1] * 15, [0] * 5 + [1] * 10, True),
        ("bfloat16", [1] * 12 + [0] * 8, [0] * 12 + [1] * 8, False),
        ("bfloat16", [1] * 9 + [0], [0.95] * 9 + [1], False),
        ("bfloat16", [0] * 15, [1] * 15, False),
    ],
)
def test_only_a_fall_beyond_noise_fails(dtype, cold, cached, below):
    assert [row.below_cold for row in compare(results(dtype, cold, cached))] == [False, below]


def test_the_report_owns_up_to_changed_answers_and_an_unused_cache():
    found = results("float32", [0, 1], [1, 1])
    text = report.text(found, compare(found))
    assert "cache changed some answers" in text and "cache reused no token" in text


@pytest.mark.parametrize(("drafts", "note"), [(0, "did not test speculation"), (5, "only their rejection")])
def test_the_report_says_that_rejection_was_tested_only_if_there_were_drafts(drafts, note):
    found = results("float32", [1], [1])
    found.settings["configurations"] = ["cold", "mtp"]
    found.runs["mtp"] = dataclasses.replace(found.runs.pop("cache"), draft_tokens=drafts)
    assert note in " ".join(report.text(found, compare(found)).split())


@pytest.mark.parametrize(("version", "added"), [(1, {"cut_off": None, "errors": 0}), (2, {})])
def test_every_format_is_read_whole(version, added):
    sample = FIXTURES / "eval" / f"format-{version}.json"
    saved, record = EvalResults.load(sample), json.loads(sample.read_text())
    assert not saved.missing and (record["format_version"], record["settings"]) == (version, saved.settings)
    assert [dataclasses.asdict(row) for row in compare(saved)] == [row | added for row in record["summary"]]
    for name, run in record["runs"].items():
        for outcome, fields in zip(saved.runs[name].outcomes, run["outcomes"], strict=True):
            assert dataclasses.asdict(outcome).items() >= fields.items()


def test_a_journal_cut_anywhere_keeps_its_whole_lines_and_goes_on(tmp_path):
    sample, path = (FIXTURES / "eval" / "journal-1.jsonl").read_bytes(), tmp_path / "journal.jsonl"
    records = [json.loads(line) for line in sample.splitlines()[1:]]
    ends = [index + 1 for index, byte in enumerate(sample) if byte == ord("\n")]
    for end in {0, *(end - short for end in ends for short in (0, 1, 2, 30))}:
        path.write_bytes(sample[:end])
        whole = records[: max(sample[:end].count(b"\n") - 1, 0)]
        with Journal(path, "cold", lambda: {"prompt_tokens": 7}) as journal:
            journal.keep("next", 1)
        with Journal(path, "cold", lambda: {"prompt_tokens": 0}) as journal:
            assert journal.kept == {record["key"]: record["answer"] for record in whole} | {"next": 1}
            earlier = whole[-1]["totals"]["prompt_tokens"] if whole else 0
            assert journal.totals() == {"prompt_tokens": earlier + 7, "resumes": 1 + bool(whole)}
    with Journal(path, "cache", dict) as journal:
        assert journal.kept == {}


def test_two_runs_cannot_write_to_one_folder(tmp_path):
    with claimed(tmp_path), pytest.raises(ValueError, match="Another eval is writing"), claimed(tmp_path):
        pass


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ('{"format_version": 3}', "version 3"),
        ('{"format_vers', "Unterminated"),
        ("{}", "no 'format_version'"),
    ],
)
def test_another_file_is_not_taken_for_results(tmp_path, text, cause):
    (path := tmp_path / "results.json").write_text(text)
    with pytest.raises(ValueError, match=f"holds no results of eval .*{cause}"):
        EvalResults.load(path)


def test_a_failed_write_leaves_the_earlier_results(tmp_path, monkeypatch):
    def disk_full(_):
        raise OSError

    (earlier := results("float32", [1], [1])).save(path := tmp_path / "results.json")
    monkeypatch.setattr(os, "fsync", disk_full)
    with pytest.raises(OSError):
        results("float32", [0], [0]).save(path)
    assert EvalResults.load(path) == earlier and list(tmp_path.iterdir()) == [path]


@pytest.mark.parametrize(
    ("model", "options", "names"),
    [
        ("llama", {}, ["cold", "cache"]),
        ("llama", {"speculative_config": {"method": "ngram"}}, ["cold", "cache", "ngram", "cache+ngram"]),
        ("recall", {"enable_prefix_caching": False}, ["cold", "mtp"]),
    ],
)
def test_the_matrix_is_what_the_checkpoint_and_the_flags_allow(caplog, model, options, names):
    matrix = configurations(EngineOptions(block_size=32, **options), startup.open_model(MODELS[model])[1], ())
    assert list(matrix) == names
    assert ("no MTP head" in caplog.text) == (not options)
    for name, configured in matrix.items():
        assert (configured.block_size, configured.enable_prefix_caching) == (32, name.startswith("cache"))
        assert bool(configured.speculation) == (name not in ("cold", "cache"))


def test_compiling_is_left_out_of_the_time(monkeypatch):
    now = [time.time()]
    for clock in "time", "perf_counter":
        monkeypatch.setattr(time, clock, lambda: now[0])

    @jax.jit
    def slow_to_trace(x):
        now[0] += 10
        return x + 1

    with Stopwatch() as watch:
        jax.jit(lambda x: slow_to_trace(x))(jnp.zeros(()))
        now[0] += 3
    assert watch.read() == pytest.approx({"seconds": 3, "compile_seconds": 10})


def test_a_scenario_that_the_server_failed_is_not_scored_as_a_wrong_answer():
    scenario = {"scenario_id": "TC-01", "points": 0, "raw_log": "", "summary": "HTTP 400"}
    with pytest.raises(ValueError, match="could not grade TC-01: HTTP 400"):
        tool_eval._outcome(scenario | {"failure_kind": "server_error"}, None)
