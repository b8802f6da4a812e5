"""Streams each decode row's state through registers: one read and one write, 16 bytes at a time.

Rows of a state are independent, so a block takes a few of them and needs no shared memory. It uses
plain loads and stores, which every GPU from Ampere on has.
"""

import math

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu
from jaxtyping import Array

from hybridserve.pallas_kernels import mosaic_gpu
from hybridserve.pallas_kernels.mosaic_gpu import Ref, load, store
from hybridserve.pallas_kernels.rows import NULL_SLOT, Rows, StateSlots
from hybridserve.pallas_kernels.shapes import DeltaShape

# A state is [key head, value head within it, value channel, key channel]. Eight lanes share a row, so
# each access covers whole 128-byte lines and a row's sum takes three shuffles.
_TILE_ROWS, _TILE_COLUMNS = 16, 32
_STATE = plgpu.Layout.TILED(
    plgpu.Tiling(((1, 1, _TILE_ROWS, _TILE_COLUMNS), (4, _TILE_COLUMNS), (4,))),
    warp_dims=(-5,),
    lane_dims=(-3, -2),
    vector_dim=-1,
)
_BLOCK_FLOATS = 4096
"""32 registers a thread, so that several blocks share a multiprocessor and hide each other's latency."""
_MAX_BLOCKS = 8192
"""Enough to balance the load, and few enough that a bucket's dead rows cost little."""


def unsupported(shape: DeltaShape, device: jax.Device) -> str | None:
    if shape.key_dim % _TILE_COLUMNS or shape.key_dim > 256 or shape.value_dim % _TILE_ROWS:
        return "needs key_dim to be a multiple of 32 up to 256, and value_dim a multiple of 16"
    return mosaic_gpu.needs_nvidia(device)


def run(
    pool: Array,
    q: Array,
    k: Array,
    v: Array,
    g: Array,
    beta: Array,
    rows: Rows,
    slots: StateSlots,
    *,
    interpret: bool,
) -> tuple[Array, Array]:
    (key_heads, key_dim), (value_heads, value_dim) = k.shape[1:], v.shape[1:]
    heads = key_heads, value_heads // key_heads
    sizes = *heads, value_dim
    block = _block_shape(sizes, key_dim, interpret)
    parts = [size // step for size, step in zip(sizes, block, strict=True)]
    num_rows = len(rows.starts)
    blocks = mosaic_gpu.grid_size(min(num_rows * math.prod(parts), _MAX_BLOCKS), interpret)
    pool_ref = jax.new_ref(pool.reshape(-1, *sizes, key_dim))

    def kernel(count_ref: Ref, lengths_ref: Ref, read_ref: Ref, write_ref: Ref, *token_refs: Ref) -> None:
        @pl.loop(lax.axis_index("block"), count_ref[0] * math.prod(parts), step=blocks)
        def _(item: Array) -> None:
            row, *part = mosaic_gpu.unravel(item, parts)
            where = tuple(pl.ds(index * step, step) for index, step in zip(part, block, strict=True))
            read, write = read_ref[row], write_ref[row]

            @pl.when(lengths_ref[row] > 0)
            def _() -> None:
                _advance(pool_ref, read, write, where, *(ref.at[row] for ref in token_refs))

    out = plgpu.kernel(
        kernel,
        out_type=jax.ShapeDtypeStruct((num_rows, *sizes), v.dtype),
        grid=(blocks,),
        grid_names=("block",),
        kernel_name="gated_delta_decode",
        # Each thread writes only what it alone has read, so stores need no barriers.
        compiler_params=mosaic_gpu.compiler_params(unsafe_no_auto_barriers=True),
        interpret=mosaic_gpu.interpret_params(interpret),
    )(
        jnp.reshape(rows.num_decodes, 1),
        rows.lengths,
        slots.read,
        slots.write,
        q,
        k,
        v.reshape(-1, *sizes),
        g.reshape(-1, *heads),
        beta.reshape(-1, *heads),
    )
    return jax.freeze(pool_ref).reshape(pool.shape), out.reshape(num_rows, value_heads, value_dim)


def _block_shape(sizes: tuple[int, int, int], key_dim: int, interpret: bool) -> tuple[int, int, int]:
    """Part of one head's state, or all of a tiny model's, because the interpreter pays by the block."""
    if interpret and math.prod(sizes) * key_dim <= _BLOCK_FLOATS:
        return sizes
    return 1, 1, math.gcd(sizes[2], pl.next_power_of_2(_BLOCK_FLOATS // key_dim))


def _advance(pool_ref: Ref, read: Array, write: Array, where: tuple[pl.Slice, ...], *token_refs: Ref) -> None:
    """Applies one token to the part `where` of its row's state."""
    q_ref, k_ref, v_ref, g_ref, beta_ref, out_ref = token_refs
    shape = *(part.size for part in where), pool_ref.shape[-1]

    def spread(value: Array, axes: tuple[int, ...]) -> Array:
        return plgpu.layout_cast(lax.broadcast_in_dim(value, shape, axes), _STATE)

    def fetch(ref: Ref, axes: tuple[int, ...]) -> Array:
        layout = _STATE.reduce(tuple(axis for axis in range(4) if axis not in axes))
        part = ref.at[tuple(where[axis] for axis in axes if axis < 3)]
        return load(part, layout).astype(jnp.float32)

    # The state is asked for first, so that the small loads' latency hides behind its own.
    state = lax.cond(
        read == NULL_SLOT,
        lambda: plgpu.layout_cast(jnp.zeros(shape, jnp.float32), _STATE),
        lambda: load(pool_ref.at[read, *where], _STATE),
    )
    query, key = (spread(fetch(ref, (0, 3)), (0, 3)) for ref in (q_ref, k_ref))
    value, log_decay, strength = fetch(v_ref, (0, 1, 2)), fetch(g_ref, (0, 1)), fetch(beta_ref, (0, 1))
    state *= spread(jnp.exp(log_decay), (0, 1))
    error = value - jnp.sum(state * key, axis=3)
    state += spread(error, (0, 1, 2)) * spread(strength, (0, 1)) * key
    pl.when(write != NULL_SLOT)(lambda: store(pool_ref.at[write, *where], state))
    store(out_ref.at[where], jnp.sum(state * query, axis=3).astype(out_ref.dtype))
