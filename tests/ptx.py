"""Runs a compiled kernel's PTX in numpy, which checks what Pallas's interpreter replaces or cannot see.

That is the register layouts, `mma`, `ldmatrix`, `cp.async`, inline PTX and the barriers. It follows NVIDIA's
PTX manual, for blocks of one warpgroup, and knows only the instructions that our `mma` kernels use.
It raises on an access that is out of bounds or misaligned, and on a race in shared memory.
"""

import operator
import re

import ml_dtypes
import numpy as np

THREADS = 128
_THREAD = np.arange(THREADS)
_WARP, _LANE = np.divmod(_THREAD, 32)
_GROUP, _MEMBER = np.divmod(_LANE, 4)
"""The manual's `groupID` and `threadID_in_group`."""
_ARRAY_BITS = 40
"""A global address is an array's number, from 1, and then this many bits of offset."""

_TYPES = {"f32": np.float32, "f16": np.float16, "bf16": ml_dtypes.bfloat16, "pred": np.uint8} | {
    f"{kind}{bits}": np.dtype(f"{'int' if kind == 's' else 'uint'}{bits}")
    for kind in "bus"
    for bits in (8, 16, 32, 64)
}
_ARITHMETIC = {
    "add": operator.add,
    "sub": operator.sub,
    "mul": operator.mul,
    "mad": lambda a, b, c: a * b + c,
    "fma": lambda a, b, c: a * b + c,
    "div": lambda a, b: a / b if a.dtype.kind == "f" else (a - np.fmod(a, b)) // b,
    "rem": np.fmod,
    "neg": operator.neg,
    "abs": abs,
    "min": np.minimum,
    "max": np.maximum,
    "and": operator.and_,
    "or": operator.or_,
    "xor": operator.xor,
    "not": operator.invert,
    "shl": operator.lshift,
    "shr": operator.rshift,
    "bfe": lambda a, first, count: a >> first & (1 << count) - 1,
    "ex2": np.exp2,
    "lg2": np.log2,
    "tanh": np.tanh,
    "sqrt": np.sqrt,
    "rcp": lambda a: 1 / a,
    "rsqrt": lambda a: a**-0.5,
}
_COMPARISONS = {name: getattr(operator, name) for name in ("eq", "ne", "lt", "le", "gt", "ge")} | {
    "nan": lambda a, b: np.isnan(a) | np.isnan(b)
}


class Fault(Exception):
    """The kernel did what is undefined on a chip."""


def run(ptx, arrays, grid, shared_bytes):
    """Runs a grid's blocks in turn. `arrays` are the kernel's arguments and results, changed in place."""
    program, labels = _parse(ptx)
    memory = [array.reshape(-1).view(np.uint8) for array in arrays]
    with np.errstate(all="ignore"):
        for index in np.ndindex(*grid):
            _Block(memory, shared_bytes, index[::-1]).run(program, labels)


def _parse(ptx):
    """Each instruction's predicate, the parts of its name and its operands, and each label's place."""
    body = re.sub(r"//.*|\.loc\s.*", "", ptx[ptx.index("$L__func_begin0:") : ptx.index("$L__func_end0:")])
    program, labels = [], {}
    for statement in re.sub(r"(\$\w+):", r";\1:;", body).split(";"):
        statement = statement.strip().lstrip("{} \t\n")
        if statement.endswith(":"):
            labels[statement[:-1]] = len(program)
        elif statement and not statement.startswith("."):
            guard, name, rest = re.fullmatch(r"(?:@(\S+)\s+)?(\S+)\s*(.*)", statement, re.DOTALL).groups()
            operands = [re.findall(r"[^\s,{}]+", x) for x in re.findall(r"\{.*?\}|[^\s,]+", rest, re.DOTALL)]
            program.append((guard, name.split("."), *operands))
    return program, labels


def _decode(bits, kind):
    dtype = np.dtype(_TYPES[kind])
    numbers = bits.astype(f"u{dtype.itemsize}").view(dtype)
    return numbers.astype(np.float64) if "f" in kind else numbers


def _encode(numbers, kind):
    dtype = np.dtype(_TYPES[kind])
    return numbers.astype(dtype).view(f"u{dtype.itemsize}").astype(np.uint64)


class _SharedMemory:
    """A race is two warps at one byte between the same two barriers, if one of them changes it."""

    def __init__(self, size):
        self.bytes = np.full(size, 0xFF, np.uint8)  # NaN, in every type
        self.readers, self.writers = np.zeros((2, size), np.uint8)
        self.arriving = np.zeros(size, bool)

    def barrier(self):
        self.readers[:] = self.writers[:] = 0

    def read(self, places, warps):
        self._claim(places, warps, self.readers, self.writers[places])
        return self.bytes[places]

    def write(self, places, warps, values):
        changes = self.bytes[places] != values
        self._claim(places, warps, self.writers, self.readers[places] | self.writers[places] * changes)
        self.bytes[places] = values

    def _claim(self, places, warps, users, rivals):
        own = (1 << warps[:, None]).astype(np.uint8)
        if self.arriving[places].any():
            raise Fault("A copy to this shared memory has not been awaited.")
        if (rivals & ~own).any():
            raise Fault("Two warps race for shared memory.")
        for warp in range(4):
            users[places[warps == warp]] |= 1 << warp


