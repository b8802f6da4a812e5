"""What the recurrent layers share: a short convolution, and then a recurrence on a matrix for each head."""

import abc
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float

from hybridserve.models.config import Formats
from hybridserve.models.interface import ForwardBatch, Layer
from hybridserve.models.layers.window_inputs import WindowInputs
from hybridserve.models.pools import Cache, LayerPools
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
from hybridserve.pallas_kernels.common.op import Op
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
        self.shape = RecurrentShape(
            *sizes, formats.dtype, formats.window, formats.state_dtype, rule, formats.state_page
        )
        self.conv_shape = ConvShape(
            layout.size(channels), conv.width, formats.dtype, formats.window, conv.bias, formats.state_page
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
            "ssm": Cache(
                "state",
                shape.state,
                shape.state_dtype,
                (0, VALUE_HEADS),
                self.content,
                piece_bytes=shape.piece_bytes,
            ),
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
        x, pools = self._run(causal_conv.OP, pools, kernels, x, self.taps[...], *places, *self._bias)
        step = self.step(x, gates, kernels)
        out, pools = self._run(recurrent_decode.OP, pools, kernels, *step, *places)
        if not batch.rows.decode_only:
            prefilled, pools = self._run(recurrent_prefill.OP, pools, kernels, *step, *places)
            out = _joined(out, prefilled, batch)
        return self.with_skip(out, x), pools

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
        x, pools = self._run(causal_conv.OP, pools, kernels, x, self.taps[...], *places, *self._bias)
        step = self.step(x, gates, kernels)
        prefilled, pools = self._run(recurrent_prefill.OP, pools, kernels, *step, *places)
        return _joined(out, self.with_skip(prefilled, x), batch), pools

    def _verify(
        self, fresh: Float[Array, "R W width"], pools: LayerPools, windows: Windows, kernels: Kernels
    ) -> tuple[Array, LayerPools]:
        assert self.unfolded
        both = jnp.concatenate([self.unfolded.load(pools, "window", windows.read), fresh], axis=1)
        pools, both = pools.after(both)
        pools = self.unfolded.store(pools, "window", windows.write, both[:, self.unfolded.window :])
        x, gates = jnp.split(both, [self.conv_shape.channels], axis=-1)
        x, pools = self._run(causal_conv_verify.OP, pools, kernels, x, self.taps[...], windows, *self._bias)
        out, pools = self._run(recurrent_verify.OP, pools, kernels, *self.step(x, gates, kernels), windows)
        return self.with_skip(out, x[:, self.unfolded.window :]), pools

    def _run(
        self, op: Op[Any], pools: LayerPools, kernels: Kernels, *inputs: Any
    ) -> tuple[Array, LayerPools]:
        convolves = op in (causal_conv.OP, causal_conv_verify.OP)
        name, shape = ("conv", self.conv_shape) if convolves else ("ssm", self.shape)
        pool, out = kernels(op, shape)(pools.state(name), *inputs)
        return out, pools.put(name, pool)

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
