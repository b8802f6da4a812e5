"""How `scripts/check-device` runs its stages and reads a GPU's profile."""

import sys

import pytest
from jax.profiler import ProfileData

from scripts.device_report import run_together
from scripts.kernel_timing import kernel_seconds

STAGE = """
import sys, time
from scripts.device_turns import wait_until_alone

def log(event):
    with open(sys.argv[1], "a") as file:
        print(event, file=file)

time.sleep(float(sys.argv[2]))
log("prepared")
if sys.argv[3] == "timed":
    wait_until_alone()
    log("timing")
    time.sleep(0.2)
    log("timed")
"""


def stage(log, preparing, kind, allowed=60):
    return [sys.executable, "-c", STAGE, str(log), str(preparing), kind], allowed


def test_stages_prepare_together_and_are_timed_alone(tmp_path):
    log = tmp_path / "log"
    results = run_together(
        {"a": stage(log, 0, "timed"), "b": stage(log, 0, "timed"), "slow": stage(log, 0.5, "untimed")}
    )
    assert [result.verdict for result in results.values()] == ["passed"] * 3
    assert log.read_text().split() == ["prepared"] * 3 + ["timing", "timed"] * 2


def test_a_stage_that_hangs_or_crashes_costs_only_itself(tmp_path):
    log, crash = tmp_path / "log", "print('so far'); raise SystemExit('the cause')"
    results = run_together(
        {
            "hangs": stage(log, 600, "untimed", allowed=0.5),
            "crashes": ([sys.executable, "-c", crash], 60),
            "waits": stage(log, 0, "timed"),
        }
    )
    assert [result.verdict for result in results.values()] == ["RAN OUT OF TIME", "FAILED", "passed"]
    assert "so far" in results["crashes"].text and "the cause" in results["crashes"].text


def profile(plane):
    return ProfileData.from_text_proto(f"""
        planes {{
          name: "{plane}"
          lines {{
            name: "Stream #13(Compute)"
            events {{ metadata_id: 1 duration_ps: 1000000 }}
            events {{ metadata_id: 2 duration_ps: 3000000 }}
            events {{ metadata_id: 1 duration_ps: 1000000 }}
          }}
          lines {{ name: "XLA Ops" events {{ metadata_id: 1 duration_ps: 2000000 }} }}
          event_metadata {{ key: 1 value {{ id: 1 name: "solve" }} }}
          event_metadata {{ key: 2 value {{ id: 2 name: "scan" }} }}
        }}""")


def test_each_launch_in_a_gpus_profile_counts_once():
    seconds = kernel_seconds(profile("/device:GPU:0"))
    assert list(seconds.items()) == [("scan", pytest.approx(3e-6)), ("solve", pytest.approx(2e-6))]


def test_a_profile_with_no_gpu_in_it_is_refused():
    with pytest.raises(RuntimeError, match="CUPTI"):
        kernel_seconds(profile("/host:CPU"))
