"""What the recurrent layers share: a short convolution, and then a recurrence on a matrix for each head."""

import abc
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float

from hybridserve.models.config import Formats
from hybridserve.models.interface import Cache, ForwardBatch, Layer, LayerPools
from hybridserve.models.layers.window_inputs import WindowInputs
from hybridserve.models.sharding import Axis, Extent
from hybridserve.models.weights import weight
from hybridserve.pallas_kernels import (
    causal_conv,
    causal_conv_verify,
    recurrent_decode,
    recurrent_prefill,
    recurrent_verify,
)
from hybridserve.pallas_kernels.common.dispatch import Kernels, Use
from hybridserve.pallas_kernels.common.rows import Windows
from hybridserve.pallas_kernels.common.shapes import ConvShape, RecurrentShape, Rule

KEY_HEADS, VALUE_HEADS = "recurrent key heads", "recurrent value heads"


class RecurrenceInputs(NamedTuple):
    """The arguments of `linear_recurrence`."""

    q: Array
    k: Array
    v: Array
    g: Array
    beta: Array | None


class Convolution(NamedTuple):
    tensors: dict[str, tuple[Axis, ...]]
    """By name, the channels of each of its modules."""
    width: int
    bias: bool = False


class Recurrent(Layer):
    def __init__(
        self, rule: Rule, keys: Axis, values: Axis, conv: Convolution, gates: Extent, formats: Formats
    ) -> None:
        """`gates` is what the recurrence takes of each token besides the convolution's output."""
        layout, channels = formats.layout, tuple(axis for axes in conv.tensors.values() for axis in axes)
        sizes = layout.held(keys), layout.held(values), keys.width, values.width
        self.shape = RecurrentShape(*sizes, formats.dtype, formats.window, formats.state_dtype, rule)
        self.conv_shape = ConvShape(
            layout.size(channels), conv.width, formats.dtype, formats.window, conv.bias
        )
        self.content = values.times(1), values.width, keys.width
        self.conv_content = conv.width - 1, channels
        inputs = self.conv_shape.channels + layout.size(gates)
        self.unfolded = WindowInputs(formats.window, inputs) if formats.window > 1 else None
        taps = {f"{name}.weight": (axes, 1, conv.width) for name, axes in conv.tensors.items()}
        self.taps = weight(taps, "float32", layout, order=(2, 0), dummy_mean=1 / conv.width)
        biases = {f"{name}.bias": (axes,) for name, axes in conv.tensors.items()}
        self.conv_bias = weight(biases, "float32", layout) if conv.bias else None

    @abc.abstractmethod
    def step(self, convolved: Array, gates: Array, kernels: Kernels) -> RecurrenceInputs:
        """The tokens may lie along one axis or two."""

    def with_skip(self, out: Array, convolved: Array) -> Array:
        """Adds whatever goes around the recurrence."""
        return out

    def caches(self) -> dict[str, Cache]:
        conv, shape = self.conv_shape, self.shape
        caches = {
            "conv": Cache("state", conv.state, conv.dtype, (1, VALUE_HEADS), self.conv_content),
            "ssm": Cache("state", shape.state, shape.state_dtype, (0, VALUE_HEADS), self.content),
        }
        if self.unfolded:
            caches["window"] = Cache("state", self.unfolded.slot_shape, shape.dtype, (0, VALUE_HEADS))
        return caches

    def ops(self) -> list[Use]:
        decoding: list[Use] = [(recurrent_decode.OP, self.shape)]
        if self.unfolded:
            decoding = [(causal_conv_verify.OP, self.conv_shape), (recurrent_verify.OP, self.shape)]
        return [(causal_conv.OP, self.conv_shape), *decoding, (recurrent_prefill.OP, self.shape)]

    def scan(
        self,
        x: Float[Array, "T channels"],
        gates: Float[Array, "T gates"],
        pools: LayerPools,
        batch: ForwardBatch,
    ) -> tuple[Float[Array, "T heads value_dim"], LayerPools]:
        return (self._scan_with_windows if self.unfolded else self._scan)(x, gates, pools, batch)

    def commit(self, pools: LayerPools, windows: Windows, kernels: Kernels) -> LayerPools:
        assert self.unfolded
        shape = len(windows.read), self.unfolded.window, self.unfolded.width
        return self._verify(jnp.zeros(shape, self.shape.dtype), pools, windows, kernels)[1]

    def _scan(
        self, x: Array, gates: Array, pools: LayerPools, batch: ForwardBatch
    ) -> tuple[Array, LayerPools]:
        places, kernels = (batch.rows, batch.slots), batch.kernels
        conv, x = kernels(causal_conv.OP, self.conv_shape)(
            pools["conv"], x, self.taps[...], *places, *self._bias
        )
        step = self.step(x, gates, kernels)
        ssm, out = kernels(recurrent_decode.OP, self.shape)(pools["ssm"], *step, *places)
        if not batch.rows.decode_only:
            ssm, prefilled = kernels(recurrent_prefill.OP, self.shape)(ssm, *step, *places)
            out = _joined(out, prefilled, batch)
        return self.with_skip(out, x), {"conv": conv, "ssm": ssm}

    def _scan_with_windows(
        self, x: Array, gates: Array, pools: LayerPools, batch: ForwardBatch
    ) -> tuple[Array, LayerPools]:
        kernels = batch.kernels
        fresh = jnp.concatenate([batch.in_windows(x), batch.in_windows(gates)], axis=-1)
        out, pools = self._verify(fresh, pools, batch.windows(), kernels)
        out = out.reshape(-1, *out.shape[2:])
        if batch.rows.decode_only:
            return out, pools
        places = batch.prefills()
        conv, x = kernels(causal_conv.OP, self.conv_shape)(
            pools["conv"], x, self.taps[...], *places, *self._bias
        )
        step = self.step(x, gates, kernels)
        ssm, prefilled = kernels(recurrent_prefill.OP, self.shape)(pools["ssm"], *step, *places)
        return _joined(out, self.with_skip(prefilled, x), batch), pools | {"conv": conv, "ssm": ssm}

    def _verify(
        self, fresh: Float[Array, "R W width"], pools: LayerPools, windows: Windows, kernels: Kernels
    ) -> tuple[Array, LayerPools]:
        assert self.unfolded
        both = jnp.concatenate([self.unfolded.load(pools["window"], windows.read), fresh], axis=1)
        # Writing from behind the barrier ends the read first. Side by side, they would copy the pool.
        both = jax.lax.optimization_barrier(both)
        window = self.unfolded.store(pools["window"], windows.write, both[:, self.unfolded.window :])
        x, gates = jnp.split(both, [self.conv_shape.channels], axis=-1)
        convolve = kernels(causal_conv_verify.OP, self.conv_shape)
        conv, x = convolve(pools["conv"], x, self.taps[...], windows, *self._bias)
        ssm, out = kernels(recurrent_verify.OP, self.shape)(
            pools["ssm"], *self.step(x, gates, kernels), windows
        )
        return self.with_skip(out, x[:, self.unfolded.window :]), {"conv": conv, "ssm": ssm, "window": window}

    @property
    def _bias(self) -> list[Array]:
        return [] if self.conv_bias is None else [self.conv_bias[...]]


def delta_probes(qkv: Array, shape: RecurrentShape) -> tuple[Array, Array, Array]:
    """The delta rule's queries, keys and values, by head, from the convolution's output."""
    tokens, keys = qkv.shape[:-1], shape.key_heads * shape.key_dim
    qk, v = jnp.split(qkv, [2 * keys], axis=-1)
    wide = qk.reshape(*tokens, 2 * shape.key_heads, -1).astype(jnp.float32)  # together, for fewer launches
    unit = wide * jax.lax.rsqrt(jnp.sum(wide * wide, axis=-1, keepdims=True) + 1e-6)
    q, k = jnp.split(unit, 2, axis=-2)
    q, k = (q * shape.key_dim**-0.5).astype(qkv.dtype), k.astype(qkv.dtype)
    return q, k, v.reshape(*tokens, shape.value_heads, -1)


def _joined(decoded: Array, prefilled: Array, batch: ForwardBatch) -> Array:
    decoded = jnp.pad(decoded, ((0, len(prefilled) - len(decoded)), (0, 0), (0, 0)))
    is_decode = jnp.arange(len(prefilled)) < batch.rows.num_decodes * batch.rows.window
    return jnp.where(is_decode[:, None, None], decoded, prefilled)
