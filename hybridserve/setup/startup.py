"""Start-up: from a model's name and the options to an engine, and the input processor that feeds it."""

import contextlib
import functools
import os
import random
from collections.abc import Sequence
from pathlib import Path
from typing import Any, cast

import jax

from hybridserve.cache.coordinator import Coordinator, SnapshotMode
from hybridserve.engine.core import Engine
from hybridserve.models.checkpoint import files, loading, stamps
from hybridserve.models.checkpoint.kv_scales import first_kv_scale
from hybridserve.models.checkpoint.updates import Catalogue
from hybridserve.models.config import ModelConfig
from hybridserve.models.model import Model
from hybridserve.models.quantisation import FP8
from hybridserve.models.weights import weight_bytes, weights_of
from hybridserve.options import LONGEST_THAT_FITS, EngineOptions
from hybridserve.pallas_kernels.common.dispatch import Kernels, choose_kernels
from hybridserve.pallas_kernels.common.op import Backend, Op
from hybridserve.runner.background import BackgroundCompiler
from hybridserve.runner.compiler import Compiler
from hybridserve.runner.executor import Executor
from hybridserve.runner.hosts.lockstep import model_runner_for
from hybridserve.runner.model_runner import TowerLoader
from hybridserve.runner.packing import Sizes
from hybridserve.runner.state import Shapes
from hybridserve.setup import memory, sharing
from hybridserve.setup.devices import claim_mesh
from hybridserve.setup.hosts import agreement
from hybridserve.setup.hosts.joining import job_for
from hybridserve.setup.kernel_checks import remembered_problem
from hybridserve.setup.model import (
    abstract_model,
    formats_for,
    layout_for,
    page_size_for,
    plan_model,
    plan_tower,
)
from hybridserve.setup.tiers import build_tiers, connect_store
from hybridserve.text.generation_config import GenerationConfig
from hybridserve.text.grammars.builder import ConstraintBuilder
from hybridserve.text.images.placeholders import ImageInputs
from hybridserve.text.input_processor import InputProcessor, TokenLimits
from hybridserve.text.parsers.formats import choose_format
from hybridserve.text.tokenizer import (
    has_tokenizer,
    keep_in_text,
    load_tokenizer,
    read_template,
    template_text,
)
from hybridserve.tiers.stores import Store
from hybridserve.utils import console
from hybridserve.utils.console import log
from hybridserve.utils.folders import cache_folder


def open_config(model: str | os.PathLike[str], options: EngineOptions) -> tuple[Path, ModelConfig]:
    """Finds a checkpoint at `revision`, and reads its config with `hf_overrides`. It fetches no weights."""
    if not isinstance(model, str | os.PathLike):
        raise ValueError(f'model must be a hub name, a folder or "demo", not {model!r}.')
    folder = files.find_checkpoint(os.fspath(model), weights=False, revision=options.revision)
    return folder, files.read_model_config(folder, options.overrides)


def open_model(
    model: str | os.PathLike[str], options: EngineOptions | None = None
) -> tuple[Path, ModelConfig]:
    """Like `open_config`. Given `options`, it checks them before a long download, and fetches the weights."""
    folder, config = open_config(model, options or EngineOptions())
    if options is None or options.load_format == "dummy":
        return folder, config
    find_tokenizer(model, folder, options)
    memory.longest_request(config, options)
    abstract_model(config, options)
    folder = files.find_checkpoint(os.fspath(model), weights=True, revision=options.revision)
    return folder, files.read_model_config(folder, options.overrides)  # a branch may have moved meanwhile


def find_tokenizer(model: str | os.PathLike[str], folder: Path, options: EngineOptions) -> Path:
    """The folder of the tokenizer and its chat template: the one in `options`, or else the model's."""
    if options.tokenizer is None or (name := os.fspath(options.tokenizer)) == os.fspath(model):
        return folder
    try:
        found = files.find_folder(name)
    except ValueError as error:
        raise ValueError(f"The tokenizer cannot be loaded. {error}") from error
    if not has_tokenizer(found):
        raise ValueError(f"tokenizer names {name}, which has no tokenizer.json or other tokenizer file.")
    return found


def require_fitting(tokenizer: Any, config: ModelConfig) -> None:
    """Refuses another model's tokenizer, where that shows. Added tokens may lie past the embedding."""
    if (size := tokenizer.backend_tokenizer.get_vocab_size(with_added_tokens=False)) > config.vocab_size:
        raise ValueError(f"The tokenizer has {size:,} tokens, and the model only {config.vocab_size:,}.")


