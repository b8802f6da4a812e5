"""A mixture of experts: each token goes through its best few, and through one that all share."""

import jax
import jax.numpy as jnp
from flax import nnx
from jaxtyping import Array, Float, Int

from hybridserve.models.config import ExpertsConfig, Formats, ModelConfig
from hybridserve.models.interface import Batch
from hybridserve.models.layers.basic import SwiGLU, silu_gated
from hybridserve.models.layers.linear import Matrices
from hybridserve.models.sharding import Axis
from hybridserve.models.weights import Source, Spelling, weight
from hybridserve.pallas_kernels.dispatch import Kernels
from hybridserve.pallas_kernels.rows import locate_tokens
from hybridserve.pallas_kernels.xla_support import product


class MixtureOfExperts(nnx.Module):
    def __init__(self, name: str, config: ExpertsConfig, model: ModelConfig, formats: Formats) -> None:
        self.config, self.layout = config, formats.layout
        hidden, inner = model.hidden_size, Axis("expert channels", config.size)
        experts = self.experts = Axis("experts", config.count)
        gates = {
            f"{name}.gate.weight": (config.count, hidden),
            f"{name}.shared_expert_gate.weight": (1, hidden),
        }
        self.router = weight(gates, formats.dtype)
        self.shared = SwiGLU(f"{name}.shared_expert", model, formats)

        def matrices(fused: str, apart: tuple[str, ...], outputs: Axis | int, inputs: Axis | int) -> Matrices:
            together = (outputs,) * len(apart) if isinstance(outputs, Axis) else outputs
            spellings: tuple[Spelling, ...] = (
                ((f"{name}.experts.{fused}", (experts, together, inputs)),),
                tuple((f"{name}.experts.*.{part}.weight", (experts, outputs, inputs)) for part in apart),
            )
            quantised = all(formats.quantises(f"{name}.experts.{part}") for part in (fused, f"0.{apart[0]}"))
            source = Source(spellings, formats.layout, joined=1)
            return Matrices(source, formats.dtype, formats.quantisation if quantised else None)

        self.gate_up = matrices("gate_up_proj", ("gate_proj", "up_proj"), inner, hidden)
        self.down = matrices("down_proj", ("down_proj",), hidden, inner)

    def __call__(self, x: Float[Array, "T hidden"], batch: Batch) -> Float[Array, "T hidden"]:
        scores, shared_gate = jnp.split(
            product("ti,oi->to", x, self.router[...]), [self.config.count], axis=1
        )
        best, chosen = jax.lax.top_k(scores, self.config.chosen)
        # Padding goes to no expert, so none is read for its sake.
        chosen = jnp.where(locate_tokens(batch.rows, len(x)).live[:, None], chosen, self.config.count)
        tokens, chosen, weights = map(self.layout.for_experts, (x, chosen, jax.nn.softmax(best, axis=1)))
        routed = self.layout.from_experts(self._routed(tokens, chosen, weights, batch.kernels))
        shared = self.shared.down.partial(self.shared.inner(x, batch), batch.kernels)
        return self.layout.total((routed + shared * jax.nn.sigmoid(shared_gate)).astype(x.dtype))

    def _routed(
        self, x: Float[Array, "T hidden"], chosen: Int[Array, "T k"], weights: Array, kernels: Kernels
    ) -> Float[Array, "T hidden"]:
        """What this device's experts add. There is a row for every choice, so no token is ever dropped."""
        # Choices lie along the first axis, since a TPU would copy the rows to pad a short second one.
        held, own = self.gate_up.shape.groups, chosen.T - self.layout.first(self.experts)
        is_held, (places, sizes) = (own >= 0) & (own < held), _sorted_places(own, held)
        tokens = (
            jnp.zeros(own.size, jnp.int32)
            .at[jnp.where(is_held, places, own.size)]
            .set(jnp.arange(len(x)), mode="drop")
        )
        gate, up = jnp.split(self.gate_up(x[tokens], sizes, kernels), 2, axis=1)
        rows = self.down(silu_gated(up, gate), sizes, kernels)
        outputs = jnp.where(is_held[..., None], rows[places] * weights.T[..., None], 0)
        return outputs.sum(axis=0).astype(x.dtype)


def _sorted_places(own: Int[Array, "k T"], groups: int) -> tuple[Int[Array, "k T"], Int[Array, "groups"]]:
    """Each choice's row once they are sorted by group, and the groups' sizes. No token has a group twice.

    It counts, since a TPU's compiler spends ten seconds on a sort of this length.
    """
    matches = own[..., None] == jnp.arange(groups)
    joins = matches.any(axis=0).astype(jnp.int32)
    sizes = joins.sum(axis=0)
    places = jnp.cumsum(sizes) - sizes + jnp.cumsum(joins, axis=0) - joins
    return jnp.where(matches, places, 0).sum(axis=2), sizes


def feed_forward(name: str, model: ModelConfig, formats: Formats) -> SwiGLU | MixtureOfExperts:
    return (
        MixtureOfExperts(name, model.experts, model, formats)
        if model.experts
        else SwiGLU(name, model, formats)
    )
