"""`hybridserve eval`, through the real command, on engines with and without faults."""

import gzip
import itertools
import json
import os
import re
import shutil
import signal
import subprocess
import sys
import time
from pathlib import Path
from typing import NamedTuple

import pytest

from hybridserve.cache.allocation import Resume
from hybridserve.cache.pages import PagedGroup
from hybridserve.cli import main
from hybridserve.engine.core import Engine
from hybridserve.evals.journal import Journal
from hybridserve.evals.suites.recall import RecallSuite
from hybridserve.models.checkpoint.files import DEMO_FOLDER
from hybridserve.text.parsers.reply import ReplyReader
from tests.commands import record_lifetimes
from tests.engines import on_worker_of, shared_programs
from tests.recorded import FIXTURES, MODELS
from tests.tools.stores import stand_in_for_stores

pytestmark = on_worker_of("recall")
FOUR = ["cold", "cache", "mtp", "cache+mtp"]
QUESTIONS = FIXTURES / "eval" / "questions.jsonl"
BRIEFLY = "--limit", 1, "--max-tokens", 2
NOTE_CONNECTIONS = """
import sys

def note(event, arguments):
    if event in ("socket.connect", "socket.sendto", "socket.getaddrinfo"):
        with open("connections", "a") as file:
            print(arguments[:2] if event == "socket.getaddrinfo" else arguments[1], file=file)

sys.addaudithook(note)
"""


class Ended(NamedTuple):
    code: int
    out: str
    err: str
    folder: Path

    @property
    def saved(self):
        return json.loads((self.folder / "results.json").read_text())

    def outcomes(self, configuration="cold"):
        return self.saved["runs"][configuration]["outcomes"]

    def column(self, name):
        return {row["configuration"]: row[name] for row in self.saved["summary"]}


@pytest.fixture
def evaluate(monkeypatch, capsys, tmp_path):
    """The command on shared programs. `evaluate.events` lists each executor's building and closing."""

    def run(*arguments, model="demo", output=("--output", "out"), plot=False):
        line = ["hybridserve", "eval", model, "--dtype", "float32", *output, *arguments]
        capsys.readouterr()
        with shared_programs("recall"), monkeypatch.context() as patch, pytest.raises(SystemExit) as exit_:
            patch.setattr(sys, "argv", list(map(str, line)))
            if not plot:  # it costs more than a small suite does
                patch.setattr("hybridserve.evals.report.draw", lambda *_: None)
            main()
        return Ended(exit_.value.code, *capsys.readouterr(), tmp_path / "out")

    run.events = record_lifetimes(monkeypatch)
    monkeypatch.chdir(tmp_path)
    return run


@pytest.fixture
def interrupt(evaluate, monkeypatch):
    """Runs the command, and presses Ctrl-C during its second configuration."""

    def run(*arguments, **keywords):
        plays = iter([RecallSuite.run, press_ctrl_c])
        with monkeypatch.context() as patch:
            patch.setattr(RecallSuite, "run", lambda *given: next(plays)(*given))
            ended = evaluate(*arguments, **keywords)
        assert ended.code != 0 and evaluate.events == ["build", "close"] * 2
        evaluate.events.clear()
        return ended

    def press_ctrl_c(*_):
        raise KeyboardInterrupt

    return run


@pytest.fixture
def stop_after(evaluate, monkeypatch, tmp_path):
    """Runs the command until some requests are answered, and leaves its folder as `kill -9` would then."""

    def run(answers, *arguments):
        read, seen = ReplyReader.read, itertools.count(1)

        def read_or_die(reader, output):
            if next(seen) > answers:
                shutil.copytree(tmp_path / "out", tmp_path / "killed")
                raise KeyboardInterrupt
            return read(reader, output)

        with monkeypatch.context() as patch:
            patch.setattr(ReplyReader, "read", read_or_die)
            assert evaluate(*arguments).code != 0
        shutil.rmtree(tmp_path / "out")
        (tmp_path / "killed").rename(tmp_path / "out")

    return run


@pytest.fixture
def requests(monkeypatch):
    """Those that reach any engine."""
    added, add = [], Engine.add
    monkeypatch.setattr(
        Engine,
        "add",
        lambda engine, request, **more: (added.append(request), add(engine, request, **more))[1],
    )
    return added


