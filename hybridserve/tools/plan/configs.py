"""Finds a model's config, and fetches no weight."""

from pathlib import Path

from hybridserve.models.config import ModelConfig
from hybridserve.models.families import read_config
from hybridserve.setup.startup import open_model
from hybridserve.tools.presets import PRESETS, model_or_preset
from hybridserve.utils.checks import read_json


def find_config(model: str) -> ModelConfig:
    """From a JSON file, a folder, a preset or the hub."""
    if (path := Path(model).expanduser()).suffix == ".json" and not path.is_dir():
        return read_config(read_json(path))
    with model_or_preset(model) as (source, _):
        try:
            return open_model(source)[1]
        except ValueError as error:
            if "/" in source or Path(source).exists() or source == "demo":
                raise
            raise ValueError(f"{error} The presets are {', '.join(PRESETS)}.") from error
