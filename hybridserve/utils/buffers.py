"""Reads NumPy arrays that are stored one after another in a buffer of bytes."""

import math
from collections.abc import Buffer, Iterable, Sequence
from typing import Any

import ml_dtypes  # noqa: F401  (teaches NumPy bfloat16 and fp8)
import numpy as np

type Form = tuple[Sequence[int], str]
"""An array's shape and dtype."""

type Arrays = tuple[Any, ...]
"""NumPy's, or JAX's in pinned host memory."""


def size_of(forms: Iterable[Form]) -> int:
    """The arrays' total size in bytes."""
    return sum(math.prod(shape) * np.dtype(dtype).itemsize for shape, dtype in forms)


def cut_into_arrays(content: Buffer, forms: Iterable[Form]) -> tuple[np.ndarray, ...]:
    """Returns the arrays as views of `content`, without copying."""
    arrays, start = [], 0
    for shape, dtype in forms:
        arrays.append(np.frombuffer(content, dtype, math.prod(shape), start).reshape(shape))
        start += arrays[-1].nbytes
    return tuple(arrays)
