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
from hybridserve.pallas_kernels.common.columns import View
from hybridserve.pallas_kernels.common.gates import GatedNorm, Gates
from hybridserve.pallas_kernels.common.gpu_states import Pieces, SlotPages, unsupported_page
from hybridserve.pallas_kernels.common.gpus import Gpu
from hybridserve.pallas_kernels.common.mosaic_gpu import load, store
from hybridserve.pallas_kernels.common.op import Ref
from hybridserve.pallas_kernels.common.rows import NULL_SLOT
from hybridserve.pallas_kernels.common.shapes import RecurrentShape
from hybridserve.pallas_kernels.common.states import StatePool

# A head's state is [value channel, key channel]. Eight lanes share a row, so each access covers whole
# 128-byte lines of float32, and a row's sum takes three shuffles.
_TILE_ROWS, _TILE_COLUMNS = 16, 32
_STATE = plgpu.Layout.TILED(
    plgpu.Tiling(((_TILE_ROWS, _TILE_COLUMNS), (4, _TILE_COLUMNS), (4,))),
    warp_dims=(-5,),
    lane_dims=(-3, -2),
    vector_dim=-1,
)
_PER_KEY, _PER_VALUE = _STATE.reduce(0), _STATE.reduce(1)
TILES = {"block_floats": (4096, 2048, 8192)}
"""At 32 registers a thread, several blocks share a multiprocessor and hide each other's latency."""
_MAX_BLOCKS = 8192
"""Enough to balance the load, and few enough that a bucket's dead rows cost little."""
_ATANH_TERMS = 7


def unsupported(shape: RecurrentShape, gpu: Gpu) -> str | None:
    if shape.key_dim % _TILE_COLUMNS or shape.key_dim > 256 or shape.value_dim % _TILE_ROWS:
        return "needs key_dim to be a multiple of 32 up to 256, and value_dim a multiple of 16"
    piece = _TILE_ROWS * shape.key_dim
    return unsupported_page(shape.page, piece, shape.state_dtype)


class Tokens(NamedTuple):
    """The recurrence's inputs, as arrays or as references to them."""

    q: Any
    k: Any
    v: Any
    gates: Gates


class Update(NamedTuple):
    """One token's inputs in registers. The last two are as in `Gates`."""

    k: Array
    v: Array
    step: Array
    strength: Array | None


class Head(NamedTuple):
    """One head's weights in registers, or None where `Gates` has none."""

    log_rate: Any
    step_bias: Any
    skip: Any


