"""How a sublayer reads the residual, and how its output goes back.

Several streams lie end to end in one vector, since a TPU would pad a short axis of their own.
"""

from collections.abc import Callable

import jax
import jax.numpy as jnp
from flax import nnx
from jaxtyping import Array, Float

from hybridserve.models.config import Formats, ModelConfig
from hybridserve.models.layers.basic import SublayerInput, model_norm
from hybridserve.models.layers.linear import Linear
from hybridserve.models.parts import GatedStreams, MixedStreams
from hybridserve.models.weights import weight
from hybridserve.pallas_kernels.common.dispatch import Kernels
from hybridserve.pallas_kernels.common.xla_projection import normalised
from hybridserve.pallas_kernels.common.xla_support import product

type Streams = Float[Array, "T streams*hidden"]
type Around = tuple[SublayerInput, Callable[[Float[Array, "T hidden"]], Streams]]
"""A sublayer's input, and what gives the next residual from its output."""


class PreNorm(nnx.Module):
    """The usual pre-norm residual. At a model's end it may be given several streams, and reads their mean."""

    def __init__(self, name: str, model: ModelConfig) -> None:
        self.norm, self.count = model_norm(name, model), model.streams.count if model.streams else 1

    def __call__(self, x: Streams, kernels: Kernels) -> Around:
        mean = x if self.count == 1 else _mean(x, self.count).astype(x.dtype)
        return SublayerInput(mean, self.norm, residual=x), lambda out: out


class MixingResidual(nnx.Module):
    def __init__(self, name: str, norm: str, config: MixedStreams, model: ModelConfig) -> None:
        self.config, self.norm, outputs = config, model_norm(norm, model), (2 + config.count) * config.count
        self.kernel = weight({f"{name}_fn": (outputs, config.count * model.hidden_size)}, "float32")
        self.bias = weight({f"{name}_base": (outputs,)}, "float32")
        self.gains = weight({f"{name}_scale": (3,)}, "float32")

    def __call__(self, x: Streams, kernels: Kernels) -> Around:
        count, eps = self.config.count, self.config.eps
        gains = jnp.concatenate(
            [jnp.full(n, self.gains[at]) for at, n in enumerate((count, count, count**2))]
        )
        # Tokens lie last, where they fill a TPU's lanes.
        logits = product("oi,ti->ot", self.kernel[...], normalised(x, self.norm.eps))
        read, write, mix = jnp.split(logits * gains[:, None] + self.bias[...][:, None], [count, 2 * count])
        streams = jnp.split(x, count, axis=-1)

        def blend(weights: Float[Array, "streams T"]) -> Array:
            weighted = (share[:, None] * stream for share, stream in zip(weights, streams, strict=True))
            return sum(weighted, jnp.zeros(()))

        def written(out: Array) -> Streams:
            shares = zip(
                2 * jax.nn.sigmoid(write), self._balanced(mix.reshape(count, count, -1)), strict=True
            )
            return jnp.concatenate([share[:, None] * out + blend(kept) for share, kept in shares], -1).astype(
                x.dtype
            )

        return SublayerInput(blend(jax.nn.sigmoid(read) + eps).astype(x.dtype), self.norm), written

    def _balanced(self, logits: Float[Array, "source target T"]) -> Float[Array, "target source T"]:
        """Sinkhorn's iteration, towards rows and columns that each sum to 1."""

        def scaled(matrix: Array, axis: int) -> Array:
            return matrix / (matrix.sum(axis=axis, keepdims=True) + self.config.eps)

        start = scaled(jax.nn.softmax(logits, axis=1) + self.config.eps, 0)
        matrix: Array = jax.lax.fori_loop(
            1, self.config.iterations, lambda _, m: scaled(scaled(m, 1), 0), start
        )
        return matrix.swapaxes(0, 1)


class GatedResidual(nnx.Module):
    def __init__(
        self, name: str, config: GatedStreams, model: ModelConfig, formats: Formats, *, writes: bool
    ) -> None:
        self.count, width = config.count, config.count * model.hidden_size
        self.norm = model_norm(f"{name}.hc_norm", model, groups=config.count)
        outputs = {f"{name}.input_mix_weight_down": config.rank}
        outputs |= {f"{name}.block_inject_weight": config.count} if writes else {}
        self.down = Linear(width, {**outputs}, formats, gains=(1 / config.count,) * len(outputs))
        self.up = Linear(config.rank, {f"{name}.input_mix_weight_up": width}, formats)

    def __call__(self, x: Streams, kernels: Kernels) -> Around:
        normed = self.norm(x)
        narrow, *write = self.down.parts(normed, kernels)
        gates = jax.nn.sigmoid(self.up.partial(jax.nn.silu(narrow), kernels))

        def written(out: Array) -> Streams:
            shares = jnp.split(2 * jax.nn.sigmoid(write[0].astype(jnp.float32)), self.count, axis=-1)
            return (x + jnp.concatenate([share * out for share in shares], axis=-1)).astype(x.dtype)

        return SublayerInput(_mean(gates * normed, self.count).astype(x.dtype)), written


type Residual = PreNorm | MixingResidual | GatedResidual


def residual(name: str, mixing: str | None, model: ModelConfig, formats: Formats) -> Residual:
    """`name` is the norm's, or the gate's. `mixing` names a mixing's tensors, and is None at the end."""
    if isinstance(model.streams, GatedStreams):
        return GatedResidual(name, model.streams, model, formats, writes=mixing is not None)
    if model.streams and mixing:
        return MixingResidual(mixing, name, model.streams, model)
    return PreNorm(name, model)


def _mean(x: Streams, count: int) -> Float[Array, "T hidden"]:
    return sum(jnp.split(x.astype(jnp.float32), count, axis=-1), jnp.zeros(())) / count
