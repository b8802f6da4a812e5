"""The order of a weight's axes in a TPU's memory. It changes no shape, and nothing on disk.

Left alone, a TPU stores an array in whichever order pads it least. A kernel takes one order only, so XLA
would copy every expert's weights into that order on every step.
"""

from typing import Any

import jax
from flax import nnx
from jax.experimental.layout import Layout

from hybridserve.models.layers.matrices import Matrices
from hybridserve.models.weights import weights_of
from hybridserve.pallas_kernels.grouped_matmul.operands import abstract_matrix


def tpu_orders(module: nnx.Module) -> dict[int, Layout]:
    """The orders in which `tpu_unpacked` reads its arrays, by each parameter's `id`. Outputs come last."""
    orders: dict[int, Layout] = {}
    for _, node in nnx.iter_graph(module):
        if isinstance(node, Matrices) and abstract_matrix(node.shape).is_transposed_on_a_tpu:
            orders |= {id(weight): Layout(tuple(range(weight.ndim))) for weight in weights_of(node)}
            *groups, outputs, inputs = range(node.kernel.ndim)
            orders[id(node.kernel)] = Layout((*groups, inputs, outputs))
    return orders


def put_in_order(module: nnx.Module, like: Any) -> None:
    """Gives loaded weights the orders of their shapes in `like`. Only one is held twice at a time."""
    for weight, shape in zip(weights_of(module), jax.tree.leaves(like), strict=True):
        if shape.format.layout is not None:
            weight.set_value(jax.device_put(weight.get_value(), shape.format).block_until_ready())
