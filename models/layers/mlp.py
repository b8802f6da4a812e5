"""The dense MLP."""

import jax.numpy as jnp
from jaxtyping import Array, Float

from hybridserve.models.config import Formats
from hybridserve.models.interface import ForwardBatch, Layer
from hybridserve.models.layers.basic import SublayerInput, added
from hybridserve.models.layers.linear import Linear
from hybridserve.models.parts import MlpConfig, MlpForm
from hybridserve.models.sharding import Axis, Extent
from hybridserve.pallas_kernels import grouped_mlp
from hybridserve.pallas_kernels.common.dispatch import Kernels, Use
from hybridserve.pallas_kernels.common.shapes import MatmulShape, MlpShape
from hybridserve.pallas_kernels.grouped_matmul.operands import Matrix, Nonlinearity
from hybridserve.pallas_kernels.grouped_mlp.operands import Mlps


class Mlp(Layer):
    def __init__(self, layer: str, config: MlpConfig, hidden: int, formats: Formats) -> None:
        name, inner, (gate, down) = f"{layer}.{config.name}", Axis("MLP channels", config.size), config.gains
        form, self.nonlinearity = config.form, Nonlinearity(config.form.gated, config.form.limit)
        inputs = {f"{name}.{part}": input_rows(form, inner, len(form.inputs)) for part in form.inputs}
        swiglu = form.gated and form.limit is None and len(set(map(formats.scheme, inputs))) == 1
        self.gate_up = Linear(hidden, inputs, formats, bias=config.bias, gains=(gate, 1.0), swiglu=swiglu)
        self.down = Linear(inner, {f"{name}.{form.output}": hidden}, formats, bias=config.bias, gains=(down,))
        first, second = _bare_product(self.gate_up), _bare_product(self.down)
        self.shape = MlpShape(first, second, form.limit) if first and second else None
        """As the grouped MLP would take it, if that can."""
        self.is_one_op = bool(self.shape and self.gate_up.quantised and self.down.quantised)
        self.gate_up.is_called = self.down.is_called = not self.is_one_op

    def ops(self) -> list[Use]:
        return [(grouped_mlp.OP, self.shape)] if self.is_one_op else []

    def scratch(self, tokens: int, platform: str) -> int:
        return 2 * tokens * self.gate_up.outputs

    def __call__(self, x: SublayerInput, batch: ForwardBatch) -> Float[Array, "T hidden"]:
        if self.is_one_op:
            return added(x.residual, self.down.layout.total(self.partial(x.normed, batch.kernels)))
        return self.down(self._inner(x, batch.kernels), batch.kernels, x.residual)

    def partial(self, x: Float[Array, "T hidden"], kernels: Kernels) -> Float[Array, "T hidden"]:
        """This device's summand."""
        if self.is_one_op:
            out: Array = kernels(grouped_mlp.OP, self.shape)(self.operand(), x)
            return out
        return self.down.partial(self._inner(x, kernels), kernels)

    def operand(self) -> Mlps:
        return Mlps(_operand(self.gate_up), _operand(self.down), self.nonlinearity)

    def _inner(self, x: Array | SublayerInput, kernels: Kernels) -> Float[Array, "T inner"]:
        if self.gate_up.swiglu:
            return self.gate_up(x, kernels)
        return self.nonlinearity(jnp.concatenate(self.gate_up.parts(x, kernels), axis=-1))


def input_rows(form: MlpForm, inner: Axis, tensors: int) -> Extent:
    """Of each of the `tensors` that hold the input projections."""
    return (inner,) * ((1 + form.gated) // tensors)


def _bare_product(linear: Linear) -> MatmulShape | None:
    """None if the projection is more than a product with one matrix."""
    if plain := linear.shape:
        return MatmulShape(1, plain.outputs, plain.inputs, plain.dtype, plain.dtype, None)
    if len(linear.quantised) == 1 and linear.kernel is None and linear.is_bare:
        return linear.quantised[0].shape
    return None


def _operand(linear: Linear) -> Matrix:
    return linear.quantised[0].operand() if linear.quantised else Matrix(linear.matrix()[None], None)
