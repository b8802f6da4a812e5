"""Chooses an op's back end, and fits a batch of whole sequences to the engine's kernels."""

from collections.abc import Callable
from typing import Any, Literal, get_args

import jax
import jax.numpy as jnp
from jaxtyping import Array, Shaped

from hybridserve.pallas_kernels.common.gpus import H100, Gpu
from hybridserve.pallas_kernels.common.op import Backend, BackendName, Op
from hybridserve.pallas_kernels.common.rows import NULL_SLOT, Rows, StateSlots
from hybridserve.pallas_kernels.common.tiles import tiles_for
from hybridserve.utils import checks

KernelsOption = Literal["auto", "xla", "gpu", "gpu-mma", "tpu"]

XLA = Backend("xla")
_TOKEN_MULTIPLE = 64
"""The kernels are made for the engine's buckets of tokens."""


def default_device() -> jax.Device:
    """A traced array has no device to ask."""
    chosen = jax.config.jax_default_device
    return jax.local_devices(backend=chosen)[0] if chosen is None or isinstance(chosen, str) else chosen


def backend_for(op: Op[Any], shape: Any, kernels: KernelsOption) -> Backend:
    checks.one_of("kernels", kernels, get_args(KernelsOption))
    device, prefers_mma = default_device(), kernels == "gpu-mma"
    if kernels == "xla" or (kernels == "auto" and device.platform == "cpu"):
        return XLA
    name: BackendName = "tpu" if (device.platform if kernels == "auto" else kernels) == "tpu" else "gpu"
    gpu = Gpu.of(device, prefers_mma) or Gpu(H100.capability, H100.cores, prefers_mma)
    if device.platform == "cpu":
        return Backend(name, interpret=True, gpu=gpu)
    if name != device.platform:
        raise ValueError(f'kernels="{kernels}" cannot run on {device.device_kind}; use kernels="auto".')
    if problem := op.unsupported(name, shape, device, prefers_mma):
        raise ValueError(
            f'The {name} kernel for {op.name} cannot take these arrays ({problem}); pass kernels="xla" to '
            "run plain JAX instead."
        )
    tiles = () if gpu.prefers_mma else tiles_for(device.device_kind, op.name, shape, op.tile_candidates(name))
    return Backend(name, tiles=tiles, gpu=gpu)


def with_gradient_of[Result](
    xla: Callable[..., Result], kernel: Callable[..., Result]
) -> Callable[..., Result]:
    """Runs `kernel`, and in the backward pass `xla`, which computes the same. `vmap` calls it in a loop."""
    forward = jax.custom_batching.sequential_vmap(kernel)
    run = jax.custom_vjp(lambda *arrays: forward(*arrays))
    run.defvjp(lambda *arrays: (run(*arrays), arrays), lambda arrays, d_out: jax.vjp(xla, *arrays)[1](d_out))
    return run


def packed(x: Shaped[Array, "batch length ..."]) -> Shaped[Array, "T ..."]:
    """The sequences end to end, as a step's tokens."""
    flat = x.reshape(-1, *x.shape[2:])
    return jnp.pad(flat, [(0, -len(flat) % _TOKEN_MULTIPLE), *[(0, 0)] * (flat.ndim - 1)])


def unpacked(x: Shaped[Array, "T ..."], batch: int, length: int) -> Shaped[Array, "batch length ..."]:
    return x[: batch * length].reshape(batch, length, *x.shape[1:])


def prefill_rows(batch: int, length: int) -> Rows:
    row = jnp.arange(batch, dtype=jnp.int32)
    return Rows(jnp.int32(0), jnp.int32(batch), row * length, jnp.full_like(row, length), decode_only=False)


def slots_in_place(batch: int, tokens: int) -> StateSlots:
    """Each row updates the slot of its own number."""
    row = jnp.arange(batch, dtype=jnp.int32)
    return StateSlots(row, row, jnp.full(tokens, NULL_SLOT, jnp.int32))
