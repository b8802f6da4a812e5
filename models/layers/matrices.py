"""The weights that a grouped matmul multiplies: those of experts, and any that are quantised."""

import jax.numpy as jnp
from flax import nnx
from jaxtyping import Array, Float

from hybridserve.models.quantisation import Quantisation
from hybridserve.models.weights import WeightSource, weight_from
from hybridserve.pallas_kernels import grouped_matmul
from hybridserve.pallas_kernels.common.dispatch import Kernels
from hybridserve.pallas_kernels.common.shapes import MatmulShape
from hybridserve.pallas_kernels.grouped_matmul.operands import Matrix, activations_of, results_of


class Matrices(nnx.Module):
    """One matrix, or one for each expert."""

    def __init__(
        self, source: WeightSource, dtype: str, quantisation: Quantisation | None, leading: int = 0
    ) -> None:
        scales = source.scales(quantisation) if quantisation else None
        stored = quantisation.dtype if quantisation else dtype
        self.kernel = weight_from(source, stored)
        self.scales = weight_from(scales, "float32") if scales else None
        groups, outputs, inputs = (1, *source.shape)[-3:]
        block = scales.scaling.step if scales and scales.scaling else None
        asks = quantisation is not None and quantisation.activations
        in_fp8 = asks and grouped_matmul.can_multiply_in_fp8(dtype, block)
        self.shape = MatmulShape(groups, outputs, inputs, dtype, stored, block, in_fp8, leading)

    def operand(self) -> Matrix:
        kernel = self.kernel[...].reshape(-1, *self.kernel.shape[-2:])
        scales = None if self.scales is None else self.scales[...].reshape(-1, *self.scales.shape[-2:])
        return Matrix(kernel, scales, activations_of(self.shape))

    def __call__(
        self, x: Float[Array, "T inputs"], kernels: Kernels, leading: Array | None
    ) -> Float[Array, "T outputs"]:
        """The product with a lone matrix, after the columns of `leading`."""
        sizes, multiply = jnp.full(1, len(x), jnp.int32), kernels(grouped_matmul.OP, self.shape)
        out: Array = multiply(self.operand(), x, sizes, leading, results_of(self.shape))
        return out
