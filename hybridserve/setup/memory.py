"""How many bytes the cache gets, and how they are divided between pages and states."""

import math
import os
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

import numpy as np

from hybridserve.models.interface import Cache
from hybridserve.models.model import Model
from hybridserve.models.weights import weight_bytes
from hybridserve.options import DEFAULT_UTILIZATION, EngineOptions
from hybridserve.runner import images
from hybridserve.runner.packing import SETTINGS_WIDTH, Sizes
from hybridserve.setup.scratch import scratch_bytes

_RESERVE = 256 << 20
_CGROUPS, _OWN_CGROUPS = Path("/sys/fs/cgroup"), Path("/proc/self/cgroup")

STAGING_BYTES = 256 << 20
"""The most that waits on a device on its way to the lower tiers, and what one step brings back from them."""

_CPU_BUDGET = 2 << 30
_CPU_TOKENS, _CPU_SLOTS = 65536, 512
"""What is ample for a tiny model, which then takes less than the whole budget."""

_MOST_TOKENS, _MOST_SLOTS = 1 << 24, 1 << 14
"""More would be of no use, and would overflow 32-bit indices on a tiny model."""


class UnitBytes(NamedTuple):
    """The bytes of one page and of one state slot, over all layers, on one device."""

    page: int
    state: int


def unit_bytes(model: Model, platform: str = "cpu") -> UnitBytes:
    return UnitBytes(_cache_bytes(model, "paged", platform), _cache_bytes(model, "state", platform))


def host_bytes() -> int:
    """The machine's memory, or less if a container allows less."""
    return min([os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES"), *_cgroup_limits()])


def _cgroup_limits() -> Iterator[int]:
    for line in _text_of(_OWN_CGROUPS).splitlines():
        _, controllers, path = line.split(":", 2)
        if not controllers or "memory" in controllers.split(","):
            root, name = ("memory", "memory.limit_in_bytes") if controllers else ("", "memory.max")
            own = Path(path.lstrip("/"))
            limits = (_text_of(_CGROUPS / root / group / name) for group in (own, *own.parents))
            yield from (int(limit) for limit in limits if limit.isdigit())


def _text_of(path: Path) -> str:
    try:
        return path.read_text().strip()
    except OSError:
        return ""


def cpu_budget(units: UnitBytes, options: EngineOptions, devices: int) -> int:
    ample = max(units.page * _CPU_TOKENS // options.block_size, units.state * _CPU_SLOTS) * (
        2 if units.state else 1
    )
    return int(min(_CPU_BUDGET // devices, ample) * options.gpu_memory_utilization / DEFAULT_UTILIZATION)


def reserve_bytes(options: EngineOptions) -> int:
    """Left free on an accelerator, for uploads, results, the allocator's gaps, and the tiers' copies."""
    return _RESERVE + 2 * STAGING_BYTES * options.tiered


def working_bytes(model: Model, sizes: Sizes, platform: str) -> int:
    """An upper estimate of what programs hold besides weights and pools."""
    for_text = buffer_bytes(model, sizes, platform) + scratch_bytes(model, sizes.buckets, platform)
    return for_text + image_bytes(model, sizes, platform)


def image_bytes(model: Model, sizes: Sizes, platform: str) -> int:
    """The vision tower, one image's vectors, waiting uploads, and its scratch beyond a step's."""
    if not model.vision:
        return 0
    tower, buckets = model.tower(), sizes.buckets
    held = buckets.max_image_tokens * model.vision.output_size * np.dtype(tower.dtype).itemsize
    uploads = 4 * math.prod(images.upload_shape(model.vision, buckets.max_image_tokens + buckets.max_tokens))
    scratch = tower.scratch_bytes(buckets.max_image_tokens) - scratch_bytes(model, buckets, platform)
    return weight_bytes(tower) + held + uploads + max(scratch, 0)


def buffer_bytes(model: Model, sizes: Sizes, platform: str) -> int:
    """The arrays kept between steps: hidden vectors, token counts, block tables and default masks."""
    buckets, embedding = sizes.buckets, model.target.embedding
    hidden = buckets.max_tokens * embedding.hidden_size * np.dtype(embedding.dtype).itemsize
    request_slot = 4 * (embedding.vocab_size + (1 + model.sidecar) * sizes.max_pages + SETTINGS_WIDTH)
    masks = sum(buckets.row_counts()) * buckets.window * embedding.vocab_size // 8
    return hidden + buckets.max_rows * (request_slot + _cache_bytes(model, "request_slot", platform)) + masks


def divide(budget: int, units: UnitBytes, options: EngineOptions, request_slots: int) -> tuple[int, int]:
    """Returns the number of pages and of state slots."""
    slots = 0
    if units.state:
        keeps_snapshots = options.enable_prefix_caching and options.mamba_cache_mode != "none"
        slots = min(
            max(int(budget * options.state_memory_fraction) // units.state, 1),
            _MOST_SLOTS if keeps_snapshots else request_slots,
        )
    pages = min((budget - slots * units.state) // max(units.page, 1), _MOST_TOKENS // options.block_size)
    if pages < 2:
        beside = f" beside {slots * units.state:,} bytes of states" if slots else ""
        raise ValueError(
            f"A cache of {budget:,} bytes is too small for one request, which needs two pages of "
            f"{units.page:,} bytes{beside}; raise kv_cache_memory_bytes or gpu_memory_utilization."
        )
    return pages, slots


def _cache_bytes(model: Model, kind: str, platform: str) -> int:
    caches = [cache for layer in model.caches() for cache in layer.values() if cache.kind == kind]
    return sum(_tiled_bytes(cache) if platform == "tpu" else cache.nbytes for cache in caches)


def _tiled_bytes(cache: Cache) -> int:
    """A TPU holds arrays in tiles of 128 lanes. They are 8 rows high, or as low as one 32-bit word."""
    *outer, rows, lanes = 1, *cache.shape
    itemsize = np.dtype(cache.dtype).itemsize
    if len(cache.shape) > 1:  # otherwise the units themselves are the rows
        rows += -rows % next(n for n in (1, 2, 4, 8) if n == 8 or n >= max(rows, 4 // itemsize))
    return math.prod(outer) * rows * (lanes + -lanes % 128) * itemsize
