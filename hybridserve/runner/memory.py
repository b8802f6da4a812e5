"""How many bytes the cache gets, and how they are divided between pages and states."""

import os
from typing import NamedTuple

from hybridserve.models.model import Model
from hybridserve.models.weights import weights_of
from hybridserve.options import DEFAULT_UTILIZATION, EngineOptions
from hybridserve.runner.packing import Buckets
from hybridserve.runner.programs import SCORED_AT_ONCE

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


def unit_bytes(model: Model) -> UnitBytes:
    caches = [cache for layer in model.caches() for cache in layer.values()]
    return UnitBytes(*(sum(c.nbytes for c in caches if c.kind == kind) for kind in ("paged", "state")))


def host_bytes() -> int:
    return os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES")


def cpu_budget(units: UnitBytes, options: EngineOptions, devices: int) -> int:
    ample = max(units.page * _CPU_TOKENS // options.block_size, units.state * _CPU_SLOTS) * (
        2 if units.state else 1
    )
    return int(min(_CPU_BUDGET // devices, ample) * options.gpu_memory_utilization / DEFAULT_UTILIZATION)


def working_bytes(model: Model, buckets: Buckets, max_pages: int) -> int:
    """An upper estimate of all that a step needs besides weights and pools."""
    widest = max(weight.source.shape[0] for weight in weights_of(model.target.blocks))
    vocab_size, hidden_size = model.target.embedding.vocab_size, model.target.embedding.hidden_size
    activations = buckets.max_tokens * (widest + hidden_size) * 4 * 3
    logits = (
        (max(buckets.max_rows, SCORED_AT_ONCE) * 6 + buckets.max_rows * 2 * model.drafts) * vocab_size * 4
    )
    seat_caches = sum(c.nbytes for layer in model.caches() for c in layer.values() if c.kind == "seat")
    per_seat = buckets.max_rows * ((vocab_size + (1 + model.sidecar) * max_pages) * 4 + seat_caches)
    return activations + logits + per_seat + (256 << 20)


def divide(budget: int, units: UnitBytes, options: EngineOptions, seats: int) -> tuple[int, int]:
    """Returns the number of pages and of state slots."""
    slots = 0
    if units.state:
        keeps_snapshots = options.enable_prefix_caching and options.mamba_cache_mode != "none"
        slots = min(
            max(int(budget * options.state_memory_fraction) // units.state, 1),
            _MOST_SLOTS if keeps_snapshots else seats,
        )
    pages = min((budget - slots * units.state) // max(units.page, 1), _MOST_TOKENS // options.block_size)
    if pages < 2:
        beside = f" beside {slots * units.state:,} bytes of states" if slots else ""
        raise ValueError(
            f"A cache of {budget:,} bytes is too small for one request, which needs two pages of "
            f"{units.page:,} bytes{beside}; raise kv_cache_memory_bytes or gpu_memory_utilization."
        )
    return pages, slots
