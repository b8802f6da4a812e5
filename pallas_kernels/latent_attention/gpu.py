"""Latent attention in Mosaic GPU: `paged_attention`'s plan, ring and merge, with consumers of its own."""

import jax.numpy as jnp
from jaxtyping import Array

from hybridserve.pallas_kernels.common.gpus import Gpu
from hybridserve.pallas_kernels.common.qkv import Queries
from hybridserve.pallas_kernels.common.rows import BlockTable, Rows
from hybridserve.pallas_kernels.common.shapes import LatentShape
from hybridserve.pallas_kernels.latent_attention import gpu_consumers
from hybridserve.pallas_kernels.paged_attention.gpu import attend, unsupported_types
from hybridserve.pallas_kernels.paged_attention.gpu_kernel import TILE_WIDTH

_MAX_LATENT_DIM = 512
"""Two warpgroups' registers hold the running output."""
_MAX_CHANNELS = 576
"""Shared memory holds the queries and two steps' entries."""


def unsupported(shape: LatentShape, gpu: Gpu) -> str | None:
    if shape.latent_dim > _MAX_LATENT_DIM or shape.latent_dim + shape.extra_dim > _MAX_CHANNELS:
        return (
            f"needs a latent of at most {_MAX_LATENT_DIM} channels, and {_MAX_CHANNELS} with its extra ones, "
            f"not {shape.latent_dim} and {shape.extra_dim} more"
        )
    return unsupported_types(shape.as_written, gpu)


def run(
    pages: Array,
    q: Array,
    extra: Array,
    rows: Rows,
    table: BlockTable,
    *,
    interpret: bool,
    splits: int | None = None,
) -> Array:
    """`splits` is as in `paged_attention`."""
    latent_dim, used = q.shape[-1], q.shape[-1] + extra.shape[-1]
    # Zeros in the query cancel what is read past an entry's end, and the surplus output is dropped.
    value_dim = latent_dim + -latent_dim % (2 * TILE_WIDTH)
    padding = jnp.zeros((*q.shape[:2], max(value_dim - used, -used % TILE_WIDTH)), q.dtype)
    queries = Queries.of(jnp.concatenate([q, extra, padding], axis=-1), kv_heads=1)
    method = gpu_consumers.method(value_dim, q.dtype, pages.dtype)
    out = attend(method, pages, queries, None, rows, table, interpret=interpret, splits=splits)
    return out[..., :latent_dim]
