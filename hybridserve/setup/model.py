"""From a config and the options to a model that has shapes for weights, and to where those come from."""

import re
from pathlib import Path

from jax.sharding import Mesh

from hybridserve.models.checkpoint import loading
from hybridserve.models.checkpoint.files import open_tensors
from hybridserve.models.checkpoint.loading import settle_head
from hybridserve.models.checkpoint.stamps import Watch, stamp_of
from hybridserve.models.config import Formats, ModelConfig
from hybridserve.models.decoder import Decoder
from hybridserve.models.model import Model
from hybridserve.models.quantisation import DTYPES, FP8, Quantisation
from hybridserve.models.sharding import Layout
from hybridserve.models.vision import Tower
from hybridserve.models.weights import weight_bytes
from hybridserve.options import EngineOptions
from hybridserve.runner.model_runner import TowerLoader
from hybridserve.setup.drafting import plan_drafter
from hybridserve.utils import console


def layout_for(options: EngineOptions) -> Layout:
    return Layout(options.tensor_parallel_size, options.data_parallel_size, options.enable_expert_parallel)


def formats_for(config: ModelConfig, options: EngineOptions) -> Formats:
    dtype = config.dtype if options.dtype == "auto" else options.dtype
    if dtype not in ("bfloat16", "float16", "float32"):
        raise ValueError(f"config.json gives the dtype {dtype!r}, which is not supported; set dtype.")
    if options.enable_expert_parallel and not config.experts:
        raise ValueError(f"enable_expert_parallel is set, but a {config.family} model has no experts.")
    kv_dtype, state_dtype = options.kv_cache_dtype, options.mamba_ssm_cache_dtype
    return Formats(
        dtype=dtype,
        kv_dtype={"auto": dtype, "fp8": FP8, "fp8_e4m3": FP8}.get(kv_dtype, kv_dtype),
        page_size=options.block_size,
        window=options.window,
        state_dtype="float32" if state_dtype == "auto" else state_dtype,
        layout=layout_for(options),
        quantisation=_quantisation(config, options.quantization),
        bodies=loading.naming_of(config).bodies,
    )


def abstract_model(config: ModelConfig, options: EngineOptions) -> Model:
    return plan_model(config, options, None)[0]


def plan_model(
    config: ModelConfig, options: EngineOptions, folder: Path | None, watch: Watch | None = None
) -> tuple[Model, list[loading.WeightLoad]]:
    """With no folder there are no loads. A draft's checkpoint is added to `watch`."""
    formats, tensors = formats_for(config, options), open_tensors(folder) if folder else None
    if tensors:
        config, tensors = settle_head(config, tensors)
    target = Decoder(config, formats)
    loads = loading.plan_loads(target, loading.naming_of(config), tensors) if tensors else []
    vision = None if options.language_model_only else config.vision
    if vision and tensors and not any(name.startswith(vision.name) for name in tensors.shapes):
        vision = None  # models that were tuned on text often keep its entry in config.json
    if (speculation := options.speculation) is None:
        return Model(target, vision=vision), loads
    drafter, draft_loads = plan_drafter(speculation, config, formats, folder, tensors, watch)
    model = Model(target, drafter, drafts=speculation.drafts, sidecar=speculation.sidecar, vision=vision)
    return model, loads + draft_loads


def plan_tower(model: Model, options: EngineOptions, folder: Path | None) -> TowerLoader:
    """Checks its tensors, and reads none yet. With no folder its weights are random."""
    tower, files = model.tower(), folder and stamp_of(folder).weights
    naming = loading.Naming(("",), unused=rf"(?!{re.escape(tower.config.name)}).*")
    loads = (
        loading.plan_loads(tower, naming, open_tensors(folder))
        if folder
        else loading.plan_random_loads(tower, options.seed)
    )

    def require_unchanged() -> None:
        if folder and stamp_of(folder).weights != files:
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


def _quantisation(config: ModelConfig, wanted: str | None) -> Quantisation | None:
    if config.quantisation is None:
        return Quantisation(DTYPES[wanted], stored=False) if wanted else None
    if wanted and DTYPES[wanted] != config.quantisation.dtype:
        raise ValueError(
            f"The checkpoint is in {config.quantisation.dtype} already, so quantization cannot be {wanted!r}."
        )
    return config.quantisation
