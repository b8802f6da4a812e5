"""How `scripts/check-device` runs its stages and reads a profile, and rehearsals of all that it does."""

import json
import os
import subprocess
import sys
from pathlib import Path

import jax
import pytest
from jax.profiler import ProfileData

from scripts.device import choices, op_timing, report, steps, subjects, timers
from scripts.device.machine import Job, Machine
from scripts.device.processes import Process, supervise
from scripts.device.stages import RUNS, STAGES
from scripts.device.worker import run_jobs
from tests.engines import exhaustive

ROOT = Path(__file__).parents[2]

TIMES_TWICE = """
import pathlib, sys, time
from scripts.device.processes import alone

ticks = pathlib.Path(sys.argv[1])
for _ in range(2):
    before = ticks.stat().st_size
    while ticks.stat().st_size == before:  # so the other runs between turns
        time.sleep(0.01)
    with alone():
        time.sleep(0.2)
        before = ticks.stat().st_size
        time.sleep(0.2)
        print("ticks in a turn:", ticks.stat().st_size - before)
ticks.with_suffix(".done").touch()
"""
TICKS = """
import pathlib, sys, time
while not pathlib.Path(sys.argv[1]).with_suffix(".done").exists():
    with open(sys.argv[1], "a") as file:
        file.write(".")
    time.sleep(0.005)
"""
DOES_JOBS = """
import os, time
from scripts.device.processes import alone, remaining

def hang_in_a_turn():
    with alone():
        time.sleep(600)

def crash_in_a_turn():
    with alone():
        os._exit(9)

for job in remaining({}, str):
    exec(job)
"""


def started(folder, *programs, job_seconds=60):
    commands = ([sys.executable, "-u", "-c", program, str(folder / "ticks")] for program in programs)
    return [Process(command, {}, folder / str(index), job_seconds) for index, command in enumerate(commands)]


def test_the_others_stand_still_during_a_turn_and_go_on_after_it(tmp_path):
    (tmp_path / "ticks").touch()
    supervise(processes := started(tmp_path, TIMES_TWICE, TICKS), 60, 60, lambda: None)
    assert [process.verdict for process in processes] == ["passed"] * 2
    assert processes[0].out.read_text().splitlines() == ["ticks in a turn: 0"] * 2


@pytest.mark.parametrize(
    ("fault", "job_seconds", "cause"),
    [
        ("hang_in_a_turn()", 60, "it hung while it was timed"),
        ("crash_in_a_turn()", 60, "its process ended with status 9"),
        ("time.sleep(600)", 1, "it hung, or took over 1 s"),
    ],
)
def test_a_job_that_hangs_or_crashes_costs_only_itself(fault, job_seconds, cause, tmp_path):
    last = f"with alone(): print('after'); open(r'{tmp_path / 'ticks.done'}', 'w')"
    faulty = DOES_JOBS.format(["print('before')", fault, last])
    supervise(processes := started(tmp_path, faulty, TICKS, job_seconds=job_seconds), 60, 1, lambda: None)
    assert [process.verdict for process in processes] == ["FAILED", "passed"]
    assert processes[0].out.read_text().split("\n\n") == ["before", f"- FAILED: {fault} ({cause})", "after\n"]


def test_a_report_holds_the_rows_of_a_stage_that_is_still_running(tmp_path):
    stage, later = STAGES["kernels"], STAGES["parity"]
    written = report.Report("answers", [stage, later], tmp_path)
    programs = "print('| b |'); import time; time.sleep(600)", "print('| a |'); raise SystemExit('the cause')"
    written.sections[stage].processes.extend(processes := started(tmp_path, *programs))

    def look():
        written.write()
        if all(part in written.path.read_text() for part in ("| a |\n| b |", "the cause")):
            raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        supervise(processes, 60, 60, look)
    text = written.path.read_text()
    assert f"{stage.title}: FAILED and UNFINISHED" in text and f"{later.title}: NOT STARTED" in text
    assert processes[0].verdict == "RAN OUT OF TIME"


def test_a_stage_with_no_time_for_its_first_job_says_what_to_do(tmp_path):
    supervise(processes := started(tmp_path, "import time; time.sleep(600)"), 0, 60, lambda: None)
    assert "before the first job (time ran out; raise --minutes)" in processes[0].out.read_text()


@pytest.mark.parametrize(
    ("line", "code", "said"),
    [
        ("--output file", 2, ["--output must be a folder"]),
        ("--output file/x", 2, ["--output must be a folder", "file/x"]),
        ("speed --stage kernels", 2, ["`kernels` is a stage of `answers`"]),
        ("--help", 0, ["device-report", "8.5", "can be repeated", *STAGES]),
    ],
)
def test_the_command_explains_its_arguments(line, code, said, tmp_path, monkeypatch, capsys):
    (tmp_path / "file").touch()
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "argv", ["check-device", *line.split()])
    with pytest.raises(SystemExit) as exit_:
        report.main()
    printed = " ".join("".join(capsys.readouterr()).split())
    assert exit_.value.code == code and all(part in printed for part in said)


def test_a_job_that_fails_is_reported_and_the_next_one_runs(capsys):
    assert not run_jobs([Job("first", lambda: 1 / 0), Job("second", lambda: print("it ran"))])
    out = capsys.readouterr().out
    assert "FAILED: first (ZeroDivisionError" in out and "it ran" in out


