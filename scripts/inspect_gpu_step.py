"""Compiles steps of Qwen3.5 for an H100, with no device, and reports their launches, traffic and spills.

Usage: python -m scripts.inspect_gpu_step [--json]       (needs the `compile-gpu` dependency group)

It exits with 1, and says why, if a figure is over its limit, a kernel spills or lacks its pipeline, a weight
or pool is copied, or a decode is not one command buffer. `--json` prints and checks only the main counts.
"""

import argparse
import dataclasses
import functools
import json
import sys
from typing import Any, NamedTuple

import jax

from hybridserve.models.families import read_config
from hybridserve.options import EngineOptions
from hybridserve.runner.compiler import Compiler
from hybridserve.tools.plan.chips import CHIPS
from hybridserve.tools.plan.compiled import compiler_for
from hybridserve.tools.plan.fit import make_plan
from hybridserve.tools.presets import PRESETS
from hybridserve.tools.reporting import table
from scripts.gpu_dumps import Dump, Kernel, dumped
from scripts.hlo import glue_bytes, moved, quantised_readers

DENSE, EXPERTS, FP8_EXPERTS, PREFILL = "qwen3.5-4b", "qwen3.5-35b-a3b", "qwen3.5-35b-a3b-fp8", "qwen3.5-9b"
RECURRENT, ATTENTION = "linear_attention", "full_attention"
PAIR = RECURRENT, ATTENTION
PIPELINED = "paged_attention", "recurrent_scan", "gated_matmul", "grouped_matmul"
"""These loop over their inputs. The others load once, and many of their blocks share a core."""

LAYER_LAUNCHES = {1: 7, 64: 10}
"""The limits, by the number of decodes."""
MTP_LAUNCHES, EXPERT_LAUNCHES, PROGRAMS, PROGRAMS_BEFORE_SERVING = 2, 8, 24, 6
GLUE_BYTES = 600_000
"""For each token, in four layers."""


class Figure(NamedTuple):
    name: str
    value: int
    limit: int | None = None


class Inspection:
    """Compiles steps, and keeps their kernels and whatever is wrong with them."""

    def __init__(self) -> None:
        self.kernels: list[Kernel] = []
        self.faults: list[str] = []

    def layers(self, decodes: int, drafts: int = 0) -> list[Figure]:
        """A layer's launches are those that one more of it adds to a step."""
        options = (
            {"speculative_config": {"method": "mtp", "num_speculative_tokens": drafts}} if drafts else {}
        )
        base, *longer = (
            self.decode(compiler_of(DENSE, layers, **options), decodes).launches
            for layers in (PAIR, (RECURRENT, *PAIR), (*PAIR, ATTENTION))
        )
        step = f"decode of {decodes}" + f", MTP window of {drafts + 1}" * bool(drafts)
        limit = LAYER_LAUNCHES[decodes] + MTP_LAUNCHES * bool(drafts)
        return [
            Figure(f"Recurrent layer, {step}", longer[0] - base, limit),
            Figure(f"Attention layer, {step}", longer[1] - base, limit),
            Figure(f"Once a step, {step}", 3 * base - sum(longer)),
        ]

    def experts(self, preset: str, decodes: int) -> Figure:
        """The launches that a step loses when its last layer has no MLP."""
        whole, without = (
            self.decode(compiler_of(preset, (*PAIR, RECURRENT), last_mlp=has), decodes).launches
            for has in (True, False)
        )
        return Figure(f"Block of experts, {preset}, decode of {decodes}", whole - without, EXPERT_LAUNCHES)

    def command_buffers(self, preset: str, devices: int) -> Figure:
        step = self.decode(compiler_of(preset, PAIR, tensor_parallel_size=devices), 64)
        return Figure(f"Command buffers, {preset} on {devices} devices, decode of 64", len(step.outermost), 1)

    def glue(self) -> Figure:
        compiler = compiler_of(PREFILL, (*[RECURRENT] * 3, ATTENTION))
        compiler.xla_options["xla_gpu_enable_triton_gemm"] = False  # see `glue_bytes`
        tokens = compiler.shapes.buckets.max_tokens
        each = glue_bytes(self.mixed(compiler).program) // tokens
        return Figure(f"Bytes of glue a token, 4 layers of {PREFILL}, step of {tokens:,}", each, GLUE_BYTES)

    def mixed(self, compiler: Compiler) -> Dump:
        buckets = compiler.shapes.buckets
        return self.compile(compiler, buckets.mixed(buckets.max_tokens).variant)

    def by_kernel(self) -> list[tuple[str, int, int]]:
        """Each kernel's name, its most spills and its fewest buffers."""
        rows = []
        for name in sorted({kernel.name for kernel in self.kernels}):
            named = [kernel for kernel in self.kernels if kernel.name == name]
            rows.append((name, max(kernel.spilled_bytes for kernel in named), min(map(stages, named))))
        return rows

    def decode(self, compiler: Compiler, decodes: int) -> Dump:
        step = self.compile(compiler, compiler.shapes.buckets.decoding(decodes).variant)
        if step.outermost != ["kCommandBuffer"]:
            self.faults.append(f"A decode of {decodes} is not one command buffer: {step.outermost}")
        return step

    def compile(self, compiler: Compiler, variant: tuple[int, ...], name: str = "forward") -> Dump:
        step = dumped(compiler, functools.partial(compiler.program, name, *variant))
        self.kernels += step.kernels
        self.faults += [f"{kernel.name} spills." for kernel in step.kernels if kernel.spilled_bytes]
        copies = moved(step.program, compiler) if name == "forward" else ()
        self.faults += [f"A {op} of {kind} repeats a weight or pool." for kind, op in copies]
        self.faults += [f"A {op} reads a quantised weight." for op in quantised_readers(step.program)]
        self.faults += [
            f"{c.op.name} runs in XLA: {c.reason}" for c in compiler.shapes.kernels.choices if c.reason
        ]
        return step


