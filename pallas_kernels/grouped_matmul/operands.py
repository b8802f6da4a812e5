"""What a grouped matmul is told besides its rows: the weights, and how activations are treated."""

import dataclasses
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array

from hybridserve.pallas_kernels.common.shapes import MatmulShape

FP8 = jnp.float8_e4m3fn
_LARGEST = float(jnp.finfo(FP8).max)
_SMALLEST_PEAK = 1e-10
"""So that a block of zeros is not divided by zero."""


@jax.tree_util.register_static
@dataclasses.dataclass(frozen=True)
class Fp8Activations:
    """Each run of `block` inputs in a row is scaled so that its largest is 448, and rounded to FP8."""

    block: int


def activations_of(shape: MatmulShape) -> Fp8Activations | None:
    return Fp8Activations(shape.block[1]) if shape.block and shape.fp8_activations else None


def scaled_for_fp8(blocks: Array, axis: int, spread: Callable[[Array], Array]) -> tuple[Array, Array]:
    """Returns float32 blocks, ready to be rounded, and their scales. `spread` broadcasts along `axis`."""
    peak = jnp.maximum(jnp.max(jnp.abs(blocks), axis=axis), _SMALLEST_PEAK)
    return blocks * spread(_LARGEST / peak), peak * (1 / _LARGEST)


@jax.tree_util.register_static
@dataclasses.dataclass(frozen=True)
class Nonlinearity:
    """What an MLP computes between its projections."""

    gated: bool
    """SwiGLU, whose gate is the first half of the outputs. Otherwise a squared ReLU."""
    limit: float | None = None
    """Clamps a SwiGLU's inputs."""

    @property
    def parts(self) -> int:
        return 1 + self.gated

    def of_parts(self, *parts: Array) -> Array:
        if not self.gated:
            return jnp.square(jnp.maximum(parts[0], 0))
        gate, up = parts
        if self.limit is not None:
            gate, up = jnp.minimum(gate, self.limit), jnp.maximum(jnp.minimum(up, self.limit), -self.limit)
        return up * (gate * jax.lax.logistic(gate))

    def __call__(self, projected: Array) -> Array:
        """It computes in float32, and returns the type that it was given."""
        parts = jnp.split(projected.astype(jnp.float32), self.parts, axis=-1)
        return self.of_parts(*parts).astype(projected.dtype)


class Matrix(NamedTuple):
    """The arguments of the op that do not change from step to step, as arrays or as references."""

    weights: Any
    scales: Any
    activations: Fp8Activations | None = None


def after(leading: Array | None, product: Array) -> Array:
    return product if leading is None else jnp.concatenate([leading, product], axis=1)
