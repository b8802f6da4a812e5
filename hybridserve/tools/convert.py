"""Converts any checkpoint that the engine loads into an Orbax one. It uses no device."""

import dataclasses
import json
import re
from collections.abc import Iterable
from pathlib import Path
from typing import Any

from hybridserve.models.checkpoint import converted_writer, stamps
from hybridserve.models.checkpoint.converted import CheckpointStore
from hybridserve.models.checkpoint.converted_writer import SourceTensor
from hybridserve.models.checkpoint.files import (
    find_checkpoint,
    open_tensors,
    read_model_config,
    read_settings,
)
from hybridserve.models.checkpoint.kv_scales import KV_SCALE
from hybridserve.models.checkpoint.tensors import Tensors
from hybridserve.models.config import ModelConfig
from hybridserve.models.parts import tensors_in
from hybridserve.models.quantisation import SIDE_FILES
from hybridserve.models.quantisation.blocks import Blocks
from hybridserve.models.quantisation.scheme import StoredSchemes, module_of
from hybridserve.options import EngineOptions, Quantization
from hybridserve.setup.model import formats_for, plan_model
from hybridserve.setup.startup import find_tokenizer, open_config, require_fitting
from hybridserve.text.tokenizer import load_tokenizer
from hybridserve.utils import console
from hybridserve.utils.checks import read_json
from hybridserve.utils.console import log

_LICENCES = "LICENSE*", "NOTICE*"
_MODEL_FILES = "config.json", "generation_config.json", "*processor_config.json", *_LICENCES
_TOKENIZER_FILES = (
    *("tokenizer*", "vocab.json", "merges.txt", "special_tokens_map.json", "added_tokens.json"),
    *("chat_template.*", "additional_chat_templates/*.jinja", "tiktoken.model", "tokenization_*.py"),
)
_VISION_TOWER = r"model\.visual\..*"
"""The tower is kept even if the engine cannot run it, so that the checkpoint is the whole model."""


def convert(model: str, out: str, quantization: Quantization | None = None, **checkpoint: Any) -> None:
    """Converts `model` into `out`. It checks the input before it writes, and mostly before it downloads.

    `checkpoint` may have `revision`, `tokenizer` and `hf_overrides`. The result loads without them.
    """
    # With float32, each tensor keeps its stored type.
    options = EngineOptions.from_keywords({"quantization": quantization, "dtype": "float32", **checkpoint})
    if not out:
        raise ValueError("OUT is empty; give a folder, or a gs:// or s3:// address.")
    store = CheckpointStore(out)
    converted_writer.require_vacant(store)
    folder, config = open_config(model, options)
    formats_for(config, options)
    if (tokenizer_folder := find_tokenizer(model, folder, options)) != folder:
        require_fitting(load_tokenizer(tokenizer_folder), config)
    folder = find_checkpoint(model, weights=True, revision=options.revision, also=_LICENCES)
    watch = stamps.Watch(folder)
    with watch.explaining():
        config = read_model_config(folder, options.overrides)
        formats, source = formats_for(config, options), open_tensors(folder)
        stored = formats.quantisation
        if config.quantisation:
            stored, source = config.quantisation.settled(source, formats.bodies)
        elif isinstance(stored, Blocks):
            stored = dataclasses.replace(stored, stored=True)
        assert isinstance(stored, Blocks | StoredSchemes | None)
        kept = _tensors_to_keep(folder, source, stored, config, options)
        files = _small_files(
            folder, _MODEL_FILES + SIDE_FILES * bool(config.quantisation or config.kv_scales)
        )
        files |= _small_files(find_tokenizer(model, folder, options), _TOKENIZER_FILES)
        if options.overrides:
            files["config.json"] = json.dumps(read_settings(folder, options.overrides), indent=2).encode()
        size = converted_writer.write(store, kept, files, stored, watch.require_unchanged)
    log.info(f"Wrote {len(kept):,} tensors ({console.size(size)}) to {store.location}.")


def _tensors_to_keep(
    folder: Path,
    source: Tensors,
    stored: Blocks | StoredSchemes | None,
    config: ModelConfig,
    options: EngineOptions,
) -> dict[str, SourceTensor]:
    def as_stored(pattern: str) -> dict[str, SourceTensor]:
        names = filter(re.compile(pattern).fullmatch, source.shapes)
        return {name: SourceTensor(source, source.shapes[name]) for name in names}

    def within(*modules: str) -> dict[str, SourceTensor]:
        return as_stored(tensors_in(modules, formats_for(config, options).bodies))

    kept = {}
    # Fine-tuned models often keep the head's entry in config.json, and lose its tensors.
    if config.mtp and not config.mtp.refusal and within(*config.mtp.names.modules):
        options = dataclasses.replace(options, speculative_config={"method": "mtp"})
        kept = within(config.mtp.indexer_name)  # it is not run, but the head is not whole without it
    for param, tensors, spelling in plan_model(config, options, folder)[1]:
        for name, extents in param.source.stored_extents(spelling).items():
            kept[name] = SourceTensor(tensors, extents)
            has_other_type = name in source.dtypes and tensors.dtypes[name] != source.dtypes[name]
            is_widened = has_other_type and not param.source.quantised
            if is_widened and stored and (scheme := stored.scheme([module_of(name)])):
                parts = (name + part.suffix for part in scheme.parts.values())
                kept |= {part: SourceTensor(source, source.shapes[part]) for part in parts}
    kept |= as_stored(_VISION_TOWER) | as_stored(KV_SCALE.pattern)  # the cache's type is chosen on loading
    # The head's tensors that go are a copy of the embedding, or are kept under another name or type.
    if left := sorted(name for name in source.shapes.keys() - kept.keys() if not name.startswith("lm_head.")):
        log.info(f"Leaving out what the engine cannot use: {len(left)} of the tensors, such as {left[0]}.")
    return kept


def _small_files(folder: Path, patterns: Iterable[str]) -> dict[str, bytes]:
    paths = sorted({path for pattern in patterns for path in folder.glob(pattern) if not path.is_dir()})
    for path in paths:
        if path.suffix == ".json":
            read_json(path)
    return {path.relative_to(folder).as_posix(): path.read_bytes() for path in paths}
