"""Which experts each token goes through, and how much each counts."""

import jax
import jax.numpy as jnp
from flax import nnx
from jaxtyping import Array, Float, Int

from hybridserve.models.parts import ExpertsConfig
from hybridserve.models.weights import weight
from hybridserve.pallas_kernels.common.xla_support import product


class Router(nnx.Module):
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
