"""A dense Qwen3.5's config, and cheap random weights to fill its shapes with."""

import json
from pathlib import Path
from typing import Any

import ml_dtypes
import numpy as np

Config = dict[str, Any]

LOG_DECAY = -0.1  # of the recurrent state; slow enough that it never reaches denormal numbers

# Drawing every weight takes longer than timing them. The length is prime, so that rows differ.
_POOL = (0.02 * np.random.default_rng(0).standard_normal(1_000_003, np.float32)).astype(ml_dtypes.bfloat16)


def read_config(path: Path) -> Config:
    """The flat text config, also from a published config.json that nests it."""
    config = json.loads(path.read_text())
    config = config.get("text_config", config)
    if config.get("model_type") != "qwen3_5_text":
        raise ValueError(f"{path} must describe a dense Qwen3.5, not {config.get('model_type')!r}.")
    return config


def random_bfloat16(*shape: int) -> np.ndarray:
    return np.resize(_POOL[: np.prod(shape)], shape)


def mrope_section(config: Config) -> list[int]:
    """How the rotary frequencies are split over an image's axes. On text, any split gives the same result."""
    rope = config["rope_parameters"]
    frequencies = int(config["head_dim"] * rope["partial_rotary_factor"]) // 2
    return rope.get("mrope_section") or [len(range(axis, frequencies, 3)) for axis in range(3)]
