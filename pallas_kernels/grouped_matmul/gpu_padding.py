"""Fits a matrix to the GPU's kernels. Only a tiny model's is copied: no such shape is offered on a chip."""

import jax
import jax.numpy as jnp
from jaxtyping import Array

from hybridserve.pallas_kernels.common.gpus import Gpu
from hybridserve.pallas_kernels.grouped_matmul.blocks import padded_weights
from hybridserve.pallas_kernels.grouped_matmul.operands import Matrix

SIDE = 64
"""A matrix has at least this many outputs and inputs."""


def multiples_for(matrix: Matrix) -> tuple[int, int]:
    """Of its outputs and inputs. Without blocks, tiles and steps may overlap, at multiples of 16 bytes."""
    return (SIDE, SIDE) if matrix.has_block_scales else (16, 32)


def as_served(matrix: Matrix, gpu: Gpu, multiples: tuple[int, int], parts: int = 1) -> Matrix:
    """Each of `parts`, such as a gate and what it gates, is padded apart.

    Only `wgmma` multiplies in FP8, so the other kernel leaves the rows as they are.
    """
    matrix = matrix if gpu.wgmma else matrix._replace(activations=None)
    groups, outputs = len(matrix.weights), matrix.weights.shape[1] // parts
    sides = zip((outputs, matrix.inputs), multiples, strict=True)
    more_outputs, more_inputs = (max(-side % multiple, SIDE - side) for side, multiple in sides)
    if matrix.has_block_scales:
        apart = jax.tree.map(lambda array: array.reshape(groups * parts, -1, array.shape[2]), matrix[:2])
        whole = padded_weights(apart[0], apart[1], SIDE)
        weights, scales = jax.tree.map(lambda array: array.reshape(groups, -1, array.shape[2]), whole)
        return matrix._replace(weights=weights, scales=scales)

    def padded(array: Array | None, output_axis: int, input_axis: int | None = None) -> Array | None:
        if array is None:
            return None
        before, after = array.shape[:output_axis], array.shape[output_axis + 1 :]
        padding = [(0, 0)] * array.ndim
        if input_axis:
            padding[input_axis] = 0, more_inputs * array.shape[input_axis] // matrix.inputs
        padding[output_axis : output_axis + 1] = (0, 0), (0, more_outputs)
        array = jnp.pad(array.reshape(*before, parts, outputs, *after), padding)
        return array.reshape(*array.shape[:output_axis], -1, *array.shape[output_axis + 2 :])

    return matrix._replace(
        weights=padded(matrix.weights, 1, 2),
        scales=padded(matrix.scales, 2, 1),
        zeros=padded(matrix.zeros, 2, 1),
        row_scales=padded(matrix.row_scales, 1),
    )
