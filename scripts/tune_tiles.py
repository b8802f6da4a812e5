"""Times each kernel's tile sizes on this machine's GPU or TPU, and rewrites pallas_kernels/common/tiles.json.

Usage: python -m scripts.tune_tiles [MODEL_OR_PRESET ...] [--options '{"tensor_parallel_size": 8}']

One size changes at a time. It is kept only if the kernel is then faster, and still matches its reference.
"""

import argparse
import dataclasses
import json
import statistics
from pathlib import Path

from hybridserve.options import DEFAULT_UTILIZATION, EngineOptions
from hybridserve.pallas_kernels.common import tiles
from hybridserve.pallas_kernels.common.dispatch import KernelChoice
from hybridserve.pallas_kernels.common.op import Backend
from hybridserve.setup.devices import claim_device
from hybridserve.setup.kernel_checks import problem_with
from hybridserve.setup.model import abstract_model
from hybridserve.tools.plan.fit import find_config
from scripts.device.machine import Machine, row
from scripts.device.op_timing import OpTimer, workloads
from scripts.device.subjects import label_of

WORTHWHILE = 0.97
"""A smaller gain may be noise."""


def candidates(machine: Machine, choice: KernelChoice) -> tiles.Candidates:
    """A CPU rehearses with some of a GPU's sizes, which its XLA forms ignore."""
    if machine.tiny:
        return {name: sizes[:2] for name, sizes in list(choice.op.tile_candidates("gpu").items())[:1]}
    return choice.op.tile_candidates(choice.backend.name)


def with_size(backend: Backend, name: str, size: int) -> Backend:
    return dataclasses.replace(backend, tiles=tuple(sorted((dict(backend.tiles) | {name: size}).items())))


def tune(machine: Machine, choice: KernelChoice, table: Path) -> None:
    """Starts from the kernel's own sizes, prints a row for each other, and records the best in `table`."""
    op, shape, label = choice.op, choice.shape, label_of(choice)
    best = dataclasses.replace(choice.backend, tiles=())
    timers = [OpTimer(machine, op, shape, scenario) for scenario in workloads(machine, op, shape).values()]
    for name, (_, *sizes) in candidates(machine, choice).items():
        rivals = {}
        for size in sizes:
            try:
                for timer in timers:
                    timer.compile(with_size(best, name, size))
                rivals[size] = with_size(best, name, size)
            except Exception as error:  # a size may overflow the chip at this shape
                cause = str(error).partition("\n")[0][:120]
                row(label, f"{name}={size}", "", f"it does not compile ({type(error).__name__}: {cause})")
        if machine.absent or not rivals:
            continue
        times = [timer.seconds([best, *rivals.values()]) for timer in timers]
        # Work that a size leaves as it was would only hide its gain.
        ratios = {
            size: [each[at] / each[0] for each in times if each[at] != each[0]] or [1.0]
            for at, size in enumerate(rivals, 1)
        }
        kept = None
        for size in sorted(rivals, key=lambda size: statistics.geometric_mean(ratios[size])):
            note = ""
            if kept is None and statistics.geometric_mean(ratios[size]) < WORTHWHILE:
                problem = problem_with(op, rivals[size], shape)
                note, kept = (problem, None) if problem else ("kept", rivals[size])
            row(label, f"{name}={size}", ", ".join(f"{ratio:.2f}" for ratio in ratios[size]), note)
        best = kept or best
        tiles.record(table, machine.device.device_kind, op.name, shape, best.tiles)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("models", nargs="*", default=["qwen3.5-4b"])
    parser.add_argument(
        "--options", type=json.loads, default={}, help="the engine's, which decide the shapes"
    )
    args = parser.parse_args()
    if (machine := Machine(claim_device(DEFAULT_UTILIZATION), tiles.TABLE.parent)).tiny:
        parser.error("JAX sees no GPU or TPU, and a CPU runs no kernel that has tiles.")
    options = EngineOptions.from_keywords(args.options)
    models = [abstract_model(find_config(model), options, machine.device.platform) for model in args.models]
    uses = [use for model in models for use in model.ops()]
    for choice in machine.kernels(uses).choices:
        if candidates(machine, choice):
            tune(machine, choice, tiles.TABLE)
    print(f"Wrote {tiles.TABLE}")


if __name__ == "__main__":
    main()
