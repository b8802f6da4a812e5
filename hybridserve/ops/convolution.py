"""The short causal convolution that comes before a recurrence."""

import functools
from typing import Literal

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float

from hybridserve.ops import backends
from hybridserve.ops.arguments import Sizes, require_one_type
from hybridserve.ops.backends import KernelsOption
from hybridserve.pallas_kernels import causal_conv
from hybridserve.pallas_kernels.common.columns import Columns
from hybridserve.pallas_kernels.common.conv_inputs import ConvInputs, ConvPart
from hybridserve.pallas_kernels.common.op import Backend
from hybridserve.pallas_kernels.common.shapes import ConvShape
from hybridserve.pallas_kernels.common.states import StatePool
from hybridserve.utils import checks


def causal_conv1d(
    x: Float[Array, "batch length channels"],
    weight: Float[Array, "channels width"],
    bias: Float[Array, "channels"] | None = None,
    *,
    activation: Literal["silu", "swish"] | None,
    initial_states: Float[Array, "batch channels width-1"] | None = None,
    return_final_states: bool = False,
    kernels: KernelsOption = "auto",
) -> (
    Float[Array, "batch length channels"]
    | tuple[Float[Array, "batch length channels"], Float[Array, "batch channels width-1"]]
):
    """causal-conv1d's `causal_conv1d_fn`, but with the channels of `x` last, as flash-linear-attention has.

    The last column of `weight` multiplies the current token, and a state is the last inputs, oldest first.
    `activation` has no default, since theirs is None and the kernels have only SiLU.
    """
    sizes = Sizes()
    sizes.check("x", x, "batch length channels")
    sizes.check("weight", weight, "channels width")
    sizes.check_optional("bias", bias, "channels")
    (batch, _, channels), width = x.shape, sizes["width"]
    if width < 2:
        raise ValueError("The convolution's width must be at least 2.")
    past_sizes = Sizes(**{"batch": batch, "channels": channels, "width-1": width - 1})
    past_sizes.check_optional("initial_states", initial_states, "batch channels width-1")
    require_one_type(x=x)
    checks.one_of("activation", activation, ("silu", "swish", None))

    x = jnp.asarray(x)
    inputs = ConvInputs(channels, (ConvPart(Columns(0, channels)),))
    shape = ConvShape(inputs, width, x.dtype.name, bias=bias is not None)
    backend = backends.backend_for(causal_conv.OP, shape, kernels)
    past = jnp.zeros((batch, channels, width - 1)) if initial_states is None else initial_states
    taps, bias = jax.tree.map(lambda array: jnp.asarray(array, jnp.float32), (weight.T, bias))
    arrays = jnp.asarray(past, x.dtype).swapaxes(1, 2), x, taps, bias
    if backend == backends.XLA:
        last, out = shifted_sums(*arrays, silu=activation is not None)
    elif activation is None:
        raise ValueError(
            'The convolution\'s kernels always apply SiLU; for no activation, pass kernels="xla".'
        )
    else:
        last, out = _with_kernel(backend, shape, *arrays)
    return (out, last.swapaxes(1, 2)) if return_final_states else out


@functools.partial(jax.jit, static_argnames="silu")
def shifted_sums(
    past: Float[Array, "batch width-1 channels"],
    x: Float[Array, "batch length channels"],
    taps: Float[Array, "width channels"],
    bias: Float[Array, "channels"] | None,
    silu: bool = True,
) -> tuple[Float[Array, "batch width-1 channels"], Float[Array, "batch length channels"]]:
    """The XLA form. Returns the last inputs, and the outputs."""
    length, known = x.shape[1], jnp.concatenate([past, x], axis=1)
    out = sum(known[:, at : at + length].astype(jnp.float32) * tap for at, tap in enumerate(taps))
    out = jnp.asarray(out if bias is None else out + bias)
    return known[:, length:], (jax.nn.silu(out) if silu else out).astype(x.dtype)


@functools.partial(jax.jit, static_argnums=(0, 1))
def _with_kernel(backend: Backend, shape: ConvShape, *arrays: Array | None) -> tuple[Array, Array]:
    def kernel(past: Array, x: Array, taps: Array, bias: Array | None) -> tuple[Array, Array]:
        (batch, length), tokens = x.shape[:2], backends.packed(x)
        places = backends.prefill_rows(batch, length), backends.slots_in_place(batch, len(tokens))
        pool, run = StatePool.dense(past.reshape(batch, *shape.state)), causal_conv.OP.in_a_step(backend)
        pool, (out,) = run(pool, tokens, shape.inputs, taps, *places, bias)
        return pool.pages.reshape(past.shape), backends.unpacked(out, batch, length)

    result: tuple[Array, Array] = backends.with_gradient_of(shifted_sums, kernel)(*arrays)
    return result
