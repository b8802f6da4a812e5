"""A block's control flow and memory. An access out of bounds, a misaligned one and a race all raise."""

import operator
import re
from collections import Counter

import numpy as np

from tests.ptx.instructions import GROUP, LANE, MEMBER, THREADS, WARP, instruction, mma

_MOST_SHARED_BYTES = 227 << 10
_COLLECTIVE = "bar", "mma", "shfl", "ldmatrix", "stmatrix"
_ARRAY_BITS = 40
"""A global address is an array's number, from 1, and then this many bits of offset."""


class Fault(Exception):
    """The kernel did what is undefined on a chip."""


def run_kernel(ptx, arrays, grid, shared_bytes=_MOST_SHARED_BYTES):
    """Runs a grid's blocks in turn. `arrays` are the kernel's arguments and results, changed in place."""
    program, labels = _parse(ptx)
    memory = [array.reshape(-1).view(np.uint8) for array in arrays]
    with np.errstate(all="ignore"):
        for index in np.ndindex(grid):
            _Block(memory, shared_bytes, index[::-1]).run(program, labels)


def _parse(ptx):
    """Each instruction's predicate, the parts of its name and its operands, and each label's place."""
    body = re.sub(r"//.*|\.loc\s.*", "", ptx[ptx.index("$L__func_begin0:") : ptx.index("$L__func_end0:")])
    program, labels = [], {}
    for statement in re.sub(r"([$\w]+):\s", r";\1:;", body).split(";"):
        statement = statement.strip().lstrip("{} \t\n")
        if statement.endswith(":"):
            labels[statement[:-1]] = len(program)
        elif statement.startswith(".branchtargets"):
            labels[next(reversed(labels))] = re.findall(r"\$\w+", statement)
        elif statement and not statement.startswith("."):
            guard, name, rest = re.fullmatch(r"(?:@(\S+)\s+)?(\S+)\s*(.*)", statement, re.DOTALL).groups()
            operands = [re.findall(r"[^\s,{}]+", x) for x in re.findall(r"\{.*?\}|[^\s,]+", rest, re.DOTALL)]
            program.append((guard, name.split("."), *operands))
    # JAX 0.11's stores first load the old values, which nothing uses, so no race is in them.
    mentions = Counter(re.findall(r"%\w+", body))
    for place, (_, name, *operands) in enumerate(program):
        if name[0] == "ldmatrix" and all(mentions[result] == 1 for result in operands[0]):
            program[place] = None, ["fence"]
    return program, labels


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
    """Its threads run in step. After a branch that divides them, they meet again where they must."""

    def __init__(self, memory, shared_bytes, index):
        self.memory, self.shared = memory, _SharedMemory(shared_bytes)
        self.registers = {"%tid.x": np.arange(THREADS, dtype=np.uint64)}
        for axis, place in zip("xyz", index, strict=False):
            self.registers[f"%ctaid.{axis}"] = np.full(THREADS, place, np.uint64)
        self.groups = [[]]
        """Of copies in flight. The last is still open."""

    def run(self, program, labels):
        waiting = {0: np.ones(THREADS, bool)}
        while waiting:
            place = min(waiting, key=lambda place: (program[place][1][0] in _COLLECTIVE, place))
            threads = waiting.pop(place)
            guard, name, *operands = program[place]
            self.active = threads & self._is_set(guard) if guard else threads
            moves = [(place + 1, threads)]
            if name[0] in ("bra", "ret"):
                moves = [(place + 1, threads & ~self.active)]
                moves += [(labels[label], self.active) for (label,) in operands]
            elif name[0] == "brx":
                (index,), (table,) = operands
                moves = [
                    (labels[to], threads & (self._get(index) == n)) for n, to in enumerate(labels[table])
                ]
            elif self.active.any():
                execute = getattr(self, f"_{name[0]}", self._compute)
                try:
                    execute(name, *operands)
                except Exception as error:
                    error.add_note(f"In instruction {place}: {'.'.join(name)} {operands}")
                    raise
            for target, movers in moves:
                if movers.any():
                    waiting[target] = waiting.get(target, False) | movers

    def _get(self, operand):
        if operand.startswith("!"):
            return self._get(operand[1:]) ^ 1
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
        return self._get(predicate) & 1 == 1

    def _compute(self, name, result, *operands):
        self._set(*result, instruction(".".join(name), *(self._get(x) for (x,) in operands)))

    def _mov(self, name, results, sources):
        width = 1 if name[-1] == "pred" else int(name[-1][1:])
        each = width // len(sources)
        whole = sum((self._get(x) & 2**each - 1) << n * each for n, x in enumerate(sources))
        for n, result in enumerate(results):
            self._set(result, whole >> n * width // len(results) & 2 ** (width // len(results)) - 1)

    def _shfl(self, name, result, source, lane, *_):
        lane = self._get(*lane).astype(int) & 31
        self._set(*result, self._get(*source)[32 * WARP + {"bfly": LANE ^ lane, "idx": lane}[name[2]]])

    def _elect(self, name, results, mask):
        self._set(results[0].partition("|")[2], LANE == 0)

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
        return places, WARP[self.active]

    def _ld(self, name, results, address):
        if name[1].startswith("param"):
            number = int(address[0].strip("[]").rpartition("_")[2]) + 1
            self._set(*results, np.full(THREADS, number << _ARRAY_BITS))
            return
        dtype = np.dtype(f"{'int' if name[-1][0] == 's' else 'uint'}{name[-1][1:]}")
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
            first = 32 * WARP + 8 * n
            if "trans" in name:
                pair = [rows[first + 2 * MEMBER + half, 2 * GROUP] for half in range(2)]
            else:
                pair = [rows[first + GROUP, 4 * MEMBER + 2 * half] for half in range(2)]
            yield self._in_shared(np.stack([place + byte for place in pair for byte in range(2)], axis=1))

    def _ldmatrix(self, name, results, address):
        for result, places in zip(results, self._matrix_places(name, address, len(results)), strict=True):
            self._set(result, self.shared.read(*places).view(np.uint32)[:, 0])

    def _stmatrix(self, name, address, sources):
        for source, places in zip(sources, self._matrix_places(name, address, len(sources)), strict=True):
            self.shared.write(*places, self._get(source).astype(np.uint32)[:, None].view(np.uint8))

    def _mma(self, name, results, lhs, rhs, sums):
        assert name[3:7] == ["m16n8k16", "row", "col", "f32"] and self.active.all()
        fragments = ([self._get(x) for x in registers] for registers in (lhs, rhs, sums))
        for result, bits in zip(results, mma(name[7], *fragments), strict=True):
            self._set(result, bits)
