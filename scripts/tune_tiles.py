"""Times each kernel's tile sizes on this machine's GPU or TPU, and rewrites pallas_kernels/common/tiles.json.

Usage: python -m scripts.tune_tiles [MODEL_OR_PRESET ...] [--options '{"tensor_parallel_size": 8}']

One size changes at a time. It is kept only if the kernel is then faster, and still matches its reference.
"""

import argparse
import dataclasses
import json
import statistics
from typing import Any

from hybridserve.options import DEFAULT_UTILIZATION, EngineOptions
from hybridserve.pallas_kernels.common import tiles
from hybridserve.pallas_kernels.common.dispatch import choose_kernels
from hybridserve.pallas_kernels.common.op import Backend, Op
from hybridserve.setup.devices import claim_device
from hybridserve.setup.kernel_checks import problem_with
from hybridserve.setup.model import abstract_model
from hybridserve.tools.plan.fit import find_config
from scripts import kernel_timing

WORTHWHILE = 0.97
"""A smaller gain may be noise."""


def relative_time(op: Op[Any], shape: Any, rival: Backend, best: Backend) -> float:
    workloads = kernel_timing.workloads(op, shape, small=False).values()
    pairs = (kernel_timing.time_op(op, [rival, best], shape, scenario) for scenario in workloads)
    return statistics.geometric_mean(new / old for new, old in pairs)


def tune(op: Op[Any], shape: Any, best: Backend) -> Backend:
    for name, (_, *sizes) in op.tile_candidates(best.name).items():
        for size in sizes:
            rival = dataclasses.replace(best, tiles=tuple(sorted((dict(best.tiles) | {name: size}).items())))
            try:
                problem = problem_with(op, rival, shape)
                ratio = float("inf") if problem else relative_time(op, shape, rival, best)
            except Exception as error:  # a tile may overflow the chip only at the larger sizes that are timed
                problem, ratio = f"it raised {type(error).__name__}", float("inf")
            print(f"  {name}={size}: {problem or f'{ratio:.2f} of the best time so far'}")
            best = rival if ratio < WORTHWHILE else best
    return best


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("models", nargs="*", default=["qwen3.5-4b"])
    parser.add_argument(
        "--options", type=json.loads, default={}, help="the engine's, which decide the shapes"
    )
    args = parser.parse_args()
    if (device := claim_device(DEFAULT_UTILIZATION)).platform == "cpu":
        parser.error("JAX sees no GPU or TPU, and a CPU runs no kernel that has tiles.")
    options = EngineOptions.from_keywords(args.options)
    uses = [use for model in args.models for use in abstract_model(find_config(model), options).ops()]
    for choice in choose_kernels(uses, "auto", device, verify=lambda *_: None).choices:
        if choice.op.tile_candidates(choice.backend.name):
            print(f"{choice.op.name} at {choice.shape}")
            best = tune(choice.op, choice.shape, Backend(choice.backend.name))
            tiles.record(device.device_kind, choice.op.name, choice.shape, best.tiles)
    print(f"Wrote {tiles.TABLE}")


if __name__ == "__main__":
    main()
