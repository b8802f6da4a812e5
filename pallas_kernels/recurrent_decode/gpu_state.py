"""A part of one state in a block's registers, for the kernels that take a row's tokens one at a time.

Rows of a state are independent, so a block takes a few of them and needs no shared memory. It uses
plain loads and stores, which every GPU from Ampere on has.
"""

import dataclasses
import math
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu
from jaxtyping import Array

from hybridserve.pallas_kernels.common import mosaic_gpu
from hybridserve.pallas_kernels.common.gpu_states import Pieces, SlotPages, unsupported_page
from hybridserve.pallas_kernels.common.mosaic_gpu import load, store
from hybridserve.pallas_kernels.common.op import Ref
from hybridserve.pallas_kernels.common.rows import NULL_SLOT
from hybridserve.pallas_kernels.common.shapes import RecurrentShape
from hybridserve.pallas_kernels.common.states import StatePool

# A state is [key head, value head within it, value channel, key channel]. Eight lanes share a row, so
# each access covers whole 128-byte lines of float32, and a row's sum takes three shuffles.
_TILE_ROWS, _TILE_COLUMNS = 16, 32
_STATE = plgpu.Layout.TILED(
    plgpu.Tiling(((1, 1, _TILE_ROWS, _TILE_COLUMNS), (4, _TILE_COLUMNS), (4,))),
    warp_dims=(-5,),
    lane_dims=(-3, -2),
    vector_dim=-1,
)
_PER_KEY, _PER_VALUE, _PER_HEAD, _PER_CHANNEL = (0, 3), (0, 1, 2), (0, 1), (0, 1, 3)
TILES = {"block_floats": (4096, 2048, 8192)}
"""At 32 registers a thread, several blocks share a multiprocessor and hide each other's latency."""
_MAX_BLOCKS = 8192
"""Enough to balance the load, and few enough that a bucket's dead rows cost little."""


def unsupported(shape: RecurrentShape, device: jax.Device) -> str | None:
    if shape.key_dim % _TILE_COLUMNS or shape.key_dim > 256 or shape.value_dim % _TILE_ROWS:
        return "needs key_dim to be a multiple of 32 up to 256, and value_dim a multiple of 16"
    piece = _TILE_ROWS * shape.key_dim
    return unsupported_page(shape.page, piece, shape.state_dtype) or mosaic_gpu.needs_nvidia(device)


class Update(NamedTuple):
    """What a token does to a state: as arrays, as references to them, or in registers."""

    k: Any
    v: Any
    g: Any
    beta: Any
    """None if the rule makes no correction."""

    @property
    def decay_axes(self) -> tuple[int, ...]:
        """A decay for each key channel has one axis more than a decay for each head."""
        return _PER_CHANNEL if self.g.ndim == self.v.ndim else _PER_HEAD


@dataclasses.dataclass(frozen=True)
class Part:
    """A block's share of a row's state, and of that row's tokens."""

    pool_ref: Ref
    where: tuple[pl.Slice, ...]
    source: Array
    target: Array
    """The pieces of `pool_ref` that it reads and writes. Either may be null."""

    @property
    def shape(self) -> tuple[int, ...]:
        return tuple(self.pool_ref.shape[1:])

    def read(self) -> Array:
        """In the pool's type, since converting it would wait for the loads."""
        return lax.cond(
            self.source == NULL_SLOT,
            lambda: plgpu.layout_cast(jnp.zeros(self.shape, self.pool_ref.dtype), _STATE),
            lambda: load(self.pool_ref.at[self.source], _STATE),
        )

    def write(self, state: Array) -> None:
        @pl.when(self.target != NULL_SLOT)
        def _() -> None:
            store(self.pool_ref.at[self.target], state.astype(self.pool_ref.dtype))

    def fetch_query(self, q_ref: Ref, *token: Array | int) -> Array:
        return self._fetch(q_ref.at[token], _PER_KEY)

    def fetch_update(self, refs: Update, *token: Array | int) -> Update:
        """Converts nothing, so that nothing waits for the loads until `advance`."""
        axes = _PER_KEY, _PER_VALUE, refs.decay_axes, _PER_HEAD
        return Update._make(
            None if ref is None else self._fetch(ref.at[token], ref_axes)
            for ref, ref_axes in zip(refs, axes, strict=True)
        )

    def advance(self, state: Array, update: Update) -> Array:
        key, value, log_decay, strength = jax.tree.map(lambda x: x.astype(jnp.float32), update)
        key = self._spread(key, _PER_KEY)
        state *= self._spread(jnp.exp(log_decay), update.decay_axes)
        if strength is None:
            return state + self._spread(value, _PER_VALUE) * key
        error = value - jnp.sum(state * key, axis=3)
        return state + self._spread(error, _PER_VALUE) * self._spread(strength, _PER_HEAD) * key

    def answer(self, out_ref: Ref, state: Array, query: Array) -> None:
        out = jnp.sum(state * self._spread(query.astype(jnp.float32), _PER_KEY), axis=3)
        store(out_ref.at[self.where], out.astype(out_ref.dtype))

    def _fetch(self, ref: Ref, axes: tuple[int, ...]) -> Array:
        layout = _STATE.reduce(tuple(axis for axis in range(4) if axis not in axes))
        return load(ref.at[tuple(self.where[axis] for axis in axes if axis < 3)], layout)

    def _spread(self, value: Array, axes: tuple[int, ...]) -> Array:
        return plgpu.layout_cast(lax.broadcast_in_dim(value, self.shape, axes), _STATE)


