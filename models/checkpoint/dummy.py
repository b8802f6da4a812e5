"""Random weights for `load_format="dummy"`. They are the same however they are sliced over devices."""

import zlib
from collections.abc import Mapping

import numpy as np

from hybridserve.models.checkpoint.tensors import Region, slices

SPREAD = 0.02
QUANTISED_SPREAD = 24.0
"""This standard deviation fills int8's range without leaving it."""

_STRIDES = 3_001, 1_009, 10_007, 37, 1
_STARTS = 1_000_003


class RandomTensors:
    """Random tensors whose rows are overlapping runs of one short draw, since a full draw takes minutes."""

    def __init__(
        self, tensors: Mapping[str, tuple[tuple[int, ...], str, float, float]], noise: np.ndarray
    ) -> None:
        """Each tensor has a shape, a type, a mean and a spread."""
        self.shapes = {name: tensor[0] for name, tensor in tensors.items()}
        self.dtypes = {name: tensor[1] for name, tensor in tensors.items()}
        self._tensors, self._noise = tensors, noise

    def read(self, name: str, index: Region) -> np.ndarray:
        shape, dtype, mean, spread = self._tensors[name]
        strides = np.array(_STRIDES[-len(shape) :])
        start, length = zlib.crc32(name.encode()) % _STARTS, int(np.dot(np.array(shape) - 1, strides)) + 1
        period = self._noise.take(np.arange(start, start + min(length, _STARTS)), mode="wrap")
        run = np.resize((mean + spread * period).astype(dtype), length)
        rows = np.ndarray(shape, dtype, run.view(np.uint8), strides=tuple(strides * run.itemsize))
        return rows[slices(index)]


def draw_noise(seed: int) -> np.ndarray:
    return np.random.default_rng(seed).standard_normal(_STARTS, np.float32).clip(-5, 5)