def test_processes_that_share_a_gpu_ask_for_no_more_than_an_h100_has():
    for group in (group for groups in RUNS.values() for group in groups):
        assert sum(stage.processes * (0.6 + (stage.gigabytes or 2)) for stage in group) < 79


@pytest.mark.parametrize(("touched", "held"), [(34, 70), (2, 6), (5, 5), (270, 550), (500, 3000)])
def test_a_kernel_is_timed_on_more_megabytes_than_the_cache_holds(touched, held):
    copies = op_timing.copies_for(touched << 20, held << 20)
    assert copies * touched >= 200 and (copies - 1) * held < 2048


@pytest.mark.parametrize(
    ("ratios", "wins"), [((0.9, 1.0), True), ((0.9, 1.1), False), ((0.995, 0.995), False), ((), False)]
)
def test_a_change_wins_only_if_it_speeds_one_step_up_and_slows_none(ratios, wins):
    assert choices.wins({steps.Step(1 + at, 8, True): ratio for at, ratio in enumerate(ratios)}) == wins


def test_an_xla_form_that_wins_is_recorded_and_a_tile_size_too(tmp_path, monkeypatch):
    monkeypatch.setattr(choices.Trials, "_try", lambda _, change: dict.fromkeys(change.steps, 0.9))
    monkeypatch.setattr(choices, "problem_with", lambda *_: None)
    machine = Machine(jax.devices()[0], tmp_path)
    subject = subjects.few_layers(machine, subjects.EXPERTS, 1)
    jobs = choices.Trials(machine, subject, steps.usual_steps(machine, prefill=False)).of_ops()
    assert run_jobs(job for job in jobs if job.label.startswith(("grouped_mlp", "recurrent_prefill")))
    table = json.loads(machine.table.read_text())
    assert list(table["xla"]["cpu"]) == ["grouped_mlp"], "a decode does not call recurrent_prefill"
    assert "90.0%" in str(table["xla"]) and list(table["devices"]["cpu"]) == ["grouped_mlp"]


def profile(plane):
    return ProfileData.from_text_proto(f"""
        planes {{
          name: "{plane}"
          lines {{
            name: "Stream #13(Compute)"
            events {{ metadata_id: 1 duration_ps: 1000000 }}
            events {{ metadata_id: 2 duration_ps: 3000000 }}
            events {{ metadata_id: 3 duration_ps: 1000000 }}
          }}
          lines {{ name: "XLA Ops" events {{ metadata_id: 1 duration_ps: 2000000 }} }}
          event_metadata {{ key: 1 value {{ id: 1 name: "solve_1" }} }}
          event_metadata {{ key: 3 value {{ id: 3 name: "solve_12" }} }}
          event_metadata {{ key: 2 value {{ id: 2 name: "scan" }} }}
        }}""")


def test_each_launch_in_a_gpus_profile_counts_once():
    kernels = timers.kernels_in(profile("/device:GPU:0"), calls=2)
    assert list(kernels) == ["scan", "solve"]
    assert list(kernels.values()) == [pytest.approx((1.5e-6, 0.5)), pytest.approx((1e-6, 1))]


def test_a_profile_with_no_gpu_in_it_is_refused():
    with pytest.raises(RuntimeError, match="CUPTI"):
        timers.kernels_in(timers.profile_of(lambda: jax.numpy.ones(4), 2), 2)


@pytest.mark.slow
@pytest.mark.parametrize("run", ["answers", *exhaustive(*(run for run in RUNS if run != "answers"))])
def test_a_run_goes_from_end_to_end_on_a_cpu(run, tmp_path):
    command = [ROOT / "scripts" / "check-device", run, f"--output={tmp_path}", "--minutes=60"]
    variables = os.environ | {"JAX_PLATFORMS": "cpu", "JAX_NUM_CPU_DEVICES": "2"}
    done = subprocess.run(command, capture_output=True, text=True, env=variables)
    text = (tmp_path / f"{run}.md").read_text()
    assert done.returncode == 0, text + (tmp_path / f"{run}.log").read_text()[-4000:]
    _, *sections = text.split("\n## ")
    for section, stage in zip(sections, (stage for group in RUNS[run] for stage in group), strict=True):
        assert section.startswith(f"{stage.title}: passed")
        assert section.count("\n|") > 2 or (not stage.columns and "\n- " in section)
    if run == "speed":
        assert text.count("tokens/s in all") == 4 and text.count("Its matmuls alone take") == 4
    if run == "choices":
        assert "on 2 devices" in text and "widened" in text
        assert json.loads((tmp_path / "tiles.json").read_text())["version"] == 1


@pytest.mark.compile
@pytest.mark.parametrize(
    ("stage", "parts"),
    [
        *((stage, 1000) for stage in ("kernels", "kernel_speed")),
        *(pytest.param(stage, 1, marks=pytest.mark.exhaustive) for stage in STAGES),
    ],
)
def test_what_a_stage_would_run_compiles_for_an_h100(stage, parts):
    """With more parts than jobs, only the first job."""
    command = [sys.executable, "-m", "scripts.device.worker", stage, "--compile-for=h100", f"--parts={parts}"]
    done = subprocess.run(command, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr[-4000:]
