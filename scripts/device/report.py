"""Starts each stage in processes of its own, and keeps the run's report up to date with what they print.

So a kernel that hangs or crashes costs only its own jobs, and a run that is cut off leaves all that it had.
"""

import argparse
import math
import os
import shutil
import signal
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from typing import NamedTuple

from scripts.device.processes import Process, supervise
from scripts.device.stages import PURPOSES, RUNS, STAGES, Stage

_TURN_SECONDS = 90
_PROFILED_AS_SERVED = "--xla_enable_command_buffers_during_profiling=true"


class Section(NamedTuple):
    stage: Stage
    processes: list[Process]

    @property
    def verdict(self) -> str:
        found = {process.verdict or "UNFINISHED" for process in self.processes} or {"NOT STARTED"}
        return " and ".join(sorted(found - {"passed"})) or "passed"

    def markdown(self) -> str:
        stage = self.stage
        text = "".join(process.out.read_text(errors="replace") for process in self.processes)
        if stage.columns:
            rows = sorted(line for line in text.splitlines() if line.startswith("|"))
            others = [line for line in text.splitlines() if line and not line.startswith("|")]
            header = [f"| {' | '.join(cells)} |" for cells in (stage.columns, ["---"] * len(stage.columns))]
            text = "\n".join([*others, "", *header, *rows])
        parts = [f"## {stage.title}: {self.verdict}", stage.intro, text.strip("\n")]
        for process in self.processes:
            if process.verdict == "FAILED":
                tail = process.errors.read_text(errors="replace").splitlines()[-12:]
                parts.append("\n".join(["```", *(line[:300] for line in tail), "```"]))
        return "\n\n".join(filter(None, parts)) + "\n\n"


class Report:
    """One run's two files: its Markdown, and a log of what its processes wrote to stderr."""

    def __init__(self, run: str, stages: list[Stage], folder: Path) -> None:
        self.run, self.path = run, folder / f"{run}.md"
        self.sections = {stage: Section(stage, []) for stage in stages}
        self._start, self._written = time.monotonic(), -1.0

    def refresh(self) -> None:
        if time.monotonic() - self._written > 1:
            self.write()

    def write(self) -> None:
        self._written, sections = time.monotonic(), self.sections.values()
        title = f"# Device report: {self.run}, after {self._written - self._start:.0f} s\n\n"
        errors = (process.errors for section in sections for process in section.processes)
        log = "".join(f"==== {path.stem}\n{path.read_text(errors='replace')}" for path in errors)
        _replace(self.path, title + "".join(section.markdown() for section in sections))
        _replace(self.path.with_suffix(".log"), log)


def _replace(path: Path, text: str) -> None:
    """In one step, so that a kill never leaves half a file."""
    (draft := path.with_suffix(".new")).write_text(text)
    draft.replace(path)


def shareable_gigabytes() -> float | None:
    """The GPU's memory, if it and the host are large enough for a group's stages to run side by side."""
    if not shutil.which("nvidia-smi") or len(os.sched_getaffinity(0)) < 8:
        return None
    query = "nvidia-smi", "--query-gpu=memory.total,memory.free,compute_mode", "--format=csv,noheader,nounits"
    lines = subprocess.run(query, capture_output=True, text=True).stdout.splitlines()
    gpus = [line.split(", ") for line in lines]
    if gpus and all(
        gpu[1:] and gpu[1].isdigit() and int(gpu[1]) > 72_000 and gpu[2] == "Default" for gpu in gpus
    ):
        return min(int(gpu[0]) for gpu in gpus) / 1024
    return None


def variables_for(stage: Stage, shared: float | None, scratch: Path) -> dict[str, str]:
    """`shared` is the gigabytes of the GPU, if other processes use it too."""
    variables = {"XDG_CACHE_HOME": str(scratch / f"{stage.name}-cache")} if stage.cold else {}
    if stage.jobs.startswith("targets."):
        variables["XLA_FLAGS"] = f"{os.environ.get('XLA_FLAGS', '')} {_PROFILED_AS_SERVED}".strip()
    if shared:
        variables["XLA_PYTHON_CLIENT_PREALLOCATE"] = "false"
        if stage.gigabytes:
            variables["XLA_PYTHON_CLIENT_MEM_FRACTION"] = f"{stage.gigabytes / shared:.3f}"
        else:
            variables["XLA_PYTHON_CLIENT_ALLOCATOR"] = "platform"
    return variables


