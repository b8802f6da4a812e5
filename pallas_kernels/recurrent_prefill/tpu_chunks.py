"""Each rule's algebra for one chunk of tokens on a TPU: `rule(state, q, k, v, *gates) -> (state, out)`.

In the delta rule and KDA, token i adds `beta[i] * error[i] * k[i]` to the state, where `error[i]` is its
value less what the state already predicts for its key. Each error depends linearly on those before it, so
one triangular inverse gives them all. Mamba-2 adds the value itself, and needs none.
"""

import functools
import math
from typing import Any

import jax
import jax.numpy as jnp
from jax.experimental.pallas import tpu as pltpu
from jaxtyping import Array, Float

from hybridserve.pallas_kernels.common.mosaic_tpu import LANES, iota, matmul

type State = Float[Array, "heads value_dim key_dim"]
type Tile = Float[Array, "chunk channels"]
"""The heads lie side by side."""

_LEAST_LOG_DECAY = -64.0
_LOG_DECAY_GRID = 2.0**-8


def summable(g: Array, dtype: Any) -> list[Array]:
    """The log of a head's decay, in the parts that `delta` and `mamba2` take as their first gates.

    Decays come from differences of running sums, which lose digits as the sums grow: too many for
    float32. There, sums of a coarse part are exact, and sums of a fine part stay small.
    """
    g = jnp.maximum(g, _LEAST_LOG_DECAY)
    if dtype != jnp.float32:
        return [g]
    coarse = jnp.round(g / _LOG_DECAY_GRID) * _LOG_DECAY_GRID
    return [coarse, g - coarse]


