"""Runs each stage of `device_checks` in a process of its own, and writes one report.

A kernel that hangs or crashes the device then costs its stage, and not the report.
"""

import argparse
import os
import signal
import subprocess
import sys
import time
from pathlib import Path

from scripts.against_vllm import MODEL

STAGES = {
    "kernels": ("Kernels", 4),
    "parity": ("Parity with transformers", 4),
    "kernels_in_a_step": ("Kernels in a whole step", 3),
    "kernel_speed": ("Kernel speed", 3),
    "kernel_targets": ("Kernels beside their targets", 1),
    "engine_speed": ("Engine speed", 3),
    "decode_target": ("Decode beside its target", 3),
    "throughput_target": ("Throughput beside its target", 6),
    "against_vllm": ("Beside vLLM", 0),
}
"""Each stage's title, and its weight when the remaining time is shared out."""

VLLM_SECONDS = 2400
"""On top of the others' time, since two servers must start."""


def run_stage(stage: str, seconds: float, vllm_model: str) -> tuple[str, str]:
    """Returns its verdict and its Markdown."""
    module = (
        ["scripts.against_vllm", vllm_model] if stage == "against_vllm" else ["scripts.device_checks", stage]
    )
    command = [sys.executable, "-u", "-P", "-m", *module]
    with subprocess.Popen(
        command, stdout=subprocess.PIPE, stderr=subprocess.PIPE, text=True, process_group=0
    ) as process:
        try:
            out, errors = process.communicate(timeout=seconds)
            verdict = "FAILED" if process.returncode else "passed"
        except subprocess.TimeoutExpired:
            os.killpg(process.pid, signal.SIGKILL)  # with any server that it started
            out, errors = process.communicate()
            verdict = "RAN OUT OF TIME"
        except KeyboardInterrupt:
            os.killpg(process.pid, signal.SIGKILL)
            raise
    if verdict != "passed":
        out += "\n```\n" + "\n".join(errors.splitlines()[-25:]) + "\n```\n"
    return verdict, out


def main() -> int:
    parser = argparse.ArgumentParser(
        "scripts/check-device", description="Checks and times this machine's device."
    )
    parser.add_argument("--output", type=Path, default=Path("device-report.md"))
    parser.add_argument("--minutes", type=float, default=9.5, help="the time that all stages share")
    parser.add_argument("--stage", action="append", choices=STAGES, help="run only these")
    parser.add_argument("--vllm-model", default=MODEL, help="a folder, or a model in the hub's cache")
    args = parser.parse_args()

    stages, deadline = (
        [s for s in STAGES if s in (args.stage or STAGES)],
        time.monotonic() + 60 * args.minutes,
    )
    passed = True
    with args.output.open("w") as report:
        print("# Device report\n", file=report)
        for index, stage in enumerate(stages):
            title, weight = STAGES[stage]
            print(f"Running: {title}", file=sys.stderr)
            start = time.monotonic()
            # A stage may overrun its share by half, since most need less than theirs.
            share = weight and min(1.5 * weight / sum(STAGES[later][1] for later in stages[index:]), 1)
            verdict, text = run_stage(
                stage, share * (deadline - start) if weight else VLLM_SECONDS, args.vllm_model
            )
            passed &= verdict == "passed"
            for stream in report, sys.stdout:
                print(
                    f"## {title}: {verdict} ({time.monotonic() - start:.0f} s)\n\n{text}",
                    file=stream,
                    flush=True,
                )
    print(f"Wrote {args.output}", file=sys.stderr)
    return 0 if passed else 1


if __name__ == "__main__":
    sys.exit(main())
