"""The rows of an n-gram table, from a hash on 64 bits. JAX has only 32, so numbers are pairs of words."""

import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Int, UInt32

type Words = tuple[UInt32[Array, "T"], UInt32[Array, "T"]]
"""The low word, and the high one."""


def hashed_rows(
    tokens: Int[Array, "T longest"], multipliers: UInt32[Array, "longest 2"], head_rows: tuple[int, ...]
) -> Int[Array, "T heads"]:
    """`tokens` start at the latest. A head takes the XOR of some products, modulo its count of rows."""
    (low, high), *earlier = (_times(tokens[:, at], *multipliers[at]) for at in range(tokens.shape[1]))
    rows = []
    for words, moduli in zip(earlier, np.split(np.array(head_rows, np.uint32), len(earlier)), strict=True):
        low, high = low ^ words[0], high ^ words[1]
        rows.append(_remainders((low, high), moduli))
    return jnp.concatenate(rows, axis=1).astype(jnp.int32) + np.cumsum((0, *head_rows[:-1]), dtype=np.int32)


def _times(tokens: Array, low: Array, high: Array) -> Words:
    tokens = tokens.astype(jnp.uint32)
    (a0, a1), (b0, b1) = ((x & 0xFFFF, x >> 16) for x in (tokens, low))
    carried = a1 * b0 + (a0 * b0 >> 16)
    carry = a1 * b1 + (carried >> 16) + (a0 * b1 + (carried & 0xFFFF) >> 16)
    return tokens * low, tokens * high + carry


def _remainders(words: Words, moduli: np.ndarray) -> UInt32[Array, "T moduli"]:
    """Long division, by as many bits at a time as fit beside a remainder."""
    low, high = (word[:, None] for word in words)
    rest, step = high % moduli, 32 - int(moduli.max()).bit_length()
    for left in range(32, 0, -step):
        bits = min(step, left)
        rest = ((rest << bits) | ((low >> (left - bits)) & ((1 << bits) - 1))) % moduli
    return rest
