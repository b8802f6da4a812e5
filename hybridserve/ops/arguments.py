"""Checks an op's arrays against the shapes in its signature."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

_ACTIVATIONS = "float32", "bfloat16", "float16"


class Sizes:
    """The size of each named dimension, as the first array that has it gives it."""

    def __init__(self, **known: int) -> None:
        self._sizes = known

    def __getitem__(self, dimension: str) -> int:
        return self._sizes[dimension]

    def check(self, name: str, array: Any, shape: str, kind: type = jnp.floating) -> None:
        if not isinstance(array, jax.Array | np.ndarray):
            raise ValueError(f"{name} must be a JAX or NumPy array, not {type(array).__name__}.")
        if not jnp.issubdtype(array.dtype, kind):
            raise ValueError(f"{name} must have a type that is {kind.__name__}, not {array.dtype}.")
        dimensions = shape.split()
        given = dict(zip(dimensions, array.shape, strict=False))
        if array.ndim != len(dimensions) or any(self._sizes.get(d, n) != n for d, n in given.items()):
            wanted = ", ".join(f"{d}={self._sizes[d]}" if d in self._sizes else d for d in dimensions)
            raise ValueError(f"{name} must have the shape [{wanted}], not {list(array.shape)}.")
        if empty := [dimension for dimension, size in given.items() if not size]:
            raise ValueError(f"{name} is empty: its {empty[0]} is 0.")
        self._sizes |= given

    def check_optional(self, name: str, array: Any, shape: str) -> None:
        if array is not None:
            self.check(name, array, shape)

    def check_multiple(self, many: str, few: str) -> None:
        if self[many] % self[few]:
            raise ValueError(f"{many} ({self[many]}) must be a multiple of {few} ({self[few]}).")


def require_one_type(**arrays: Any) -> None:
    types = {jax.dtypes.canonicalize_dtype(array.dtype).name for array in arrays.values()}
    if len(types) > 1 or not types <= {*_ACTIVATIONS}:
        given = ", ".join(f"{name} is {array.dtype}" for name, array in arrays.items())
        raise ValueError(f"The inputs must have one type, float32, bfloat16 or float16, but {given}.")
