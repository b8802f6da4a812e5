"""Exchanges each row's stored window for its new one in plain JAX, around a convolution of both."""

import math
from collections.abc import Callable

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float

from hybridserve.pallas_kernels.common.conv_inputs import ConvInputs
from hybridserve.pallas_kernels.common.rows import Windows
from hybridserve.pallas_kernels.common.states import PoolPair, StatePool


def with_kept_windows(
    convolve: Callable[[StatePool, Array], tuple[StatePool, Array]],
    pools: PoolPair,
    x: Float[Array, "R W width"],
    inputs: ConvInputs,
    windows: Windows,
) -> tuple[PoolPair, tuple[Array, ...]]:
    """`convolve(pool, channels)` takes and returns [R, 2W, channels]."""
    (num_rows, window, _), fresh = x.shape, (inputs.gather(x), inputs.gates.of(x))
    # The barrier finishes the read first. XLA would copy the pool to let it run beside the write.
    pools, stored = jax.lax.optimization_barrier((pools, pools.second.load(windows.read)))
    bounds = window * inputs.channels, window * (inputs.channels + inputs.gates.count)
    *previous, _ = jnp.split(stored.reshape(num_rows, -1), bounds, axis=1)
    channels, gates = (
        jnp.concatenate([old.reshape(new.shape), new], axis=1)
        for old, new in zip(previous, fresh, strict=True)
    )
    flat = jnp.concatenate([new.reshape(num_rows, -1) for new in fresh], axis=1)
    flat = jnp.pad(flat, ((0, 0), (0, math.prod(pools.other.shape) - flat.shape[1])))
    pools = pools.with_second(pools.second.store(windows.write, flat.reshape(stored.shape)))
    pool, convolved = convolve(pools.first, channels)
    return pools.with_first(pool), (*inputs.split(convolved), gates)
