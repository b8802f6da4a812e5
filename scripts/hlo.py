"""Reads from a compiled program's text what it copies, and how many bytes it moves."""

import re
from collections.abc import Iterable

import jax
from jax.stages import Compiled
from jaxlib import _hlo, _jax

from hybridserve.runner.compiler import Compiler

type HloType = tuple[str, tuple[int, ...]]

_INSTRUCTION = re.compile(r"\n +(?:ROOT )?(%\S+) = (?:(\w+)\[([\d,]*)\]\S*|\(.*?\)) ([\w-]+)\((%[^,)]+)?")
_MOVES = "copy", "transpose", "all-gather", "all-gather-start", "all-to-all", "collective-permute-start"
_HLO_TYPES = {
    "bfloat16": "bf16",
    "float16": "f16",
    "float32": "f32",
    "float8_e4m3fn": "f8e4m3fn",
    "int32": "s32",
    "int8": "s8",
    "uint8": "u8",
}
_QUANTISED_WEIGHT = re.compile(r"(%weights\S*) = (?:u8|s8|f8e4m3fn)\[\S+ parameter")
_OPERANDS = re.compile(r" (%\S+) = (?:\S+|\(.*?\)) ([\w-]+)\(([^)]*)\)")


def glue_bytes(program: Compiled) -> int:
    """What XLA's own kernels read and write, by its cost analysis.

    That counts nothing for a call of cuBLAS or of our kernels, so every matmul must be one of those.
    """
    text = program.as_text() or ""
    if re.search(r" dot\(", text):
        raise ValueError("XLA compiled a matmul itself, so its bytes cannot be told from the rest.")
    costs = _jax.hlo_module_cost_analysis(jax.devices("cpu")[0].client, _hlo.hlo_module_from_text(text))
    return int(costs["bytes accessed"])


def moved(program: Compiled, compiler: Compiler, *, weights: bool = True) -> set[tuple[HloType | None, str]]:
    """What is done to pools and large weights that would make a second copy of one.

    `copy-done` ends a move to or from a TPU's VMEM, which only a kernel can forbid for its pool.
    """
    found = _INSTRUCTION.findall(program.as_text() or "")
    types = {name: _hlo_type(dtype, filter(None, shape.split(","))) for name, dtype, shape, *_ in found}
    views = {name: types.get(operand) for name, _, _, op, operand in found if op == "bitcast"}
    done = {(types.get(operand), op) for *_, op, operand in found}
    done |= {(views[operand], op) for *_, op, operand in found if operand in views and op in _MOVES}
    done |= {(types[name], op) for name, _, _, op, _ in found if op == "copy-done"}
    forbidden = {
        (_local_type(pool), op)
        for layer in compiler.shapes.state.pools.arrays
        for name, pool in layer.items()
        for op in (*_MOVES, *["copy-done"] * (name in ("kv", "latent")))
    } | {
        (_local_type(weight), op)
        for weight in compiler.shapes.weights
        for op in (*_MOVES, *["convert", "fusion"] * (weight.dtype.itemsize == 1))
        if weights and weight.dtype.itemsize < 4
    }
    if not {kind for kind, _ in forbidden} & {*types.values()}:
        raise ValueError("The compiled program's text was not understood.")
    return done & forbidden


def quantised_readers(program: Compiled) -> set[str]:
    """The kinds of instruction, other than our GPU kernels, that read a weight of four or eight bits."""
    text = program.as_text() or ""
    held, readers = set(_QUANTISED_WEIGHT.findall(text)), set()
    for line in text[text.index("\nENTRY ") :].splitlines():
        if (found := _OPERANDS.search(line)) and held.intersection(re.findall(r"%[\w.-]+", found[3])):
            if found[2] == "bitcast":
                held.add(found[1])
            elif 'custom_call_target="mosaic_gpu' not in line:
                readers.add(found[2])
    return readers


def _hlo_type(dtype: str, shape: Iterable[int | str]) -> HloType:
    return dtype, tuple(int(size) for size in shape if int(size) != 1)


def _local_type(array: jax.Array) -> HloType:
    return _hlo_type(_HLO_TYPES[array.dtype.name], array.sharding.shard_shape(array.shape))
