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
from scripts.inspect_gpu_step import DENSE, PAIR, Inspection, compiler_of

MODELS: dict[str, dict[str, Any]] = {
    DENSE: {},
    "qwen3.5-35b-a3b-gptq-int4": {},
    "qwen3.6-35b-a3b-nvfp4": {"kv_cache_dtype": "fp8"},
}


def inspect(preset: str, chip: str, every_bucket: bool) -> Inspection:
    """One layer of each kind has all the kernels of the whole model. A quantised head is in `sample`."""
    inspection, compiler = Inspection(), compiler_of(preset, PAIR, chip=chip, **MODELS[preset])
    buckets = compiler.shapes.buckets
    decodes = {("forward", buckets.decoding(rows).variant): rows for rows in buckets.row_counts()}
    steps, samplers = (
        [key for key in compiler.everything() if key[0] == name] for name in ("forward", "sample")
    )
    if not every_bucket:
        steps = [
            ("forward", each.variant) for each in (buckets.decoding(1), buckets.mixed(buckets.max_tokens))
        ]
    for name, variant in *steps, min(samplers):
        if (name, variant) in decodes:
            inspection.decode(compiler, decodes[name, variant])
        else:
            inspection.compile(compiler, variant, name)
    return inspection


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("device", choices=[name for name, chip in CHIPS.items() if chip.gpu])
    parser.add_argument("--model", action="append", choices=MODELS, help="can be repeated (default: all)")
    parser.add_argument(
        "--every-bucket",
        action="store_true",
        help="not just a lone decode and the largest step",
    )
    args = parser.parse_args()
    jax.config.update("jax_enable_compilation_cache", False)
    with deviceless.compiling_for(CHIPS[args.device]):
        found = {preset: inspect(preset, args.device, args.every_bucket) for preset in args.model or MODELS}
    kernels = [kernel for inspection in found.values() for kernel in inspection.kernels]
    targets = {target for kernel in kernels for target in re.findall(r"\.target (\w+)", kernel.ptx)}
    print(f"Compiled {len(kernels)} kernels of {', '.join(found)} for {', '.join(targets)}.")
    print(f"They spill {sum(kernel.spilled_bytes for kernel in kernels)} bytes.")
    print(f"Their kinds: {', '.join(sorted({kernel.name for kernel in kernels}))}.")
    faults = [f"{preset}: {fault}" for preset, inspection in found.items() for fault in inspection.faults]
    for fault in dict.fromkeys(faults):
        print(fault, file=sys.stderr)
    return int(bool(faults))


if __name__ == "__main__":
    sys.exit(main())
