"""Shows quantised weights as the numbers that they stand for, for layers that have no quantised product."""

import functools
from collections.abc import Mapping

import ml_dtypes
import numpy as np

from hybridserve.models.checkpoint.tensors import Computed, Derived, Region, Tensors, bands
from hybridserve.models.quantisation.scheme import E2M1, UINT4, Part, Scheme, cells_over

_NIBBLES = {
    UINT4: np.arange(16, dtype=np.float32),
    E2M1: np.arange(16, dtype=np.uint8).view(ml_dtypes.float4_e2m1fn).astype(np.float32),
}
DEFAULT_ZERO = 8


def widened(tensors: Tensors, schemes: Mapping[str, Scheme]) -> Tensors:
    """Replaces the weights that `schemes` names, and their scales, by float32 tensors."""
    computed, hidden = {}, set()
    for name, scheme in schemes.items():
        *outer, columns = tensors.shapes[name]
        shape = *outer, columns * scheme.parts["weights"].cell[1]
        for part in scheme.parts.values():
            hidden.add(tensor := name + part.suffix)
            if tensor not in tensors.shapes:
                raise ValueError(f"The checkpoint lacks the tensor {tensor}.")
            if len(shape) < 2 or tensors.shapes[tensor] != part.shape(shape):
                raise ValueError(f"The tensor {tensor} does not have one scale for each block of {name}.")
        computed[name] = Computed(shape, "float32", functools.partial(_numbers, tensors, name, scheme))
    return Derived(tensors, computed, hidden) if schemes else tensors


def spread(tensors: Tensors, name: str, cell: tuple[int, int], index: Region) -> np.ndarray:
    """Reads, for each row and column of a weight in `index`, the element whose cell holds it."""
    cover = [cells_over(span, size) for span, size in zip(index[-2:], cell, strict=True)]
    values = tensors.read(name, (*index[:-2], *cover))
    for axis in -2, -1:
        if index[axis].step != cell[axis]:  # otherwise each element is wanted once
            places = np.array(index[axis], int) // cell[axis] - cover[axis].start
            values = values.take(places, axis)
    return values


def _numbers(tensors: Tensors, name: str, scheme: Scheme, index: Region) -> np.ndarray:
    """It works in bands, since the scales are spread to the size of the result."""
    out = np.empty([len(span) for span in index], np.float32)
    for band, *_ in bands(out.shape):
        at = slice(band.start, band.stop)
        out[at] = _of_band(tensors, name, scheme, (index[0][at], *index[1:]))
    return out


def _of_band(tensors: Tensors, name: str, scheme: Scheme, index: Region) -> np.ndarray:
    def read(part: Part) -> np.ndarray:
        return spread(tensors, name + part.suffix, part.cell, index)

    parts = scheme.parts
    if scheme.is_four_bit:
        shifts = (np.array(index[-1], int) % 2 * 4).astype(np.uint8)
        values = _NIBBLES[scheme.dtype][read(parts["weights"]) >> shifts & 15]
    else:
        values = read(parts["weights"]).astype(np.float32)
    if scheme.dtype == UINT4:
        values -= read(parts["zeros"]) if scheme.zeros else DEFAULT_ZERO
    for role in "scales", "row_scales":
        if role in parts:
            values *= read(parts[role]).astype(np.float32)
    return values
