"""From a checkpoint's folder and the options to a runner that is ready for steps."""

import functools
import os
from pathlib import Path

import jax

from hybridserve import console
from hybridserve.console import log
from hybridserve.models import loading
from hybridserve.models.config import ModelConfig
from hybridserve.models.model import Model
from hybridserve.models.weights import weight_bytes
from hybridserve.options import EngineOptions
from hybridserve.pallas_kernels.dispatch import Kernels, choose_kernels
from hybridserve.runner import memory
from hybridserve.runner.assembly import plan_model
from hybridserve.runner.compiler import Sizes
from hybridserve.runner.device import cache_folder, claim_mesh, memory_of
from hybridserve.runner.executor import Executor
from hybridserve.runner.kernel_checks import remembered_problem
from hybridserve.runner.packing import Buckets
from hybridserve.runner.runner import Runner


def build_runner(folder: Path, config: ModelConfig, options: EngineOptions) -> Runner:
    """All that can be refused is refused before any weight is read."""
    dummy = options.load_format == "dummy"
    model, loads = plan_model(config, options, None if dummy else folder)
    mesh = claim_mesh(model.layout, options.gpu_memory_utilization)
    device = mesh.local_devices[0]
    sizes = plan_sizes(model, config, options, mesh.local_devices)
    verify = functools.partial(remembered_problem, cache_folder() / "kernel-checks", device)
    kernels = choose_kernels(model.ops(), options.kernels, device, verify)
    with console.progress("Loading weights", weight_bytes(model), unit="B", unit_scale=True) as bar:
        loading.load_weights(
            loading.plan_random_loads(model, options.seed) if dummy else loads, mesh, bar.update
        )
    _announce(model, config, sizes, kernels, device)
    return Runner(Executor(model, sizes, kernels, mesh))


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
    _require_room(model, budget, os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES") // devices)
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


def _announce(model: Model, config: ModelConfig, sizes: Sizes, kernels: Kernels, device: jax.Device) -> None:
    units = memory.unit_bytes(model)
    states = f", {sizes.num_slots} states ({console.size(sizes.num_slots * units.state)})" * bool(units.state)
    layout, one_byte = model.layout, {w.dtype.name for w in jax.tree.leaves(model) if w.dtype.itemsize == 1}
    if layout.devices > 1:
        simulated = " simulated" * (device.platform == "cpu")
        experts = ", with whole experts on each" * layout.expert_parallel
        log.info(
            f"{layout.devices}{simulated} devices: {layout.data} data-parallel x {layout.tensor} "
            f"tensor-parallel{experts}; tokens and states are for each rank, and bytes for each device"
        )
    weights = "".join(f" with {dtype} weights" for dtype in one_byte)
    log.info(
        f"{config.family} in {model.target.embedding.dtype}{weights} on {device.device_kind}; cache: "
        f"{sizes.num_pages * sizes.page_size:,} tokens ({console.size(sizes.num_pages * units.page)}){states}"
    )
    if model.drafter:
        pages = "sidecar" if model.sidecar else "packed"
        log.info(f"speculation: k={model.drafts} from {model.drafter.description}, with {pages} pages")
    served = dict.fromkeys(f"{choice.op.name}={choice.backend}" for choice in kernels.choices)
    log.info("kernels: " + ", ".join(served))
    for choice in kernels.choices:
        if choice.failed_check:
            log.warning(f"The {choice.op.name} kernel FAILED its check, so XLA serves it: {choice.reason}.")
        elif choice.reason:
            log.info(f"XLA serves {choice.op.name}: {choice.reason}.")
