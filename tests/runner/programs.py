"""The size of a compiled program's arguments."""

import math
import re

import jax


def nbytes(tree):
    """On one device."""
    return sum(math.prod(x.sharding.shard_shape(x.shape)) * x.dtype.itemsize for x in jax.tree.leaves(tree))


_COMPUTATION = re.compile(r"^(ENTRY )?(%\S+) [^\n]*\{\n(.*?)^\}$", re.MULTILINE | re.DOTALL)
_LINE = re.compile(r"^ +(?:ROOT )?(%\S+) = (.*?) ([\w-]+)\((.*)$", re.MULTILINE)
_NO_KERNEL = "parameter", "bitcast", "tuple", "get-tuple-element", "opt-barrier"


def passes_over(program, rows, width):
    """Names a GPU's kernel each time that it reads or writes all of a [rows, width] array.

    A gather or a scatter touches only a few numbers. The product that makes the array is not counted.
    """
    found = _COMPUTATION.findall(program.as_text())
    bodies = {name: _LINE.findall(body) for _, name, body in found}

    def is_wide(types):
        shapes = (map(int, filter(None, shape.split(","))) for shape in re.findall(r"\[([\d,]*)\]", types))
        return any(math.prod(shape) >= rows * width for shape in shapes)

    def within(computation, fused):
        types = {name: type_ for name, type_, *_ in bodies[computation]}
        for name, type_, op, rest in bodies[computation]:
            operands = [types[operand] for operand in re.findall(r"%[\w.-]+", rest.partition(")")[0])]
            if op == "while":
                trips = re.search(r'known_trip_count":\{"n":"(\d+)', rest)
                yield from [*within(re.search(r"body=(%[\w.-]+)", rest)[1], False)] * int(trips[1])
            elif any(re.match(rf"bf16\[{width},\d{{3,}}\]", operand) for operand in operands):
                continue
            elif op == "fusion":
                inner = re.search(r"calls=(%[\w.-]+)", rest)[1]
                writes = is_wide(type_) and bodies[inner][-1][2] not in ("scatter", "dynamic-update-slice")
                yield from [name] * (writes or any(within(inner, True)))
            elif op in ("reduce", "reduce-window") if fused else op not in _NO_KERNEL:
                yield from [name] * any(map(is_wide, [type_, *operands]))

    return [*within(next(name for entry, name, _ in found if entry), False)]
