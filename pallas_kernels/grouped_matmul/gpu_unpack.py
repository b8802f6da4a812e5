"""Unpacks quantised weights in a GPU's registers, with instructions that every generation has.

A *word* is a 32-bit register, and a *pair* is a word of two numbers in the model's type, as the matrix unit
takes them. A narrow float becomes a wide one by moving its bits: its exponent then lacks the difference of
the two biases, and a multiplication by a power of two restores that, for subnormal numbers too.
"""

import dataclasses
from collections.abc import Callable
from typing import Any

import jax.numpy as jnp
import numpy as np

type Word = Any

_BOTH = 0x10001
"""Multiplying by it copies a word's low half to its high half."""
_SIGNS = 0x8000 * _BOTH
_AND_OR, _OR_AND = 0xEA, 0xA8
"""`lop3`'s tables for `a & b | c` and `(a | b) & c`."""
_SIGN_EXTENDED = 0x9180, 0xB3A2
"""`prmt`'s selectors that widen a word's first two bytes, and its last two, to 16 bits each."""
_E4M3_BIAS, _E4M3_DIGITS = 7, 3
_E2M1_BIAS, _E2M1_DIGITS = 1, 1
E2M1_SHORTFALL = 2**7
"""Unpacked E2M1 weights are this much too small, since the largest scale would otherwise overflow."""


@dataclasses.dataclass(frozen=True)
class Unpacker:
    dtype: np.dtype
    """bfloat16 or float16."""
    ptx: Callable[..., Word]
    """Issues an instruction, given its name and its operands. An integer operand is a constant."""

    def uint4(self, word: Word, scale: Word, zero: Word) -> list[Word]:
        """Pair i holds nibbles i and i + 4. `scale` is from `float_scale`, and `zero` from `zero`."""
        shifted = word, *(self.ptx("shr.u32", word, shift) for shift in (4, 8, 12))
        return [self._times(self._plus(self._whole(each, 0xF), zero), scale) for each in shifted]

    def e2m1(self, word: Word, scale: Word) -> list[Word]:
        """Pair i holds nibbles i and i + 4. `scale` is from `e2m1_scale`."""
        first, pairs = self._digits - _E2M1_DIGITS, []
        kept = _SIGNS | (7 << first) * _BOTH
        for each in word, self.ptx("shr.u32", word, 8):
            for low in 0, 4:
                nibbles = self.ptx("and.b32", each, (0xF << low) * _BOTH)
                # One copy of a nibble gives the magnitude, and another the sign.
                shifts = first - low, 12 - low
                if first + 4 <= 12:  # the copies do not overlap, so one product makes both
                    copies = self.ptx("mul.lo.u32", nibbles, sum(1 << shift for shift in shifts))
                    bits = self.ptx("and.b32", copies, kept)
                else:
                    magnitudes, signs = (self.ptx("shl.b32", nibbles, shift) for shift in shifts)
                    bits = self.ptx("lop3.b32", magnitudes, signs, kept, _OR_AND)
                pairs.append(self._times(bits, scale))
        return pairs

    def int8(self, word: Word, scale: Word) -> list[Word]:
        """`scale` is from `float_scale`. A byte is its low seven bits, less 128 if the eighth is set."""
        halves = (self.ptx("prmt.b32", word, word, selector) for selector in _SIGN_EXTENDED)
        return [
            self._times(self._plus(self._whole(each, 0x7F), self._whole(each, 0x80, _SIGNS)), scale)
            for each in halves
        ]

    def e4m3(self, word: Word, scale: Word) -> list[Word]:
        """`scale` is from `e4m3_scale`."""
        return [self._times(self._e4m3_bits(word, selector), scale) for selector in _SIGN_EXTENDED]

    def float_scale(self, scale: Word) -> Word:
        """`scale` holds a float32."""
        return self.ptx(f"cvt.rn.{self._pair_type}.f32", scale, scale)

    def e4m3_scale(self, scale: Word) -> Word:
        """`scale` holds a float32 of less than 256. It grows before it is rounded, as float16 needs."""
        factor = int(np.float32(2.0 ** (self._bias - _E4M3_BIAS)).view(np.uint32))
        return self.float_scale(self.ptx("mul.f32", scale, factor))

    def e2m1_scale(self, scale: Word) -> Word:
        """`scale`'s lowest byte is a number in FP8. One factor could not hold both powers of two."""
        number = self._times(self._e4m3_bits(scale, 0x8080), self._power_of_two(self._bias - _E4M3_BIAS))
        return self._times(number, self._pair(2.0 ** (self._bias - _E2M1_BIAS) / E2M1_SHORTFALL))

    def zero(self, zero: Word) -> Word:
        """`zero` holds an integer from 0 to 127."""
        return self.ptx("mad.lo.u32", zero, _BOTH, _SIGNS | self._power_of_two(self._digits))

    def as_nibbles_are_paired(self, pairs: list[Word]) -> list[Word]:
        """Rearranges eight consecutive numbers, so that pair i holds numbers i and i + 4."""
        return [self.ptx("prmt.b32", *pairs[i::2], selector) for i in (0, 1) for selector in (0x5410, 0x7632)]

    @property
    def _digits(self) -> int:
        return int(jnp.finfo(self.dtype).nmant)

    @property
    def _bias(self) -> int:
        return int(jnp.finfo(self.dtype).maxexp) - 1

    @property
    def _pair_type(self) -> str:
        return "bf16x2" if self.dtype == jnp.bfloat16 else "f16x2"

    def _pair(self, number: float) -> int:
        return int(np.array(number, self.dtype).view(np.uint16)) * _BOTH

    def _power_of_two(self, exponent: int) -> int:
        return self._pair(2.0**exponent)

    def _whole(self, word: Word, mask: int, signs: int = 0) -> Word:
        """Each half's masked bits as a number, plus the power of two from which a float counts in ones."""
        return self.ptx("lop3.b32", word, mask * _BOTH, signs | self._power_of_two(self._digits), _AND_OR)

    def _e4m3_bits(self, word: Word, selector: int) -> Word:
        shift = self._digits - _E4M3_DIGITS
        moved = self.ptx("shl.b32", self.ptx("prmt.b32", word, word, selector), shift)
        return self.ptx("and.b32", moved, _SIGNS | (0x7F << shift) * _BOTH)

    # Ampere's only arithmetic in bfloat16 is `fma`.
    def _times(self, pair: Word, factor: Word) -> Word:
        return self.ptx(f"fma.rn.{self._pair_type}", pair, factor, _SIGNS)

    def _plus(self, pair: Word, addend: Word) -> Word:
        return self.ptx(f"fma.rn.{self._pair_type}", pair, self._pair(1), addend)
