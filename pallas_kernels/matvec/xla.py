"""The steps in turn, each rounded to the model's type, as in a larger batch."""

from jaxtyping import Array

from hybridserve.pallas_kernels.common.xla_projection import normalised, projected, swiglu
from hybridserve.pallas_kernels.matvec import Norm, SwiGlu


def run(
    weight: Array, x: Array, norm: Norm | None, residual: Array | None, activation: SwiGlu | None
) -> Array:
    if norm:
        x = (normalised(x, norm.eps) * (norm.offset + norm.scale)).astype(x.dtype)
    y = projected(x, weight, x.dtype)
    y = swiglu(y) if activation else y
    return y if residual is None else residual + y