class _Block:
    """Its threads run in step. After a branch that divides them, those furthest behind go first."""

    def __init__(self, memory, shared_bytes, index):
        self.memory, self.shared = memory, _SharedMemory(shared_bytes)
        self.registers = {"%tid.x": _THREAD.astype(np.uint64)}
        for axis, place in zip("xyz", index, strict=False):
            self.registers[f"%ctaid.{axis}"] = np.full(THREADS, place, np.uint64)
        self.groups = [[]]
        """Of copies in flight. The last is still open."""

    def run(self, program, labels):
        waiting = {0: np.ones(THREADS, bool)}
        while waiting:
            threads = waiting.pop(place := min(waiting))
            guard, name, *operands = program[place]
            self.active = threads & self._is_set(guard) if guard else threads
            moves = [(place + 1, threads)]
            if name[0] in ("bra", "ret"):
                moves = [(place + 1, threads & ~self.active)]
                moves += [(labels[label], self.active) for (label,) in operands]
            elif self.active.any():
                execute = self._arithmetic if name[0] in _ARITHMETIC else getattr(self, f"_{name[0]}")
                try:
                    execute(name, *operands)
                except Exception as error:
                    error.add_note(f"In instruction {place}: {'.'.join(name)} {operands}")
                    raise
            for target, movers in moves:
                if movers.any():
                    waiting[target] = waiting.get(target, False) | movers

    def _get(self, operand):
        if operand not in self.registers:
            if operand[0] == "%" or operand.startswith("__dynamic_shmem"):  # undefined, or address 0
                return np.zeros(THREADS, np.uint64)
            value = int(operand[2:], 16) if operand.startswith("0f") else int(operand.rstrip("U"), 0)
            self.registers[operand] = np.full(THREADS, value % 2**64, np.uint64)
        return self.registers[operand]

    def _set(self, operand, bits):
        self.registers[operand] = np.where(
            self.active, bits.astype(np.uint64), self.registers.get(operand, 0)
        )

    def _is_set(self, predicate):
        return (self._get(predicate.lstrip("!")) & 1 == 1) != predicate.startswith("!")

    def _arithmetic(self, name, result, *operands):
        kind, compute = name[-1].removesuffix("x2"), _ARITHMETIC[name[0]]
        bits, width = [self._get(x) for (x,) in operands], 8 * np.dtype(_TYPES[kind]).itemsize
        if "wide" in name or "hi" in name:
            assert width < 64
            a, b = (_decode(x, kind).astype(np.int64) for x in bits[:2])
            product = (a * b).view(np.uint64) >> width * ("hi" in name)
            return self._set(*result, product + sum(bits[2:]))
        if name[0] in ("min", "max") and "NaN" not in name:
            compute = np.fmin if name[0] == "min" else np.fmax
        shifts = (0, width) if name[-1].endswith("x2") else (0,)
        halves = (_encode(compute(*(_decode(x >> n, kind) for x in bits)), kind) << n for n in shifts)
        return self._set(*result, sum(halves))

    def _mov(self, name, results, sources):
        width = 1 if name[-1] == "pred" else int(name[-1][1:])
        each = width // len(sources)
        whole = sum((self._get(x) & 2**each - 1) << n * each for n, x in enumerate(sources))
        for n, result in enumerate(results):
            self._set(result, whole >> n * width // len(results))

    def _cvta(self, name, result, source):
        self._set(*result, self._get(*source))

    def _cvt(self, name, result, *sources):
        to, of = name[-2].removesuffix("x2"), name[-1]
        halves = [_encode(_decode(self._get(x), of), to) for (x,) in reversed(sources)]
        self._set(*result, sum(half << 16 * n for n, half in enumerate(halves)))

    def _setp(self, name, result, a, b, other=None):
        holds = _COMPARISONS[name[1]](*(_decode(self._get(x), name[-1]) for (x,) in (a, b)))
        self._set(*result, _ARITHMETIC[name[2]](holds, self._is_set(*other)) if other else holds)

    def _selp(self, name, result, a, b, predicate):
        self._set(*result, np.where(self._is_set(*predicate), self._get(*a), self._get(*b)))

    def _prmt(self, name, result, a, b, selectors):
        source, bits = self._get(*a) & 0xFFFFFFFF | self._get(*b) << 32, 0
        for n in range(4):
            selector = self._get(*selectors) >> 4 * n
            byte = source >> 8 * (selector & 7) & 0xFF
            bits |= np.where(selector & 8, (byte >> 7) * 0xFF, byte) << 8 * n
        self._set(*result, bits)

    def _shfl(self, name, result, source, lane, *_):
        lane = self._get(*lane).astype(int) & 31
        self._set(*result, self._get(*source)[32 * _WARP + {"bfly": _LANE ^ lane, "idx": lane}[name[2]]])

    def _elect(self, name, results, mask):
        self._set(results[0].partition("|")[2], _LANE == 0)

    def _fence(self, name):
        """Threads that run in step see memory in order."""

    def _bar(self, name, *_):
        if not self.active.all():
            raise Fault("Only some threads reach a barrier.")
        self.shared.barrier()

    def _places(self, operand, size):
        """The addresses of `size` bytes, for each active thread."""
        base, _, offset = operand[0].strip("[]").partition("+")
        addresses = (self._get(base).view(np.int64) + int(offset or 0))[self.active]
        if (addresses % size).any():
            raise Fault(f"An access of {size} bytes is misaligned.")
        return addresses[:, None] + np.arange(size)

    def _in_global(self, places):
        numbers, offsets = np.divmod(places, 1 << _ARRAY_BITS)
        array = self.memory[numbers[0, 0] - 1]
        if numbers.min() != numbers.max() or offsets.max() >= len(array):
            raise Fault(f"Byte {offsets.max()} is outside array {numbers[0, 0] - 1}, which has {len(array)}.")
        return array, offsets

    def _in_shared(self, places):
        if places.min() < 0 or places.max() >= len(self.shared.bytes):
            raise Fault("An access to shared memory is out of bounds.")
        return places, _WARP[self.active]

    def _ld(self, name, results, address):
        if name[1].startswith("param"):
            number = int(address[0].strip("[]").rpartition("_")[2]) + 1
            self._set(*results, np.full(THREADS, number << _ARRAY_BITS))
            return
        dtype = np.dtype(_TYPES[name[-1].replace("f", "b")])
        places = self._places(address, len(results) * dtype.itemsize)
        loaded = np.zeros((THREADS, places.shape[1]), np.uint8)
        loaded[self.active] = (
            self.shared.read(*self._in_shared(places))
            if "shared" in name
            else operator.getitem(*self._in_global(places))
        )
        for result, column in zip(results, loaded.view(dtype).T, strict=True):
            self._set(result, column)

    def _st(self, name, address, sources):
        values = np.stack([self._get(x) for x in sources], axis=1).astype(f"uint{name[-1][1:]}")
        values = values.view(np.uint8)[self.active]
        places = self._places(address, values.shape[1])
        if "shared" in name:
            self.shared.write(*self._in_shared(places), values)
        else:
            operator.setitem(*self._in_global(places), values)

    def _cp(self, name, *operands):
        """A copy's bytes arrive as late as they may: when it is awaited."""
        if name[2] == "commit_group":
            self.groups.append([])
        elif name[2] == "wait_group":
            while len(self.groups) - 1 > int(*operands[0]):
                for places, warps, values in self.groups.pop(0):
                    self.shared.arriving[places] = False
                    self.shared.write(places, warps, values)
        else:
            target, source, (size,) = operands
            places, warps = self._in_shared(self._places(target, int(size)))
            values = operator.getitem(*self._in_global(self._places(source, int(size))))
            self.shared.write(places, warps, values)
            self.shared.arriving[places] = True
            self.groups[-1].append((places, warps, values))

    def _matrix_places(self, name, address, count):
        """Lanes 8n to 8n + 7 give matrix n's rows. It yields the four bytes that each thread has of it."""
        rows = self._places(address, 16)
        for n in range(count):
            first = 32 * _WARP + 8 * n
            if "trans" in name:
                pair = [rows[first + 2 * _MEMBER + half, 2 * _GROUP] for half in range(2)]
            else:
                pair = [rows[first + _GROUP, 4 * _MEMBER + 2 * half] for half in range(2)]
            yield self._in_shared(np.stack([place + byte for place in pair for byte in range(2)], axis=1))

    def _ldmatrix(self, name, results, address):
        for result, places in zip(results, self._matrix_places(name, address, len(results)), strict=True):
            self._set(result, self.shared.read(*places).view(np.uint32)[:, 0])

    def _stmatrix(self, name, address, sources):
        for source, places in zip(sources, self._matrix_places(name, address, len(sources)), strict=True):
            self.shared.write(*places, self._get(source).astype(np.uint32)[:, None].view(np.uint8))

    def _mma(self, name, results, lhs, rhs, sums):
        assert name[3:7] == ["m16n8k16", "row", "col", "f32"] and self.active.all()
        a, b = np.empty((4, 16, 16)), np.empty((4, 16, 8))
        for half in range(2):
            for n, register in enumerate(lhs):
                numbers = _decode(self._get(register) >> 16 * half, name[7])
                a[_WARP, _GROUP + 8 * (n % 2), 2 * _MEMBER + half + 8 * (n // 2)] = numbers
            for n, register in enumerate(rhs):
                b[_WARP, 2 * _MEMBER + half + 8 * n, _GROUP] = _decode(
                    self._get(register) >> 16 * half, name[8]
                )
        product, before = a @ b, [_decode(self._get(x), "f32") for x in sums]
        for n, result in enumerate(results):
            self._set(
                result, _encode(before[n] + product[_WARP, _GROUP + 8 * (n // 2), 2 * _MEMBER + n % 2], "f32")
            )
