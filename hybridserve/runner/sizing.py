"""From the options and the devices' memory to the sizes of a rank's arrays."""

import jax

from hybridserve import console
from hybridserve.console import log
from hybridserve.models.config import ModelConfig
from hybridserve.models.model import Model
from hybridserve.models.weights import weight_bytes
from hybridserve.options import EngineOptions
from hybridserve.runner import memory
from hybridserve.runner.compiler import Sizes
from hybridserve.runner.device import memory_of
from hybridserve.runner.packing import Buckets


def plan_sizes(model: Model, config: ModelConfig, options: EngineOptions, devices: list[jax.Device]) -> Sizes:
    """Of one rank. `devices` are this process's."""
    on_cpu = devices[0].platform == "cpu"
    max_length = options.max_model_len or config.context_length
    if max_length > config.context_length:
        raise ValueError(
            f"max_model_len ({max_length}) is past the model's context length ({config.context_length})."
        )
    max_tokens = options.max_num_batched_tokens or (512 if on_cpu else 8192)
    max_rows = min(options.max_num_seqs or (32 if on_cpu else 256), max_tokens // options.window)
    pages_per_row = (1 + model.sidecar) * -(-options.window // options.block_size)
    buckets = Buckets(max_rows, max_tokens, options.window, pages_per_row)

    units = memory.unit_bytes(model)
    if on_cpu:
        budget = _cpu_budget(model, units, options, len(devices))
    else:
        budget = min(
            _accelerator_budget(model, buckets, max_length // options.block_size, options, device)
            for device in devices
        )
    num_pages, num_slots = memory.divide(budget, units, options, buckets.max_rows)
    return Sizes(num_pages, options.block_size, num_slots, max_length, buckets)


def _cpu_budget(model: Model, units: memory.UnitBytes, options: EngineOptions, devices: int) -> int:
    budget = options.kv_cache_memory_bytes or memory.cpu_budget(units, options, devices)
    _require_room(model, budget, memory.host_bytes() // devices)
    return budget


def _accelerator_budget(
    model: Model, buckets: Buckets, max_pages: int, options: EngineOptions, device: jax.Device
) -> int:
    working, exact = memory.working_bytes(model, buckets, max_pages), options.kv_cache_memory_bytes
    if (found := memory_of(device)) is None:
        if exact is None:
            raise ValueError(f"JAX does not report {device.device_kind}'s memory; set kv_cache_memory_bytes.")
        return exact
    allowed = found.limit if exact else int(found.total * options.gpu_memory_utilization)
    if allowed > 1.01 * found.limit:
        log.warning(f"JAX was already limited to {console.size(found.limit)}, under gpu_memory_utilization.")
    free = min(allowed, found.limit) - found.in_use
    _require_room(model, working + (exact or 0), free)
    return exact or free - weight_bytes(model) - working


def _require_room(model: Model, other_bytes: int, free: int) -> None:
    weights = weight_bytes(model)
    if weights + other_bytes >= free:
        raise ValueError(
            f"The weights ({console.size(weights)}) and {console.size(other_bytes)} of cache and working "
            f"memory do not fit in {console.size(max(free, 0))}; see gpu_memory_utilization, "
            "kv_cache_memory_bytes and max_num_batched_tokens."
        )
