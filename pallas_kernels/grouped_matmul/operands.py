"""What a grouped matmul is told besides its rows: the weights, and how activations are treated."""

import dataclasses
import enum
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax.typing import DTypeLike
from jaxtyping import Array

from hybridserve.pallas_kernels.common.shapes import MatmulShape

FP8 = jnp.float8_e4m3fn
_LARGEST = float(jnp.finfo(FP8).max)
_LANES = 128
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


@jax.tree_util.register_static
class Nibbles(enum.Enum):
    """The type of four-bit weights, which are stored two to a uint8."""

    UINT4 = "uint4"
    E2M1 = "float4_e2m1fn"


def nibbles_of(shape: MatmulShape) -> Nibbles | None:
    return Nibbles(shape.weight_dtype) if shape.is_four_bit else None


@jax.tree_util.register_static
@dataclasses.dataclass(frozen=True)
class Float32Results:
    """Asks for the sums in float32, rather than rounded to the rows' type."""


def results_of(shape: MatmulShape) -> Float32Results | None:
    return Float32Results() if shape.float32_results else None


def result_dtype(x: Array, results: Float32Results | None) -> DTypeLike:
    return jnp.float32 if results else x.dtype


class Matrix(NamedTuple):
    """The weights of every group, as arrays or as references. The op's docstring gives their layouts."""

    weights: Any
    scales: Any = None
    activations: Fp8Activations | None = None
    zeros: Any = None
    row_scales: Any = None
    nibbles: Nibbles | None = None

    @property
    def inputs(self) -> int:
        return int(self.weights.shape[-1]) * (2 if self.nibbles else 1)

    @property
    def group_size(self) -> int:
        """The inputs that share a scale, in a matrix of four-bit weights."""
        return self.inputs // int(self.scales.shape[-2])

    @property
    def has_block_scales(self) -> bool:
        """Whether these are eight-bit weights with a scale for each block."""
        return self.scales is not None and self.nibbles is None

    @property
    def has_scales_by_output(self) -> bool:
        """Whether neighbouring outputs have different scales, as with four bits or row scales."""
        return self.nibbles is not None or self.row_scales is not None

    @property
    def is_plain(self) -> bool:
        """Whether the weights are stored as the numbers that they stand for."""
        return self.scales is None and self.row_scales is None

    @property
    def is_transposed_on_a_tpu(self) -> bool:
        """Whether a TPU's kernel reads it as [inputs, outputs], in which order it takes any sizes."""
        if self.nibbles or self.row_scales is not None:
            return True
        sides = self.weights.shape[-2:]
        return self.is_plain and min(sides) >= _LANES and any(side % _LANES for side in sides)


def abstract_matrix(shape: MatmulShape) -> Matrix:
    """The shapes and types of a matrix's arrays."""
    array, groups, outputs, inputs = jax.ShapeDtypeStruct, shape.groups, shape.outputs, shape.inputs
    weights, blocks = array((groups, outputs, inputs), shape.weight_dtype), None
    if shape.block:
        blocks = groups, outputs // shape.block[0], inputs // shape.block[1]
        if shape.is_four_bit:
            weights, blocks = array((groups, outputs, inputs // 2), "uint8"), (groups, blocks[2], outputs)
    return Matrix(
        weights,
        array(blocks, shape.scale_dtype) if blocks else None,
        activations_of(shape),
        array(blocks, "uint8") if shape.zeros else None,
        array((groups, outputs), "float32") if shape.row_scales else None,
        nibbles_of(shape),
    )


def after(leading: Array | None, product: Array) -> Array:
    return product if leading is None else jnp.concatenate([leading.astype(product.dtype), product], axis=1)
