"""Builds the model and its drafter with shapes for weights, and plans which tensor each weight loads from."""

import contextlib
import dataclasses
import math
import re
from collections.abc import Iterator
from pathlib import Path

from flax import nnx
from jax.sharding import Mesh

from hybridserve.cache.transfers import CHUNK
from hybridserve.models.checkpoint import loading
from hybridserve.models.checkpoint.files import find_checkpoint, open_tensors, read_model_config
from hybridserve.models.checkpoint.stamps import Watch, stamp_of
from hybridserve.models.checkpoint.tensors import Tensors
from hybridserve.models.config import Formats, ModelConfig
from hybridserve.models.decoder import Decoder
from hybridserve.models.drafters.base import Drafter
from hybridserve.models.drafters.draft_model import DraftModel
from hybridserve.models.drafters.eagle3 import Eagle3
from hybridserve.models.drafters.eagle3_config import Eagle3Config
from hybridserve.models.drafters.mtp import Mtp
from hybridserve.models.drafters.ngram import Ngram
from hybridserve.models.lora import LoraLimits
from hybridserve.models.model import Model
from hybridserve.models.pools import KV_GROUP
from hybridserve.models.quantisation import FP8, Quantisation, chosen
from hybridserve.models.sharding import Layout
from hybridserve.models.vision import Tower
from hybridserve.models.weights import weight_bytes
from hybridserve.options import EngineOptions, Speculation
from hybridserve.runner.model_runner import TowerLoader
from hybridserve.utils import console
from hybridserve.utils.checks import read_json


def layout_for(options: EngineOptions) -> Layout:
    return Layout(options.tensor_parallel_size, options.data_parallel_size, options.enable_expert_parallel)


def page_size_for(options: EngineOptions, platform: str) -> int:
    """A TPU fetches each page with a DMA of its own, and a small one takes longer to start than to run."""
    return options.block_size or (128 if platform == "tpu" else 16)


def formats_for(config: ModelConfig, options: EngineOptions, platform: str = "gpu") -> Formats:
    dtype = config.dtype if options.dtype == "auto" else options.dtype
    if dtype not in ("bfloat16", "float16", "float32"):
        raise ValueError(f"config.json gives the dtype {dtype!r}, which is not supported; set dtype.")
    if options.enable_expert_parallel and not config.experts:
        raise ValueError(f"enable_expert_parallel is set, but a {config.family} model has no experts.")
    kv_dtype, state_dtype = options.kv_cache_dtype, options.mamba_ssm_cache_dtype
    return Formats(
        dtype=dtype,
        kv_dtype={"auto": dtype, "fp8": FP8, "fp8_e4m3": FP8}.get(kv_dtype, kv_dtype),
        page_size=page_size_for(options, platform),
        window=options.window,
        state_dtype="float32" if state_dtype == "auto" else state_dtype,
        layout=layout_for(options),
        quantisation=chosen(config.quantisation, options.quantization),
        bodies=loading.naming_of(config).bodies,
    )


def _with_state_page(config: ModelConfig, formats: Formats, *, for_kernels: bool) -> Formats:
    """Chooses the pages that hold states. They are made larger if a kernel could not cut them into pieces."""
    one_of_each = dataclasses.replace(config, layers=tuple(dict.fromkeys(config.layers)))
    caches = [cache for layer in Decoder(one_of_each, formats).caches() for cache in layer.values()]
    pages = [cache.page for cache in caches if cache.kind == "paged" and cache.group == KV_GROUP]
    if not pages:
        return formats
    page = max(pages, key=lambda page: page.nbytes)
    piece = math.lcm(*(cache.piece_bytes for cache in caches))
    page_size = formats.page_size * piece // math.gcd(piece, page.nbytes)
    if for_kernels and page_size != formats.page_size and CHUNK % page_size == 0:
        return _with_state_page(config, dataclasses.replace(formats, page_size=page_size), for_kernels=False)
    return dataclasses.replace(formats, state_page=page)


def abstract_model(config: ModelConfig, options: EngineOptions, platform: str = "gpu") -> Model:
    return plan_model(config, options, None, platform=platform)[0]


def plan_model(
    config: ModelConfig,
    options: EngineOptions,
    folder: Path | None,
    watch: Watch | None = None,
    platform: str = "gpu",
) -> tuple[Model, list[loading.WeightLoad]]:
    """The abstract model, and its loads if there is a folder. A draft's checkpoint is added to `watch`."""
    tensors = None
    if folder:
        config, tensors = loading.settle(config, open_tensors(folder))
    formats = formats_for(config, options, platform)
    uses_xla = options.kernels == "xla" or (options.kernels == "auto" and platform == "cpu")
    formats = _with_state_page(config, formats, for_kernels=not uses_xla)
    target = Decoder(config, dataclasses.replace(formats, lora=options.enable_lora))
    lora = LoraLimits(options.max_loras, options.max_lora_rank) if options.enable_lora else None
    loads = _loads(target, loading.naming_of(config), tensors, config)
    vision = None if options.language_model_only else config.vision
    if vision and tensors and not any(name.startswith(vision.name) for name in tensors.shapes):
        vision = None  # models that were tuned on text often keep its entry in config.json
    if (speculation := options.speculation) is None:
        return Model(target, vision=vision, lora=lora), loads
    # A draft's tokenizer is compared with the checkpoint's, unless the user has put that one aside.
    compared = None if options.tokenizer else folder
    drafter, draft_loads = _plan_drafter(speculation, config, formats, compared, tensors, watch)
    model = Model(
        target, drafter, drafts=speculation.drafts, sidecar=speculation.sidecar, vision=vision, lora=lora
    )
    return model, loads + draft_loads


