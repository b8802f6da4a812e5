"""A few attention heads in a block's registers, for the kernels before and after attention."""

import math
from typing import Any

from jax.experimental.mosaic.gpu.fragmented_array import Replicated
from jax.experimental.pallas import mosaic_gpu as plgpu

_WARPS, _LANES = 4, 32
_MAX_HEADS_PER_WARP = 4
_MAX_VECTOR = 8


def heads_layout(heads: int, channels: int) -> Any:
    """For `heads` rows that can be sliced at multiples of `channels`.

    A head lies within one warp, so its sum takes only shuffles. Warps and lanes that are left over
    repeat the others' work, which lets any number of heads fit.
    """
    warps = math.gcd(heads, _WARPS)
    per_warp = math.gcd(heads // warps, _MAX_HEADS_PER_WARP)
    lanes = math.gcd(channels // 2, _LANES // per_warp)  # FP8 is converted two numbers at a time
    vector = math.gcd(channels // lanes, _MAX_VECTOR)
    tile, spare_lanes = (warps * per_warp, lanes * vector), _repeated(_LANES // (per_warp * lanes))
    if per_warp > 1:
        tiling = plgpu.Tiling((tile, (per_warp, lanes * vector), (vector,)))
        return plgpu.Layout.TILED(tiling, warp_dims=(-5,), lane_dims=(*spare_lanes, -3, -2), vector_dim=-1)
    warp_dims = *_repeated(_WARPS // warps), *[-3] * (warps > 1)
    tiling = plgpu.Tiling((tile, (vector,)))
    return plgpu.Layout.TILED(tiling, warp_dims=warp_dims, lane_dims=(*spare_lanes, -2), vector_dim=-1)


def _repeated(times: int) -> tuple[Replicated, ...]:
    return (Replicated(times),) if times > 1 else ()
