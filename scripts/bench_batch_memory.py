"""Shows that a batch job's peak memory does not grow with its rows.

Usage: python -m scripts.bench_batch_memory [FLAGS OF GENERATE]

Each job is a process of its own, which answers distinct prompts with one token of the demo model.
"""

import argparse
import json
import os
import random
import subprocess
import sys
import tempfile
import time
from pathlib import Path

SMALL, LARGE = 10_000, 100_000
MOST_GROWTH = 1.1
_RSS_UNIT = 1 if sys.platform == "darwin" else 1024


def run_job(rows: int, flags: list[str]) -> tuple[float, float]:
    """Runs a job, and returns its peak resident memory in MiB and its seconds."""
    draws = random.Random(0)
    with tempfile.TemporaryDirectory() as folder:
        prompts, results = Path(folder, "prompts.jsonl"), Path(folder, "results.jsonl")
        with prompts.open("w") as file:
            for row in range(rows):
                print(json.dumps({"prompt": f"Notes: otter {draws.randrange(10**8)}.", "id": row}), file=file)
        command = ["generate", "demo", "-i", str(prompts), "-o", str(results), "--max-tokens", "1", *flags]
        start = time.perf_counter()
        process = subprocess.Popen([sys.executable, "-m", "hybridserve", *command])
        _, status, usage = os.wait4(process.pid, 0)
        process.returncode = os.waitstatus_to_exitcode(status)
        seconds = time.perf_counter() - start
        if process.returncode:
            sys.exit(f"The job of {rows:,} rows ended with the code {process.returncode}.")
        with results.open() as file:
            if (written := sum(1 for _ in file)) != rows:
                sys.exit(f"The job of {rows:,} rows wrote {written:,}.")
    return usage.ru_maxrss * _RSS_UNIT / 2**20, seconds


def main() -> None:
    _, flags = argparse.ArgumentParser(description=__doc__, allow_abbrev=False).parse_known_args()
    run_job(SMALL, flags)  # compiling takes more memory than either job, and would hide any growth
    peaks = {}
    for rows in SMALL, LARGE:
        peaks[rows], seconds = run_job(rows, flags)
        print(f"{rows:>7,} rows: peak {peaks[rows]:.0f} MiB, {seconds:.0f} s", flush=True)
    print(f"ratio: {(ratio := peaks[LARGE] / peaks[SMALL]):.3f}")
    sys.exit(ratio > MOST_GROWTH)


if __name__ == "__main__":
    main()
