"""The TPU kernel for quantised weights: a step multiplies one visit's rows by a band of its group's outputs.

A band holds all of the inputs, so a group's visits share one fetch of it, and no sum outlives a step. It is
computed in strips. `tpu_scaled` and `tpu_unpacked` say how each form of weights is fetched and widened.
"""

import functools
from collections.abc import Callable, Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax.experimental import pallas as pl
from jax.typing import DTypeLike
from jaxtyping import Array

from hybridserve.pallas_kernels.common import mosaic_tpu
from hybridserve.pallas_kernels.common.mosaic_tpu import iota, quotient
from hybridserve.pallas_kernels.common.op import Ref
from hybridserve.pallas_kernels.grouped_matmul.visits import Visits, plan_visits


class Bands(NamedTuple):
    outputs: int
    band: int
    """The outputs of one step. The last band, and its last strip, may run past the matrix's end."""
    strip: int
    operands: Sequence[tuple[Array, pl.BlockSpec]]
    """The index maps take `(band, visit, visits)`."""
    sums: Callable[..., Array]
    """`sums(group, band, strip, x_ref, *operand_refs)` is the product with one strip, in float32."""


def multiply(bands: Bands, x: Array, sizes: Array, rows: int, dtype: DTypeLike, interpret: bool) -> Array:
    """`x` is whole tiles of `rows` rows."""
    visits = plan_visits(sizes, len(x), rows, alignment=rows)

    def tile(visit: Array, plan: Visits) -> Array:
        return quotient(plan.tile_start[visit], rows)

    x_spec = pl.BlockSpec((rows, x.shape[1]), lambda _, visit, plan: (tile(visit, plan), 0))
    out_spec = pl.BlockSpec((rows, bands.band), lambda band, visit, plan: (tile(visit, plan), band))
    (out,) = mosaic_tpu.launch(
        functools.partial(_multiply_band, bands),
        name="grouped_matmul",
        plan=visits,
        grid=(pl.cdiv(bands.outputs, bands.band), visits.total[0]),
        inputs=[(x, x_spec), *bands.operands],
        outputs=[(jax.ShapeDtypeStruct((len(x), bands.outputs), dtype), out_spec)],
        scratch=(),
        interpret=interpret,
    )
    return out


def span(index: Array, size: int) -> pl.Slice:
    return pl.Slice(pl.multiple_of(index * size, size), size)


def _multiply_band(bands: Bands, visits: Visits, *refs: Ref) -> None:
    (*operand_refs, out_ref), band, visit = refs, pl.program_id(0), pl.program_id(1)

    def multiply_strip(strip: Array) -> None:
        outputs, sums = span(strip, bands.strip), bands.sums(visits.group[visit], band, strip, *operand_refs)
        row = visits.tile_start[visit] + iota(sums.shape, 0)
        is_own = (row >= visits.start[visit]) & (row < visits.end[visit])
        # The groups that share a tile visit it in turn, so it stays on the chip until the last has.
        kept = out_ref[:, outputs].astype(jnp.float32)
        out_ref[:, outputs] = jnp.where(is_own, sums, kept).astype(out_ref.dtype)

    strips = bands.band // bands.strip
    left = pl.cdiv(bands.outputs, bands.strip) - band * strips
    mosaic_tpu.repeat(0, jnp.minimum(strips, left), multiply_strip)
