"""Register layouts for small arrays of any size. Threads that an array cannot fill hold copies."""

import math
from typing import Any

import jax.numpy as jnp
from jax.experimental.pallas import mosaic_gpu as plgpu
from jaxtyping import Array

from hybridserve.pallas_kernels.common.mosaic_gpu import store
from hybridserve.pallas_kernels.common.op import Ref

WARPS, LANES = 4, 32


def warp_per_row(rows: int, columns: int, vector: int = 1) -> Any:
    """Each row lies within one warp, so reducing it needs no shared memory. A lane holds runs of `vector`."""
    warps, lanes = math.gcd(rows, WARPS), math.gcd(columns // vector, LANES)
    return plgpu.Layout.TILED(
        plgpu.Tiling(((warps, lanes * vector), (vector,))),
        warp_dims=_spread(-3, warps, WARPS),
        lane_dims=_spread(-2, lanes, LANES),
        vector_dim=-1,
    )


def store_per_row(ref: Ref, values: Array) -> None:
    """Stores the result of reducing each row. Mosaic can store a lone one only as a scalar."""
    if len(values) == 1:
        ref[0] = jnp.max(values)
    else:
        store(ref, values)


def _spread(dimension: int, used: int, threads: int) -> tuple[Any, ...]:
    copies = (plgpu.Replicated(threads // used),) if used < threads else ()
    return copies + ((dimension,) if used > 1 else ())