def plan_tower(
    model: Model,
    options: EngineOptions,
    folder: Path | None,
    watch: Watch | None = None,
    quantisation: Quantisation | None = None,
) -> TowerLoader:
    """Checks the vision tower's tensors, and returns its loader. With no folder its weights are random.

    The loader refuses to run if the weights' files differ from those that `watch` saw.
    """
    tower = model.tower()
    naming = loading.Naming(("",), unused=rf"(?!{re.escape(tower.config.name)}).*")
    if folder:
        tensors = open_tensors(folder)
        if quantisation:
            quantisation, tensors = quantisation.settled(tensors, naming.bodies)
        loads = loading.plan_loads(tower, naming, tensors, quantisation)
    else:
        loads = loading.plan_random_loads(tower, options.seed)

    def require_unchanged() -> None:
        if folder and watch and stamp_of(folder).weights != watch.stamps[folder].weights:
            raise ValueError(
                "The checkpoint's files have changed since the engine started, so its vision tower "
                "cannot be loaded; start the engine again."
            )

    def load(mesh: Mesh) -> Tower:
        require_unchanged()
        bar = console.progress("Loading the vision tower", weight_bytes(tower), unit="B", unit_scale=True)
        try:
            with bar:
                loading.load_weights(loads, mesh, bar.update)
        finally:
            require_unchanged()
        return tower

    return load


def _plan_drafter(
    speculation: Speculation,
    target: ModelConfig,
    formats: Formats,
    folder: Path | None,
    tensors: Tensors | None,
    watch: Watch | None,
) -> tuple[Drafter, list[loading.WeightLoad]]:
    """The drafter and its loads. `folder` has the target's tokenizer. `tensors` is None for shapes alone."""
    if speculation.method == "ngram":
        return Ngram(*speculation.lookup, formats.page_size), []
    if speculation.method == "mtp":
        head = Mtp(target, formats)
        return head, _loads(head, head.naming, tensors, target)

    assert speculation.model is not None
    with _blamed_on(speculation.model):
        draft_folder = find_checkpoint(
            speculation.model, weights=bool(tensors), revision=speculation.revision
        )
        if watch:
            watch.add(draft_folder)
        raw = read_json(draft_folder / "config.json")
        files = open_tensors(draft_folder) if tensors else None
        if speculation.method == "eagle3":
            eagle_config = Eagle3Config.read(raw, files.shapes if files else (), target)
            _require_same_vocabulary(eagle_config.layer, target, draft_folder, folder)
            eagle = Eagle3(eagle_config, target, dataclasses.replace(formats, quantisation=None))
            return eagle, _loads(eagle, eagle.naming, files, eagle_config.layer)
        config = read_model_config(draft_folder)
        _require_same_vocabulary(config, target, draft_folder, folder)
        if files:
            config, files = loading.settle(config, files)
        naming = loading.naming_of(config)
        as_stored = dataclasses.replace(formats, quantisation=config.quantisation, bodies=naming.bodies)
        small = DraftModel(config, as_stored)
        return small, _loads(small, naming, files, config)


def _loads(
    module: nnx.Module, naming: loading.Naming, files: Tensors | None, config: ModelConfig
) -> list[loading.WeightLoad]:
    return loading.plan_loads(module, naming, files, config.quantisation) if files else []


@contextlib.contextmanager
def _blamed_on(model: str) -> Iterator[None]:
    """Names the draft model in the loader's errors, which could otherwise be about the target."""
    try:
        yield
    except ValueError as error:
        raise ValueError(f"In the draft model {model}: {error}") from error


def _require_same_vocabulary(draft: ModelConfig, target: ModelConfig, *folders: Path | None) -> None:
    if draft.vocab_size != target.vocab_size:
        raise ValueError(
            f"Its vocabulary has {draft.vocab_size:,} tokens, and the model's has {target.vocab_size:,}."
        )
    paths = [folder / "tokenizer.json" for folder in folders if folder]
    if len(paths) == 2 and all(path.exists() for path in paths):
        a, b = (read_json(path).get("model") for path in paths)
        if not (isinstance(a, dict) and isinstance(b, dict) and a.get("vocab") == b.get("vocab")):
            raise ValueError("Its tokenizer.json has another vocabulary than the model's.")
