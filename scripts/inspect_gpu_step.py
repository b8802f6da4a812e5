"""Compiles Qwen3.5-4B's step for an H100, with no device, and reports its launches, spills and pipelines.

Usage: python -m scripts.inspect_gpu_step       (needs the `compile-gpu` dependency group)

It exits with 1 if a kernel spills or lacks its pipeline, or if a decode is not one command buffer.
"""

import argparse
import functools
import sys
from typing import Any

import jax

from hybridserve.models.families import read_config
from hybridserve.options import EngineOptions
from hybridserve.tools.plan.chips import CHIPS
from hybridserve.tools.plan.compiled import compiler_for
from hybridserve.tools.plan.fit import make_plan
from hybridserve.tools.presets import PRESETS
from hybridserve.tools.reporting import table
from scripts.gpu_dumps import Dump, Kernel, dumped

RECURRENT, ATTENTION = "linear_attention", "full_attention"
PIPELINED = "paged_attention", "recurrent_scan"
"""These loop over their inputs. The others load once, and many of their blocks share a core."""


def step(layers: list[str], *, decodes: int = 0, **options: Any) -> Dump:
    config = read_config(PRESETS["qwen3.5-4b"] | {"num_hidden_layers": len(layers), "layer_types": layers})
    plan = make_plan(config, EngineOptions(**options), CHIPS["h100"])
    compiler, _ = compiler_for(plan)
    buckets = plan.sizes.buckets
    bucket = buckets.decoding(decodes) if decodes else buckets.mixed(buckets.max_tokens)
    return dumped(compiler, functools.partial(compiler.program, "forward", *bucket.variant))


def stages(kernel: Kernel) -> int:
    """Each buffer that TMA fills has a barrier, and attention's have a second that says when it is free."""
    if "shared::cta.global.mbarrier" not in kernel.ptx:
        return 0
    barriers = kernel.ptx.count("mbarrier.init")
    return (barriers - 2) // 2 if kernel.name == "paged_attention" else barriers


def main() -> int:
    argparse.ArgumentParser(description=__doc__).parse_args()
    jax.config.update("jax_enable_compilation_cache", False)
    pair, mtp = [RECURRENT, ATTENTION], {"speculative_config": {"method": "mtp"}}
    decodes = [step(layers, decodes=64) for layers in (pair, [RECURRENT, *pair], [*pair, ATTENTION])]
    decodes += [step(pair, decodes=1), step(pair, decodes=64, **mtp)]
    base, recurrent, attention = (dump.launches for dump in decodes[:3])
    rest = 3 * base - recurrent - attention
    rows = [
        ("Recurrent layer", recurrent - base),
        ("Attention layer", attention - base),
        ("Once a step", rest),
    ]
    print(table(["A decode of 64, with each layer's MLP", "Kernels and copies"], rows))
    whole = all(dump.outermost == ["kCommandBuffer"] for dump in decodes)
    print(f"\nA decode's forward pass is {'' if whole else 'NOT '}one command buffer.\n")

    kernels = [kernel for dump in [*decodes, step(pair)] for kernel in dump.kernels]
    by_name = {name: [k for k in kernels if k.name == name] for name in sorted({k.name for k in kernels})}
    found = [
        (name, max(k.spilled_bytes for k in named), min(map(stages, named)))
        for name, named in by_name.items()
    ]
    print(table(["Kernel", "Bytes spilled", "Buffers that TMA fills in turn"], found))
    faults = [name for name, spilled, buffers in found if spilled or (name in PIPELINED and buffers < 2)]
    return int(bool(faults) or not whole or not by_name.keys() >= {*PIPELINED})


if __name__ == "__main__":
    sys.exit(main())
