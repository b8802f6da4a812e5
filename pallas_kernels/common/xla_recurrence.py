"""The algebra of a run of tokens, which the recurrences' XLA forms share."""

import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float

from hybridserve.pallas_kernels.common.xla_support import product


def overlaps(
    probes: Float[Array, "*rows key_heads kinds C dk"],
    keys: Float[Array, "*rows key_heads C dk"],
    elapsed: Float[Array, "*rows heads C channels"],
) -> Float[Array, "*rows heads kinds C C"]:
    """Each token's probes against its own key and the earlier ones, as those have decayed since.

    `elapsed` is the running sum of the decay's log, for a whole head or for each key channel.
    """
    if elapsed.shape[-1] > 1:
        return _by_halves(probes, keys, elapsed)
    between = jnp.where(np.tri(keys.shape[-2], dtype=bool), elapsed - elapsed.swapaxes(-1, -2), -jnp.inf)
    plain = product("...xck,...sk->...xcs", probes, keys)
    return jnp.repeat(plain, elapsed.shape[-3] // keys.shape[-3], axis=-4) * jnp.exp(between)[..., None, :, :]


def _by_halves(probes: Array, keys: Array, elapsed: Array) -> Array:
    """A channel's decay has to go inside the product, where its inverse would overflow.

    So each pair of tokens decays to and from a token between them: the middle of the smallest aligned
    block that holds both. Neither factor then exceeds 1.
    """
    token = np.arange(keys.shape[-2])
    half = 1 << np.arange(max((len(token) - 1).bit_length(), 1))[:, None]
    middle = np.minimum(token // (2 * half) * 2 * half + half - 1, token[-1])
    factors = jnp.exp(-jnp.abs(elapsed[..., None, :, :] - elapsed[..., middle, :]))
    products = product(
        "...xlck,...lsk->...xlcs",
        probes[..., None, :, :] * factors[..., None, :, :, :],
        keys[..., None, :, :] * factors,
    )
    block = token // half
    meets = (block[:, :, None] % 2 == 1) & (block[:, None, :] == block[:, :, None] - 1)
    diagonal = jnp.sum(probes * keys[..., None, :, :], axis=-1, keepdims=True)
    return jnp.where(token[:, None] == token, diagonal, jnp.where(meets, products, 0).sum(axis=-3))
