"""A mixture of experts: each token goes through its best few, and through one that all share."""

import jax
import jax.numpy as jnp
from flax import nnx
from jaxtyping import Array, Float, Int

from hybridserve.models.config import Formats
from hybridserve.models.interface import ForwardBatch, Layer
from hybridserve.models.layers.basic import SublayerInput, added
from hybridserve.models.layers.linear import Linear
from hybridserve.models.layers.matrices import Matrices
from hybridserve.models.layers.mlp import Mlp, activated, input_rows
from hybridserve.models.parts import ExpertsConfig, MlpConfig
from hybridserve.models.sharding import Axis, Extent
from hybridserve.models.weights import Spelling, WeightSource, weight
from hybridserve.pallas_kernels.common.dispatch import Kernels
from hybridserve.pallas_kernels.common.rows import locate_tokens
from hybridserve.pallas_kernels.common.xla_support import product


class Router(nnx.Module):
    """Chooses the experts that each token goes through, and how much each counts."""

    def __init__(self, name: str, config: ExpertsConfig, hidden: int, dtype: str) -> None:
        self.config, prefix = config, f"{name}.{config.router.name}"
        rows = {f"{prefix}.weight": (config.count, hidden)}
        rows |= {f"{name}.shared_expert_gate.weight": (1, hidden)} if config.shared_gate else {}
        has_bias = config.router.scoring == "sigmoid"
        self.kernel = weight(rows, "float32" if has_bias else dtype)
        self.bias = (
            weight({f"{prefix}.e_score_correction_bias": (config.count,)}, "float32") if has_bias else None
        )

    def __call__(
        self, x: Float[Array, "T hidden"]
    ) -> tuple[Int[Array, "T k"], Float[Array, "T k"], Float[Array, "T 1"] | float]:
        """Returns the chosen experts, their weights and the shared expert's."""
        config, router, kernel = self.config, self.config.router, self.kernel[...]
        logits, shared = jnp.split(
            product("ti,oi->to", x.astype(kernel.dtype), kernel), [config.count], axis=1
        )
        if self.bias is None:
            best, chosen = jax.lax.top_k(logits, config.chosen)
            among = best if router.renormalise else logits
            weights = jnp.exp(best - best[:, :1]) / jnp.exp(among - best[:, :1]).sum(axis=1, keepdims=True)
        else:
            scores = jax.nn.sigmoid(logits)
            chosen = jax.lax.top_k(self._in_best_groups(scores + self.bias[...]), config.chosen)[1]
            weights = jnp.take_along_axis(scores, chosen, axis=1, mode="clip")
            if router.renormalise:
                weights /= weights.sum(axis=1, keepdims=True) + 1e-20
        return chosen, weights * router.gain, jax.nn.sigmoid(shared) if config.shared_gate else 1.0

    def _in_best_groups(self, scores: Float[Array, "T experts"]) -> Float[Array, "T experts"]:
        """A group is as good as its best two."""
        router = self.config.router
        if router.chosen_groups == router.groups:
            return scores
        grouped = scores.reshape(len(scores), router.groups, -1)
        best = jax.lax.top_k(jax.lax.top_k(grouped, 2)[0].sum(axis=2), router.chosen_groups)[1]
        kept = (best[..., None] == jnp.arange(router.groups)).any(axis=1)
        return jnp.where(kept[..., None], grouped, -jnp.inf).reshape(scores.shape)


