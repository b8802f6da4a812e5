"""Latent attention in Mosaic GPU: `paged_attention`'s plan, kernels and merge, for other entries."""

import jax
import jax.numpy as jnp
from jaxtyping import Array

from hybridserve.pallas_kernels.common.gpus import Gpu
from hybridserve.pallas_kernels.common.qkv import Queries
from hybridserve.pallas_kernels.common.rows import BlockTable, Rows
from hybridserve.pallas_kernels.common.shapes import LatentShape
from hybridserve.pallas_kernels.latent_attention import gpu_wgmma_consumers
from hybridserve.pallas_kernels.paged_attention.gpu import Kernel, attend, unsupported_types
from hybridserve.pallas_kernels.paged_attention.gpu_mma import MmaKernel
from hybridserve.pallas_kernels.paged_attention.gpu_mma_tiles import Entries, uncopiable
from hybridserve.pallas_kernels.paged_attention.gpu_wgmma import TILE_WIDTH, WgmmaKernel

_MAX_LATENT_DIM = 512
"""A block's registers hold the running output."""
_MAX_CHANNELS = 576
"""Shared memory holds the queries and two steps' entries."""


def unsupported(shape: LatentShape, gpu: Gpu) -> str | None:
    if shape.latent_dim > _MAX_LATENT_DIM or shape.latent_dim + shape.extra_dim > _MAX_CHANNELS:
        return (
            f"needs a latent of at most {_MAX_LATENT_DIM} channels, and {_MAX_CHANNELS} with its extra ones, "
            f"not {shape.latent_dim} and {shape.extra_dim} more"
        )
    entries = _entries(shape.latent_dim, shape.extra_dim, shape.page_size, shape.kv_dtype)
    return unsupported_types(shape.as_written) or (None if gpu.wgmma else uncopiable(entries, gpu))


def run(
    pages: Array,
    q: Array,
    extra: Array,
    rows: Rows,
    table: BlockTable,
    *,
    gpu: Gpu,
    interpret: bool,
    splits: int | None = None,
) -> Array:
    """`splits` is as in `paged_attention`."""
    latent_dim, extra_dim = q.shape[-1], extra.shape[-1]
    entries = _entries(latent_dim, extra_dim, pages.shape[2], pages.dtype)
    padding = jnp.zeros((*q.shape[:2], entries.key_dim - latent_dim - extra_dim), q.dtype)
    queries = Queries.of(jnp.concatenate([q, extra, padding], axis=-1), kv_heads=1)
    kernel: Kernel = (
        WgmmaKernel(gpu_wgmma_consumers.method(entries.value_dim, q.dtype, pages.dtype))
        if gpu.wgmma
        else MmaKernel("latent_attention", entries, 1, gpu)
    )
    out = attend(kernel, pages, queries, None, rows, table, gpu=gpu, interpret=interpret, splits=splits)
    return out[..., :latent_dim]


def _entries(latent_dim: int, extra_dim: int, page_size: int, dtype: jax.typing.DTypeLike) -> Entries:
    """Zeros in the query cancel what is read past an entry's end, and the surplus output is dropped."""
    used, value_dim = latent_dim + extra_dim, latent_dim + -latent_dim % (2 * TILE_WIDTH)
    return Entries(max(value_dim, used + -used % TILE_WIDTH), 0, value_dim, page_size, dtype)
