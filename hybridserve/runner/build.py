"""From a checkpoint's folder and the options to a runner that is ready for steps."""

import functools
import os
from pathlib import Path

import jax

from hybridserve import console
from hybridserve.console import log
from hybridserve.models import loading
from hybridserve.models.checkpoint import TensorFiles
from hybridserve.models.config import Formats, ModelConfig
from hybridserve.models.decoder import Decoder
from hybridserve.models.model import Model
from hybridserve.options import EngineOptions
from hybridserve.pallas_kernels.dispatch import Kernels, choose_kernels
from hybridserve.runner import memory
from hybridserve.runner.compiler import Sizes
from hybridserve.runner.device import cache_folder, claim_device, memory_of
from hybridserve.runner.drafting import plan_drafter
from hybridserve.runner.kernel_checks import remembered_problem
from hybridserve.runner.packing import Buckets
from hybridserve.runner.runner import Runner


def build_runner(folder: Path, config: ModelConfig, options: EngineOptions) -> Runner:
    """All that can be refused is refused before any weight is read."""
    device = claim_device(options.gpu_memory_utilization)
    dummy = options.load_format == "dummy"
    model, loads = _plan_model(config, options, None if dummy else folder)
    sizes = plan_sizes(model, config, options, device)
    verify = functools.partial(remembered_problem, cache_folder() / "kernel-checks", device)
    kernels = choose_kernels(model.ops(), options.kernels, device, verify)
    with console.progress("Loading weights", loading.weight_bytes(model), unit="B", unit_scale=True) as bar:
        if dummy:
            loading.randomise_weights(model, options.seed, device, bar.update)
        else:
            loading.load_weights(loads, device, bar.update)
    _announce(model, config, sizes, kernels, device)
    return Runner(model, sizes, kernels, device)


def abstract_model(config: ModelConfig, options: EngineOptions) -> Model:
    return _plan_model(config, options, None)[0]


def _plan_model(
    config: ModelConfig, options: EngineOptions, folder: Path | None
) -> tuple[Model, list[loading.Load]]:
    """The model with shapes for weights and, if there is a folder, where each weight comes from."""
    dtype = config.dtype if options.dtype == "auto" else options.dtype
    if dtype not in ("bfloat16", "float16", "float32"):
        raise ValueError(f"config.json gives the dtype {dtype!r}, which is not supported; set dtype.")
    kv_dtype = dtype if options.kv_cache_dtype == "auto" else options.kv_cache_dtype
    formats = Formats(dtype, kv_dtype, options.block_size, options.window)
    target = Decoder(config, formats)
    loads = loading.plan_loads(target, loading.naming_of(config), TensorFiles(folder)) if folder else []
    if (speculation := options.speculation) is None:
        return Model(target), loads
    drafter, draft_loads = plan_drafter(speculation, config, formats, folder)
    return Model(target, drafter, drafts=speculation.drafts, sidecar=speculation.sidecar), loads + draft_loads


def plan_sizes(model: Model, config: ModelConfig, options: EngineOptions, device: jax.Device) -> Sizes:
    on_cpu = device.platform == "cpu"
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
        budget = _cpu_budget(model, units, options)
    else:
        budget = _accelerator_budget(model, buckets, max_length // options.block_size, options, device)
    num_pages, num_slots = memory.divide(budget, units, options, buckets.max_rows)
    return Sizes(num_pages, options.block_size, num_slots, max_length, buckets)


def _cpu_budget(model: Model, units: memory.UnitBytes, options: EngineOptions) -> int:
    budget = options.kv_cache_memory_bytes or memory.cpu_budget(units, options)
    _require_room(model, budget, os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES"))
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
    return exact or free - loading.weight_bytes(model) - working


def _require_room(model: Model, other_bytes: int, free: int) -> None:
    weights = loading.weight_bytes(model)
    if weights + other_bytes >= free:
        raise ValueError(
            f"The weights ({console.size(weights)}) and {console.size(other_bytes)} of cache and working "
            f"memory do not fit in {console.size(max(free, 0))}; see gpu_memory_utilization, "
            "kv_cache_memory_bytes and max_num_batched_tokens."
        )


def _announce(model: Model, config: ModelConfig, sizes: Sizes, kernels: Kernels, device: jax.Device) -> None:
    units = memory.unit_bytes(model)
    states = f", {sizes.num_slots} states ({console.size(sizes.num_slots * units.state)})" * bool(units.state)
    log.info(
        f"{config.family} in {model.target.embedding.kernel.dtype} on {device.device_kind}; cache: "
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
