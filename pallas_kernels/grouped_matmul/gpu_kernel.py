"""The grouped matmul for Hopper: a persistent block on each core works through tiles of the output.

One warpgroup copies weights and rows with TMA into a ring of buffers, and runs ahead into the next tile.
Each of the others computes 64 outputs. The weights are the left operand of `wgmma`: only that one may
come from registers, where they are widened, and only the right one may be as small as 8 rows.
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
from jaxtyping import Array, Float

from hybridserve.pallas_kernels.common.mosaic_gpu import compiler_params, interpret_params, store, unravel
from hybridserve.pallas_kernels.common.op import Ref
from hybridserve.pallas_kernels.grouped_matmul.blocks import block_of
from hybridserve.pallas_kernels.grouped_matmul.visits import Visits

WARPGROUP_OUTPUTS = 64
ROW_ALIGNMENT = 8
"""A TMA copy into swizzled shared memory must start at a multiple of this many rows."""
_MATRIX = plgpu.Layout.WGMMA
_BUFFER_BYTES = 224 * 1024
"""A block's 227 KiB of shared memory, less room for barriers and alignment."""
_MAX_SLOTS = 8


class MatmulTiling(NamedTuple):
    rows: int
    outputs: int
    inputs: int
    """Of one step, which lies within one block of scales."""
    splits: int
    """How many blocks share a tile's steps, each writing a sum of its own."""


@dataclasses.dataclass(frozen=True)
class _Config:
    tiling: MatmulTiling
    output_tiles: int
    steps: int
    blocks: int
    slots: int
    interpret: bool

    @property
    def consumers(self) -> int:
        return self.tiling.outputs // WARPGROUP_OUTPUTS


class _Refs(NamedTuple):
    visits: Visits
    weights: Ref
    scales: Ref | None
    x: Ref
    out: Ref
    weight_ring: Ref
    row_ring: Ref
    results: Ref
    slot_filled: Ref
    slot_freed: Ref


class _Tile(NamedTuple):
    visit: Array
    group: Array
    first_output: Array
    split: Array