def start(
    model: str | os.PathLike[str], options: EngineOptions, devices: Sequence[jax.Device] | None = None
) -> tuple[Engine, InputProcessor]:
    """Starts an engine. Every host but host 0 follows that one to the end, and raises `SystemExit(0)`."""
    if devices and options.many_hosts:
        raise ValueError("An engine on several hosts uses all their devices, so it takes no devices or mesh.")
    with (job := job_for(options)).starting(), contextlib.ExitStack() as on_failure:
        if store := connect_store(options) if job.leads else None:
            on_failure.callback(store.close)
        started = _start(model, options, store, devices)
        on_failure.pop_all()
        return started


def _start(
    model: str | os.PathLike[str],
    options: EngineOptions,
    store: Store | None,
    devices: Sequence[jax.Device] | None,
) -> tuple[Engine, InputProcessor]:
    template = read_template(options.chat_template) if options.chat_template is not None else None
    generation_config = GenerationConfig(options)
    folder, config = open_model(model, options)
    generation = files.generation_settings(folder, options.overrides)
    defaults, reply_length = generation_config.defaults(generation)
    tokenizer = load_tokenizer(tokenizer_folder := find_tokenizer(model, folder, options), template)
    if tokenizer_folder != folder:
        require_fitting(tokenizer, config)
    reply_format = choose_format(template_text(tokenizer), options.reasoning_parser, options.tool_call_parser)
    if tokenizer is not None:
        keep_in_text(tokenizer, reply_format.markers)
    end_tokens = _end_tokens(config, generation, tokenizer)
    images = _image_inputs(folder, config, options)
    watch = stamps.Watch(folder)
    executor = build_executor(folder, config, options, watch, devices)
    if isinstance(images, ImageInputs) and not executor.model.vision:
        log.info(images := "This checkpoint lacks weights for its vision tower, so it takes no images.")

    sizes = executor.sizes
    layout = memory.cache_layout(executor.model, sizes)
    mode = cast(SnapshotMode, options.mamba_cache_mode)
    ranks = range(executor.model.layout.data)
    coordinators = [
        Coordinator(layout, enabled=options.enable_prefix_caching, mode=mode, tiered=options.tiered)
        for _ in ranks
    ]
    coordinator = coordinators[0]
    if options.enable_prefix_caching and coordinator.off_because:
        log.warning(f"Prefix caching is on, but {coordinator.off_because}.")
    if sizes.page_size != (wanted := page_size_for(options, executor.device.platform)):
        log.info(f"A page holds {sizes.page_size} tokens, not {wanted}, so that states fit in pages.")
    context = _context_length(options, sizes.max_length, layout.longest_sequence)

    tiers = build_tiers(executor, config, options, store, watch) if options.tiered else None
    engine = Engine(executor, coordinators, tiers)
    if compiles_ahead(executor.device):
        executor.load_tower()
    input_processor = InputProcessor(
        tokenizer=tokenizer,
        limits=TokenLimits(config.vocab_size, context, layout.longest_sequence),
        defaults=defaults,
        reply_length=reply_length,
        end_tokens=end_tokens,
        wants_hints=bool(coordinator.recurrent or tiers) and not coordinator.off_because,
        seeds=random.Random(options.seed),
        reply_format=reply_format,
        constraints=ConstraintBuilder(tokenizer, config.vocab_size, end_tokens),
        images=images,
        takes_priorities=options.scheduling_policy == "priority",
    )
    return engine, input_processor


def _context_length(options: EngineOptions, longest: int, in_cache: int) -> int:
    """The most tokens in a prompt and its reply. It logs what the cache's size does to that."""
    if options.max_model_len == LONGEST_THAT_FITS:
        fitting = min(longest, in_cache)
        log.info(f"max_model_len is {fitting:,}: that many of the model's {longest:,} tokens fit in memory.")
        return fitting
    if in_cache < longest:
        log.info(f"The cache limits one request to {in_cache:,} of {longest:,} tokens.")
    return longest


