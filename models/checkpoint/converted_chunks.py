"""How a stored tensor is cut, so that a device of any mesh reads its share and little else."""

import math

from hybridserve.models.sharding import Extent, axes_in, whole_size

_SHARES = 16
"""Chunks end where the shares of 2, 4, 8 or 16 devices do."""
_SMALLEST_CHUNK, _LARGEST_CHUNK, _FILE = 4 << 10, 4 << 20, 32 << 20


def chunk_shape(extents: tuple[Extent, ...], itemsize: int) -> tuple[int, ...]:
    """The unit that is read and checksummed. It divides the tensor's shape."""
    shares = _SHARES
    while shares > 1 and itemsize * math.prod(_share(extent, shares) for extent in extents) < _SMALLEST_CHUNK:
        shares //= 2
    chunk = [_share(extent, shares) for extent in extents] if shares > 1 else list(map(whole_size, extents))
    if chunk:
        most = max(1, _LARGEST_CHUNK // (itemsize * math.prod(chunk[1:])))
        chunk[0] = next(rows for rows in range(min(most, chunk[0]), 0, -1) if chunk[0] % rows == 0)
    return tuple(chunk)


def rows_per_file(shape: tuple[int, ...], chunk: tuple[int, ...], itemsize: int) -> int:
    """A file holds whole chunks, and is all that a conversion keeps in memory of a tensor."""
    if not shape:
        return 1
    band = itemsize * chunk[0] * math.prod(shape[1:])
    return min(shape[0], chunk[0] * max(1, _FILE // band))


def _share(extent: Extent, shares: int) -> int:
    axes = axes_in(extent)
    return math.gcd(whole_size(extent), *(a.width * a.count // math.gcd(a.count, shares) for a in axes))