def write_records(path, records):
    path.write_text("".join(json.dumps(record) + "\n" for record in records))
    return path


def test_the_demo_scores_the_same_in_all_four_configurations(evaluate):
    ended = evaluate("--limit", 2, plot=True)
    assert ended.code == 0 and ended.out.endswith("PASSED: no configuration scored below cold.\n")
    assert ended.column("score") == ended.column("agreement") == dict.fromkeys(FOUR, 1)
    assert [rate and rate > 0.6 for rate in ended.column("hit_rate").values()] == [0, True, 0, True]
    assert [rate and rate > 0.9 for rate in ended.column("acceptance").values()] == [None, None, True, True]
    assert re.findall(r"^(\S+) +1\.000 +100\.0%", ended.out, re.MULTILINE) == FOUR
    assert ended.saved["runs"]["cold"]["outcomes"][0]["answer"].count("<function=lookup>") == 2
    assert evaluate.events == ["build", "close"] * 4
    assert sorted(path.name for path in ended.folder.iterdir()) == ["plot.png", "results.json"]
    assert (ended.folder / "plot.png").read_bytes().startswith(b"\x89PNG")


def test_a_store_serves_no_other_run_and_its_password_is_not_saved(evaluate, monkeypatch, tmp_path):
    stand_in_for_stores(monkeypatch, tmp_path / "store")
    flags = *BRIEFLY, "--config", "cache", "--hicache-storage", "redis://:hunter2@127.0.0.1:1"
    first, second = (evaluate(*flags).column("hit_rate") for _ in range(2))
    assert first == second and first["cold"] == 0 and list(tmp_path.glob("store/*/*.entry"))
    saved = (tmp_path / "out" / "results.json").read_text()
    assert "redis://127.0.0.1:1" in saved and "hunter2" not in saved


def test_misaligned_groups_lower_the_score_and_fail(evaluate, monkeypatch):
    """Each hit resumes with attention a page behind the state, and nothing checks."""
    cached = PagedGroup.cached

    def a_page_short(group, path, position):
        return cached(group, path, max(position - group.page_size, 0))

    monkeypatch.setattr(PagedGroup, "cached", a_page_short)
    monkeypatch.setattr(Resume, "__post_init__", lambda _: None)
    ended = evaluate("--limit", 4, "--max-tokens", 48, "--config", "cache+mtp")
    score = ended.column("score")
    assert ended.code == 1 and ended.out.endswith("FAILED: cache+mtp scored below cold.\n")
    assert score["cache+mtp"] < score["cold"] == 1


def test_an_interrupted_run_resumes_and_a_finished_one_runs_anew(evaluate, interrupt):
    flags = *BRIEFLY, "--config", "mtp"
    before = interrupt(*flags).saved
    after = evaluate(*flags)
    assert (list(before["runs"]), before["summary"]) == (["mtp"], None)
    assert (after.code, evaluate.events) == (0, ["build", "close"])
    assert after.saved["runs"]["mtp"] == before["runs"]["mtp"]
    assert "INCONCLUSIVE" in after.out
    assert evaluate(*flags).saved["runs"]["mtp"] != before["runs"]["mtp"]


@pytest.mark.parametrize("suite", [("--suite", QUESTIONS), ("--limit", 1)], ids=["file", "recall"])
def test_a_killed_run_asks_only_for_the_answers_that_it_lacks(
    evaluate, stop_after, requests, tmp_path, suite
):
    flags = *suite, "--config", "cold"
    evaluate(*flags, output=("--output", "unbroken"))
    unbroken, needed = json.loads((tmp_path / "unbroken" / "results.json").read_text()), len(requests)
    stop_after(2, *flags)
    with (tmp_path / "out" / "journal.jsonl").open("a") as journal:
        journal.write('{"key": "torn')
    stop_after(1, *flags)
    requests.clear()
    ended = evaluate(*flags)
    assert len(requests) == needed - 3
    assert ended.code == 0 and ended.outcomes() == unbroken["runs"]["cold"]["outcomes"]
    run = ended.saved["runs"]["cold"]
    assert run["prompt_tokens"] >= unbroken["runs"]["cold"]["prompt_tokens"] and run["resumes"] == 2
    assert "cold was stopped, and resumed with an empty cache" in ended.out


