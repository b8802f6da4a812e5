"""The dense MLP."""

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float

from hybridserve.models.config import Formats
from hybridserve.models.interface import ForwardBatch, Layer
from hybridserve.models.layers.basic import SublayerInput
from hybridserve.models.layers.linear import Linear
from hybridserve.models.parts import MlpConfig, MlpForm
from hybridserve.models.sharding import Axis, Extent
from hybridserve.pallas_kernels.common.xla_projection import silu_gated


class Mlp(Layer):
    def __init__(self, layer: str, config: MlpConfig, hidden: int, formats: Formats) -> None:
        name, inner, (gate, down) = f"{layer}.{config.name}", Axis("MLP channels", config.size), config.gains
        form = self.form = config.form
        inputs = {f"{name}.{part}": input_rows(form, inner, len(form.inputs)) for part in form.inputs}
        swiglu = form.gated and form.limit is None and len(set(map(formats.quantises, inputs))) == 1
        self.gate_up = Linear(hidden, inputs, formats, bias=config.bias, gains=(gate, 1.0), swiglu=swiglu)
        self.down = Linear(inner, {f"{name}.{form.output}": hidden}, formats, bias=config.bias, gains=(down,))

    def scratch(self, tokens: int, platform: str) -> int:
        return 2 * tokens * self.gate_up.outputs

    def __call__(self, x: SublayerInput, batch: ForwardBatch) -> Float[Array, "T hidden"]:
        return self.down(self.inner(x, batch), batch.kernels, x.residual)

    def inner(self, x: Array | SublayerInput, batch: ForwardBatch) -> Float[Array, "T inner"]:
        if self.gate_up.swiglu:
            return self.gate_up(x, batch.kernels)
        return activated(self.form, *self.gate_up.parts(x, batch.kernels))


def input_rows(form: MlpForm, inner: Axis, tensors: int) -> Extent:
    """Of each of the `tensors` that hold the input projections."""
    return (inner,) * ((1 + form.gated) // tensors)


def activated(form: MlpForm, *projected: Array) -> Array:
    if not form.gated:
        return jnp.square(jax.nn.relu(projected[0]))
    gate, up = projected if len(projected) == 2 else jnp.split(projected[0], 2, axis=-1)
    if form.limit is not None:
        gate, up = jnp.minimum(gate, form.limit), jnp.clip(up, -form.limit, form.limit)
    return silu_gated(up, gate)