@dataclasses.dataclass(frozen=True)
class Part:
    """A block's share of a row's state, and of that row's tokens: some value channels of one head.

    The `fetch` methods convert nothing, so that nothing waits for their loads until it needs them.
    """

    pool_ref: Ref
    tokens: Tokens
    head: Array
    channels: pl.Slice
    sources: list[Array]
    targets: list[Array]
    """The pieces of `pool_ref` that it reads and writes. Either may be all null."""

    @property
    def shape(self) -> tuple[int, int]:
        return len(self.sources) * self.pool_ref.shape[1], self.pool_ref.shape[2]

    def is_needed(self, has_tokens: Array) -> Array:
        """Asking for the target here also keeps the compiler from loading it only when the state is ready."""
        return has_tokens | (self.targets[0] != NULL_SLOT)

    def read(self) -> Array:
        """In the pool's type, since converting it would wait for the loads."""
        return lax.cond(
            self.sources[0] == NULL_SLOT,
            lambda: plgpu.layout_cast(jnp.zeros(self.shape, self.pool_ref.dtype), _STATE),
            lambda: jnp.concatenate([load(self.pool_ref.at[piece], _STATE) for piece in self.sources]),
        )

    def write(self, state: Array) -> None:
        @pl.when(self.targets[0] != NULL_SLOT)
        def _() -> None:
            height = self.pool_ref.shape[1]
            for index, piece in enumerate(self.targets):
                rows = state[index * height : (index + 1) * height]
                store(self.pool_ref.at[piece], rows.astype(self.pool_ref.dtype))

    def fetch_head(self) -> Head:
        gates = self.tokens.gates
        refs = gates.log_rate, gates.step_bias, gates.skip
        return Head._make(None if ref is None else ref[self.head] for ref in refs)

    def fetch_query(self, *token: Array | int) -> Array:
        return load(self.tokens.q.at[*token, self._key_head], _PER_KEY)

    def fetch_update(self, *token: Array | int) -> Update:
        gates, key_dim = self.tokens.gates, self.shape[1]

        def of_head(view: View) -> Array:
            return view.array[*token, view.columns.locate(self.head)]

        if gates.log_rate is None:
            channels = pl.ds(gates.step.columns.locate(self.head * key_dim), key_dim)
            step = load(gates.step.array.at[*token, channels], _PER_KEY)
        else:
            step = of_head(gates.step)
        key = load(self.tokens.k.at[*token, self._key_head], _PER_KEY)
        value = load(self.tokens.v.at[*token, self.head, self.channels], _PER_VALUE)
        return Update(key, value, step, of_head(gates.strength) if gates.strength else None)

    def fetch_norm(self, norm: GatedNorm, token: Array) -> Callable[[Array], Array]:
        """Returns the function that applies it. The block must hold a whole head."""
        size, dtype = self.shape[0], self.tokens.v.dtype
        channels = pl.ds(norm.gate.columns.locate(self.head * size), size)
        gate, scale = load(norm.gate.array.at[token, channels], _PER_VALUE), load(norm.scale, _PER_VALUE)

        def normed(out: Array) -> Array:
            out, wide = out.astype(dtype).astype(jnp.float32), gate.astype(jnp.float32)
            out = (out * lax.rsqrt(jnp.sum(out * out) / size + norm.eps) * scale).astype(dtype)
            return out * (wide * _sigmoid(wide) if norm.activation == "silu" else _sigmoid(wide))

        return normed

    def advance(self, state: Array, update: Update, head: Head) -> Array:
        key, value, step, strength = jax.tree.map(lambda x: x.astype(jnp.float32), update)
        if head.log_rate is None:
            state *= self._spread(jnp.exp(step), 1)
        else:
            least, most = self.tokens.gates.limits
            step = jnp.minimum(jnp.maximum(_softplus(step + head.step_bias), least), most)
            state *= jnp.exp(-jnp.exp(head.log_rate) * step)
        key = self._spread(key, 1)
        if strength is None:
            return state + self._spread(value * step, 0) * key
        error = value - jnp.sum(state * key, axis=1)
        return state + self._spread(error * _sigmoid(strength), 0) * key

    def answer(self, state: Array, query: Array, update: Update, head: Head) -> Array:
        out = jnp.sum(state * self._spread(query.astype(jnp.float32), 1), axis=1)
        return out if head.skip is None else out + update.v.astype(jnp.float32) * head.skip

    def store(self, out_ref: Ref, out: Array) -> None:
        store(out_ref.at[self.head, self.channels], out.astype(out_ref.dtype))

    @property
    def _key_head(self) -> Array:
        return lax.div(self.head, self.tokens.v.shape[-2] // self.tokens.k.shape[-2])

    def _spread(self, vector: Array, axis: int) -> Array:
        return plgpu.layout_cast(lax.broadcast_in_dim(vector, self.shape, (axis,)), _STATE)


def stream_states(
    visit: Callable[[Part, Array, Array | bool, Any, Ref], None],
    pool: StatePool,
    tokens: Tokens,
    table: Any,
    *,
    read: Array,
    write: Array,
    count: Array,
    out_tokens: tuple[int, ...],
    name: str,
    interpret: bool,
    block_floats: int | None = TILES["block_floats"][0],
) -> tuple[StatePool, Array]:
    """Calls `visit(part, row, is_live, table, out)`, with references, for each part of `count` live rows.

    The inputs and the output lead with as many token axes as `out_tokens` has, and the first is the row.
    With no `block_floats`, a part is a whole head. A dead row may be visited too, and has null pieces.
    """
    heads, value_dim, key_dim = pool.shape
    wanted = max(pl.next_power_of_2(block_floats // key_dim), _TILE_ROWS) if block_floats else value_dim
    height = math.gcd(value_dim, wanted)
    piece_height = math.gcd(height, pool.page.holds(pool.dtype) // key_dim)
    parts, per_part = value_dim // height, height // piece_height
    items = out_tokens[0] * heads * parts
    blocks = mosaic_gpu.grid_size(min(items, _MAX_BLOCKS), interpret)
    pieces = Pieces(pool, (piece_height, key_dim))

    def kernel(count_ref: Ref, pages: list[SlotPages], inputs: Tokens, *refs: Ref) -> None:
        def take(item: Array, is_live: Array | bool) -> None:
            row, head, part = mosaic_gpu.unravel(item, [heads, parts])
            first = (head * parts + part) * per_part
            sources, targets = (
                [
                    jnp.where(is_live, pieces.locate(ref, row, first + piece), NULL_SLOT)
                    for piece in range(per_part)
                ]
                for ref in pages
            )
            visit(
                Part(pieces.ref, inputs, head, pl.ds(part * height, height), sources, targets),
                row,
                is_live,
                *refs,
            )

        mosaic_gpu.stride_over(take, lax.axis_index("block"), blocks, count_ref[0] * heads * parts, items)

    out = plgpu.kernel(
        kernel,
        out_type=jax.ShapeDtypeStruct((*out_tokens, heads, value_dim), tokens.v.dtype),
        grid=(blocks,),
        grid_names=("block",),
        kernel_name=name,
        # Each thread writes only what it alone has read, so stores need no barriers.
        compiler_params=mosaic_gpu.compiler_params(unsafe_no_auto_barriers=True),
        interpret=mosaic_gpu.interpret_params(interpret),
    )(jnp.reshape(count, 1), [pieces.pages_of(read), pieces.pages_of(write)], tokens, table)
    return pieces.updated_pool(), out


def _sigmoid(x: Array) -> Array:
    return 1 / (1 + jnp.exp(-x))


def _softplus(x: Array) -> Array:
    """Takes log(1 + u) as a series for 2 atanh(u / (2 + u)). The hardware's log would lose a small u."""
    small = jnp.exp(-jnp.abs(x))
    ratio = small / (2 + small)
    series = 0.0 * ratio
    for term in reversed(range(_ATANH_TERMS)):
        series = series * (ratio * ratio) + 2 / (2 * term + 1)
    return jnp.maximum(x, 0) + ratio * series
