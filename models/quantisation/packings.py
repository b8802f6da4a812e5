"""The ways in which files lay out a quantised weight, each read as the common layout of `scheme.py`."""

import abc
import dataclasses
from collections.abc import Collection
from typing import NamedTuple, Self

import numpy as np

from hybridserve.models.checkpoint.tensors import Region, Tensors
from hybridserve.models.quantisation.scheme import (
    E2M1,
    FP8,
    INT8,
    UINT4,
    WHOLE_ROW,
    Role,
    Scheme,
    cells_over,
    in_cells,
)

OPTIONAL_LEAVES = "weight_shape", "g_idx"
"""They only repeat what the config says."""
BY_CHANNEL = 1, WHOLE_ROW
_SCALE_TYPES = "float32", "float16", "bfloat16"
_PLAIN_ORDER, _AWQ_ORDER = tuple(range(8)), (0, 2, 4, 6, 1, 3, 5, 7)
"""Which of its eight numbers each nibble of a word holds, from the lowest."""
_BAND = 64
"""The rows that are transposed at once, so that they stay in the processor's cache."""


class Expected(NamedTuple):
    """What a file must hold under one name, for each expert if there are any."""

    shapes: tuple[tuple[int, ...], ...]
    dtypes: tuple[str, ...]


_ONE_FLOAT = Expected(((), (1,), (1, 1)), _SCALE_TYPES)


class Module(NamedTuple):
    """One module's tensors in a file."""

    tensors: Tensors
    name: str
    experts: Region
    """Those to read. It has no dimension for a lone matrix."""

    def has(self, leaf: str) -> bool:
        return f"{self.name}.{leaf}" in self.tensors.shapes

    def read(self, leaf: str, *spans: range) -> np.ndarray:
        """The dimensions after `spans` are read whole."""
        name = f"{self.name}.{leaf}"
        rest = map(range, self.tensors.shapes[name][len(self.experts) + len(spans) :])
        return self.tensors.read(name, (*self.experts, *spans, *rest))

    def matrix(self, leaf: str) -> np.ndarray:
        """A whole tensor in float32, with two dimensions after the experts' however many it is stored in."""
        values, depth = self.read(leaf).astype(np.float32), len(self.experts)
        return values.reshape(*values.shape[:depth], *(values.shape[depth : depth + 1] or [1]), -1)

    def for_rows(self, leaf: str, rows: range) -> np.ndarray:
        """Repeats a tensor's single value for each row."""
        return self.matrix(leaf).repeat(len(rows), -2)


class Packing(abc.ABC):
    """How a file lays out one quantised weight."""

    @property
    @abc.abstractmethod
    def scheme(self) -> Scheme:
        """Its scales have the type that is usual in this format."""

    @abc.abstractmethod
    def size(self, rows: int, columns: int) -> tuple[int, int]:
        """The outputs and inputs, from the shape of the stored weights."""

    @abc.abstractmethod
    def expected(self, outputs: int, inputs: int) -> dict[str, Expected]:
        """The module's tensors, by the last word of their names. The weights come first, then the scales."""

    @property
    def leaves(self) -> list[str]:
        """The keys of `expected`, which no size changes."""
        return list(self.expected(0, 0))

    def spelled_as(self, leaves: Collection[str]) -> Self:
        """Where a format has several names for a tensor, takes the one that a module has."""
        return self

    @abc.abstractmethod
    def read(self, module: Module, role: Role, rows: range, columns: range) -> np.ndarray:
        """A region of one tensor of the common layout."""


@dataclasses.dataclass(frozen=True)
class Bytes(Packing):
    """FP8 or int8, one weight to an element."""

    dtype: str
    cell: tuple[int, int] | None = None
    """The outputs and inputs that share a scale. With None, the whole tensor does."""
    scales: str = "weight_scale"

    @property
    def scheme(self) -> Scheme:
        return _eight_bits(self.dtype, self.cell or BY_CHANNEL)

    def size(self, rows: int, columns: int) -> tuple[int, int]:
        return rows, columns

    def expected(self, outputs: int, inputs: int) -> dict[str, Expected]:
        scales = _ONE_FLOAT
        if self.cell:
            rows, columns = in_cells((outputs, inputs), self.cell)
            as_in_modelopt = (rows,) if self.cell == BY_CHANNEL else (rows, 1, columns, 1)
            scales = Expected(((rows, columns), as_in_modelopt), _SCALE_TYPES)
        return {"weight": Expected(((outputs, inputs),), (self.dtype,)), self.scales: scales}

    def spelled_as(self, leaves: Collection[str]) -> Self:
        """Modules that were copied from a block-FP8 release keep its name for their scales."""
        is_copied = self.dtype == FP8 and self.scheme.block and "weight_scale_inv" in leaves
        return dataclasses.replace(self, scales="weight_scale_inv") if is_copied else self

    def read(self, module: Module, role: Role, rows: range, columns: range) -> np.ndarray:
        if role == "weights":
            return module.read("weight", rows, columns)
        if self.cell:
            return module.matrix(self.scales)[..., rows.start : rows.stop, columns.start : columns.stop]
        return module.for_rows(self.scales, rows)