def run(name: str, groups: list[list[Stage]], seconds: float, gigabytes: float | None, folder: Path) -> bool:
    """With `gigabytes`, each group's stages share the GPU. Returns whether all passed."""
    report = Report(name, [stage for group in groups for stage in group], folder)
    groups = groups if gigabytes else [[stage] for group in groups for stage in group]
    weights = [max(stage.weight for stage in group) for group in groups]
    deadline = time.monotonic() + seconds
    with tempfile.TemporaryDirectory() as scratch:
        try:
            for index, group in enumerate(groups):
                print("Running:", "; ".join(stage.title for stage in group), file=sys.stderr)
                sections = [report.sections[stage] for stage in group]
                _start(sections, gigabytes, folder, Path(scratch))
                # A group may overrun its share by a third, since those before come first.
                share = min(4 / 3 * weights[index] / sum(weights[index:]), 1)
                processes = [process for section in sections for process in section.processes]
                supervise(processes, share * (deadline - time.monotonic()), _TURN_SECONDS, report.refresh)
                print(*(section.markdown() for section in sections), sep="", end="", flush=True)
        finally:
            report.write()
    verdicts = {stage.title: section.verdict for stage, section in report.sections.items()}
    print(f"Wrote {report.path}", *(f"  {title}: {v}" for title, v in verdicts.items()), sep="\n", flush=True)
    return set(verdicts.values()) == {"passed"}


def _start(sections: list[Section], gigabytes: float | None, folder: Path, scratch: Path) -> None:
    counts = [stage.processes if gigabytes else 1 for stage, _ in sections]
    for (stage, processes), count in zip(sections, counts, strict=True):
        variables = variables_for(stage, gigabytes if sum(counts) > 1 else None, scratch)
        for part in range(count):
            flags = f"--part={part}", f"--parts={count}", f"--output={folder}"
            command = sys.executable, "-u", "-P", "-m", "scripts.device.worker", stage.name, *flags
            patience = stage.job_seconds if gigabytes else math.inf
            processes.append(Process(command, variables, scratch / f"{stage.name}-{part}", patience))


def _stages_of(name: str) -> list[str]:
    return [stage.name for group in RUNS[name] for stage in group]


def _parser() -> argparse.ArgumentParser:
    runs = (f"  {name:<9}{PURPOSES[name]}\n{'':11}Stages: {', '.join(_stages_of(name))}" for name in RUNS)
    parser = argparse.ArgumentParser(
        "scripts/check-device",
        description="Checks, times and tunes this machine's device.",
        epilog="\n".join(["runs:", *runs]),
        formatter_class=argparse.RawDescriptionHelpFormatter,
    )
    add = parser.add_argument
    add("runs", nargs="*", metavar="RUN", help="any of the runs below (default: all)")
    add("--output", type=Path, default="device-report", help="the reports' folder (default: %(default)s)")
    add("--minutes", type=float, default=8.5, help="the most that each run takes (default: %(default)s)")
    add(
        "--stage",
        action="append",
        choices=STAGES,
        metavar="STAGE",
        help="run only this stage; can be repeated (default: all)",
    )
    add("--one-at-a-time", action="store_true", help="run stages in turn, even on a GPU with room for more")
    return parser


def main() -> int:
    parser = _parser()
    args = parser.parse_args()
    if unknown := set(args.runs) - RUNS.keys():
        parser.error(f"there is no run called {min(unknown)!r}; choose among {', '.join(RUNS)}")
    if not args.minutes > 0:
        parser.error("--minutes must be positive")
    for name in RUNS.keys() - set(args.runs or RUNS):
        if stray := set(args.stage or ()).intersection(_stages_of(name)):
            parser.error(f"`{min(stray)}` is a stage of `{name}`: name that run too, or name no run")
    try:
        args.output.mkdir(parents=True, exist_ok=True)
        tempfile.TemporaryFile(dir=args.output).close()
    except OSError as error:
        parser.error(f"--output must be a folder that can be written: {args.output}: {error.strerror}")

    wanted = {}
    for name in args.runs or RUNS:
        groups = ([stage for stage in group if stage.name in (args.stage or STAGES)] for group in RUNS[name])
        if kept := list(filter(None, groups)):
            wanted[name] = kept
    signal.signal(signal.SIGTERM, lambda *_: sys.exit("Stopped."))  # so that the stages are ended too
    gigabytes = None if args.one_at_a_time else shareable_gigabytes()
    passed = [run(name, groups, 60 * args.minutes, gigabytes, args.output) for name, groups in wanted.items()]
    return 0 if all(passed) else 1


if __name__ == "__main__":
    sys.exit(main())
