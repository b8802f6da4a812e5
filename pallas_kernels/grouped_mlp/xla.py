"""The grouped MLP around the grouped matmul's XLA form."""

from jaxtyping import Array

from hybridserve.pallas_kernels.grouped_matmul import xla as matmul
from hybridserve.pallas_kernels.grouped_mlp import composed
from hybridserve.pallas_kernels.grouped_mlp.operands import Mlps
from hybridserve.pallas_kernels.select_experts.routing import Routing


def run(
    mlps: Mlps,
    x: Array,
    routing: Routing | None = None,
    shared: Mlps | None = None,
    residual: Array | None = None,
) -> Array:
    return composed.run(matmul.run, mlps, x, routing, shared, residual)
