"""Runs a compiled kernel's PTX on the CPU, for what Pallas's interpreter replaces: registers and `mma`.

It follows NVIDIA's "Parallel Thread Execution ISA", and knows only the instructions that the matmul uses.
A block's 128 threads run in step. An access that is out of bounds or misaligned raises, and a copy's target
holds NaN until the copy is awaited.
"""

import operator
import re

import ml_dtypes
import numpy as np

THREADS = 128
_LANE = np.arange(THREADS) % 32
_SHARED_BYTES = 227 << 10
_FLOATS = {"f32": np.float32, "f16": np.float16, "bf16": ml_dtypes.bfloat16}
_COLLECTIVE = "bar", "cp.async.commit", "cp.async.wait", "mma", "shfl", "ret"
_ARITHMETIC = {
    "mov": lambda a: a,
    "cvta": lambda a: a,
    "cvt": lambda a: a,
    "neg": operator.neg,
    "abs": np.abs,
    "not": operator.invert,
    "add": operator.add,
    "sub": operator.sub,
    "mul": operator.mul,
    "mad": lambda a, b, c: a * b + c,
    "fma": lambda a, b, c: a * b + c,
    "and": operator.and_,
    "or": operator.or_,
    "xor": operator.xor,
    "shl": operator.lshift,
    "shr": operator.rshift,
    "min": np.minimum,
    "max": np.maximum,
    "rem": np.fmod,
    "div": lambda a, b: a / b if a.dtype.kind == "f" else (a - np.fmod(a, b)) // b,
    "rcp": lambda a: 1 / a,
    "ex2": np.exp2,
    "bfe": lambda a, start, length: a << 64 - start - length >> 64 - length,
}


def instruction(name, *operands):
    """The result of an instruction that works on each thread's registers alone. Values are their bits."""
    operands = [np.asarray(each, np.uint64) for each in operands]
    kind, *suffixes = name.split(".")
    if kind == "prmt":
        return _permuted(*operands)
    if kind == "lop3":
        inputs, table = np.broadcast_arrays(*operands[:3]), operands[3].flat[0]
        terms = (
            [x if row & 4 >> i else ~x for i, x in enumerate(inputs)] for row in range(8) if table >> row & 1
        )
        return np.bitwise_or.reduce([a & b & c for a, b, c in terms]) & 0xFFFFFFFF
    if kind == "selp":
        return _bits(
            _numbers(np.where(operands[2] & 1, *operands[:2]), "b" + suffixes[-1][1:]), suffixes[-1][1:]
        )
    if kind == "setp":
        holds = getattr(operator, suffixes[0])(*(_numbers(each, suffixes[-1]) for each in operands[:2]))
        return _bits(_ARITHMETIC[suffixes[1]](holds, operands[2]) if operands[2:] else holds, "pred")
    source, target = suffixes[-1], suffixes[-2] if kind == "cvt" else suffixes[-1]
    if target.endswith("x2"):
        single = name.replace("x2", "")
        halves = [operands[:1], operands[1:]] if kind == "cvt" else [[x >> 16 for x in operands], operands]
        return instruction(single, *halves[0]) << 16 | instruction(single, *halves[1])
    numbers = [_numbers(each, source) for each in operands]
    if "wide" in suffixes:
        target = f"{source[0]}{2 * int(source[1:])}"
        numbers[2:] = [_numbers(each, target) for each in operands[2:]]
    if "hi" in suffixes:
        return _bits((numbers[0].astype(object) * numbers[1] >> int(source[1:])) % (1 << 64), target)
    with np.errstate(all="ignore"):
        return _bits(_ARITHMETIC[kind](*numbers), target)


def _numbers(bits, kind):
    if kind in _FLOATS:
        return bits.astype(f"u{np.dtype(_FLOATS[kind]).itemsize}").view(_FLOATS[kind]).astype(np.float64)
    if kind == "pred":
        return bits & 1
    narrow = bits.astype(f"u{int(kind[1:]) // 8}")
    return narrow.view(f"i{narrow.itemsize}").astype(np.int64) if kind[0] == "s" else narrow.astype(np.uint64)


def _bits(numbers, kind):
    if kind in _FLOATS:
        rounded = np.asarray(numbers).astype(_FLOATS[kind])
        return rounded.view(f"u{rounded.itemsize}").astype(np.uint64)
    width = 1 if kind == "pred" else int(kind.lstrip("bsu"))
    return np.asarray(numbers).astype(np.uint64) & np.uint64((1 << width) - 1)


def _permuted(a, b, selectors):
    """Each nibble picks one of eight bytes. Its highest bit asks for that byte's sign instead."""
    pool, result = a & 0xFFFFFFFF | b << 32, 0
    for index in range(4):
        selector = selectors >> 4 * index & 15
        byte = pool >> 8 * (selector & 7) & 0xFF
        result = result | np.where(selector & 8, (byte >> 7) * 0xFF, byte) << 8 * index
    return result


