"""Sizes the engine's memory for a given chip, and finds the smallest slice that serves a model."""

import dataclasses
import functools
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

from hybridserve.models.checkpoint.files import needless_revision, read_settings
from hybridserve.models.config import ModelConfig
from hybridserve.models.families import read_config
from hybridserve.models.model import Model
from hybridserve.models.weights import weight_bytes
from hybridserve.options import EngineOptions
from hybridserve.runner.packing import Sizes
from hybridserve.setup import memory
from hybridserve.setup.devices import Memory
from hybridserve.setup.memory import scratch_bytes
from hybridserve.setup.model import abstract_model
from hybridserve.setup.startup import open_config
from hybridserve.tools.plan.chips import Chip
from hybridserve.tools.presets import PRESETS, model_or_preset

_NARROWEST_EXPERT = 128
"""A TPU has no kernel for an expert that is sliced narrower than this."""


class Footprint(NamedTuple):
    """Bytes on one device."""

    weights: int
    cache: int
    buffers: int
    scratch: int

    @property
    def total(self) -> int:
        return sum(self)

    @property
    def without_pools(self) -> int:
        """The part that is estimated. The pools only take whatever memory is left."""
        return self.total - self.cache


@dataclasses.dataclass(frozen=True)
class MemoryPlan:
    chip: Chip
    options: EngineOptions
    model: Model
    sizes: Sizes
    allowed: int
    refusal: str | None
    """Why the engine would not start, if so. The plan then has no pools."""

    @functools.cached_property
    def footprint(self) -> Footprint:
        model, sizes, platform = self.model, self.sizes, self.chip.platform
        return Footprint(
            weights=weight_bytes(model),
            cache=memory.pool_bytes(model, sizes, platform),
            buffers=memory.buffer_bytes(model, sizes, platform),
            scratch=scratch_bytes(model, sizes.buckets, platform),
        )

    def limits(self, length: int) -> dict[str, int]:
        """How many requests of `length` tokens each resource lets a rank run at once."""
        sizes = self.sizes
        pages = -(-length // sizes.page_size) + sizes.state_pages
        in_cache = max(sizes.num_pages - 1, 0) // pages  # one page is spare, as in `longest_sequence`
        if self.model.has_cache("state"):
            in_cache = min(in_cache, sizes.num_slots)
        return {"the cache": in_cache, "max_num_seqs": sizes.buckets.max_rows}

    def requests(self, length: int) -> int:
        """How many requests of `length` tokens run at once, over all data-parallel ranks."""
        return min(self.limits(length).values()) * self.model.layout.data


def find_config(model: str, options: EngineOptions | None = None) -> ModelConfig:
    """Reads a model's config from a JSON file, a folder, a preset or the hub. It fetches no weights."""
    options = options or EngineOptions()
    if (path := Path(model).expanduser()).suffix == ".json" and not path.is_dir():
        if options.revision:
            raise needless_revision()
        return read_config(read_settings(path.parent, options.overrides, path.name))
    with model_or_preset(model) as (source, _):
        try:
            return open_config(source, options)[1]
        except ValueError as error:
            if "/" in source or Path(source).exists() or source == "demo":
                raise
            raise ValueError(f"{error} The presets are {', '.join(PRESETS)}.") from error


def make_plan(config: ModelConfig, options: EngineOptions, chip: Chip) -> MemoryPlan:
    return _plan_for(abstract_model(config, options, chip.platform), config, options, chip)


def smallest_slice(config: ModelConfig, options: EngineOptions, chip: Chip, length: int) -> MemoryPlan | None:
    """The plan with the fewest devices that holds a request of `length` tokens."""
    weights = weight_bytes(abstract_model(config, _on(options, 1, 1, False)))
    for devices in (1 << n for n in range(max(chip.slices()).bit_length())):
        if weights > devices * chip.memory:
            continue
        for candidate in _layouts(config, options, devices):
            try:
                model = abstract_model(config, candidate, chip.platform)
            except ValueError:  # the devices cannot share its heads or experts
                continue
            if (plan := _plan_for(model, config, candidate, chip)).requests(length):
                return plan
    return None


def _plan_for(model: Model, config: ModelConfig, options: EngineOptions, chip: Chip) -> MemoryPlan:
    platform = chip.platform
    # On a GPU, the engine has JAX claim just its share.
    limit = int(chip.memory * options.gpu_memory_utilization) if platform == "gpu" else chip.memory
    found, refusal = Memory(chip.memory, limit, in_use=0), None
    sizes = memory.sizes_without_pools(model, config, options, platform, found)
    try:
        budget = memory.cache_budget(model, sizes, options, platform, found)
        sizes = memory.with_pools(model, sizes, platform, budget)
    except ValueError as error:
        refusal = str(error)
    return MemoryPlan(chip, options, model, sizes, memory.allowed_bytes(found, options), refusal)


def _layouts(config: ModelConfig, options: EngineOptions, devices: int) -> Iterator[EngineOptions]:
    """Yields the layouts to try. Data parallelism saves memory only along with expert parallelism."""
    has_experts = config.experts is not None and devices > 1
    slivers = config.experts is not None and config.experts.size < _NARROWEST_EXPERT * devices
    if not has_experts or not (slivers or options.enable_expert_parallel):
        yield _on(options, devices, 1, False)
    for ranks in (1 << n for n in range(devices.bit_length() * has_experts)):
        yield _on(options, devices // ranks, ranks, True)


def _on(options: EngineOptions, tensor: int, data: int, expert_parallel: bool) -> EngineOptions:
    return dataclasses.replace(
        options, tensor_parallel_size=tensor, data_parallel_size=data, enable_expert_parallel=expert_parallel
    )
