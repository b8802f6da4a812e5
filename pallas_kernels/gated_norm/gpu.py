"""One block holds the token in its registers."""

import math

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu
from jaxtyping import Array

from hybridserve.pallas_kernels.common import mosaic_gpu
from hybridserve.pallas_kernels.common.columns import View
from hybridserve.pallas_kernels.common.gpus import Gpu
from hybridserve.pallas_kernels.common.mosaic_gpu import load, store
from hybridserve.pallas_kernels.common.op import Ref
from hybridserve.pallas_kernels.common.shapes import GatedNormShape
from hybridserve.pallas_kernels.gated_norm import Form

_THREADS, _MAX_CHANNELS = 128, 8192


def unsupported(shape: GatedNormShape, gpu: Gpu) -> str | None:
    if shape.gate.count % _THREADS or shape.gate.count > _MAX_CHANNELS:
        return f"needs a multiple of {_THREADS} channels, up to {_MAX_CHANNELS:,}"
    return None


def run(scale: Array, x: Array, gate: View, form: Form, *, interpret: bool) -> Array:
    channels, first = len(scale), gate.columns.start
    vector = math.gcd(4, pl.cdiv(channels, _THREADS), first)
    layout = plgpu.Layout.WG_STRIDED((channels,), vec_size=vector)

    def kernel(scale_ref: Ref, x_ref: Ref, gate_ref: Ref, out_ref: Ref) -> None:
        refs = scale_ref, x_ref, gate_ref.at[pl.ds(first, channels)]
        weights, wide, logits = (load(ref, layout).astype(jnp.float32) for ref in refs)
        gated = wide * logits / (1 + jnp.exp(-logits))
        measured = wide if form.before_gate else gated
        scaled = gated * weights  # before the sum, whose barriers would hold back the weights' loads
        out = scaled * lax.rsqrt(jnp.sum(measured * measured) / channels + form.eps)
        store(out_ref, out.astype(out_ref.dtype))

    out: Array = plgpu.kernel(
        kernel,
        out_type=jax.ShapeDtypeStruct((channels,), x.dtype),
        kernel_name="gated_norm",
        compiler_params=mosaic_gpu.compiler_params(),
        interpret=mosaic_gpu.interpret_params(interpret),
    )(scale, x[0], gate.array[0])
    return out[None]
