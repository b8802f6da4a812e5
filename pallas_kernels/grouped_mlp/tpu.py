"""The grouped MLP around the grouped matmul's TPU kernels."""

import functools

import jax
from jaxtyping import Array

from hybridserve.pallas_kernels.common.shapes import MlpShape
from hybridserve.pallas_kernels.grouped_matmul import tpu as matmul
from hybridserve.pallas_kernels.grouped_mlp import composed
from hybridserve.pallas_kernels.grouped_mlp.operands import Mlps
from hybridserve.pallas_kernels.select_experts.routing import Routing


def unsupported(shape: MlpShape, device: jax.Device) -> str | None:
    return matmul.unsupported(shape.gate_up, device) or matmul.unsupported(shape.down, device)


def run(
    mlps: Mlps,
    x: Array,
    routing: Routing | None = None,
    shared: Mlps | None = None,
    residual: Array | None = None,
    *,
    interpret: bool,
) -> Array:
    return composed.run(
        functools.partial(matmul.run, interpret=interpret), mlps, x, routing, shared, residual
    )
