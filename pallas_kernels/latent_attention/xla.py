"""Flash attention in XLA, on entries whose value is the start of their key."""

import jax.numpy as jnp
from jaxtyping import Array

from hybridserve.pallas_kernels.common.rows import BlockTable, Rows
from hybridserve.pallas_kernels.common.xla_attention import EntryLayout, attend


def run(pages: Array, q: Array, extra: Array, rows: Rows, table: BlockTable) -> Array:
    return attend(pages, jnp.concatenate([q, extra], axis=-1), rows, table, EntryLayout(0, q.shape[-1]), 1.0)
