"""One matmul for both products, and then the activation."""

from jaxtyping import Array

from hybridserve.pallas_kernels.common.xla_projection import projected, swiglu


def run(weight: Array, x: Array) -> Array:
    return swiglu(projected(x, weight, x.dtype))
