"""Flash attention in XLA, on entries that are a key and then a value."""

from jaxtyping import Array

from hybridserve.pallas_kernels.common.rows import BlockTable, Rows
from hybridserve.pallas_kernels.common.xla_attention import EntryLayout, attend


def run(pages: Array, q: Array, rows: Rows, table: BlockTable) -> Array:
    dim = q.shape[-1]
    return attend(pages, q, rows, table, EntryLayout(dim, dim), dim**-0.5)
