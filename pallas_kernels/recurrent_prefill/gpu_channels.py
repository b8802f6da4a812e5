"""The parallel pass's products for KDA, whose decay differs by key channel and so must go inside them.

The inverse of a decay would overflow. So two tokens each decay to the middle of the smallest aligned
block that holds both, and neither factor exceeds 1. That takes a product for each size of block.

Each exponent is a sum of g over a run of tokens, which the matrix units take as a product with ones and
zeros. Nothing cancels in such a sum, so g in float16 is enough: it moves no factor by more than 2e-4.
"""

from typing import NamedTuple

import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu
from jax.typing import DTypeLike
from jaxtyping import Array

from hybridserve.pallas_kernels.common.mosaic_gpu import store
from hybridserve.pallas_kernels.common.op import Ref
from hybridserve.pallas_kernels.recurrent_prefill.gpu_hardware import Hardware, Sum
from hybridserve.pallas_kernels.recurrent_prefill.gpu_tiles import (
    TILE,
    fine_type,
    in_columns,
    indices,
    keep_columns,
    keep_rows,
    stage,
    transposed,
)

_FORGETS_ALL = -1e4
_STRIP = 64


class Channels(NamedTuple):
    """One head's tile in shared memory."""

    q: Ref
    k: Ref
    g: Ref
    k_to_end: Ref
    runs: Ref
    """Room for the ones and zeros."""
    spare: Ref
    """Room for two strips of queries."""


def summable(g: Array, dtype: DTypeLike) -> Array:
    """`g` for a model of this type, made finite because other rows multiply it by zero."""
    return jnp.where(g > _FORGETS_ALL, g, _FORGETS_ALL).astype(fine_type(dtype))


def overlap_and_decay(
    hardware: Hardware, smem: Channels, start: Array, end: Array, levels: Array
) -> tuple[Array, Array]:
    """Q K' and K K', with each key decayed until the row's token. Only the lower triangles mean anything.

    It also decays `smem.q` and `smem.k` from each row's `start`, and fills `smem.k_to_end` up to its `end`.
    """
    row = indices(smem.runs.shape, 0)
    strips = [pl.ds(first, _STRIP) for first in range(0, smem.k.shape[1], _STRIP)]
    q, k, k_spare = ([ref.at[:, strip] for strip in strips] for ref in (smem.q, smem.k, smem.k_to_end))
    q_spare = [smem.spare.at[index, :, :_STRIP] for index in range(len(strips))]

    def decay(first: Array, last: Array, *moves: tuple[list[Ref], list[Ref]]) -> None:
        """Multiplies each row by its decay over the tokens from `first` up to `last`."""
        hardware.publish(smem.runs, keep_columns(plgpu.layout_cast(jnp.ones(row.shape), TILE), first, last))
        for index, strip in enumerate(strips):
            factors = jnp.exp(hardware.matmul(smem.runs, smem.g.at[:, strip]))
            for source, target in moves:
                stage(target[index], factors * plgpu.load(source[index], layout=TILE).astype(jnp.float32))
        hardware.commit()

    def join(level: Array, nearer: tuple[Array, Array]) -> tuple[Array, Array]:
        half = 1 << level
        middle = (row & (-2 * half)) + half
        decay(jnp.minimum(row + 1, middle), jnp.maximum(row + 1, middle), (q, q_spare), (k, k_spare))

        def multiply(queries: Sum, keys: Sum) -> tuple[Array, Array]:
            for query, key in zip(q_spare, k_spare, strict=True):
                hardware.multiply((queries, query, transposed(key)), (keys, key, transposed(key)))
            farther = in_columns(row.shape, 0, row & -half)
            return jnp.where(farther, queries.read(), nearer[0]), jnp.where(farther, keys.read(), nearer[1])

        return hardware.with_sums(multiply, row.shape, row.shape)

    undecayed = hardware.matmul(smem.q, transposed(smem.k))  # right on the diagonal, where K K' is not needed
    overlaps = lax.fori_loop(0, levels, join, (undecayed, undecayed))
    decay(row + 1, end, (k, k_spare))
    decay(start, row + 1, (q, q), (k, k))
    return overlaps


def store_chunk_decays(out_ref: Ref, g_ref: Ref, ends_ref: Ref, first: Array, end: Array) -> None:
    """Writes exp(G_last) at the first token of each chunk, from the tile's row `first` up to `end`."""

    def store_next(start: Array) -> Array:
        stop = ends_ref[start]
        g = plgpu.load(g_ref, layout=TILE).astype(jnp.float32)
        store(out_ref.at[start], jnp.exp(jnp.sum(keep_rows(g, start, stop), axis=0)))
        return stop

    lax.while_loop(lambda start: start < end, store_next, first)
