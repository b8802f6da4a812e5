"""From the options and the devices' memory to the sizes of a rank's arrays."""

import dataclasses

import jax

from hybridserve.models.config import ModelConfig
from hybridserve.models.model import Model
from hybridserve.models.weights import weight_bytes
from hybridserve.options import EngineOptions
from hybridserve.runner.packing import Buckets, Sizes
from hybridserve.setup import memory, pinned
from hybridserve.setup.devices import Memory, memory_of
from hybridserve.utils import console
from hybridserve.utils.console import log


def plan_sizes(model: Model, config: ModelConfig, options: EngineOptions, devices: list[jax.Device]) -> Sizes:
    """Of one rank. `devices` are this process's."""
    platform = devices[0].platform
    sizes = sizes_without_pools(model, config, options, platform)
    if platform == "cpu":
        budget = _cpu_budget(model, options, len(devices))
    else:
        budget = min(_device_budget(model, sizes, options, device) for device in devices)
    return with_pools(model, sizes, options, platform, budget)


def sizes_without_pools(model: Model, config: ModelConfig, options: EngineOptions, platform: str) -> Sizes:
    on_cpu = platform == "cpu"
    max_length = options.max_model_len or config.context_length
    if max_length > config.context_length:
        raise ValueError(
            f"max_model_len ({max_length}) is past the model's context length ({config.context_length})."
        )
    max_tokens = options.max_num_batched_tokens or (512 if on_cpu else 8192)
    max_rows = min(options.max_num_seqs or (32 if on_cpu else 256), max_tokens // options.window)
    pages_per_row = (1 + model.sidecar) * -(-options.window // options.block_size)
    image_tokens = min(options.max_image_tokens, max_length) if model.vision else 0
    buckets = Buckets(max_rows, max_tokens, options.window, pages_per_row, image_tokens)
    return Sizes(0, options.block_size, 0, max_length, buckets)


def with_pools(model: Model, sizes: Sizes, options: EngineOptions, platform: str, budget: int) -> Sizes:
    units = memory.unit_bytes(model, platform)
    num_pages, num_slots = memory.divide(budget, units, options, sizes.buckets.max_rows)
    return dataclasses.replace(sizes, num_pages=num_pages, num_slots=num_slots)


def allowed_bytes(found: Memory, options: EngineOptions) -> int:
    return found.limit if options.kv_cache_memory_bytes else int(found.total * options.gpu_memory_utilization)


def cache_budget(model: Model, sizes: Sizes, options: EngineOptions, platform: str, found: Memory) -> int:
    """What an accelerator has for pages and states."""
    working = memory.working_bytes(model, sizes, platform) + memory.reserve_bytes(options)
    exact = options.kv_cache_memory_bytes
    free = min(allowed_bytes(found, options), found.limit) - found.in_use
    _require_room(model, working + (exact or 0), free)
    return exact or free - weight_bytes(model) - working


def _device_budget(model: Model, sizes: Sizes, options: EngineOptions, device: jax.Device) -> int:
    if device.platform == "gpu":
        pinned.require_room_for_table(weight_bytes(model, on_host=True))
    if (found := memory_of(device)) is None:
        if options.kv_cache_memory_bytes is None:
            raise ValueError(f"JAX does not report {device.device_kind}'s memory; set kv_cache_memory_bytes.")
        return options.kv_cache_memory_bytes
    if allowed_bytes(found, options) > 1.01 * found.limit:
        log.warning(f"JAX was already limited to {console.size(found.limit)}, under gpu_memory_utilization.")
    return cache_budget(model, sizes, options, device.platform, found)


def _cpu_budget(model: Model, options: EngineOptions, devices: int) -> int:
    budget = options.kv_cache_memory_bytes or memory.cpu_budget(memory.unit_bytes(model), options, devices)
    _require_room(model, budget, memory.host_bytes() // devices)
    return budget


def _require_room(model: Model, other_bytes: int, free: int) -> None:
    weights = weight_bytes(model)
    for_images = "max_image_tokens, language_model_only, " * bool(model.vision)
    if weights + other_bytes >= free:
        raise ValueError(
            f"The weights ({console.size(weights)}) and {console.size(other_bytes)} of cache and working "
            f"memory do not fit in {console.size(max(free, 0))}; see gpu_memory_utilization, "
            f"{for_images}kv_cache_memory_bytes and max_num_batched_tokens."
        )