def compiler_of(
    preset: str, layers: tuple[str, ...] = (), last_mlp: bool = True, chip: str = "h100", **options: Any
) -> Compiler:
    shorter = {"num_hidden_layers": len(layers), "layer_types": list(layers)} if layers else {}
    config = read_config(PRESETS[preset] | shorter)
    if not last_mlp:
        *others, last = config.layers
        config = dataclasses.replace(config, layers=(*others, dataclasses.replace(last, mlp=None)))
    return compiler_for(make_plan(config, EngineOptions(**options), CHIPS[chip]))[0]


def stages(kernel: Kernel) -> int:
    """Each buffer that TMA fills has a barrier. With warpgroups that only copy, it has a second."""
    if "shared::cta.global.mbarrier" not in kernel.ptx:
        return 0
    barriers = kernel.ptx.count("mbarrier.init")
    if kernel.name == "paged_attention":
        return (barriers - 2) // 2
    return barriers // 2 if kernel.name.endswith("matmul") else barriers


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--json", action="store_true")
    as_json = parser.parse_args().json
    jax.config.update("jax_enable_compilation_cache", False)
    inspection, whole = Inspection(), compiler_of(DENSE)
    layers = {decodes: inspection.layers(decodes) for decodes in LAYER_LAUNCHES}
    experts = [inspection.experts(preset, decodes) for preset in (EXPERTS, FP8_EXPERTS) for decodes in layers]
    programs = Figure("Programs in all", len(whole.everything()), PROGRAMS)
    first = Figure("Programs before the first request", len(whole.before_serving()), PROGRAMS_BEFORE_SERVING)
    figures = [*layers[1], *layers[64], *experts, programs, first]
    if as_json:
        counts = {
            "launches_per_layer": {
                f"decode-{decodes}": max(recurrent.value, attention.value)
                for decodes, (recurrent, attention, _) in layers.items()
            },
            "launches_per_expert_block": max(figure.value for figure in experts),
            "programs": programs.value,
            "programs_before_serving": first.value,
        }
        print(json.dumps(counts))
    else:
        figures[6:6] = [*inspection.layers(1, drafts=3), *inspection.layers(64, drafts=1)]
        figures += [
            *(inspection.command_buffers(preset, 8) for preset in (DENSE, EXPERTS)),
            inspection.glue(),
        ]
        inspection.mixed(compiler_of(FP8_EXPERTS, PAIR))
        rows = [(name, f"{value:,}", f"{limit:,}" if limit else "") for name, value, limit in figures]
        print(table(["Launches, unless it says otherwise", "Count", "Limit"], rows), end="\n\n")
        kernels = inspection.by_kernel()
        print(table(["Kernel", "Bytes spilled", "Buffers that TMA fills in turn"], kernels))
        buffers = {name: count for name, _, count in kernels}
        inspection.faults += [f"{name} has no pipeline." for name in PIPELINED if buffers.get(name, 0) < 2]
    over = [f"{name}: {value} is over {limit}." for name, value, limit in figures if limit and value > limit]
    for fault in dict.fromkeys(over + inspection.faults):
        print(fault, file=sys.stderr)
    return int(bool(over or inspection.faults))


if __name__ == "__main__":
    sys.exit(main())
