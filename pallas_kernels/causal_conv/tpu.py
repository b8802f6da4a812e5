"""The causal convolution on a TPU: one kernel for decode rows, and one for prefill rows."""

import jax
import jax.numpy as jnp
from jaxtyping import Array

from hybridserve.pallas_kernels.causal_conv import tpu_decode, tpu_prefill
from hybridserve.pallas_kernels.common import mosaic_tpu
from hybridserve.pallas_kernels.common.conv_inputs import ConvInputs
from hybridserve.pallas_kernels.common.mosaic_tpu import LANES, SUBLANES
from hybridserve.pallas_kernels.common.rows import Rows, StateSlots
from hybridserve.pallas_kernels.common.shapes import ConvShape
from hybridserve.pallas_kernels.common.states import StatePool
from hybridserve.pallas_kernels.common.tpu_states import unsupported_page
from hybridserve.pallas_kernels.common.xla_support import with_decodes


def unsupported(shape: ConvShape, device: jax.Device) -> str | None:
    if shape.channels % (2 * LANES):  # its rows would not pair up into whole words
        return f"{shape.channels} channels are not a multiple of {2 * LANES}, a TPU's smallest tile"
    if not 2 <= shape.width <= SUBLANES:
        return f"the width must be from 2 to {SUBLANES}, not {shape.width}"
    return unsupported_page(shape.page) or mosaic_tpu.unsupported(device, shape.dtype)


def with_bias(weight: Array, bias: Array | None) -> Array:
    """The kernels take a bias as a row after the taps, so that one copy fetches both."""
    return weight if bias is None else jnp.concatenate([weight, bias[None]])


def run(
    pool: StatePool,
    x: Array,
    inputs: ConvInputs,
    weight: Array,
    rows: Rows,
    slots: StateSlots,
    bias: Array | None = None,
    *,
    interpret: bool,
) -> tuple[StatePool, tuple[Array, ...]]:
    pool, out = _convolve(pool, inputs.gather(x), with_bias(weight, bias), rows, slots, interpret)
    return pool, inputs.split(out)


def _convolve(
    pool: StatePool, x: Array, weight: Array, rows: Rows, slots: StateSlots, interpret: bool
) -> tuple[StatePool, Array]:
    if rows.window > 1:  # the decode rows are empty
        if rows.decode_only:
            return pool, jnp.zeros_like(x)
        return tpu_prefill.run(pool, x, weight, rows, slots, interpret=interpret)
    num_rows = len(rows.starts)
    pool, decoded = tpu_decode.run(pool, x[:num_rows], weight, rows, slots, interpret=interpret)
    if rows.decode_only:
        return pool, jnp.pad(decoded, ((0, len(x) - num_rows), (0, 0)))
    pool, out = tpu_prefill.run(pool, x, weight, rows, slots, interpret=interpret)
    return pool, with_decodes(out, decoded, rows.num_decodes)
