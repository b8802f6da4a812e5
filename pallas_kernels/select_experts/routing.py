"""A router's decision for a batch of tokens."""

from typing import NamedTuple

from jaxtyping import Array, Float, Int


class Routing(NamedTuple):
    chosen: Int[Array, "T k"]
    """No token has an expert twice. A number that is no expert's adds nothing, whatever its weight."""
    weights: Float[Array, "T k"]
    shared_weights: Float[Array, "T"] | None = None
    """How much the shared expert counts, if it has a gate."""

    def gated(self, shared: Float[Array, "T hidden"]) -> Float[Array, "T hidden"]:
        """What the shared expert's output adds."""
        return shared if self.shared_weights is None else shared * self.shared_weights[:, None]