def build_executor(
    folder: Path,
    config: ModelConfig,
    options: EngineOptions,
    watch: stamps.Watch,
    devices: Sequence[jax.Device] | None = None,
) -> Executor:
    """Plans, compiles and loads. Every check comes before the weights load. A follower never returns."""
    job = job_for(options)
    dummy = options.load_format == "dummy"
    agreement.agree_on_settings(job, config, options)
    named = options.kernels not in ("auto", "xla")
    mesh = claim_mesh(
        layout_for(options), options.gpu_memory_utilization, job.size, may_interpret=named, chosen=devices
    )
    device = mesh.local_devices[0]
    with watch.explaining():
        if files.read_model_config(folder, options.overrides) != config:
            raise stamps.changed_error(folder)
        model, loads, load_tower = _plan(config, options, None if dummy else folder, watch, device.platform)
        agreement.agree_on_weights(job, model, loads)
    sizes = memory.plan_sizes(model, config, options, mesh.local_devices)
    kernels = choose_kernels(model.ops(), options.kernels, device, functools.partial(_check_kernel, device))
    sizes = agreement.agree_on_devices(job, device, sizes, kernels)
    if shared := sharing.CURRENT.get():
        capacity = shared.sizes(model, config, options, mesh.local_devices)
        compiler = Compiler(
            Shapes(model, capacity, kernels, mesh, options.logprobs_mode), shared.store, shared.xla_options
        )
        sizes = sizes.within(capacity)
    else:
        compiler = Compiler(Shapes(model, sizes, kernels, mesh, options.logprobs_mode))
    catalogue = Catalogue(model, loading.naming_of(config), None if dummy else loads[0].tensors.shapes)
    if dummy:
        loads = loading.plan_random_loads(model, options.seed)
    background = BackgroundCompiler(compiler, transfers=options.tiered)
    with background.meanwhile() if compiles_ahead(device) else contextlib.nullcontext():
        bar = console.progress("Loading weights", weight_bytes(model), unit="B", unit_scale=True)
        with watch.explaining(), bar:
            loading.load_weights(loads, mesh, bar.update)
        watch.require_unchanged()
        _announce(model, config, sizes, kernels, device)
    if background.started and (later := sum(not future.done() for future in background.futures.values())):
        log.info(
            f"{later} programs are still compiling. Until they are ready, steps run in larger, slower ones."
        )
    return Executor(model_runner_for(job, model, background, load_tower), sizes, catalogue)


def _check_kernel(device: jax.Device, op: Op[Any], backend: Backend, shape: Any) -> str | None:
    with jax.default_device(device):  # JAX's first device may be a trainer's
        return remembered_problem(cache_folder() / "kernel-checks", device, op, backend, shape)


def _plan(
    config: ModelConfig, options: EngineOptions, folder: Path | None, watch: stamps.Watch, platform: str
) -> tuple[Model, list[loading.WeightLoad], TowerLoader | None]:
    model, loads = plan_model(config, options, folder, watch, platform)
    if loads and formats_for(config, options).kv_dtype != FP8 and first_kv_scale(loads[0].tensors.shapes):
        log.info('The checkpoint\'s KV scales go unused, since they are only for kv_cache_dtype="fp8".')
    try:
        tower = plan_tower(model, options, folder, watch, config.quantisation) if model.vision else None
        return model, loads, tower
    except ValueError as error:  # text needs none of those tensors
        log.warning(f"The vision tower cannot be loaded. {error}")
        model.vision = None
        return model, loads, None


def compiles_ahead(device: jax.Device) -> bool:
    """Whether programs compile before they are used. On a CPU, a larger one would be too slow a stand-in."""
    return device.platform != "cpu"


def _announce(model: Model, config: ModelConfig, sizes: Sizes, kernels: Kernels, device: jax.Device) -> None:
    """Logs the mesh, the cache's size, the drafter and the kernels."""
    layout, parts = model.layout, (weight.source.quantised for weight in weights_of(model))
    types = " and ".join(sorted({part.scheme.dtype for part in parts if part}))
    if layout.devices > 1:
        simulated = " simulated" * (device.platform == "cpu")
        experts = ", with whole experts on each" * layout.expert_parallel
        log.info(
            f"{layout.devices}{simulated} devices: {layout.data} data-parallel x {layout.tensor} "
            f"tensor-parallel{experts}; tokens and states are for each rank, and bytes for each device"
        )
    weights = f" with {types} weights" if types else ""
    log.info(
        f"{config.family} in {model.target.embedding.dtype}{weights} on {device.device_kind}; cache: "
        f"{console.size(memory.pool_bytes(model, sizes, device.platform))}, for {memory.describe_room(sizes)}"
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


def _image_inputs(folder: Path, config: ModelConfig, options: EngineOptions) -> ImageInputs | str:
    """The image processor, or else the reason to give a request that has images."""
    if config.vision is None:
        return f"The engine has no vision tower for this {config.family} checkpoint, so it takes no images."
    if options.language_model_only:
        return "The engine was started with language_model_only, so it takes no images."
    try:
        return ImageInputs.read(folder, config.vision, options.max_image_tokens)
    except ValueError as error:  # text needs none of those settings
        log.warning(f"{error} The engine takes no images.")
        return "The checkpoint's image processor cannot be used, so it takes no images; the log says why."


def _end_tokens(config: ModelConfig, generation: dict[str, Any], tokenizer: Any | None) -> frozenset[int]:
    """The EOS tokens of all three sources, since a config may name the end of a text but not of a turn."""
    given = generation.get("eos_token_id")
    given = given if isinstance(given, list) else [given]
    tokens = [*config.end_tokens, *given, tokenizer and tokenizer.eos_token_id]
    return frozenset(token for token in tokens if isinstance(token, int) and 0 <= token < config.vocab_size)