def multiply(
    weights: Array,
    scales: Array | None,
    x: Array,
    visits: Visits,
    tiling: MatmulTiling,
    *,
    cores: int,
    interpret: bool,
) -> Float[Array, "splits rows outputs"]:
    """The sums of several splits are float32."""
    _, outputs, inputs = weights.shape
    out = jax.ShapeDtypeStruct(
        (tiling.splits, len(x), outputs), x.dtype if tiling.splits == 1 else jnp.float32
    )
    room = _BUFFER_BYTES - tiling.rows * tiling.outputs * out.dtype.itemsize
    slot_bytes = tiling.inputs * (tiling.outputs * weights.dtype.itemsize + tiling.rows * x.dtype.itemsize)
    # The interpreter has no latency to hide and pays for each barrier, and a short ring wraps sooner.
    slots = 2 if interpret else min(room // slot_bytes, _MAX_SLOTS)
    output_tiles, steps = outputs // tiling.outputs, inputs // tiling.inputs // tiling.splits
    blocks = min(cores, len(visits.group) * output_tiles * tiling.splits)
    config = _Config(tiling, output_tiles, steps, blocks, slots, interpret)

    def grouped_matmul(total_ref: Ref, visits_ref: Ref, *refs: Ref) -> None:
        fields = (visits_ref.at[field] for field in range(len(visits) - 1))
        _run_block(config, _Refs(Visits(total_ref, *fields), *refs))

    return plgpu.kernel(
        grouped_matmul,
        out_type=out,
        scratch_types=(
            _swizzled((slots, tiling.outputs, tiling.inputs), weights.dtype),
            _swizzled((slots, tiling.rows, tiling.inputs), x.dtype),
            plgpu.SMEM((config.consumers, tiling.rows, WARPGROUP_OUTPUTS), out.dtype),
            plgpu.Barrier(num_barriers=slots, num_arrivals=2),
            plgpu.Barrier(num_barriers=slots, num_arrivals=config.consumers),
        ),
        grid=(blocks,),
        grid_names=("block",),
        num_threads=config.consumers + 1,
        thread_name="warpgroup",
        compiler_params=compiler_params(reduction_scratch_bytes=0),
        interpret=interpret_params(interpret),
    )(visits.total, jnp.stack(visits[1:]), weights, scales, x)


def _swizzled(shape: tuple[int, ...], dtype: jnp.dtype) -> Any:
    swizzle = math.gcd(shape[-1] * dtype.itemsize, 128)
    tiling = plgpu.TilingTransform((ROW_ALIGNMENT, swizzle // dtype.itemsize))  # type: ignore[abstract]
    return plgpu.SMEM(shape, dtype, transforms=(tiling, plgpu.SwizzleTransform(swizzle)))  # type: ignore[abstract]


def _run_block(config: _Config, refs: _Refs) -> None:
    # Two warpgroups get all the registers they can address. Three must share them unevenly.
    short_of_registers = config.consumers > 1 and config.tiling.rows > 64

    def produce() -> None:
        if short_of_registers:
            plgpu.set_max_registers(40, action="decrease")
        turn = _for_each_tile(config, refs, _fetch_tile)

        @pl.loop(0, jnp.minimum(turn, config.slots))
        def drain(slot: Array) -> None:  # Pallas wants a thread that waits on a barrier to see every phase
            plgpu.barrier_wait(refs.slot_freed.at[slot])

    def consume() -> None:
        if short_of_registers:
            plgpu.set_max_registers(232, action="increase")
        _for_each_tile(config, refs, _multiply_tile)
        plgpu.wait_smem_to_gmem(0)

    lax.cond(lax.axis_index("warpgroup") == config.consumers, produce, consume)


def _for_each_tile(
    config: _Config, refs: _Refs, work: Callable[[_Config, _Refs, _Tile, Array], None]
) -> Array:
    """Neighbouring blocks take tiles of the same rows, which then come from the cache.

    `work` also takes the *turn*: how many buffers have passed through the ring. The last is returned.
    """
    block = lax.axis_index("block")
    tiles = refs.visits.total[0] * (config.output_tiles * config.tiling.splits)
    own_tiles = lax.div(tiles - block + config.blocks - 1, config.blocks)

    @pl.loop(0, own_tiles)
    def take(index: Array) -> None:
        visit, column, split = unravel(
            index * config.blocks + block, (config.output_tiles, config.tiling.splits)
        )
        tile = _Tile(visit, refs.visits.group[visit], column * config.tiling.outputs, split)
        work(config, refs, tile, index * config.steps)

    return own_tiles * config.steps


def _fetch_tile(config: _Config, refs: _Refs, tile: _Tile, turn: Array) -> None:
    tiling = config.tiling
    rows = pl.ds(pl.multiple_of(refs.visits.tile_start[tile.visit], ROW_ALIGNMENT), tiling.rows)
    outputs = pl.ds(tile.first_output, tiling.outputs)

    @pl.loop(0, config.steps)
    def fetch_step(step: Array) -> None:
        slot = lax.rem(turn + step, config.slots)
        inputs = pl.ds((tile.split * config.steps + step) * tiling.inputs, tiling.inputs)
        filled = refs.slot_filled.at[slot]
        pl.when(turn + step >= config.slots)(lambda: plgpu.barrier_wait(refs.slot_freed.at[slot]))
        plgpu.copy_gmem_to_smem(
            refs.weights.at[tile.group, outputs, inputs], refs.weight_ring.at[slot], filled
        )
        plgpu.copy_gmem_to_smem(refs.x.at[rows, inputs], refs.row_ring.at[slot], filled)


def _multiply_tile(config: _Config, refs: _Refs, tile: _Tile, turn: Array) -> None:
    """Each step's product is scaled in float32, so no weight is rounded."""
    own_outputs = lax.axis_index("warpgroup") * WARPGROUP_OUTPUTS
    tile = tile._replace(first_output=tile.first_output + own_outputs)

    def add_step(step: Array, total: Array) -> Array:
        slot = lax.rem(turn + step, config.slots)
        scale = _scale(refs, tile, (tile.split * config.steps + step) * config.tiling.inputs)
        plgpu.barrier_wait(refs.slot_filled.at[slot])
        weights_ref = refs.weight_ring.at[slot, pl.ds(own_outputs, WARPGROUP_OUTPUTS)]
        product = _product(weights_ref, refs.row_ring.at[slot], config.interpret)
        plgpu.barrier_arrive(refs.slot_freed.at[slot])
        return total + product * scale

    zeros = plgpu.layout_cast(jnp.zeros((WARPGROUP_OUTPUTS, config.tiling.rows), jnp.float32), _MATRIX)
    _store_rows(refs, tile, lax.fori_loop(0, config.steps, add_step, zeros))


def _scale(refs: _Refs, tile: _Tile, first_input: Array) -> Array | float:
    if refs.scales is None:
        return 1.0
    outputs, inputs = block_of(refs.weights, refs.scales)
    return refs.scales[tile.group, lax.div(tile.first_output, outputs), lax.div(first_input, inputs)]


def _product(weights_ref: Ref, rows_ref: Ref, interpret: bool) -> Float[Array, "outputs rows"]:
    weights = weights_ref if weights_ref.dtype == rows_ref.dtype else _widened(weights_ref, rows_ref.dtype)
    if interpret and jax.__version_info__ < (0, 12):  # that interpreter cannot give `wgmma` registers
        product = jnp.dot(weights[...], rows_ref[...].T, preferred_element_type=jnp.float32)
        plgpu.commit_smem()
        return product

    def accumulate(product_ref: Ref) -> Array:
        plgpu.wgmma(product_ref, weights, rows_ref.transpose((1, 0)))
        return product_ref[...]

    return pl.run_scoped(accumulate, plgpu.ACC((WARPGROUP_OUTPUTS, rows_ref.shape[0]), jnp.float32))


def _widened(weights_ref: Ref, dtype: jnp.dtype) -> Array:
    """Each lane reads four bytes at once, and trades two of them with its neighbour."""
    weights = plgpu.load(weights_ref, layout=plgpu.Layout.WGMMA_UPCAST_2X)
    plgpu.commit_smem()  # the next copy reaches this buffer through the async proxy
    weights = plgpu.layout_cast(weights, _MATRIX)
    if weights.dtype == jnp.float8_e4m3fn:  # the hardware widens it only to float16
        weights = weights.astype(jnp.float16)
        weights = weights if dtype == jnp.float16 else weights.astype(jnp.float32)
    return weights.astype(dtype)


def _store_rows(refs: _Refs, tile: _Tile, total: Float[Array, "outputs rows"]) -> None:
    """A copy's size is static, so the group's rows leave in large copies and then in small ones."""
    results_ref = refs.results.at[lax.axis_index("warpgroup")]
    tile_start, row, end = (field[tile.visit] for field in refs.visits[2:])
    plgpu.wait_smem_to_gmem(0, wait_read_only=True)  # the last tile is still leaving this buffer
    total = plgpu.layout_cast(total.astype(results_ref.dtype), plgpu.Layout.WGMMA_TRANSPOSED)
    store(results_ref.transpose((1, 0)), total)
    plgpu.commit_smem()

    def copy_runs(first: Array, size: int) -> Array:
        runs = lax.div(end - first, size)

        @pl.loop(0, runs)
        def copy(run: Array) -> None:
            start = first + run * size
            plgpu.copy_smem_to_gmem(
                results_ref.at[pl.ds(start - tile_start, size)],
                refs.out.at[tile.split, pl.ds(start, size), pl.ds(tile.first_output, WARPGROUP_OUTPUTS)],
            )

        return first + runs * size

    for size in (64, 8, 1):
        if size <= results_ref.shape[0]:
            row = copy_runs(row, size)