class MixtureOfExperts(Layer):
    def __init__(self, layer: str, config: ExpertsConfig, hidden: int, formats: Formats) -> None:
        self.config, self.layout, self.hidden = config, formats.layout, hidden
        name, form, width = f"{layer}.{config.name}", config.form, config.latent_size or hidden
        inner = Axis("expert channels", config.size)
        experts = self.experts = Axis("experts", config.count)
        self.router = Router(name, config, hidden, formats.dtype)
        self.shared = Mlp(layer, config.shared, hidden, formats) if config.shared else None
        if config.latent_size:
            self.narrow = Linear(hidden, {f"{name}.fc1_latent_proj": width}, formats)
            self.widen = Linear(width, {f"{name}.fc2_latent_proj": hidden}, formats)

        def matrices(
            stacked: str, apart: tuple[str, ...], whole: Extent, each: Extent, inputs: Extent
        ) -> Matrices:
            spellings: tuple[Spelling, ...] = (
                ((f"{name}.{stacked}", (experts, whole, inputs)),),
                tuple((f"{name}.experts.*.{part}.weight", (experts, each, inputs)) for part in apart),
            )
            modules = stacked.removesuffix(".weight"), f"experts.0.{apart[0]}"
            quantised = all(formats.quantises(f"{name}.{module}") for module in modules)
            source = WeightSource(spellings, formats.layout, joined=1)
            return Matrices(source, formats.dtype, formats.quantisation if quantised else None)

        self.gate_up = matrices(config.stacked[0], form.inputs, input_rows(form, inner, 1), inner, width)
        self.down = matrices(config.stacked[1], (form.output,), width, width, inner)

    def scratch(self, tokens: int, platform: str) -> int:
        """Every choice has a row, whichever device holds its expert.

        A GPU sums the rows as it gathers them, and a TPU gathers them first.
        """
        row = (1 + (platform == "tpu")) * self.hidden + self.gate_up.shape.outputs + self.down.shape.inputs
        ranks = self.layout.data if self.layout.expert_parallel else 1
        routed = tokens * (ranks * self.config.chosen * row + 2 * (ranks - 1) * self.hidden)
        return max(routed, self.shared.scratch(tokens, platform) if self.shared else 0)

    def __call__(self, given: SublayerInput, batch: ForwardBatch) -> Float[Array, "T hidden"]:
        x = given.normed
        (chosen, weights, shared_weight), kernels = self.router(x), batch.kernels
        # Padding goes to no expert, so none is read for its sake.
        chosen = jnp.where(locate_tokens(batch.rows, len(x)).live[:, None], chosen, self.config.count)
        tokens = self.narrow(x, kernels) if self.config.latent_size else x
        tokens, chosen, weights = map(self.layout.for_experts, (tokens, chosen, weights))
        out = self.layout.from_experts(self._routed(tokens, chosen, weights, kernels))
        if self.config.latent_size:
            out = self.widen.partial(out, kernels)
        if self.shared:
            out += self.shared.down.partial(self.shared.inner(x, batch), kernels) * shared_weight
        return added(given.residual, self.layout.total(out.astype(x.dtype)))

    def _routed(
        self, x: Float[Array, "T hidden"], chosen: Int[Array, "T k"], weights: Array, kernels: Kernels
    ) -> Float[Array, "T hidden"]:
        """What this device's experts add. There is a row for every choice, so no token is ever dropped."""
        # Choices lie along the first axis, since a TPU would copy the rows to pad a short second one.
        held, local = self.gate_up.shape.groups, chosen.T - self.layout.first(self.experts)
        is_held, (places, sizes) = (local >= 0) & (local < held), _sorted_places(local, held)
        tokens = (
            jnp.zeros(local.size, jnp.int32)
            .at[jnp.where(is_held, places, local.size)]
            .set(jnp.arange(len(x)), mode="drop")
        )
        rows = self.down(activated(self.config.form, self.gate_up(x[tokens], sizes, kernels)), sizes, kernels)
        outputs = jnp.where(is_held[..., None], rows[places] * weights.T[..., None], 0)
        return outputs.sum(axis=0).astype(x.dtype)


def _sorted_places(local: Int[Array, "k T"], groups: int) -> tuple[Int[Array, "k T"], Int[Array, "groups"]]:
    """Each choice's row once they are sorted by group, and the groups' sizes. No token has a group twice.

    It counts, since a TPU's compiler spends ten seconds on a sort of this length.
    """
    matches = local[..., None] == jnp.arange(groups)
    joins = matches.any(axis=0).astype(jnp.int32)
    sizes = joins.sum(axis=0)
    places = jnp.cumsum(sizes) - sizes + jnp.cumsum(joins, axis=0) - joins
    return jnp.where(matches, places, 0).sum(axis=2), sizes


def feed_forward(
    layer: str, config: MlpConfig | ExpertsConfig, hidden: int, formats: Formats
) -> Mlp | MixtureOfExperts:
    if isinstance(config, MlpConfig):
        return Mlp(layer, config, hidden, formats)
    return MixtureOfExperts(layer, config, hidden, formats)
