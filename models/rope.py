"""Rotary position embeddings, in the rotate-half form."""

import dataclasses
from typing import Any, Self

import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, Int

from hybridserve.pallas_kernels.common.qkv import Rotation


@dataclasses.dataclass(frozen=True)
class Rope:
    frequencies: tuple[float, ...]
    """One for each pair of rotated channels. A head's remaining channels pass through."""

    @classmethod
    def from_parameters(cls, parameters: dict[str, Any], head_dim: int) -> Self:
        rotated = int(head_dim * parameters["partial_rotary_factor"])
        # In float32, as transformers has it: at long contexts the rounding shows in the angles.
        exponents = np.arange(0, rotated, 2, dtype=np.float32) / np.float32(rotated)
        frequencies = 1 / np.float32(parameters.get("rope_theta", 10000.0)) ** exponents
        kind = parameters.get("rope_type", parameters.get("type", "default"))
        if kind == "llama3":
            frequencies = _stretch_long_waves(frequencies, parameters)
        elif kind != "default":
            raise ValueError(f"config.json asks for {kind} RoPE scaling, and only llama3's is supported.")
        return cls(tuple(frequencies.tolist()))

    def at(self, positions: Int[Array, "T"] | Int[Array, "T pairs"]) -> Rotation:
        """Where tokens lie on a grid, each pair of channels has a position of its own."""
        per_pair = positions.astype(jnp.float32).reshape(len(positions), -1)
        angles = per_pair * np.array(self.frequencies, np.float32)
        return Rotation(jnp.cos(angles), jnp.sin(angles))

    def __call__(
        self, x: Float[Array, "T heads dim"], positions: Int[Array, "T"] | Int[Array, "T pairs"]
    ) -> Float[Array, "T heads dim"]:
        return self.at(positions)(x)


def _stretch_long_waves(frequencies: np.ndarray, parameters: dict[str, Any]) -> np.ndarray:
    if (
        missing := {"factor", "low_freq_factor", "high_freq_factor", "original_max_position_embeddings"}
        - parameters.keys()
    ):
        raise ValueError(f"The llama3 RoPE scaling in config.json lacks {', '.join(sorted(missing))}.")
    low, high = parameters["low_freq_factor"], parameters["high_freq_factor"]
    turns = parameters["original_max_position_embeddings"] * frequencies / (2 * np.pi)
    kept = np.clip((turns - low) / (high - low), 0, 1)
    return frequencies * (kept + (1 - kept) / parameters["factor"])