@pytest.mark.slow
@pytest.mark.exhaustive
def test_the_command_survives_kill_9(tmp_path):
    records = [{"prompt": f"Notes: otter {code}. otter", "expected": code} for code in range(100, 400)]
    command = [sys.executable, "-m", "hybridserve", "eval", "demo", "--dtype", "float32", "--only", "cold"]
    command += ["--suite", write_records(tmp_path / "notes.jsonl", records), "--max-tokens", "24", "-o"]
    journal = tmp_path / "killed" / "journal.jsonl"
    with subprocess.Popen([*command, journal.parent]) as process:
        while process.poll() is None and not (journal.exists() and journal.read_text().count("\n") > 20):
            time.sleep(0.01)
        process.kill()
    assert process.returncode == -signal.SIGKILL
    runs = []
    for folder in journal.parent, tmp_path / "unbroken":
        subprocess.run([*command, folder], check=True)
        runs.append(json.loads((folder / "results.json").read_text())["runs"]["cold"])
    assert runs[0]["outcomes"] == runs[1]["outcomes"] and [run["resumes"] for run in runs] == [1, 0]


def test_finished_results_outlive_a_new_run_that_is_stopped(evaluate, stop_after, tmp_path):
    flags = "--suite", QUESTIONS, "--limit", 2, "--config", "cold"
    first = evaluate(*flags).saved
    stop_after(0, *flags)
    assert evaluate(*flags, "--seed", 1).code == 0  # the stopped run had no work to protect
    assert json.loads((tmp_path / "out" / "results.previous.json").read_text()) == first


def test_a_run_that_an_earlier_release_left_unfinished_resumes(evaluate, interrupt, tmp_path):
    flags = *BRIEFLY, "--config", "mtp"
    before = interrupt(*flags).saved
    options = before["settings"]["options"]
    options["state_memory_fraction"] = 0.5
    del options["scheduling_policy"]
    (tmp_path / "out" / "results.json").write_text(json.dumps(before))
    after = evaluate(*flags)
    assert after.code == 0 and after.saved["runs"]["mtp"] == before["runs"]["mtp"]


def test_results_graded_by_the_first_rules_are_set_aside_and_not_resumed(evaluate, tmp_path):
    old = json.loads((FIXTURES / "eval" / "format-1.json").read_text())
    del old["runs"]["cold"]
    (tmp_path / "out").mkdir()
    (tmp_path / "out" / "results.json").write_text(json.dumps(old))
    ended = evaluate("--suite", QUESTIONS, "--config", "cache+mtp")
    assert (ended.code, evaluate.events) == (0, ["build", "close"] * 2)
    assert json.loads((ended.folder / "results.previous.json").read_text()) == old


def test_weights_replaced_between_two_configurations_stop_the_run(evaluate, monkeypatch, tmp_path):
    model, run = shutil.copytree(DEMO_FOLDER, tmp_path / "model"), RecallSuite.run

    def run_and_train(*given):
        weights = model / "model.safetensors"
        weights.write_bytes(weights.read_bytes()[:-2] + b"\1\2")
        return run(*given)

    monkeypatch.setattr(RecallSuite, "run", run_and_train)
    ended = evaluate(*BRIEFLY, "--config", "cache", model=model)
    assert ended.code == 2 and "model.safetensors changed during the evaluation" in ended.err
    assert list(ended.saved["runs"]) == ["cache"]


def test_cut_off_replies_are_recorded_and_counted(evaluate):
    ended = evaluate("--suite", QUESTIONS, "--limit", 4, "--config", "cold")
    assert "cold had replies cut off in 1 of 4 items" in ended.out and ended.column("cut_off") == {"cold": 1}
    assert [outcome["finish_reason"] for outcome in ended.outcomes()] == ["stop"] * 3 + ["length"]


