"""Turns the NumPy and JAX arrays that users pass into Python's own values, without importing either."""

import hashlib
import sys
from typing import Any


def is_array(value: Any) -> bool:
    return hasattr(value, "dtype") and hasattr(value, "shape")


def plain(name: str, value: Any) -> Any:
    """Returns an array as a number or a list, and any other value as it is.

    The array is read whole, since each element read from a device would be a transfer of its own.
    """
    if not is_array(value):
        return value
    if _is_typed_key(value):
        raise ValueError(f"{name} cannot be a PRNG key.")
    try:
        return value.tolist()
    except (TypeError, AttributeError) as error:  # a tracer under `jit`, or a mere shape
        raise ValueError(f"{name} must be an array that has values, not {value!r}.") from error


def plain_seed(value: Any) -> Any:
    """Like `plain`, but a PRNG key, typed or raw, becomes an integer too. `jax.random.key(7)` gives 7."""
    if not is_array(value):
        return value
    data = sys.modules["jax"].random.key_data(value) if _is_typed_key(value) else value
    if data.shape == ():
        return plain("seed", data)
    if str(data.dtype) != "uint32" or data.shape not in ((2,), (4,)):
        raise ValueError(
            f"seed must be one integer or one PRNG key, not an array of {value.dtype}{list(value.shape)}."
        )
    words = b"".join(word.to_bytes(4) for word in plain("seed", data))
    # The sampler's seeds have 64 bits. A longer key is hashed, since its halves can be equal.
    return int.from_bytes(words if len(words) == 8 else hashlib.sha256(words).digest()[:8])


def plain_dtype(value: Any) -> Any:
    """Returns a type such as `jnp.bfloat16`, or an array's `dtype`, as its name."""
    is_numpys = (numpy := sys.modules.get("numpy")) and isinstance(value, numpy.dtype)
    return value.name if is_numpys else value.__name__ if isinstance(value, type) else value


def _is_typed_key(array: Any) -> bool:
    return str(array.dtype).startswith("key<")