def _mma(kind, a, b, c):
    """m16n8k16, by the ISA's figures of its fragments. A lane is `4 * group + member`."""
    warp, group, member = np.arange(THREADS) // 32, _LANE // 4, _LANE % 4
    left, right = np.zeros((4, 16, 16)), np.zeros((4, 16, 8))
    for i in range(8):
        row, column = group + 8 * (i // 2 % 2), 2 * member + i % 2 + 8 * (i // 4)
        left[warp, row, column] = _numbers(a[i // 2] >> 16 * (i % 2), kind)
    for i in range(4):
        right[warp, 2 * member + i % 2 + 8 * (i // 2), group] = _numbers(b[i // 2] >> 16 * (i % 2), kind)
    product = left @ right
    sums = (product[warp, group + 8 * (i // 2), 2 * member + i % 2] + _numbers(c[i], "f32") for i in range(4))
    return [_bits(each, "f32") for each in sums]


def run_kernel(ptx, arrays, blocks):
    """`arrays` are the kernel's parameters, and are written in place."""
    body = re.sub(r"//.*|\.loc\s.*", "", ptx[ptx.index("{", ptx.index(".entry")) + 1 :])
    program, labels = [], {}
    for label, guard, name, operands in re.findall(r"([$\w]+):\s|(?:@(\S+)\s+)?([.\w:]+)([^;]*);", body):
        if label:
            labels[label] = len(program)
        elif name == ".branchtargets":
            labels[next(reversed(labels))] = re.findall(r"\$\w+", operands)
        elif not name.startswith("."):
            program.append((guard, name, re.findall(r"\{.*?\}|[^,\s][^,]*", operands.strip())))
    for block in range(blocks):
        _Block(arrays, block).run(program, labels)


class _Block:
    """Memory is a list of arrays, of which the first is shared. An address's high bits are its index."""

    def __init__(self, arrays, block):
        self.memory = [
            np.full(_SHARED_BYTES, 0xFF, np.uint8),
            *(x.reshape(-1).view(np.uint8) for x in arrays),
        ]
        self.registers = {"%tid.x": np.arange(THREADS, dtype=np.uint64), "%ctaid.x": self.read(str(block))}
        self.groups, self.active = [[]], None

    def run(self, program, labels):
        places = np.zeros(THREADS, int)
        while True:
            ready = [
                p for p in np.unique(places) if not program[p][1].startswith(_COLLECTIVE) or all(places == p)
            ]
            guard, name, operands = program[ready[0]]
            self.active = places == ready[0]
            places[self.active] += 1
            if guard:
                self.active &= self.read(guard) == 1
            if name == "ret":
                return
            if name.startswith("bra"):
                places[self.active] = labels[operands[0]]
            elif name == "brx.idx":
                targets = np.array([labels[label] for label in labels[operands[1]]])
                places[self.active] = targets[self.read(operands[0])[self.active]]
            elif not name.startswith("bar"):
                self.execute(name, operands)

    def execute(self, name, operands):
        kind, *suffixes = name.split(".")
        if kind == "cp":
            self.copy(suffixes[1], operands)
        elif name.startswith("ld.param"):
            self.write(operands[0], self.read(str(int(re.findall(r"\d+", operands[1])[-1]) + 1 << 40)))
        elif kind in ("ld", "st"):
            self.transfer(kind, suffixes[-1], *(operands if kind == "st" else operands[::-1]))
        elif kind == "mma":
            a, b, c = ([self.read(each) for each in _listed(operand)] for operand in operands[1:])
            for register, value in zip(_listed(operands[0]), _mma(suffixes[-2], a, b, c), strict=True):
                self.write(register, value)
        elif name == "shfl.sync.bfly.b32":
            self.write(operands[0], self.read(operands[1])[np.arange(THREADS) ^ int(operands[2])])
        elif kind == "mov" and "{" in "".join(operands):
            targets, sources, width = _listed(operands[0]), _listed(operands[1]), int(suffixes[0][1:])
            piece = width // len(sources)
            whole = sum(_bits(self.read(each), str(piece)) << i * piece for i, each in enumerate(sources))
            for i, target in enumerate(targets):
                self.write(target, _bits(whole >> i * width // len(targets), str(width // len(targets))))
        else:
            self.write(operands[0], instruction(name, *map(self.read, operands[1:])))

    def copy(self, action, operands):
        if action == "commit_group":
            self.groups.append([])
        elif action == "wait_group":
            while len(self.groups) - 1 > int(operands[0]):
                for places, values in self.groups.pop(0):
                    self.memory[0][places] = values
        elif self.active.any():
            (shared, places), (source, indices) = (self.locate(each, 16) for each in operands[:2])
            self.groups[-1].append((places, source[indices]))
            shared[places] = 0xFF

    def transfer(self, kind, element, address, registers):
        if not self.active.any():
            return
        registers, size = _listed(registers), int(element.lstrip("bsuf")) // 8
        memory, places = self.locate(address, size * len(registers))
        for register, own in zip(registers, np.split(places, len(registers), axis=1), strict=True):
            if kind == "st":
                memory[own] = self.read(register)[self.active].astype(f"u{size}")[:, None].view(np.uint8)
            else:
                values = np.zeros(THREADS, np.uint64)
                values[self.active] = memory[own].view(f"{'i' if element[0] == 's' else 'u'}{size}")[:, 0]
                self.write(register, values)

    def locate(self, address, size):
        base, _, offset = address.strip("[] ").partition("+")
        addresses = self.read(base)[self.active].astype(np.int64) + int(offset or 0)
        assert not np.any(addresses % size), f"{address} is misaligned"
        (index,) = np.unique(addresses >> 40)
        return self.memory[index], (addresses % (1 << 40))[:, None] + np.arange(size)

    def read(self, operand):
        if operand.startswith("!"):
            return self.read(operand[1:]) ^ 1
        if operand.startswith("%"):
            return self.registers.get(operand, np.zeros(THREADS, np.uint64))
        value = 0 if "shmem" in operand else int(re.sub("^0[fF]", "0x", operand.rstrip("U ")), 0)
        return np.full(THREADS, value % (1 << 64), np.uint64)

    def write(self, register, values):
        if register != "_":
            self.registers[register] = np.where(self.active, values, self.read(register))


def _listed(operand):
    return [each.strip() for each in operand.strip("{} ").split(",")]
