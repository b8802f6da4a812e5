"""Builds an engine, and the input processor that feeds it, from a model's name and the options."""

import contextlib
import os
import random
from pathlib import Path
from typing import Any, cast

from hybridserve.cache.coordinator import CacheLayout, Coordinator, SnapshotMode
from hybridserve.engine.core import Engine
from hybridserve.models.checkpoint import files
from hybridserve.models.checkpoint.files import generation_settings
from hybridserve.models.config import ModelConfig
from hybridserve.options import EngineOptions
from hybridserve.setup import caches
from hybridserve.setup.build import build_executor, warms_up
from hybridserve.setup.hosts.joining import job_for
from hybridserve.setup.model import abstract_model
from hybridserve.text.grammars.builder import ConstraintBuilder
from hybridserve.text.images.placeholders import ImageInputs
from hybridserve.text.input_processor import InputProcessor, TokenLimits, sampling_defaults
from hybridserve.text.parsers.formats import choose_format
from hybridserve.text.tokenizer import keep_in_text, load_tokenizer, read_template, template_text
from hybridserve.tiers.stores import Store
from hybridserve.utils.console import log


def open_model(
    model: str | os.PathLike[str], options: EngineOptions | None = None
) -> tuple[Path, ModelConfig]:
    """With `options`, also fetches the weights that they need, but only after checking them."""
    if not isinstance(model, str | os.PathLike):
        raise ValueError(f'model must be a hub name, a folder or "demo", not {model!r}.')
    name = os.fspath(model)
    folder = files.find_checkpoint(name, weights=False)
    config = files.read_model_config(folder)
    if options is None or options.load_format == "dummy":
        return folder, config
    abstract_model(config, options)
    folder = files.find_checkpoint(name, weights=True)  # by now the hub may have a later revision
    return folder, files.read_model_config(folder)


def start(model: str | os.PathLike[str], options: EngineOptions) -> tuple[Engine, InputProcessor]:
    """On every host but the first, this follows that one until it ends, and raises `SystemExit(0)`."""
    with (job := job_for(options)).starting(), contextlib.ExitStack() as on_failure:
        if store := caches.connect(options) if job.leads else None:
            on_failure.callback(store.close)
        started = _start(model, options, store)
        on_failure.pop_all()
        return started


def _start(
    model: str | os.PathLike[str], options: EngineOptions, store: Store | None
) -> tuple[Engine, InputProcessor]:
    template = read_template(options.chat_template) if options.chat_template is not None else None
    folder, config = open_model(model, options)
    generation = generation_settings(folder)
    defaults = sampling_defaults(generation)
    tokenizer = load_tokenizer(folder, template)
    reply_format = choose_format(template_text(tokenizer), options.reasoning_parser, options.tool_call_parser)
    if tokenizer is not None:
        keep_in_text(tokenizer, reply_format.markers)
    end_tokens = _end_tokens(config, generation, tokenizer)
    images = _image_inputs(folder, config, options)
    stamps = caches.stamp_checkpoints(folder, options) if store is not None else []
    executor = build_executor(folder, config, options)
    if isinstance(images, ImageInputs) and not executor.model.vision:
        log.info(images := "This checkpoint lacks weights for its vision tower, so it takes no images.")

    sizes = executor.sizes
    layout = CacheLayout(
        sizes.num_pages,
        sizes.page_size,
        sizes.num_slots,
        drafts=executor.model.drafts,
        sidecar=executor.model.sidecar,
        backs_off=executor.model.has_cache("request_slot"),
    )
    mode = cast(SnapshotMode, options.mamba_cache_mode)
    ranks = range(executor.model.layout.data)
    coordinators = [
        Coordinator(layout, enabled=options.enable_prefix_caching, mode=mode, tiered=options.tiered)
        for _ in ranks
    ]
    coordinator = coordinators[0]
    if options.enable_prefix_caching and coordinator.off_because:
        log.warning(f"Prefix caching is on, but {coordinator.off_because}.")
    if layout.longest_sequence < sizes.max_length:
        log.info(
            f"The cache limits one request to {layout.longest_sequence:,} of {sizes.max_length:,} tokens."
        )

    tiers = caches.build_tiers(executor, folder, config, options, store, stamps) if options.tiered else None
    engine = Engine(executor, coordinators, tiers)
    if warms_up(executor.device):
        engine.warm_up()
    input_processor = InputProcessor(
        tokenizer=tokenizer,
        limits=TokenLimits(config.vocab_size, sizes.max_length, layout.longest_sequence),
        defaults=defaults,
        end_tokens=end_tokens,
        wants_hints=bool(coordinator.recurrent or tiers) and not coordinator.off_because,
        seeds=random.Random(options.seed),
        reply_format=reply_format,
        constraints=ConstraintBuilder(tokenizer, config.vocab_size, end_tokens),
        images=images,
    )
    return engine, input_processor


def _image_inputs(folder: Path, config: ModelConfig, options: EngineOptions) -> ImageInputs | str:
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
    """Each source can lack one: a config may name the end of a text, not the end of a turn."""
    given = generation.get("eos_token_id")
    tokens = [
        *config.end_tokens,
        *(given if isinstance(given, list) else [given]),
        tokenizer and tokenizer.eos_token_id,
    ]
    return frozenset(token for token in tokens if isinstance(token, int) and 0 <= token < config.vocab_size)
