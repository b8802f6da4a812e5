"""`paged_attention`'s TPU kernel, on one KV head whose value is the start of its key."""

import jax
import jax.numpy as jnp
from jaxtyping import Array

from hybridserve.pallas_kernels.common import mosaic_tpu
from hybridserve.pallas_kernels.common.rows import BlockTable, Rows
from hybridserve.pallas_kernels.common.shapes import LatentShape
from hybridserve.pallas_kernels.common.xla_attention import EntryLayout
from hybridserve.pallas_kernels.paged_attention.tpu import attend

_MAX_TOKEN_BYTES = 128 * 640 * 2
"""Of one token's queries. A tile has at least 16 tokens, and must fit on the chip beside its sums."""


def unsupported(shape: LatentShape, device: jax.Device) -> str | None:
    if shape.heads * shape.page[2] * jnp.dtype(shape.dtype).itemsize > _MAX_TOKEN_BYTES:
        return f"has no room on the chip for {shape.heads} heads of {shape.page[2]} {shape.dtype} channels"
    return mosaic_tpu.unsupported_pages(shape.as_written, device) or mosaic_tpu.unsupported(
        device, shape.dtype
    )


def run(pages: Array, q: Array, extra: Array, rows: Rows, table: BlockTable, *, interpret: bool) -> Array:
    queries, entry = jnp.concatenate([q, extra], axis=-1), EntryLayout(0, q.shape[-1])
    return attend(pages, queries, rows, table, entry, 1.0, name="latent_attention", interpret=interpret)
