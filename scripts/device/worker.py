"""Runs a share of one stage's jobs in this process. A job that fails is reported, and the rest go on.

Usage: python -m scripts.device.worker STAGE [--compile-for h100]
"""

import argparse
import contextlib
import importlib
import os
import sys
import time
import traceback
from collections.abc import Iterable
from pathlib import Path

import jax
import numpy as np

from hybridserve.options import DEFAULT_UTILIZATION
from hybridserve.setup.devices import claim_device
from hybridserve.tools.plan import deviceless
from hybridserve.tools.plan.chips import CHIPS
from scripts.device.machine import Job, Machine
from scripts.device.processes import remaining
from scripts.device.stages import STAGES

_DEVICE_LOST = 3


def jobs_of(stage: str, machine: Machine) -> list[Job]:
    module, name = STAGES[stage].jobs.split(".")
    return list(getattr(importlib.import_module(f"scripts.device.{module}"), name)(machine))


def run_jobs(jobs: Iterable[Job]) -> bool:
    passed = True
    for label, work in jobs:
        start = time.monotonic()
        try:
            work()
        except Exception as error:  # compilers and drivers raise many kinds
            cause = str(error).partition("\n")[0][:300]
            print(f"\n- FAILED: {label} ({type(error).__name__}: {cause})\n")
            traceback.print_exc()
            passed = False
            _exit_if_device_is_lost()
        print(f"{time.monotonic() - start:6.1f} s  {label}", file=sys.stderr)
    return passed


def _exit_if_device_is_lost() -> None:
    """After a kernel's stray access, CUDA fails every later call of the process, so a new one must go on."""
    try:
        np.asarray(jax.device_put(np.ones(4, np.float32)) + 1)
    except Exception:
        sys.stdout.flush()
        os._exit(_DEVICE_LOST)


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("stage", choices=STAGES)
    parser.add_argument("--parts", type=int, default=1, help="how many processes share the jobs")
    parser.add_argument("--part", type=int, default=0, help="which of them this is")
    parser.add_argument("--output", type=Path, default=Path("device-report"), help="where tiles.json goes")
    parser.add_argument("--compile-for", choices=CHIPS, help="only compile, for a chip that is not here")
    args = parser.parse_args()
    if chip := CHIPS.get(args.compile_for):
        machine = Machine(deviceless.devices(chip, 1)[0], args.output, absent=chip)
    else:
        machine = Machine(claim_device(DEFAULT_UTILIZATION), args.output)
    jobs = jobs_of(args.stage, machine)[args.part :: args.parts]
    with deviceless.compiling_for(chip) if chip else contextlib.nullcontext():
        return 0 if run_jobs(remaining(jobs, lambda job: job.label)) else 1


if __name__ == "__main__":
    sys.exit(main())
