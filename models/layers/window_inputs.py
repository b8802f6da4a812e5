"""The inputs of a request's latest window, kept in its slot until it is known how many were accepted."""

import dataclasses
import math

import jax.numpy as jnp
from jaxtyping import Array, Float, Int

from hybridserve.models.pools import LayerPools

_SUBLANES, _LANES = 8, 128


@dataclasses.dataclass(frozen=True)
class WindowInputs:
    window: int
    width: int

    @property
    def slot_shape(self) -> tuple[int, int]:
        """Folded into whole tiles: a TPU would pad a short window, and transpose a pool of ragged ones."""
        return -(-self.window * self.width // (_SUBLANES * _LANES)) * _SUBLANES, _LANES

    def load(self, pools: LayerPools, name: str, slots: Int[Array, "R"]) -> Float[Array, "R W width"]:
        flat = pools.state(name).load(slots).reshape(len(slots), -1)
        return flat[:, : self.window * self.width].reshape(-1, self.window, self.width)

    def store(
        self, pools: LayerPools, name: str, slots: Int[Array, "R"], inputs: Float[Array, "R W width"]
    ) -> LayerPools:
        flat = inputs.reshape(len(slots), -1)
        flat = jnp.pad(flat, ((0, 0), (0, math.prod(self.slot_shape) - flat.shape[1])))
        return pools.store(name, slots, flat.reshape(-1, *self.slot_shape))
