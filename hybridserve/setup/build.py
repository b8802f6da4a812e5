"""From a checkpoint's folder and the options to an executor that is ready for steps."""

import contextlib
import functools
from pathlib import Path

import jax

from hybridserve.models.checkpoint import files, loading, stamps
from hybridserve.models.config import ModelConfig
from hybridserve.models.model import Model
from hybridserve.models.weights import weight_bytes
from hybridserve.options import EngineOptions
from hybridserve.pallas_kernels.common.dispatch import Kernels, choose_kernels
from hybridserve.runner.compiler import Compiler, compiling_meanwhile
from hybridserve.runner.executor import Executor
from hybridserve.runner.hosts.lockstep import model_runner_for
from hybridserve.runner.model_runner import TowerLoader
from hybridserve.runner.packing import Sizes
from hybridserve.runner.state import Shapes
from hybridserve.setup import memory, sharing
from hybridserve.setup.devices import cache_folder, claim_mesh
from hybridserve.setup.hosts import agreement
from hybridserve.setup.hosts.joining import job_for
from hybridserve.setup.kernel_checks import remembered_problem
from hybridserve.setup.model import plan_model, plan_tower
from hybridserve.setup.sizing import plan_sizes
from hybridserve.utils import console
from hybridserve.utils.console import log


def build_executor(folder: Path, config: ModelConfig, options: EngineOptions) -> Executor:
    """All that can be refused is refused before the weights load. On a follower this never returns."""
    job = job_for(options)
    dummy = options.load_format == "dummy"
    watch = stamps.Watch(folder)
    with watch.explaining():
        if files.read_model_config(folder) != config:
            raise stamps.changed_error(folder)
        model, loads, load_tower = _plan(config, options, None if dummy else folder, watch)
    agreement.agree_on_model(job, config, options, model)
    with watch.explaining():
        agreement.agree_on_weights(job, model, loads)
    mesh = claim_mesh(model.layout, options.gpu_memory_utilization, job.size)
    device = mesh.local_devices[0]
    sizes = plan_sizes(model, config, options, mesh.local_devices)
    verify = functools.partial(remembered_problem, cache_folder() / "kernel-checks", device)
    kernels = choose_kernels(model.ops(), options.kernels, device, verify)
    sizes = agreement.agree_on_devices(job, device, sizes, kernels)
    if shared := sharing.CURRENT.get():
        capacity = shared.sizes(model, config, options, mesh.local_devices)
        compiler = Compiler(Shapes(model, capacity, kernels, mesh), shared.store, shared.xla_options)
        sizes = sizes.within(capacity)
    else:
        compiler = Compiler(Shapes(model, sizes, kernels, mesh))
    with (
        compiling_meanwhile(compiler, transfers=options.tiered)
        if warms_up(device)
        else contextlib.nullcontext()
    ):
        bar = console.progress("Loading weights", weight_bytes(model), unit="B", unit_scale=True)
        with watch.explaining(), bar:
            loading.load_weights(
                loading.plan_random_loads(model, options.seed) if dummy else loads, mesh, bar.update
            )
        watch.require_unchanged()
        _announce(model, config, sizes, kernels, device)
    return Executor(model_runner_for(job, model, compiler, load_tower), sizes)


def _plan(
    config: ModelConfig, options: EngineOptions, folder: Path | None, watch: stamps.Watch
) -> tuple[Model, list[loading.WeightLoad], TowerLoader | None]:
    model, loads = plan_model(config, options, folder, watch)
    try:
        return model, loads, plan_tower(model, options, folder) if model.vision else None
    except ValueError as error:  # text needs none of those tensors
        log.warning(f"The vision tower cannot be loaded. {error}")
        model.vision = None
        return model, loads, None


def warms_up(device: jax.Device) -> bool:
    """A CPU compiles each program at its first use."""
    return device.platform != "cpu"


def _announce(model: Model, config: ModelConfig, sizes: Sizes, kernels: Kernels, device: jax.Device) -> None:
    units = memory.unit_bytes(model, device.platform)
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
