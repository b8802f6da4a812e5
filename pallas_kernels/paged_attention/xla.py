"""Flash attention in XLA, on entries that are a key and then a value."""

from jaxtyping import Array

from hybridserve.pallas_kernels.common.qkv import Qkv, Queries
from hybridserve.pallas_kernels.common.rows import BlockTable, Rows
from hybridserve.pallas_kernels.common.xla_attention import EntryLayout, attend


def run(pages: Array, queries: Queries, gates: Qkv, rows: Rows, table: BlockTable) -> Array:
    dim = gates.head_dim
    return gates.gate(attend(pages, queries.by_token(), rows, table, EntryLayout(dim, dim), dim**-0.5))
