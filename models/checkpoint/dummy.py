"""Random weights for `load_format="dummy"`. They are the same however they are sliced over devices."""

import zlib
from collections.abc import Mapping

import numpy as np

from hybridserve.models.checkpoint.tensors import Region, slices
from hybridserve.models.quantisation.scheme import E2M1, UINT4, Role, Scheme
from hybridserve.models.quantisation.widening import DEFAULT_ZERO

SPREAD = 0.02
_BYTE_SPREAD = 24.0
"""This standard deviation fills int8's range without leaving it."""
_NIBBLE_SPREAD = 2.0

_STRIDES = 3_001, 1_009, 10_007, 37, 1
_STARTS = 1_000_003


class RandomTensors:
    """Random tensors whose rows are overlapping runs of one short draw, since a full draw takes minutes."""

    def __init__(
        self, tensors: Mapping[str, tuple[tuple[int, ...], str, float, float]], noise: np.ndarray
    ) -> None:
        """Each tensor has a shape, a type, a mean and a spread. A four-bit type gives two numbers a byte."""
        self.shapes = {name: tensor[0] for name, tensor in tensors.items()}
        self.dtypes = {name: "uint8" if t[1] in (UINT4, E2M1) else t[1] for name, t in tensors.items()}
        self._tensors, self._noise = tensors, noise

    def read(self, name: str, index: Region) -> np.ndarray:
        shape, dtype, mean, spread = self._tensors[name]
        strides = np.array(_STRIDES[-len(shape) :])
        start, length = zlib.crc32(name.encode()) % _STARTS, int(np.dot(np.array(shape) - 1, strides)) + 1
        period = self._noise.take(np.arange(start, start + min(length, _STARTS)), mode="wrap")
        run = np.resize(_as_stored(mean + spread * period, dtype), length)
        rows = np.ndarray(shape, run.dtype, run.view(np.uint8), strides=tuple(strides * run.itemsize))
        return rows[slices(index)]


def _as_stored(values: np.ndarray, dtype: str) -> np.ndarray:
    if dtype not in (UINT4, E2M1):
        return values.astype(dtype)
    nibbles = (np.rint(values).clip(1, 15) if dtype == UINT4 else values).astype(dtype).view(np.uint8) & 15
    pairs: np.ndarray = nibbles | np.roll(nibbles, len(nibbles) // 2) << 4
    return pairs


def distribution(scheme: Scheme, role: Role) -> tuple[str, float, float]:
    """The type, mean and spread of one of a quantised weight's arrays, such that the weight has `SPREAD`."""
    spread = _NIBBLE_SPREAD if scheme.is_four_bit else _BYTE_SPREAD
    if role == "weights":
        return scheme.dtype, DEFAULT_ZERO * (scheme.dtype == UINT4), spread
    if role == "zeros":
        return "uint8", DEFAULT_ZERO + 0.5, 0.3  # they are rounded down
    mean = 1.0 if role == "scales" and scheme.row_scales else SPREAD / spread
    return scheme.parts[role].dtype, mean, mean / 10


def draw_noise(seed: int) -> np.ndarray:
    return np.random.default_rng(seed).standard_normal(_STARTS, np.float32).clip(-5, 5)
