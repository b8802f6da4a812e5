"""Runs the engine's layers on whole sequences of one length, as one step that keeps nothing.

The layers get their ops from the batch. The engine's loop over live rows and so have no gradients, and
these take their place.
"""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jaxtyping import Array, Int

from hybridserve.library.attention import causal_attention
from hybridserve.library.experts import grouped_matmul
from hybridserve.models.decoder import Decoder
from hybridserve.models.interface import ForwardBatch
from hybridserve.models.pools import Cache, Pools, lay_out_states
from hybridserve.ops import chunked
from hybridserve.ops.backends import prefill_rows
from hybridserve.ops.convolution import shifted_sums
from hybridserve.pallas_kernels import page_write
from hybridserve.pallas_kernels.common.conv_inputs import ConvInputs
from hybridserve.pallas_kernels.common.dispatch import Kernels
from hybridserve.pallas_kernels.common.op import Backend, Op
from hybridserve.pallas_kernels.common.qkv import QkNorms, Qkv, Queries, Rotation
from hybridserve.pallas_kernels.common.rows import NULL_SLOT, BlockTable, Rows, StateSlots
from hybridserve.pallas_kernels.common.states import StatePool
from hybridserve.pallas_kernels.common.xla_attention import EntryLayout
from hybridserve.pallas_kernels.grouped_mlp import composed


def step_for(decoder: Decoder, tokens: Int[Array, "batch length"]) -> tuple[Pools, ForwardBatch]:
    """Each sequence is a prefill row, which starts from no state and saves none."""
    count, length = tokens.shape
    row, pages = jnp.arange(count, dtype=jnp.int32), -(-length // decoder.page_size)
    no_slots = jnp.full_like(row, NULL_SLOT)
    batch = ForwardBatch(
        tokens=tokens.reshape(-1),
        positions=jnp.tile(jnp.arange(length, dtype=jnp.int32), count),
        rows=prefill_rows(count, length),
        table=BlockTable(jnp.arange(count * pages, dtype=jnp.int32).reshape(count, pages), row, 0 * row),
        slots=StateSlots(no_slots, no_slots, jnp.repeat(no_slots, length)),
        kernels=DifferentiableKernels(),
        attend_to_blocks=_attend_to_blocks,
    )

    def pool(cache: Cache) -> Array:
        """Only an indexer's is ever filled. XLA drops the others."""
        return jnp.zeros((count * pages if cache.kind == "paged" else 1, *cache.shape), cache.dtype)

    caches = decoder.caches()
    arrays = [{name: pool(cache) for name, cache in layer.items()} for layer in caches]
    return Pools(arrays, None, lay_out_states(caches, homes=())), batch


@dataclasses.dataclass(frozen=True)
class DifferentiableKernels(Kernels):
    """Serves the batches of `step_for`."""

    choices: tuple[()] = ()

    def __call__(self, op: Op[Any], shape: Any) -> Callable[..., Any]:
        return _FORMS.get(op.name) or op.implementation(Backend("xla"))


def _by_row(rows: Rows, x: Array) -> Array:
    return x.reshape(len(rows.starts), -1, *x.shape[1:])


def _flat(x: Array) -> Array:
    return x.reshape(-1, *x.shape[2:])


def _page_write(
    pages: Array, qkv: Qkv, norms: QkNorms | None, rotation: Rotation | None, rows: Rows, table: BlockTable
) -> page_write.Written:
    """In place of pages, the attention below is given each row's entries in order."""
    entries, queries = page_write.prepare(pages, qkv, norms, rotation)
    return _by_row(rows, entries), queries


def _paged_attention(entries: Array, queries: Queries, gates: Qkv, rows: Rows, table: BlockTable) -> Array:
    dim, q = gates.head_dim, _by_row(rows, queries.by_token())
    return gates.gate(_flat(causal_attention(entries, q, EntryLayout(dim, dim), dim**-0.5)))


def _latent_attention(entries: Array, q: Array, extra: Array, rows: Rows, table: BlockTable) -> Array:
    whole = _by_row(rows, jnp.concatenate([q, extra], axis=-1))
    return _flat(causal_attention(entries, whole, EntryLayout(0, q.shape[-1]), 1.0))


def _attend_to_blocks(
    entries: Array,
    q: Array,
    blocks: Array,
    rows: Rows,
    table: BlockTable,
    *,
    block_size: int,
    entry: EntryLayout,
    scale: float,
) -> Array:
    return _flat(causal_attention(entries, _by_row(rows, q), entry, scale, _by_row(rows, blocks), block_size))


def _causal_conv(
    pool: StatePool,
    x: Array,
    inputs: ConvInputs,
    taps: Array,
    rows: Rows,
    slots: StateSlots,
    bias: Array | None = None,
) -> tuple[StatePool, tuple[Array, ...]]:
    @jax.checkpoint  # or the backward pass would keep a float32 copy of the input for each tap
    def convolve(x: Array, taps: Array, bias: Array | None) -> tuple[Array, ...]:
        past = jnp.zeros((len(x), len(taps) - 1, inputs.channels), x.dtype)
        return inputs.split(_flat(shifted_sums(past, inputs.gather(x), taps, bias)[1]))

    return pool, convolve(_by_row(rows, x), taps, bias)


def _recurrent_prefill(
    pool: StatePool, q: Array, k: Array, v: Array, g: Array, beta: Array | None, rows: Rows, slots: StateSlots
) -> tuple[StatePool, Array]:
    inputs = jax.tree.map(functools.partial(_by_row, rows), (q, k, v, g, beta))
    return pool, _flat(
        chunked.recurrence(jnp.zeros((len(rows.starts), *pool.shape), jnp.float32), *inputs)[1]
    )


def _no_decodes(pool: StatePool, q: Array, k: Array, v: Array, *_: Any) -> tuple[StatePool, Array]:
    return pool, v[:0]


def _grouped_mlp(mlps: Any, x: Array, routing: Any = None, shared: Any = None, residual: Any = None) -> Array:
    return composed.run(grouped_matmul, mlps, x, routing, shared, residual)


_FORMS: dict[str, Callable[..., Any]] = {
    "page_write": _page_write,
    "paged_attention": _paged_attention,
    "latent_attention": _latent_attention,
    "causal_conv": _causal_conv,
    "recurrent_prefill": _recurrent_prefill,
    "recurrent_decode": _no_decodes,
    "grouped_mlp": _grouped_mlp,
}
"""By op. The XLA forms of the others have gradients as they are."""