def _eight_bits(dtype: str, cell: tuple[int, int]) -> Scheme:
    return Scheme(dtype, row_scales=True) if cell == BY_CHANNEL else Scheme(dtype, cell)


@dataclasses.dataclass(frozen=True)
class Nvfp4(Packing):
    """E2M1 with an FP8 scale for each 16 inputs, and a global scale."""

    weights: str
    global_scale: str
    divides: bool = False
    """Whether the global scale divides the weights."""

    GROUP = 16

    @property
    def scheme(self) -> Scheme:
        return Scheme(E2M1, (1, self.GROUP), FP8, row_scales=True)

    def size(self, rows: int, columns: int) -> tuple[int, int]:
        return rows, 2 * columns

    def expected(self, outputs: int, inputs: int) -> dict[str, Expected]:
        return {
            self.weights: Expected(((outputs, inputs // 2),), ("uint8",)),
            "weight_scale": Expected(((outputs, -(-inputs // self.GROUP)),), (FP8,)),
            self.global_scale: _ONE_FLOAT,
        }

    def read(self, module: Module, role: Role, rows: range, columns: range) -> np.ndarray:
        if role != "row_scales":
            return module.read(self.weights if role == "weights" else "weight_scale", rows, columns)
        scales = module.for_rows(self.global_scale, rows)
        with np.errstate(divide="ignore"):  # an infinite scale is refused by name
            return 1 / scales if self.divides else scales


@dataclasses.dataclass(frozen=True)
class _InWords(Packing):
    """Unsigned integers in 32-bit words. They have four bits, or eight if they are symmetric."""

    group: int
    symmetric: bool
    bits: int = 4

    @property
    def scheme(self) -> Scheme:
        if self.bits == 8:
            return _eight_bits(INT8, (1, self.group))
        return Scheme(UINT4, (1, self.group), "float16", zeros=not self.symmetric)

    @property
    def _in_a_word(self) -> int:
        return 32 // self.bits

    def _groups(self, inputs: int) -> int:
        return -(-inputs // self.group)

    def _as_weights(self, words: np.ndarray, columns: range) -> np.ndarray:
        """Words along the inputs are the common layout's bytes, but for the sign of eight bits."""
        stored = _cut(words.view(np.uint8), columns, 4)
        return stored if self.bits == 4 else (stored ^ np.uint8(128)).view(np.int8)

    def _as_scales(self, scales: np.ndarray) -> np.ndarray:
        return scales if self.bits == 4 else scales.astype(np.float32)


@dataclasses.dataclass(frozen=True)
class PackQuantized(_InWords):
    """The packed integers of compressed-tensors."""

    def size(self, rows: int, columns: int) -> tuple[int, int]:
        return rows, self._in_a_word * columns

    def expected(self, outputs: int, inputs: int) -> dict[str, Expected]:
        groups = self._groups(inputs)
        zeros = {"weight_zero_point": Expected(((-(-outputs // 8), groups),), ("int32",))}
        return {
            "weight_packed": Expected(((outputs, inputs // self._in_a_word),), ("int32",)),
            "weight_scale": Expected(((outputs, groups),), _SCALE_TYPES),
            "weight_shape": Expected(((2,),), ("int64", "int32")),
        } | ({} if self.symmetric else zeros)

    def read(self, module: Module, role: Role, rows: range, columns: range) -> np.ndarray:
        if role == "weights":
            return self._as_weights(module.read("weight_packed", rows, cells_over(columns, 4)), columns)
        if role != "zeros":
            return self._as_scales(module.read("weight_scale", rows, columns))
        words = module.read("weight_zero_point", cells_over(rows, 8), columns).swapaxes(-1, -2)
        return _cut(_nibbles(words, _PLAIN_ORDER), rows, 8).swapaxes(-1, -2)


@dataclasses.dataclass(frozen=True)
class _Transposed(_InWords):
    """What GPTQ and AWQ share: scales and zero points that have the outputs last."""

    def read(self, module: Module, role: Role, rows: range, columns: range) -> np.ndarray:
        if role == "weights":
            return self._weights(module, rows, columns)
        zeros = module.read("qzeros", columns, cells_over(rows, self._in_a_word)).view(np.uint32)
        if role == "zeros":
            return _cut(self._unpacked_zeros(zeros), rows, 8).swapaxes(-1, -2)
        if self.symmetric:
            self._require_centred(module, zeros)
        return self._as_scales(module.read("scales", columns, rows).swapaxes(-1, -2))

    def _require_centred(self, module: Module, zeros: np.ndarray) -> None:
        """Symmetric files store the middle value or one less, not always as `checkpoint_format` says."""
        middle, ones = 1 << self.bits - 1, 0xFFFFFFFF // (2**self.bits - 1)
        if not ((zeros == middle * ones) | (zeros == (middle - 1) * ones)).all():
            raise ValueError(
                f"The checkpoint is said to be symmetric, but {module.name}.qzeros has other zero points "
                f"than {middle}. Its config may give the wrong sym."
            )

    def _expected(self, weights: tuple[int, int], outputs: int, inputs: int) -> dict[str, Expected]:
        return {
            "qweight": Expected((weights,), ("int32",)),
            "scales": Expected(((self._groups(inputs), outputs),), _SCALE_TYPES),
            "qzeros": Expected(((self._groups(inputs), -(-outputs // self._in_a_word)),), ("int32",)),
        }

    @abc.abstractmethod
    def _weights(self, module: Module, rows: range, columns: range) -> np.ndarray: ...

    @abc.abstractmethod
    def _unpacked_zeros(self, words: np.ndarray) -> np.ndarray: ...


@dataclasses.dataclass(frozen=True)
class Gptq(_Transposed):
    """Packed along the inputs, so that transposing its words gives the common layout."""

    zeros_less_one: bool = True
    """As in version 1."""

    def size(self, rows: int, columns: int) -> tuple[int, int]:
        return columns, self._in_a_word * rows

    def expected(self, outputs: int, inputs: int) -> dict[str, Expected]:
        groups = Expected(((inputs,),), ("int32", "int64"))
        return self._expected((inputs // self._in_a_word, outputs), outputs, inputs) | {"g_idx": groups}

    def _weights(self, module: Module, rows: range, columns: range) -> np.ndarray:
        inputs = range(columns.start * 8 // self.bits, columns.stop * 8 // self.bits)
        if module.has("g_idx") and (module.read("g_idx", inputs) != np.array(inputs) // self.group).any():
            raise ValueError(
                f"{module.name}.g_idx puts the inputs in another order, as desc_act does. "
                "That is not supported; use a checkpoint that was made without desc_act."
            )
        words = module.read("qweight", cells_over(columns, 4), rows)
        out = np.empty(words.swapaxes(-1, -2).shape, np.int32)
        for expert in np.ndindex(words.shape[:-2]):
            for start in range(0, words.shape[-2], _BAND):
                out[expert][:, start : start + _BAND] = words[expert][start : start + _BAND].T
        return self._as_weights(out, columns)

    def _unpacked_zeros(self, words: np.ndarray) -> np.ndarray:
        # Ones were subtracted from the whole word, so a zero point of 0 has borrowed from its neighbour.
        return _nibbles(words + np.uint32(0x11111111 * self.zeros_less_one), _PLAIN_ORDER)


@dataclasses.dataclass(frozen=True)
class Awq(_Transposed):
    """Four bits, packed along the outputs in an order of its own."""

    def size(self, rows: int, columns: int) -> tuple[int, int]:
        return 8 * columns, rows

    def expected(self, outputs: int, inputs: int) -> dict[str, Expected]:
        return self._expected((inputs, outputs // 8), outputs, inputs)

    def _weights(self, module: Module, rows: range, columns: range) -> np.ndarray:
        words = module.read("qweight", range(2 * columns.start, 2 * columns.stop), cells_over(rows, 8))
        *experts, _, count = words.shape
        out = np.empty((*experts, count, 8, len(columns)), np.uint8)
        for expert in np.ndindex(*experts):
            for start in range(0, len(columns), _BAND):
                band = words[expert][2 * start : 2 * (start + _BAND)].view(np.uint32)
                even, odd, low = band[::2], band[1::2], np.uint32(0x0F0F0F0F)
                # Each byte of these has one output's nibbles for two inputs.
                halves = even & low | (odd & low) << 4, even >> 4 & low | odd & ~low
                for half, pairs in enumerate(halves):
                    by_output = pairs.view(np.uint8).reshape(len(pairs), count, 4).transpose(1, 2, 0)
                    for byte, output in enumerate(_AWQ_ORDER[half::2]):
                        out[expert][:, output, start : start + _BAND] = by_output[:, byte]
        by_row = out.reshape(*experts, 8 * count, len(columns))
        return _cut(by_row.swapaxes(-1, -2), rows, 8).swapaxes(-1, -2)

    def _unpacked_zeros(self, words: np.ndarray) -> np.ndarray:
        return _nibbles(words, _AWQ_ORDER)


def _nibbles(words: np.ndarray, order: tuple[int, ...]) -> np.ndarray:
    """Unpacks the last dimension, into a byte for each number."""
    shifts = (4 * np.argsort(order)).astype(words.dtype)
    return (words[..., None] >> shifts & 15).astype(np.uint8).reshape(*words.shape[:-1], 8 * words.shape[-1])


def _cut(values: np.ndarray, span: range, size: int) -> np.ndarray:
    """Cuts the last dimension down to `span`, from the whole cells of that size which cover it."""
    return values[..., span.start % size :][..., : len(span)]
