"""The weights that a kernel multiplies: those of experts, and any that are quantised."""

from flax import nnx
from jaxtyping import Array, Float, Int

from hybridserve.models.quantisation import Quantisation
from hybridserve.models.weights import WeightSource, weight_from
from hybridserve.pallas_kernels import grouped_matmul
from hybridserve.pallas_kernels.common.dispatch import Kernels, Use
from hybridserve.pallas_kernels.common.shapes import MatmulShape


class Matrices(nnx.Module):
    """One matrix, or one for each expert, served by the grouped matmul."""

    def __init__(self, source: WeightSource, dtype: str, quantisation: Quantisation | None) -> None:
        scales = source.scales(quantisation) if quantisation else None
        stored = quantisation.dtype if quantisation else dtype
        self.kernel = weight_from(source, stored)
        self.scales = weight_from(scales, "float32") if scales else None
        groups, outputs, inputs = (1, *source.shape)[-3:]
        block = scales.scaling.step if scales and scales.scaling else None
        self.shape = MatmulShape(groups, outputs, inputs, dtype, stored, block)

    def __call__(
        self, x: Float[Array, "M inputs"], sizes: Int[Array, "groups"], kernels: Kernels
    ) -> Float[Array, "M outputs"]:
        """The rows are sorted by group, and `sizes` says how many each has."""
        kernel, scales = (
            None if array is None else array[...].reshape(-1, *array.shape[-2:])
            for array in (self.kernel, self.scales)
        )
        out: Array = kernels(grouped_matmul.OP, self.shape)(kernel, scales, x, sizes)
        return out


def matmul_ops(module: nnx.Module) -> list[Use]:
    return [
        (grouped_matmul.OP, node.shape) for _, node in nnx.iter_graph(module) if isinstance(node, Matrices)
    ]
