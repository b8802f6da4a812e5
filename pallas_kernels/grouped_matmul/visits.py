"""The work of a grouped matmul as *visits*: a tile of rows, multiplied by the weights of one group."""

from typing import NamedTuple

import jax.numpy as jnp
from jaxtyping import Array, Int


class Visits(NamedTuple):
    """In the order of their rows. Entries past the total are in bounds, and are not visited."""

    total: Int[Array, "1"]
    group: Int[Array, "visits"]
    tile_start: Int[Array, "visits"]
    start: Int[Array, "visits"]
    """The tile's rows from `start` to `end` are the group's. Its other results must not be stored."""
    end: Int[Array, "visits"]


def plan_visits(sizes: Int[Array, "groups"], rows: int, tile: int, alignment: int) -> Visits:
    """Tiles start at multiples of `alignment`, and end within `rows`, which is such a multiple too."""
    ends = jnp.cumsum(sizes)
    starts = ends - sizes
    aligned = starts & -alignment
    tiles = jnp.where(sizes > 0, (ends - aligned + tile - 1) // tile, 0)
    last_visits = jnp.cumsum(tiles)

    most = min(rows, (rows + min(len(sizes), rows) * (alignment + tile - 2)) // tile)
    visit = jnp.arange(most)
    group = jnp.sum(last_visits[:-1] <= visit[:, None], axis=1)
    origin, start, end = jnp.stack([aligned - (last_visits - tiles) * tile, starts, ends])[:, group]
    tile_start = origin + visit * tile
    end = jnp.minimum(end, tile_start + tile)
    start = jnp.clip(tile_start, start, end)
    return Visits(last_visits[-1:], group, jnp.minimum(tile_start, rows - tile), start, end)


def row_tile(rows: int, groups: int, least: int, most: int) -> int:
    """A power of two with room for twice an even share, so that most groups take one visit."""
    wanted = min(rows, max(2 * rows // groups, 16))
    return min(max(1 << (wanted - 1).bit_length(), least), most)
