"""The page write in Mosaic GPU: one block moves one token, with plain vector loads and stores."""

import math
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu
from jaxtyping import Array, Int

from hybridserve.pallas_kernels.common.mosaic_gpu import interpret_params, load, needs_nvidia
from hybridserve.pallas_kernels.common.op import Ref
from hybridserve.pallas_kernels.common.rows import BlockTable, Rows, locate_tokens
from hybridserve.pallas_kernels.common.shapes import AttentionShape
from hybridserve.pallas_kernels.page_write import entries_for

_LANES = 128
_VECTOR_BYTES = 16
_RESIDENT_BLOCKS = 2048
"""About what an H100 runs at once. Past that, each block takes several tokens."""
_DEAD = -1


def unsupported(shape: AttentionShape, device: jax.Device) -> str | None:
    if (numbers := shape.kv_heads * 2 * shape.head_dim) % _LANES:
        return f"needs a token's keys and values to be a multiple of {_LANES} numbers, not {numbers}"
    return needs_nvidia(device)


def run(pages: Array, k: Array, v: Array, rows: Rows, table: BlockTable, *, interpret: bool) -> Array:
    page_size = pages.shape[2]
    entries = entries_for(pages, k, v)  # XLA fuses this into their producers
    blocks = 1 if interpret else min(len(entries), _RESIDENT_BLOCKS)
    layout = _vector_layout(entries)
    pages_ref = jax.new_ref(pages)

    def page_write(end_ref: Ref, slots_ref: Ref, entries_ref: Ref) -> None:
        @pl.loop(lax.axis_index("block"), end_ref[0], step=blocks)
        def write(token: Array) -> None:
            slot = slots_ref[token]
            entry = load(entries_ref.at[token], layout)

            @pl.when(slot != _DEAD)
            def store() -> None:
                pages_ref[lax.div(slot, page_size), :, lax.rem(slot, page_size)] = entry

    end = jnp.max(jnp.where(rows.lengths > 0, rows.starts + rows.lengths, 0), keepdims=True)
    plgpu.kernel(page_write, grid=(blocks,), grid_names=("block",), interpret=interpret_params(interpret))(
        end, _slots(rows, table, len(entries), page_size), entries
    )
    return jax.freeze(pages_ref)


def _slots(rows: Rows, table: BlockTable, num_tokens: int, page_size: int) -> Int[Array, "T"]:
    """Each token's `page * page_size + offset`. It depends on no layer, so XLA computes it once per step."""
    tokens = locate_tokens(rows, num_tokens)
    index, offset = jnp.divmod(table.contexts[tokens.row] + tokens.offset, page_size)
    return jnp.where(tokens.live, table.pages[table.owners[tokens.row], index] * page_size + offset, _DEAD)


def _vector_layout(entries: Array) -> Any:
    """Spreads one token over a block's lanes, in the widest vectors that stay within a head."""
    _, kv_heads, width = entries.shape
    per_lane = pl.cdiv(kv_heads * width, _LANES)
    vector = math.gcd(per_lane, width, _VECTOR_BYTES // entries.dtype.itemsize)
    return plgpu.Layout.WG_STRIDED((kv_heads, width), vec_size=vector)
