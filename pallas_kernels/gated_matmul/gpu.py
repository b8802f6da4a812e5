"""The gated matmul for Hopper: a persistent block on each core works through tiles of the output.

One warpgroup fills a ring with TMA. Each of the other two keeps both products of 64 tokens in its registers.
Two blocks take different tokens of the same outputs, and one copy gives both the weights.
"""

import functools
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu
from jaxtyping import Array

from hybridserve.pallas_kernels.common import mosaic_gpu
from hybridserve.pallas_kernels.common.gpus import Gpu
from hybridserve.pallas_kernels.common.op import Ref
from hybridserve.pallas_kernels.common.shapes import ProjectionShape
from hybridserve.pallas_kernels.gated_matmul import TILE

TILES = {"cluster": (2, 1), "band": (8, 4, 16)}
"""The blocks that share a copy, and how many tiles of tokens are in work at once, and so in the cache."""
_CONSUMERS, _STEP, _SLOTS = 2, 64, 4
_OWN_TOKENS = TILE // _CONSUMERS
_SWIZZLED = plgpu.TilingTransform((8, _STEP)), plgpu.SwizzleTransform(128)  # type: ignore[abstract]


def unsupported(shape: ProjectionShape, gpu: Gpu) -> str | None:
    return None if gpu.wgmma else "needs an NVIDIA Hopper GPU"


def run(
    weight: Array,
    x: Array,
    *,
    interpret: bool,
    gpu: Gpu,
    cluster: int = TILES["cluster"][0],
    band: int = TILES["band"][0],
) -> Array:
    (tokens, inputs), width = x.shape, len(weight) // 2
    # The interpreter cannot copy to two blocks at once, and runs them one after another.
    cluster, cores = (1, 2) if interpret else (cluster, gpu.cores)
    x = jnp.pad(x, ((0, -tokens % (cluster * TILE)), (0, 0)))
    tiles = len(x) // (cluster * TILE), width // TILE

    def spec(shared: bool) -> plgpu.BlockSpec:
        axes = ("cluster",) if shared and cluster > 1 else ()
        return plgpu.BlockSpec(
            (TILE, _STEP), lambda step: (0, step), transforms=_SWIZZLED, collective_axes=axes
        )

    pipeline = functools.partial(
        plgpu.emit_pipeline_warp_specialized,
        _multiply_step,  # type: ignore[arg-type]
        grid=(inputs // _STEP,),
        in_specs=[spec(False), spec(True), spec(True)],
        max_concurrent_steps=_SLOTS,
        num_compute_wgs=_CONSUMERS,
        memory_registers=40,
        wg_axis="warpgroup",
    )

    def take_tiles(weight_ref: Ref, x_ref: Ref, out_ref: Ref, ring: Any, results_ref: Ref) -> None:
        @plgpu.nd_loop((tiles[0] * tiles[1],), collective_axes="clusters")
        def _(tile: Any) -> None:
            row, column = plgpu.planar_snake(tile.index[0], tiles, 0, band)
            token, output = (row * cluster + lax.axis_index("cluster")) * TILE, column * TILE
            pipeline(compute_context=functools.partial(_compute_tile, out_ref, results_ref, token, output))(
                x_ref.at[pl.ds(token, TILE)],
                *(weight_ref.at[pl.ds(first + output, TILE)] for first in (0, width)),
                allocations=ring,
            )

        plgpu.wait_smem_to_gmem(0)

    def gated_matmul(weight_ref: Ref, x_ref: Ref, out_ref: Ref) -> None:
        pl.run_scoped(
            functools.partial(take_tiles, weight_ref, x_ref, out_ref),
            pipeline().get_allocations(x_ref, weight_ref, weight_ref),
            plgpu.SMEM((_CONSUMERS, _OWN_TOKENS, TILE), x.dtype, transforms=_SWIZZLED),
            collective_axes="warpgroup",
        )

    out: Array = plgpu.kernel(
        gated_matmul,
        out_type=jax.ShapeDtypeStruct((len(x), width), x.dtype),
        grid=(min(cores // cluster, tiles[0] * tiles[1]),),
        grid_names=("clusters",),
        cluster=(cluster,),
        cluster_names=("cluster",),
        num_threads=_CONSUMERS + 1,
        thread_name="warpgroup",
        kernel_name="gated_matmul",
        compiler_params=mosaic_gpu.compiler_params(reduction_scratch_bytes=0),
        interpret=mosaic_gpu.interpret_params(interpret),
    )(weight, x)
    return out[:tokens]


def _multiply_step(_: Any, x_ref: Ref, gate_ref: Ref, up_ref: Ref, sums: tuple[Ref, Ref]) -> tuple[Ref, Ref]:
    own_ref = x_ref.at[pl.ds(lax.axis_index("warpgroup") * _OWN_TOKENS, _OWN_TOKENS)]
    for sum_ref, weight_ref in zip(sums, (gate_ref, up_ref), strict=True):
        plgpu.wgmma(sum_ref, own_ref, weight_ref.transpose((1, 0)))
    plgpu.wgmma_wait(0)  # the buffer is free after this, and the other warpgroup keeps the matrix unit busy
    return sums


def _compute_tile(out_ref: Ref, results_ref: Ref, token: Array, output: Array, take_steps: Any) -> None:
    def activated(gate_ref: Ref, up_ref: Ref) -> Array:
        take_steps((gate_ref, up_ref))
        gate = gate_ref[...]
        return (gate / (1 + jnp.exp(-gate)) * up_ref[...]).astype(out_ref.dtype)

    result = pl.run_scoped(activated, *[plgpu.ACC((_OWN_TOKENS, TILE), jnp.float32)] * 2)
    warpgroup = lax.axis_index("warpgroup")
    plgpu.wait_smem_to_gmem(0, wait_read_only=True)  # the last tile may still be leaving this buffer
    mosaic_gpu.store(results_ref.at[warpgroup], result, swizzled=True)
    plgpu.commit_smem()
    own_tokens = pl.ds(token + warpgroup * _OWN_TOKENS, _OWN_TOKENS)
    plgpu.copy_smem_to_gmem(results_ref.at[warpgroup], out_ref.at[own_tokens, pl.ds(output, TILE)])
