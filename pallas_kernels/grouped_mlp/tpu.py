"""The grouped MLP around the grouped matmul's TPU kernels."""

import functools

import jax
from jaxtyping import Array

from hybridserve.pallas_kernels.common.shapes import MlpShape
from hybridserve.pallas_kernels.grouped_matmul import tpu as matmul
from hybridserve.pallas_kernels.grouped_mlp import composed
from hybridserve.pallas_kernels.grouped_mlp.operands import Mlps
from hybridserve.pallas_kernels.select_experts.routing import Routing

TILES = matmul.TILES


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
    unpacked_rows: int = TILES["unpacked_rows"][0],
) -> Array:
    multiply = functools.partial(matmul.run, interpret=interpret, unpacked_rows=unpacked_rows)
    return composed.run(multiply, mlps, x, routing, shared, residual)