def stream_states(
    visit: Callable[[Part, Array, Any, Ref, Update, Ref], None],
    pool: StatePool,
    q: Array,
    update: Update,
    table: Any,
    *,
    read: Array,
    write: Array,
    count: Array,
    out_tokens: tuple[int, ...],
    name: str,
    interpret: bool,
    block_floats: int = TILES["block_floats"][0],
) -> tuple[StatePool, Array]:
    """Calls `visit(part, row, table, q, update, out)`, with references, for each part of `count` rows.

    The inputs and the output lead with as many token axes as `out_tokens` has, and the first is the row.
    """
    *tokens, key_heads, key_dim = q.shape
    value_heads, value_dim = pool.shape[:2]
    heads = key_heads, value_heads // key_heads
    sizes = *heads, value_dim
    block = _block_shape(sizes, key_dim, block_floats, pool.page.holds(pool.dtype), interpret)
    parts = [size // step for size, step in zip(sizes, block, strict=True)]
    blocks = mosaic_gpu.grid_size(min(out_tokens[0] * math.prod(parts), _MAX_BLOCKS), interpret)
    pieces = Pieces(pool, (*block, key_dim))

    def kernel(count_ref: Ref, pages: list[SlotPages], *refs: Ref) -> None:
        @pl.loop(lax.axis_index("block"), count_ref[0] * math.prod(parts), step=blocks)
        def _(item: Array) -> None:
            row, *part = mosaic_gpu.unravel(item, parts)
            where = tuple(pl.ds(index * step, step) for index, step in zip(part, block, strict=True))
            source, target = (pieces.locate(ref, row, item - row * math.prod(parts)) for ref in pages)
            visit(Part(pieces.ref, where, source, target), row, *refs)

    def by_key_head(x: Array) -> Array:
        return x.reshape(*tokens, *heads, *x.shape[len(tokens) + 1 :])

    grouped = Update(update.k, *jax.tree.map(by_key_head, update[1:]))
    out = plgpu.kernel(
        kernel,
        out_type=jax.ShapeDtypeStruct((*out_tokens, *sizes), update.v.dtype),
        grid=(blocks,),
        grid_names=("block",),
        kernel_name=name,
        # Each thread writes only what it alone has read, so stores need no barriers.
        compiler_params=mosaic_gpu.compiler_params(unsafe_no_auto_barriers=True),
        interpret=mosaic_gpu.interpret_params(interpret),
    )(jnp.reshape(count, 1), [pieces.pages_of(read), pieces.pages_of(write)], table, q, grouped)
    return pieces.updated_pool(), out.reshape(*out_tokens, value_heads, value_dim)


def _block_shape(
    sizes: tuple[int, int, int], key_dim: int, floats: int, page_floats: int, interpret: bool
) -> tuple[int, int, int]:
    """Part of one head's state, or all of a tiny model's, because the interpreter pays by the block."""
    whole = math.prod(sizes) * key_dim
    if interpret and whole <= floats and page_floats % whole == 0:
        return sizes
    rows = max(pl.next_power_of_2(floats // key_dim), _TILE_ROWS)
    return 1, 1, math.gcd(sizes[2], rows, page_floats // key_dim)
