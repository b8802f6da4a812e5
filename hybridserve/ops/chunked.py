"""The recurrences of `linear_recurrence` over whole sequences, in an XLA form that has gradients.

The backward pass keeps one state for each chunk and computes the chunk again, so memory is linear in length.
"""

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float

from hybridserve.pallas_kernels.common.xla_recurrence import overlaps
from hybridserve.pallas_kernels.common.xla_support import product

CHUNK = 64

type State = Float[Array, "batch heads value_dim key_dim"]


@jax.jit
def recurrence(
    state: State,
    q: Float[Array, "batch length key_heads key_dim"],
    k: Float[Array, "batch length key_heads key_dim"],
    v: Float[Array, "batch length heads value_dim"],
    g: Float[Array, "batch length heads *key_dim"],
    beta: Float[Array, "batch length heads"] | None,
) -> tuple[State, Float[Array, "batch length heads value_dim"]]:
    """Returns the last state, in float32, and the outputs, in v's type."""
    batch, length, heads, _ = v.shape
    size = min(CHUNK, 1 << (length - 1).bit_length())

    def in_chunks(x: Array) -> Float[Array, "chunks batch heads size channels"]:
        # A token of zeros neither decays nor changes the state.
        x = jnp.pad(x.reshape(*x.shape[:3], -1), [(0, 0), (0, -length % size), (0, 0), (0, 0)])
        return x.reshape(batch, -1, size, *x.shape[2:]).transpose(1, 0, 3, 2, 4)

    def advance(state: State, inputs: tuple[Array | None, ...]) -> tuple[State, Array]:
        state, out = _chunk(state, *jax.tree.map(lambda x: x.astype(jnp.float32), inputs))
        return state, out.astype(v.dtype)

    chunks = jax.tree.map(in_chunks, (q, k, v, g, beta))
    for x in jax.tree.leaves(chunks):  # inside `shard_map`, a scan's carry must vary as its inputs do
        state += jnp.zeros_like(x, jnp.float32, shape=())
    state, out = jax.lax.scan(jax.checkpoint(advance, prevent_cse=False), state, chunks)
    return state, out.transpose(1, 0, 3, 2, 4).reshape(batch, -1, heads, v.shape[-1])[:, :length]


def _chunk(
    state: State,
    q: Float[Array, "batch key_heads size key_dim"],
    k: Float[Array, "batch key_heads size key_dim"],
    v: Float[Array, "batch heads size value_dim"],
    g: Float[Array, "batch heads size channels"],
    beta: Float[Array, "batch heads size 1"] | None,
) -> tuple[State, Array]:
    elapsed = jnp.cumsum(g, axis=2)
    probes = jnp.stack([q] if beta is None else [q, k], axis=2)
    overlap = _overlaps(probes, k, elapsed)
    probes, k = (jnp.repeat(x, v.shape[1] // x.shape[1], axis=1) for x in (probes, k))
    recalled = product("bhxck,bhvk->bhxcv", probes * jnp.exp(elapsed)[:, :, None], state)
    if beta is not None:
        v = _times(_inverse(jnp.tril(beta * overlap[:, :, 1], -1)), beta * (v - recalled[:, :, 1]))
    whole = elapsed[:, :, -1:]
    state = state * jnp.exp(whole) + product("bhcv,bhck->bhvk", v, k * jnp.exp(whole - elapsed))
    return state, recalled[:, :, 0] + _times(overlap[:, :, 0], v)


def _overlaps(probes: Array, keys: Array, elapsed: Array) -> Array:
    """With a decay for each channel, `overlaps` takes an absolute value, whose gradient is wrong at 0.

    So the decay's gradient goes through factors of exactly 1 on the probes and the keys.
    """
    if elapsed.shape[-1] == 1:
        return overlaps(probes, keys, elapsed)
    fixed = jax.lax.stop_gradient(elapsed)
    one = jnp.exp(elapsed - fixed)
    return overlaps(probes * one[:, :, None], keys / one, fixed)


@jax.custom_jvp
def _inverse(below: Float[Array, "*n size size"]) -> Float[Array, "*n size size"]:
    """Of the identity plus a strictly lower triangle. Each turn doubles the diagonal blocks that are done."""
    token = jnp.arange(size := below.shape[-1])

    def double(level: Array, inverse: Array) -> Array:
        joins = (token[:, None] ^ token) >> level == 1
        return inverse - _times(inverse, _times(jnp.where(joins, below, 0), inverse))

    pairs = jnp.eye(size, dtype=below.dtype) - jnp.where(token[:, None] ^ token == 1, below, 0)
    inverse: Array = jax.lax.fori_loop(1, (size - 1).bit_length(), double, pairs)
    return inverse


@_inverse.defjvp
def _inverse_jvp(primals: tuple[Array], tangents: tuple[Array]) -> tuple[Array, Array]:
    inverse = _inverse(*primals)
    return inverse, -_times(inverse, _times(*tangents, inverse))


def _times(a: Array, b: Array) -> Array:
    return product("...ij,...jk->...ik", a, b)