def test_a_record_that_is_too_long_is_an_error_and_the_rest_are_scored(evaluate, tmp_path):
    good, long = json.loads(QUESTIONS.read_text().splitlines()[0]), {"prompt": "yak " * 2000, "expected": 1}
    ended = evaluate("--suite", write_records(tmp_path / "some.jsonl", [long, good]), "--config", "cold")
    assert ended.code == 1 and "could not answer 1 of 2 items" in ended.out and "INCOMPLETE" in ended.out
    refused, answered = ended.outcomes()
    assert (refused["finish_reason"], refused["score"], answered["score"]) == ("error", 0, 1)
    assert "no room for a reply" in refused["error"]
    ended = evaluate("--suite", write_records(tmp_path / "none.jsonl", [long]), output=())
    assert ended.code == 2 and "No record can run" in ended.err


def test_one_configuration_is_scored_alone(evaluate):
    ended = evaluate("--suite", QUESTIONS, "--only", "cache+mtp", plot=True)
    assert (ended.code, evaluate.events) == (0, ["build", "close"])
    assert ended.column("score") == {"cache+mtp": 0.8} and ended.column("agreement") == {"cache+mtp": None}
    assert ended.out.endswith("Only the cache+mtp configuration ran, so nothing was compared.\n")


def test_a_data_set_is_scored_by_the_names_of_its_columns(evaluate, tmp_path):
    notes = '"<|im_start|>system\nNotes: otter 482. heron 907. yak 236. heron"'
    table = f"question,answer\r\n{notes},907.0\r\n{notes},482\r\n"
    (tmp_path / "set.csv.gz").write_bytes(gzip.compress(table.encode()))
    flags = "--suite", "set.csv.gz", "--prompt-field", "question", "--max-tokens", 4, "--only", "cold"
    assert "its other fields are 'answer'" in evaluate(*flags, "--expected-field", "label").err
    assert [each["score"] for each in evaluate(*flags, "--expected-field", "answer").outcomes()] == [1, 0]


def test_a_record_takes_what_it_leaves_out_from_the_checkpoint(evaluate, requests, tmp_path):
    model = shutil.copytree(DEMO_FOLDER, tmp_path / "model")
    (model / "generation_config.json").write_text('{"temperature": 0.7, "top_k": 20}')
    records = [
        {"prompt": "yak", "expected": 1} | sampling for sampling in ({}, {"temperature": 1}, {"top_k": 5})
    ]
    suite = write_records(tmp_path / "suite.jsonl", records)
    evaluate("--suite", suite, "--max-tokens", 1, "--config", "cold", model=model)
    assert [(each.sampling.temperature, each.sampling.top_k) for each in requests] == [
        (0, 20),
        (1, 20),
        (0, 5),
    ]


def test_results_of_other_settings_weights_or_items_are_never_mixed(evaluate, interrupt, tmp_path):
    model = shutil.copytree(DEMO_FOLDER, tmp_path / "model")
    before = interrupt(*BRIEFLY, model=model).saved

    def refusal(*flags):
        ended = evaluate(*BRIEFLY, *flags, model=model)
        assert (ended.code, evaluate.events, ended.saved) == (2, [], before)
        return re.search(r"another experiment \((\S+) differs", ended.err)[1]

    assert refusal("--block-size", 32) == "options.block_size"
    assert refusal("--limit", 2) == "suite.conversations"
    assert refusal("--config", "mtp") == "configurations"
    weights = model / "model.safetensors"
    weights.write_bytes(weights.read_bytes()[:-2] + b"\1\2")
    assert refusal() == "model_files"


def test_other_settings_get_another_folder_by_default(evaluate, tmp_path):
    for seed in 0, 1:
        assert evaluate(*BRIEFLY, "--config", "cold", "--seed", seed, output=()).code == 0
    assert len(list(tmp_path.glob("eval-results/demo-recall-*/results.json"))) == 2


def test_a_file_of_prompts_chats_and_tool_calls_is_scored(evaluate):
    ended = evaluate("--suite", QUESTIONS, "--config", "cache+mtp")
    assert ended.code == 0 and ended.column("agreement") == {"cold": 1, "cache+mtp": 1}
    scores = {outcome["id"]: outcome["score"] for outcome in ended.saved["runs"]["cold"]["outcomes"]}
    assert scores == {"heron": 1, "otter": 1, "lookup": 1, "raw": 1, "héron": 0}


