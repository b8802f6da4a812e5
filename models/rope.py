"""Rotary position embeddings, in the rotate-half form, with llama3's scaling or YaRN."""

import dataclasses
import math
from typing import Any, Self

import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, Int

from hybridserve.pallas_kernels.common.qkv import Rotation
from hybridserve.utils import checks

_ORIGINAL_LENGTH = "original_max_position_embeddings"
_ONLY_IN_VLLM = "attn_factor", "extrapolation_factor", "apply_yarn_scaling"
"""Settings of YaRN that transformers ignores. At 1 they change nothing."""


@dataclasses.dataclass(frozen=True)
class Rope:
    frequencies: tuple[float, ...]
    """One for each pair of rotated channels. A head's remaining channels pass through."""
    gain: float = 1.0
    """Multiplies the rotated channels. It is YaRN's attention factor."""
    extended_length: int = 0
    """The context that YaRN extends the model's to."""

    @classmethod
    def from_parameters(cls, parameters: dict[str, Any], head_dim: int) -> Self:
        share = checks.number(
            "partial_rotary_factor in config.json", parameters["partial_rotary_factor"], 0, 1
        )
        theta, rotated = _positive(parameters, "rope_theta", 10000.0), int(head_dim * share)
        # In float32, as transformers has it: at long contexts the rounding shows in the angles.
        exponents = np.arange(0, rotated, 2, dtype=np.float32) / np.float32(rotated)
        periods = np.float32(theta) ** exponents
        kind = parameters.get("rope_type", parameters.get("type", "default"))
        if kind == "default":
            return cls(tuple((1 / periods).tolist()))
        if kind == "llama3":
            return cls(tuple(_stretch_long_waves(1 / periods, parameters).tolist()))
        if kind != "yarn":
            raise ValueError(
                f"config.json asks for {kind} RoPE scaling, and only llama3 and yarn are supported."
            )
        if unused := [key for key in _ONLY_IN_VLLM if parameters.get(key) not in (None, 1)]:
            raise ValueError(f"config.json gives YaRN {unused[0]}, which is not supported.")
        original = checks.integer(f"{_ORIGINAL_LENGTH} in config.json", parameters.get(_ORIGINAL_LENGTH), 1)
        factor = checks.number("YaRN's factor in config.json", parameters.get("factor"), 1)
        checks.number("With YaRN, rope_theta in config.json", theta, 1, above=True)
        kept = 1 - _yarn_ramp(parameters, rotated, theta, original)
        frequencies = 1 / (factor * periods) * (1 - kept) + 1 / periods * kept
        return cls(tuple(frequencies.tolist()), _yarn_gain(parameters, factor), int(original * factor))

    def at(self, positions: Int[Array, "T"] | Int[Array, "T pairs"]) -> Rotation:
        """Where tokens lie on a grid, each pair of channels has a position of its own."""
        per_pair = positions.astype(jnp.float32).reshape(len(positions), -1)
        angles = per_pair * np.array(self.frequencies, np.float32)
        cos, sin = jnp.cos(angles), jnp.sin(angles)
        return Rotation(cos, sin) if self.gain == 1 else Rotation(cos * self.gain, sin * self.gain)

    def __call__(
        self, x: Float[Array, "T heads dim"], positions: Int[Array, "T"] | Int[Array, "T pairs"]
    ) -> Float[Array, "T heads dim"]:
        return self.at(positions)(x)


def _positive(parameters: dict[str, Any], key: str, default: float | None = None) -> float:
    value = default if parameters.get(key) is None else parameters[key]
    return checks.number(f"RoPE's {key} in config.json", value, 0, above=True)


def _stretch_long_waves(frequencies: np.ndarray, parameters: dict[str, Any]) -> np.ndarray:
    keys = "factor", "low_freq_factor", "high_freq_factor", _ORIGINAL_LENGTH
    if missing := {*keys} - parameters.keys():
        raise ValueError(f"The llama3 RoPE scaling in config.json lacks {', '.join(sorted(missing))}.")
    factor, low, high, original = (_positive(parameters, key) for key in keys)
    turns = original * frequencies / (2 * np.pi)
    kept = np.clip((turns - low) / (high - low), 0, 1)
    return frequencies * (kept + (1 - kept) / factor)


def _yarn_ramp(parameters: dict[str, Any], rotated: int, theta: float, original: int) -> np.ndarray:
    """How far each pair is slowed, from 0 to 1.

    It is 0 for a pair that turns over `beta_fast` times in the original context, and 1 under `beta_slow`.
    """
    fast, slow = _positive(parameters, "beta_fast", 32), _positive(parameters, "beta_slow", 1)
    if fast < slow:
        raise ValueError(f"YaRN's beta_fast ({fast:g}) in config.json is under its beta_slow ({slow:g}).")
    first, last = (
        rotated * math.log(original / (turns * 2 * math.pi)) / (2 * math.log(theta)) for turns in (fast, slow)
    )
    checks.flag("YaRN's truncate in config.json", truncate := parameters.get("truncate", True))
    if truncate:
        first, last = math.floor(first), math.ceil(last)
    # The bound counts channels and not pairs, as in YaRN's own code and in transformers.
    first, last = max(first, 0), min(last, rotated - 1)
    return np.clip((np.arange(rotated // 2, dtype=np.float32) - first) / (last - first or 0.001), 0, 1)


def _yarn_gain(parameters: dict[str, Any], factor: float) -> float:
    """As in transformers, `mscale` and `mscale_all_dim` count only if both are given."""
    weights = [
        checks.number(f"YaRN's {key} in config.json", parameters.get(key) or 0, 0)
        for key in ("mscale", "mscale_all_dim")
    ]
    above, below = (1 + 0.1 * weight * math.log(factor) for weight in (weights if all(weights) else (1, 0)))
    return _positive(parameters, "attention_factor", above / below)
