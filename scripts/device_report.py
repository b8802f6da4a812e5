"""Runs each stage of `device_checks` in a process of its own, and writes one report.

A kernel that hangs or crashes the device then costs its stage, and not the report.
"""

import argparse
import subprocess
import sys
import time
from pathlib import Path

STAGES = {
    "kernels": ("Kernels", 4),
    "parity": ("Parity with transformers", 4),
    "kernels_in_a_step": ("Kernels in a whole step", 3),
    "kernel_speed": ("Kernel speed", 3),
    "engine_speed": ("Engine speed", 4),
}
"""Each stage's title, and its weight when the remaining time is shared out."""


def run_stage(stage: str, seconds: float) -> tuple[str, str]:
    """Returns its verdict and its Markdown."""
    command = [sys.executable, "-u", "-P", "-m", "scripts.device_checks", stage]
    with subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.PIPE, text=True) as process:
        try:
            out, errors = process.communicate(timeout=seconds)
            verdict = "FAILED" if process.returncode else "passed"
        except subprocess.TimeoutExpired:
            process.kill()
            out, errors = process.communicate()
            verdict = "RAN OUT OF TIME"
    if verdict != "passed":
        out += "\n```\n" + "\n".join(errors.splitlines()[-25:]) + "\n```\n"
    return verdict, out


def main() -> int:
    parser = argparse.ArgumentParser(
        "scripts/check-device", description="Checks and times this machine's device."
    )
    parser.add_argument("--output", type=Path, default=Path("device-report.md"))
    parser.add_argument("--minutes", type=float, default=7.9, help="the time that all stages share")
    parser.add_argument("--stage", action="append", choices=STAGES, help="run only these")
    args = parser.parse_args()

    stages, deadline = args.stage or list(STAGES), time.monotonic() + 60 * args.minutes
    passed = True
    with args.output.open("w") as report:
        print("# Device report\n", file=report)
        for index, stage in enumerate(stages):
            title, weight = STAGES[stage]
            print(f"Running: {title}", file=sys.stderr)
            start = time.monotonic()
            # A stage may overrun its share by half, since most need less than theirs.
            share = min(1.5 * weight / sum(STAGES[later][1] for later in stages[index:]), 1)
            verdict, text = run_stage(stage, share * (deadline - start))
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
