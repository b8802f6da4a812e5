"""Reads what a compiled program does to its large arguments."""

import math
import re

import jax

INSTRUCTION = re.compile(r"\n +(?:ROOT )?(%\S+) = (?:(\w+)\[([\d,]*)\]\S*|\(.*?\)) ([\w-]+)\((%[^,)]+)?")
MOVES = "copy", "transpose", "all-gather", "all-gather-start", "all-to-all", "collective-permute-start"
HLO_TYPES = {"bfloat16": "bf16", "float32": "f32", "float8_e4m3fn": "f8e4m3fn", "int32": "s32"}


def hlo_type(dtype, shape):
    return dtype, tuple(int(size) for size in shape if int(size) != 1)


def local_type(array):
    return hlo_type(HLO_TYPES[array.dtype.name], array.sharding.shard_shape(array.shape))


def moved(program, compiler, *, weights=True):
    """What is done to pools and large weights that would make a second copy of one.

    `copy-done` ends a move to or from a TPU's VMEM, which only a kernel can forbid for its pool.
    """
    found = INSTRUCTION.findall(program.as_text())
    types = {name: hlo_type(dtype, filter(None, shape.split(","))) for name, dtype, shape, *_ in found}
    done = {(types.get(operand), op) for *_, op, operand in found} | {
        (types[name], op) for name, _, _, op, _ in found if op == "copy-done"
    }
    forbidden = {
        (local_type(pool), op)
        for layer in compiler.shapes.state.pools.arrays
        for name, pool in layer.items()
        for op in (*MOVES, *["copy-done"] * (name in ("kv", "latent")))
    } | {
        (local_type(weight), op)
        for weight in compiler.shapes.weights
        for op in (*MOVES, *["convert", "fusion"] * (weight.dtype.itemsize == 1))
        if weights and weight.dtype.itemsize < 4
    }
    assert {kind for kind, _ in forbidden} & {*types.values()}, "the program's text was not understood"
    return done & forbidden


def nbytes(tree):
    """On one device."""
    return sum(math.prod(x.sharding.shard_shape(x.shape)) * x.dtype.itemsize for x in jax.tree.leaves(tree))
