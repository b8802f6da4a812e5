"""`hybridserve eval`, through the real command, on engines with and without faults."""

import json
import os
import re
import shutil
import sys
from pathlib import Path
from typing import NamedTuple

import jax
import jax.numpy as jnp
import pytest

from hybridserve.cache.lease import Resume
from hybridserve.cache.pages import PagedGroup
from hybridserve.cli import main
from hybridserve.engine import startup
from hybridserve.evals.matrix.recall import RecallSuite
from hybridserve.models.checkpoint import DEMO_FOLDER
from tests.engines import on_worker_of, shared_runner
from tests.evals.stores import stand_in_for_stores
from tests.recorded import FIXTURES, MODELS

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

    def column(self, name):
        return {row["configuration"]: row[name] for row in self.saved["summary"]}


@pytest.fixture
def evaluate(monkeypatch, capsys, tmp_path):
    """The command on shared programs. `evaluate.events` lists each runner's building and closing."""

    def build(folder, config, options):
        runner, runner.sizes = shared_runner("recall+mtp1" if options.speculation else "recall", "float32")
        # As a new engine's are, so that a fault cannot read the right data that an earlier one left.
        runner.executor.state = runner.executor.state._replace(
            pools=jax.tree.map(jnp.zeros_like, runner.executor.state.pools)
        )
        run.events.append("build")
        monkeypatch.setattr(runner, "close", lambda: run.events.append("close"))
        return runner

    def run(*arguments, model="demo", output=("--output", "out"), plot=False):
        line = ["hybridserve", "eval", model, "--dtype", "float32", *output, *arguments]
        capsys.readouterr()
        with monkeypatch.context() as patch, pytest.raises(SystemExit) as exit_:
            patch.setattr(sys, "argv", list(map(str, line)))
            if not plot:  # it costs more than a small suite does
                patch.setattr("hybridserve.evals.matrix.plot.draw", lambda *_: None)
            main()
        return Ended(exit_.value.code, *capsys.readouterr(), tmp_path / "out")

    run.events = []
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(startup, "build_runner", build)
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
    ended = evaluate("--suite", "tool-eval-bench", "--short", "--max-tokens", 32)
    assert ended.code == 0 and "refused" not in ended.err
    runs = ended.saved["runs"]
    assert [outcome["id"] for outcome in runs["cold"]["outcomes"]] == [f"TC-{n:02}" for n in range(1, 16)]
    assert all(outcome["output_tokens"] for outcome in runs["cold"]["outcomes"])
    assert all(runs[name]["outcomes"] == runs["cold"]["outcomes"] for name in FOUR)
    assert [runs[name]["cached_tokens"] > 0 for name in FOUR] == [False, True, False, True]
    assert [runs[name]["accepted_tokens"] > 0 for name in FOUR] == [False, False, True, True]
    assert sorted(path.name for path in tmp_path.iterdir()) == [".env", "out", "sitecustomize.py"]
    for name in FOUR:
        (address,) = set((ended.folder / name / "connections").read_text().splitlines())
        assert address.startswith("('127.0.0.1', ")
