"""Compiles steps of a dense model and of 4-bit ones for one GPU, with no device, and checks their kernels.

Usage: python -m scripts.inspect_generation rtx3090       (needs the `compile-gpu` dependency group)

It exits with 1, and says why, if an op falls back to XLA, a kernel spills or needs more shared memory than
the GPU has, a decode is not one command buffer, or anything but a kernel reads a quantised weight.
"""

import argparse
import re
import sys
from typing import Any

import jax

from hybridserve.tools.plan import deviceless
from hybridserve.tools.plan.chips import CHIPS
from hybridserve.tools.reporting import table
from scripts.inspect_gpu_step import DENSE, PAIR, Inspection, compiler_of

MODELS: dict[str, dict[str, Any]] = {
    DENSE: {},
    "qwen3.5-35b-a3b-gptq-int4": {},
    "qwen3.6-35b-a3b-nvfp4": {"kv_cache_dtype": "fp8"},
}


def inspect(preset: str, chip: str, every_program: bool) -> Inspection:
    """One layer of each kind has all the kernels of the whole model."""
    inspection, compiler = Inspection(), compiler_of(preset, PAIR, chip=chip, **MODELS[preset])
    buckets = compiler.shapes.buckets
    decodes = buckets.row_counts() if every_program else [1]
    for rows in decodes:
        inspection.decode(compiler, rows)
    inspection.mixed(compiler)
    done = {("forward", buckets.decoding(rows).variant) for rows in decodes}
    done.add(("forward", buckets.mixed(buckets.max_tokens).variant))
    for name, variant in compiler.everything() if every_program else ():
        if (name, variant) not in done:
            inspection.compile(compiler, variant, name)
    return inspection


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("device", choices=[name for name, chip in CHIPS.items() if chip.gpu])
    parser.add_argument("--model", action="append", choices=MODELS, help="can be repeated (default: all)")
    parser.add_argument(
        "--every-program", action="store_true", help="not just a lone decode and the largest step"
    )
    args = parser.parse_args()
    jax.config.update("jax_enable_compilation_cache", False)
    with deviceless.compiling_for(CHIPS[args.device]):
        found = {preset: inspect(preset, args.device, args.every_program) for preset in args.model or MODELS}
    rows = []
    for preset, inspection in found.items():
        kernels = inspection.kernels
        targets = {target for kernel in kernels for target in re.findall(r"\.target (\w+)", kernel.ptx)}
        spilled = sum(kernel.spilled_bytes for kernel in kernels)
        names = sorted({kernel.name for kernel in kernels})
        rows.append((preset, ", ".join(targets), len(kernels), spilled, ", ".join(names)))
    print(table(["Model", "Compiled for", "New kernels", "Bytes spilled", "Their names"], rows))
    faults = [f"{preset}: {fault}" for preset, inspection in found.items() for fault in inspection.faults]
    for fault in dict.fromkeys(faults):
        print(fault, file=sys.stderr)
    return int(bool(faults))


if __name__ == "__main__":
    sys.exit(main())
