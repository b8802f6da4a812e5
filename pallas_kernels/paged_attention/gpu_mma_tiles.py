"""Fits the `mma` kernel's tiles to a GPU's registers and shared memory."""

import dataclasses
import itertools
import math
from typing import Any

import jax.numpy as jnp
from jax.experimental import pallas as pl

from hybridserve.pallas_kernels.common.gpu_mma import MmaLayouts, mma_layouts
from hybridserve.pallas_kernels.common.gpus import Gpu

_WARPS, _THREADS = 4, 128
_WARP_LINES, _WARP_COLUMNS = 16, 8
"""The result of one `mma`."""
_MAX_LINES = _WARPS * _WARP_LINES
"""Twice as many would spill registers."""
_HELD_REGISTERS = 128
"""The most of a thread's 255 for the output and the queries. Queries that do not fit lie in shared memory."""
_SUM_REGISTERS = 160
"""The most for those together with a strip of a step's keys, which takes up to one for each key."""
_MAX_STAGE_BYTES = 40 * 1024
_MAX_STAGES = 4
MOST_BLOCKS = 2
"""On a core. Its registers hold no more of these."""
_RESERVED_BYTES = 1024
"""The driver keeps this much of a core's shared memory for each block, and Mosaic may add as much again."""


@dataclasses.dataclass(frozen=True)
class Entries:
    """Where an op's keys and values lie in its pages' entries, in channels. A key starts its entry."""

    key_dim: int
    value_start: int
    value_dim: int
    page_size: int
    dtype: Any
    """Of an entry's numbers."""

    @property
    def planes(self) -> int:
        """The channels in each 16-bit *word* of an entry."""
        return 2 if jnp.dtype(self.dtype).itemsize == 1 else 1

    @property
    def key_words(self) -> int:
        return self.key_dim // self.planes

    @property
    def value_words(self) -> int:
        return self.value_dim // self.planes

    @property
    def words(self) -> int:
        """Those that are copied."""
        return max(self.key_dim, self.value_start + self.value_dim) // self.planes


@dataclasses.dataclass(frozen=True)
class MmaTile:
    entries: Entries
    lines: int
    keys: int
    """Per step."""
    stages: int
    """The ring's buffers, each of one step's entries."""
    blocks_per_core: int

    @property
    def line_warps(self) -> int:
        """The warps that divide the lines. The others divide the keys, and then the output's channels."""
        return self.lines // _WARP_LINES

    @property
    def columns(self) -> int:
        """Those of a product that the warps take with one `mma` each."""
        return _WARP_COLUMNS * _WARPS // self.line_warps

    @property
    def exchanges_scores(self) -> bool:
        return self.line_warps < _WARPS

    @property
    def layouts(self) -> MmaLayouts:
        return mma_layouts(jnp.bfloat16, self.line_warps)

    @property
    def by_key(self) -> Any:
        """A layout for a step's entries in which no two warps hold the same."""
        return mma_layouts(jnp.bfloat16, self.keys // _WARP_LINES).acc

    @property
    def output_registers(self) -> int:
        return self.lines * self.entries.value_dim // _THREADS

    @property
    def query_registers(self) -> int:
        """Warps that share their lines each hold a copy."""
        return self.lines * self.entries.key_dim * (_WARPS // self.line_warps) // (2 * _THREADS)

    @property
    def holds_queries(self) -> bool:
        return self.output_registers + self.query_registers <= _HELD_REGISTERS

    @property
    def keys_per_copy(self) -> int:
        return min(self.entries.page_size, self.keys)

    @property
    def swizzled_words(self) -> int | None:
        """The width of the ring's tiles. Mosaic gives each warp as many of a copy's tiles."""
        entries = self.entries
        common = math.gcd(entries.key_words, entries.value_words, entries.value_start // entries.planes)
        tiles_at_width_one = self.keys_per_copy // 8 * entries.words
        fitting = (w for w in (64, 32, 16) if common % w == 0 and tiles_at_width_one // w % _WARPS == 0)
        return next(fitting, None)

    @property
    def stage_bytes(self) -> int:
        return 2 * self.keys * self.entries.words

    @property
    def shared_bytes(self) -> int:
        queries = 0 if self.holds_queries else 2 * self.lines * self.entries.key_dim
        return self.stages * self.stage_bytes + queries + self.exchanges_scores * 4 * self.lines * self.keys

    def fits(self, gpu: Gpu) -> bool:
        room = (gpu.shared_memory + _RESERVED_BYTES) // self.blocks_per_core - 2 * _RESERVED_BYTES
        return (
            self.shared_bytes <= room
            and self.stage_bytes <= _MAX_STAGE_BYTES
            and self.keys % self.columns == 0
            and self.output_registers + self.holds_queries * self.query_registers + self.keys
            <= _SUM_REGISTERS
        )


def choose_tile(entries: Entries, lines: int, gpu: Gpu, most_blocks: int = MOST_BLOCKS) -> MmaTile:
    """The shortest tile that holds `lines` lines, or else the tallest.

    A second block on a core works while the first waits at a barrier, so two come before long steps.
    """
    tallest = min(1 << (_HELD_REGISTERS * _THREADS // entries.value_dim).bit_length() - 1, _MAX_LINES)
    # Narrow values have too few channels for four warps to divide.
    column_warps = math.gcd(pl.cdiv(entries.value_words, _WARP_COLUMNS), _WARPS)
    wanted = min(max(pl.next_power_of_2(lines), _MAX_LINES // column_warps), tallest)
    steps = (most_blocks, 64), (most_blocks, 32), (1, 64), (1, 32), (1, 16)
    tiles = (
        MmaTile(entries, height, keys, stages, blocks)
        for height in (wanted, wanted // 2)  # the widest queries may leave no room for a ring
        for (blocks, keys), stages in itertools.product(steps, range(_MAX_STAGES, 1, -1))
    )
    return next(tile for tile in tiles if tile.fits(gpu))


def uncopiable(entries: Entries, gpu: Gpu) -> str | None:
    """Why the kernel cannot copy such pages, or None."""
    heights = range(_WARP_LINES, _MAX_LINES + 1, _WARP_LINES)
    if all(choose_tile(entries, lines, gpu).swizzled_words for lines in heights):
        return None
    return f"cannot divide pages of {entries.page_size} such entries among its warps; set a larger block_size"