def heads_abreast(group: int, value_dim: int) -> int:
    """How many of a group's heads it takes to fill whole registers."""
    return math.gcd(group, LANES // math.gcd(value_dim, LANES))


def delta(
    state: State, q: Tile, k: Tile, v: Tile, gates: Float[Array, "heads g_and_beta chunk"]
) -> tuple[State, Tile]:
    (heads, _, key_dim), chunk = state.shape, len(v)
    product = functools.partial(matmul, dtype=v.dtype)
    q, k, beta_at = _split(q, key_dim), _split(k, key_dim), gates.shape[1] - 1
    since_start, between, kept = _head_decays(gates[:, :beta_at])
    strength = between * gates[:, beta_at:]  # how much of token j's error is left at token i
    probes = jnp.concatenate([q, k], axis=1)
    overlaps = _spread(product("hik,hjk->hij", probes, k), heads) * _twice(strength)
    recalled = product("hik,hvk->hiv", _spread(probes, heads), state) * _twice(since_start)
    errors, out = _correct(v, recalled, overlaps)
    added = product("hvj,hjk->hvk", errors * strength[:, chunk - 1 :], _spread(k, heads))
    return state * kept + added, out


def kda(
    state: State, q: Tile, k: Tile, v: Tile, g: Tile, beta: Float[Array, "heads 1 chunk"]
) -> tuple[State, Tile]:
    product = functools.partial(matmul, dtype=v.dtype)
    q, k, g = (_split(x.astype(jnp.float32), state.shape[2]) for x in (q, k, g))
    overlaps, since_start, to_end, kept = _by_halves(q, k, jnp.exp(g), v.dtype)
    recalled = product("hik,hvk->hiv", jnp.concatenate([q, k], axis=1) * _twice(since_start), state)
    errors, out = _correct(v, recalled, overlaps * beta)
    return state * kept + product("hvj,hjk->hvk", errors * beta, k * to_end), out


def mamba2(
    state: State, q: Tile, k: Tile, v: Tile, g: Float[Array, "heads parts chunk"]
) -> tuple[State, Tile]:
    """A group's heads are one tall matrix to the products with the state, since they share `q` and `k`."""
    (heads, value_dim, key_dim), chunk = state.shape, len(v)
    product = functools.partial(matmul, dtype=v.dtype)
    q, k = _split(q, key_dim), _split(k, key_dim)
    abreast = heads_abreast(heads // len(k), value_dim)
    values = _split(v, abreast * value_dim)
    since_start, between, kept = _head_decays(g)

    def own_lanes(x: Float[Array, "heads chunk lanes"]) -> Tile:
        """Selects each head's channels, which is cheaper than moving them across lanes."""
        x = x.reshape(len(values), abreast, chunk, -1)
        tiles = jnp.broadcast_to(x[:, 0], values.shape)
        for head in range(1, abreast):
            tiles = jnp.where(iota(values.shape, 2) >= head * value_dim, x[:, head], tiles)
        return _join(tiles)

    overlaps = _spread(product("gik,gjk->gij", q, k), heads) * between
    within = product("pij,pjv->piv", overlaps.reshape(len(values), -1, chunk), values)
    recalled = product("gik,gvk->giv", q, state.reshape(len(k), -1, key_dim))
    columns = values.swapaxes(1, 2).astype(jnp.float32).reshape(heads, value_dim, chunk)
    added = product("gvj,gjk->gvk", (columns * between[:, chunk - 1 :]).reshape(len(k), -1, chunk), k)
    out = own_lanes(since_start) * _join(recalled) + own_lanes(within)
    return state * kept + added.reshape(state.shape), out


def _correct(
    v: Tile, recalled: Float[Array, "heads 2*chunk value_dim"], overlaps: Float[Array, "heads 2*chunk chunk"]
) -> tuple[Float[Array, "heads value_dim chunk"], Tile]:
    """Errors and outputs, from what the queries and then the keys read of the state and of each error."""
    product, chunk = functools.partial(matmul, "hij,hjv->hiv", dtype=v.dtype), len(v)
    inverse = _invert_unit_lower(overlaps[:, chunk:], v.dtype)
    errors = product(inverse, _split(v, recalled.shape[2]) - recalled[:, chunk:])
    return errors.swapaxes(1, 2), _join(recalled[:, :chunk] + product(overlaps[:, :chunk], errors))


def _head_decays(
    g: Float[Array, "heads parts chunk"],
) -> tuple[Float[Array, "heads chunk 1"], Float[Array, "heads chunk chunk"], Float[Array, "heads 1 1"]]:
    """The decay to each token i from the start, to i from each token j (0 for later j), and in all."""
    square = 1, g.shape[2], g.shape[2]
    i, j = iota(square, 1), iota(square, 2)

    def sums(part: Array) -> tuple[Array, Array, Array]:
        up_to_i = jnp.sum(jnp.where(j <= i, part, 0), axis=2, keepdims=True)
        up_to_j = jnp.sum(jnp.where(j == i, up_to_i, 0), axis=1, keepdims=True)
        return up_to_i, up_to_i - up_to_j, jnp.sum(part, axis=2, keepdims=True)

    by_part = [sums(g[:, part : part + 1]) for part in range(g.shape[1])]
    since_start, between, whole = (sum(others, first) for first, *others in zip(*by_part, strict=True))
    return jnp.exp(since_start), jnp.exp(jnp.where(j <= i, between, -jnp.inf)), jnp.exp(whole)


def _by_halves(
    q: Float[Array, "heads chunk key_dim"], k: Array, decay: Array, dtype: Any
) -> tuple[Float[Array, "heads 2*chunk chunk"], Array, Array, Float[Array, "heads 1 key_dim"]]:
    """Queries and then keys against the decayed keys, and the decays from the start, to the end and in all.

    A channel's decay has to go inside the product, where its inverse would overflow. So blocks of tokens
    double in size, and where two join, the earlier one's keys decay to the join and the later one's probes
    decay from it. Every factor is a product of decays, so none exceeds 1 and nothing cancels.
    """
    chunk = k.shape[1]
    square, token = (1, chunk, chunk), iota((1, *k.shape[1:]), 1)
    i, j = iota(square, 1), iota(square, 2)
    diagonal = jnp.where(i == j, jnp.sum(q * k, axis=2, keepdims=True), 0)
    overlaps = jnp.concatenate([diagonal, jnp.zeros_like(diagonal)], axis=1)
    joining = _twice(_joining_bits(chunk))
    since_start, to_end, whole = decay, jnp.ones_like(decay), decay  # each within its token's block
    for level in range(chunk.bit_length() - 1):
        size = 1 << level
        probes = jnp.concatenate([q * since_start, k * since_start], axis=1)
        across = matmul("hik,hjk->hij", probes, k * to_end, dtype)
        overlaps = jnp.where(joining >> level == 1, across, overlaps)
        is_later = token & size != 0
        earlier, later = pltpu.roll(whole, size, 1), pltpu.roll(whole, chunk - size, 1)
        since_start = jnp.where(is_later, since_start * earlier, since_start)
        to_end = jnp.where(is_later, to_end, to_end * later)
        whole *= jnp.where(is_later, earlier, later)
    return overlaps, since_start, to_end, whole[:, :1]


def _joining_bits(chunk: int) -> Array:
    """Below the diagonal, the highest bit of entry (i, j) is the size of the two blocks that it joins."""
    i, j = iota((1, chunk, chunk), 1), iota((1, chunk, chunk), 2)
    return jnp.where(j < i, i ^ j, 0)


def _invert_unit_lower(lower: Float[Array, "heads chunk chunk"], dtype: Any) -> Array:
    """The inverse of the identity plus the part of `lower` below its diagonal.

    Each round doubles the size of the diagonal blocks that are inverted. All that it keeps is a
    part of the result, and so stays bounded, where powers of `lower` explode if keys repeat.
    """
    square = 1, *lower.shape[1:]
    i, j = iota(square, 1), iota(square, 2)
    joining = _joining_bits(square[1])
    product = functools.partial(matmul, "hij,hjk->hik", dtype=dtype)
    negated = (-lower).astype(dtype)

    def double(level: Array, inverse: Array) -> Array:
        joined = product(product(inverse, negated), inverse)
        return jnp.where(joining >> level == 1, joined.astype(dtype), inverse)

    pairs = jnp.where(joining == 1, negated, (i == j).astype(jnp.float32).astype(dtype))
    return jax.lax.fori_loop(1, square[1].bit_length() - 1, double, pairs, unroll=True)


def _split(x: Tile, width: int) -> Float[Array, "pieces chunk width"]:
    return jnp.stack(jnp.split(x, x.shape[1] // width, axis=1))


def _join(x: Float[Array, "pieces chunk width"]) -> Tile:
    return jnp.concatenate([x[piece] for piece in range(len(x))], axis=1)


def _spread(x: Float[Array, "key_heads rows columns"], heads: int) -> Float[Array, "heads rows columns"]:
    return jnp.broadcast_to(x[:, None], (len(x), heads // len(x), *x.shape[1:])).reshape(heads, *x.shape[1:])


def _twice(x: Float[Array, "heads chunk columns"]) -> Float[Array, "heads 2*chunk columns"]:
    """For the queries, and then for the keys."""
    return jnp.concatenate([x, x], axis=1)