@pytest.mark.parametrize(
    ("model", "flags", "cause"),
    [
        (MODELS["llama"], ["--config", "mtp"], "has no MTP head"),
        ("demo", ["--config", "ngram"], "--config must be one of cold, cache, mtp, cache+mtp"),
        ("demo", ["--config", "cache", "--no-enable-prefix-caching"], "does not go with"),
        ("demo", ["--only", "warm"], "--only must be one of cold, cache"),
        ("demo", ["--only", "cache", "--config", "mtp"], "--config does not go with it"),
        ("demo", ["--prompt-field", "question"], "--prompt-field does not go with --suite recall"),
        ("demo", ["--suite", "recal"], "there is no file 'recal'"),
        ("demo", ["--task", "gsm8k"], "--task does not go with --suite recall"),
        ("demo", ["--limit", 0], "--limit must be an integer that is at least 1"),
        ("demo", ["--output", QUESTIONS], "Cannot make the folder"),
    ],
)
def test_bad_input_is_refused_before_any_engine_starts(evaluate, model, flags, cause):
    ended = evaluate(*flags, model=model)
    assert (ended.code, evaluate.events, ended.folder.exists()) == (2, [], False)
    assert cause in ended.err


def test_a_suite_of_the_extra_says_how_to_install_it(evaluate, monkeypatch):
    monkeypatch.setattr("importlib.metadata.Distribution.discover", lambda **_: iter(()))
    ended = evaluate("--suite", "tool-eval-bench")
    assert ended.code == 2 and "needs the eval extra" in ended.err


@pytest.mark.slow
def test_tool_eval_bench_has_the_same_transcripts_in_all_four_configurations(evaluate, monkeypatch, tmp_path):
    # The tool would refuse to start if it read either of these.
    monkeypatch.setenv("TOOL_EVAL_PROVIDER", "absent")
    (tmp_path / ".env").write_text("TOOL_EVAL_PROVIDER=absent\n")
    (tmp_path / "sitecustomize.py").write_text(NOTE_CONNECTIONS)
    monkeypatch.setenv("PYTHONPATH", str(tmp_path), prepend=os.pathsep)
    monkeypatch.setenv("PYTHONDONTWRITEBYTECODE", "1")
    flags, keep = ("--suite", "tool-eval-bench", "--short", "--max-tokens", 32), Journal.keep

    def keep_and_stop(journal, key, answer):
        keep(journal, key, answer)
        if key == "TC-03":
            raise KeyboardInterrupt

    with monkeypatch.context() as patch:
        patch.setattr(Journal, "keep", keep_and_stop)
        assert evaluate(*flags).code != 0
    (tmp_path / "out" / "cache+mtp" / "connections").unlink()  # to the first server's port
    ended = evaluate(*flags)
    assert ended.code == 0 and "refused" not in ended.err
    runs = ended.saved["runs"]
    assert [outcome["id"] for outcome in runs["cold"]["outcomes"]] == [f"TC-{n:02}" for n in range(1, 16)]
    assert all(outcome["output_tokens"] for outcome in runs["cold"]["outcomes"])
    assert [runs[name]["resumes"] for name in FOUR] == [0, 0, 0, 1]
    endings = {(each["output_tokens"] < 32, each["finish_reason"]) for each in runs["cold"]["outcomes"]}
    assert (False, "length") in endings and endings <= {(False, "length"), (False, "stop"), (True, "stop")}
    assert all(runs[name]["outcomes"] == runs["cold"]["outcomes"] for name in FOUR)
    assert [runs[name]["cached_tokens"] > 0 for name in FOUR] == [False, True, False, True]
    assert [runs[name]["accepted_tokens"] > 0 for name in FOUR] == [False, False, True, True]
    assert sorted(path.name for path in tmp_path.iterdir()) == [".env", "out", "sitecustomize.py"]
    for name in FOUR:
        (address,) = set((ended.folder / name / "connections").read_text().splitlines())
        assert address.startswith("('127.0.0.1', ")
