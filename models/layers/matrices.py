"""The weights that a grouped matmul multiplies: those of experts, and any that are quantised."""

import jax.numpy as jnp
from flax import nnx
from jaxtyping import Array, Float

from hybridserve.models.quantisation.scheme import Role, Scheme
from hybridserve.models.weights import WeightSource, weight_from
from hybridserve.pallas_kernels import grouped_matmul
from hybridserve.pallas_kernels.common.dispatch import Kernels
from hybridserve.pallas_kernels.common.shapes import MatmulShape
from hybridserve.pallas_kernels.grouped_matmul.operands import Matrix, activations_of, nibbles_of, results_of


class Matrices(nnx.Module):
    """One matrix, or one for each expert."""

    def __init__(
        self,
        source: WeightSource,
        dtype: str,
        scheme: Scheme | None,
        leading: int = 0,
        *,
        float32_results: bool = False,
    ) -> None:
        def array(role: Role) -> nnx.Param | None:
            if scheme is None or role not in scheme.parts:
                return None
            return weight_from(source.part(scheme, role), scheme.parts[role].dtype)

        groups, outputs, inputs = (1, *source.shape)[-3:]
        form = scheme or Scheme(dtype)
        block = source.step(form.block) if form.block else None
        if form.is_four_bit and inputs % 2:
            name = source.spellings[-1][0][0].format(body="", layer="*")
            raise ValueError(
                f"Each device would hold {inputs} inputs of {name}, whose weights lie two to a byte; "
                "choose a smaller tensor_parallel_size."
            )
        weights = array("weights")
        self.kernel = weight_from(source, dtype) if weights is None else weights
        self.scales, self.zeros, self.row_scales = array("scales"), array("zeros"), array("row_scales")
        self.shape = MatmulShape(
            *(groups, outputs, inputs, dtype, form.dtype, block),
            fp8_activations=form.activations and grouped_matmul.can_multiply_in_fp8(dtype, block),
            leading=leading,
            scale_dtype=form.scale_dtype,
            zeros=form.zeros,
            row_scales=form.row_scales,
            float32_results=float32_results,
        )

    def operand(self) -> Matrix:
        def grouped(array: nnx.Param | None) -> Array | None:
            return None if array is None else array[...] if self.kernel.ndim == 3 else array[...][None]

        return Matrix(
            weights=grouped(self.kernel),
            scales=grouped(self.scales),
            activations=activations_of(self.shape),
            zeros=grouped(self.zeros),
            row_scales=grouped(self.row_scales),
            nibbles=nibbles_of(self.shape),
        )

    def __call__(
        self, x: Float[Array, "T inputs"], kernels: Kernels, leading: Array | None = None
    ) -> Float[Array, "T outputs"]:
        """The product with a lone matrix, after the columns of `leading`."""
        sizes, multiply = jnp.full(1, len(x), jnp.int32), kernels(grouped_matmul.OP, self.shape)
        out: Array = multiply(self.operand(), x, sizes, leading, results_of(self.shape))
        return out
