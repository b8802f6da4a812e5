"""The instructions that compute on registers alone."""

import operator

import ml_dtypes
import numpy as np

THREADS = 128
WARP, LANE = np.divmod(np.arange(THREADS), 32)
GROUP, MEMBER = np.divmod(LANE, 4)
"""The ISA's `groupID` and `threadID_in_group`."""
_FLOATS = {"f32": np.float32, "f16": np.float16, "bf16": ml_dtypes.bfloat16}
with np.errstate(invalid="ignore"):
    _BFLOAT16 = np.arange(1 << 16, dtype=np.uint16).view(ml_dtypes.bfloat16).astype(np.float64)
"""Converted beforehand, since XLA's threads, which may run a kernel, flush subnormal numbers to zero."""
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
    "lg2": np.log2,
    "tanh": np.tanh,
    "sqrt": np.sqrt,
    "rsqrt": lambda a: a**-0.5,
    "bfe": lambda a, start, length: a << 64 - start - length >> 64 - length,
}
_SKIPPING_NAN = {"min": np.fmin, "max": np.fmax}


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
        compare = _either_is_nan if suffixes[0] == "nan" else getattr(operator, suffixes[0])
        holds = compare(*(_numbers(each, suffixes[-1]) for each in operands[:2]))
        return _bits(_ARITHMETIC[suffixes[1]](holds, operands[2]) if operands[2:] else holds, "pred")
    source, target = suffixes[-1], suffixes[-2] if kind == "cvt" else suffixes[-1]
    if target.endswith("x2"):
        single, width = name.replace("x2", ""), 32 if target == "f32x2" else 16
        halves = [operands[:1], operands[1:]] if kind == "cvt" else [[x >> width for x in operands], operands]
        return instruction(single, *halves[0]) << width | instruction(single, *halves[1])
    numbers = [_numbers(each, source) for each in operands]
    if name == "clz.b32":
        return _bits(32 - np.frexp(numbers[0])[1], "u32")
    if "wide" in suffixes:
        target = f"{source[0]}{2 * int(source[1:])}"
        numbers[2:] = [_numbers(each, target) for each in operands[2:]]
    if "hi" in suffixes:
        return _bits((numbers[0].astype(object) * numbers[1] >> int(source[1:])) % (1 << 64), target)
    compute = _ARITHMETIC[kind] if "NaN" in suffixes else _SKIPPING_NAN.get(kind, _ARITHMETIC[kind])
    with np.errstate(all="ignore"):
        return _bits(compute(*numbers), target)


def _either_is_nan(a, b):
    return np.isnan(a) | np.isnan(b)


def _numbers(bits, kind):
    if kind == "bf16":
        return _BFLOAT16[bits & 0xFFFF]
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


def mma(kind, a, b, c):
    """m16n8k16, by the ISA's figures of its fragments."""
    left, right = np.zeros((4, 16, 16)), np.zeros((4, 16, 8))
    for i in range(8):
        row, column = GROUP + 8 * (i // 2 % 2), 2 * MEMBER + i % 2 + 8 * (i // 4)
        left[WARP, row, column] = _numbers(a[i // 2] >> 16 * (i % 2), kind)
    for i in range(4):
        right[WARP, 2 * MEMBER + i % 2 + 8 * (i // 2), GROUP] = _numbers(b[i // 2] >> 16 * (i % 2), kind)
    product = left @ right
    sums = (product[WARP, GROUP + 8 * (i // 2), 2 * MEMBER + i % 2] + _numbers(c[i], "f32") for i in range(4))
    return [_bits(each, "f32") for each in sums]
