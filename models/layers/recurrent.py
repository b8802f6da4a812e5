"""What the recurrent layers share: a short convolution, and then a recurrence on a matrix for each head."""

import abc
import dataclasses
from collections.abc import Sequence
from typing import Any, NamedTuple

import jax.numpy as jnp
from jaxtyping import Array, Float

from hybridserve.models.config import Formats
from hybridserve.models.interface import ForwardBatch, Layer
from hybridserve.models.pools import Cache, LayerPools
from hybridserve.models.sharding import Axis
from hybridserve.models.weights import weight
from hybridserve.pallas_kernels import (
    causal_conv,
    causal_conv_verify,
    recurrent_decode,
    recurrent_prefill,
    recurrent_verify,
)
from hybridserve.pallas_kernels.common.columns import Columns, View
from hybridserve.pallas_kernels.common.conv_inputs import ConvInputs, ConvPart
from hybridserve.pallas_kernels.common.dispatch import Kernels, Use
from hybridserve.pallas_kernels.common.gates import GatedNorm, Gates
from hybridserve.pallas_kernels.common.op import Op
from hybridserve.pallas_kernels.common.rows import Rows, StateSlots, Windows
from hybridserve.pallas_kernels.common.shapes import ConvShape, RecurrentShape, Rule
from hybridserve.pallas_kernels.common.states import PoolPair
from hybridserve.pallas_kernels.common.xla_support import with_decodes

KEY_HEADS, VALUE_HEADS = "recurrent key heads", "recurrent value heads"


type _Places = tuple[Rows, StateSlots]


class _Inputs(NamedTuple):
    q: Array
    k: Array
    v: Array
    gates: Gates


class Convolution(NamedTuple):
    tensors: dict[str, tuple[Axis, ...]]
    """By name, the channels of each of its modules."""
    width: int
    bias: bool = False


class Projected(NamedTuple):
    """Where a layer's inputs lie in the result of its input projection, which the ops read in place."""

    width: int
    parts: tuple[ConvPart, ...]
    gates: tuple[Columns, ...]
    gates_apart: bool = False
    """Whether the gates come in other arrays. A verify window then has them appended."""

    def in_a_window(self) -> "Projected":
        if not self.gates_apart:
            return self
        sizes = [columns.count for columns in self.gates]
        appended = Columns(self.width, sum(sizes))
        return Projected(appended.end, self.parts, tuple(appended.split(sizes)))


class Recurrent(Layer):
    def __init__(
        self, rule: Rule, keys: Axis, values: Axis, conv: Convolution, projected: Projected, formats: Formats
    ) -> None:
        layout, channels = formats.layout, tuple(axis for axes in conv.tensors.values() for axis in axes)
        sizes = layout.held(keys), layout.held(values), keys.width, values.width
        self.shape = RecurrentShape(
            *sizes, formats.dtype, formats.window, formats.state_dtype, rule, formats.state_page
        )
        inputs, windowed = ConvInputs(projected.width, projected.parts), projected.in_a_window()
        self.conv_shape = ConvShape(
            inputs, conv.width, formats.dtype, formats.window, conv.bias, formats.state_page
        )
        inputs = ConvInputs.with_gates(windowed.width, windowed.parts, windowed.gates)
        self.verify_shape = dataclasses.replace(self.conv_shape, inputs=inputs)
        self.gates_apart = projected.gates_apart
        self.kept_gates = tuple(columns.moved(-inputs.gates.start) for columns in windowed.gates)
        self.content = values.times(1), values.width, keys.width
        self.conv_content = conv.width - 1, channels
        taps = {f"{name}.weight": (axes, 1, conv.width) for name, axes in conv.tensors.items()}
        self.taps = weight(taps, "float32", layout, order=(2, 0), dummy_mean=1 / conv.width)
        biases = {f"{name}.bias": (axes,) for name, axes in conv.tensors.items()}
        self.conv_bias = weight(biases, "float32", layout) if conv.bias else None

    @abc.abstractmethod
    def gates(self, views: Sequence[View], kernels: Kernels) -> Gates:
        """`views` has one for each of `Projected.gates`. Their tokens may lie along one axis or two."""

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
        if self.shape.window > 1:
            caches["window"] = Cache("state", self.verify_shape.window_inputs, shape.dtype, (0, VALUE_HEADS))
        return caches

    def ops(self) -> list[Use]:
        decoding: list[Use] = [(recurrent_decode.OP, self.shape)]
        if self.shape.window > 1:
            decoding = [(causal_conv_verify.OP, self.verify_shape), (recurrent_verify.OP, self.shape)]
        return [(causal_conv.OP, self.conv_shape), *decoding, (recurrent_prefill.OP, self.shape)]

    def scan(
        self,
        x: Float[Array, "T width"],
        gates: Sequence[View],
        pools: LayerPools,
        batch: ForwardBatch,
        norm: GatedNorm | None = None,
    ) -> tuple[Float[Array, "T channels"], LayerPools]:
        """`x` and `gates` are as `Projected` describes them."""
        if self.shape.window > 1:
            out, pools = self._scan_with_windows(x, gates, pools, batch)
        elif batch.rows.decode_only:  # its kernel may apply the norm
            (out, pools), norm = self._scan(x, gates, pools, batch, norm), None
        else:
            out, pools = self._scan(x, gates, pools, batch, None)
        return (norm(out) if norm else out).reshape(len(x), -1), pools

    def commit(self, pools: LayerPools, windows: Windows, kernels: Kernels) -> LayerPools:
        shape = len(windows.read), self.shape.window, self.verify_shape.inputs.width
        return self._verify(jnp.zeros(shape, self.shape.dtype), pools, windows, kernels)[1]

    def _scan(
        self, x: Array, gates: Sequence[View], pools: LayerPools, batch: ForwardBatch, norm: GatedNorm | None
    ) -> tuple[Array, LayerPools]:
        places, kernels = (batch.rows, batch.slots), batch.kernels
        inputs, pools = self._convolve(x, gates, pools, places, kernels)
        out, pools = self._recur(recurrent_decode.OP, pools, kernels, *inputs, norm, *places)
        return (out, pools) if batch.rows.decode_only else self._prefill(out, inputs, pools, places, kernels)

    def _scan_with_windows(
        self, x: Array, gates: Sequence[View], pools: LayerPools, batch: ForwardBatch
    ) -> tuple[Array, LayerPools]:
        fresh = batch.in_windows(x)
        if self.gates_apart:
            fresh = jnp.concatenate([fresh, *(batch.in_windows(view.sliced()) for view in gates)], axis=-1)
        out, pools = self._verify(fresh, pools, batch.windows(), batch.kernels)
        out = out.reshape(-1, *out.shape[2:])
        if batch.rows.decode_only:
            return out, pools
        inputs, pools = self._convolve(x, gates, pools, batch.prefills(), batch.kernels)
        return self._prefill(out, inputs, pools, batch.prefills(), batch.kernels)

    def _convolve(
        self, x: Array, gates: Sequence[View], pools: LayerPools, places: _Places, kernels: Kernels
    ) -> tuple[_Inputs, LayerPools]:
        conv = self.conv_shape
        pool, parts = kernels(causal_conv.OP, conv)(
            pools.state("conv"), x, conv.inputs, self.taps[...], *places, *self._bias
        )
        return self._inputs(parts, gates, kernels), pools.put("conv", pool)

    def _prefill(
        self, decoded: Array, inputs: _Inputs, pools: LayerPools, places: _Places, kernels: Kernels
    ) -> tuple[Array, LayerPools]:
        """The whole step's output, with the decode rows' taken from `decoded`."""
        (q, k, v, gates), (rows, _) = inputs, places
        out, pools = self._recur(recurrent_prefill.OP, pools, kernels, q, k, *gates.applied(v), *places)
        return with_decodes(gates.with_skip(out, v), decoded, rows.num_decodes * rows.window), pools

    def _verify(
        self, x: Float[Array, "R W width"], pools: LayerPools, windows: Windows, kernels: Kernels
    ) -> tuple[Array, LayerPools]:
        conv = self.verify_shape
        pair, (*parts, kept) = kernels(causal_conv_verify.OP, conv)(
            PoolPair.of(pools.state("conv"), pools.state("window")),
            x,
            conv.inputs,
            self.taps[...],
            windows,
            *self._bias,
        )
        pools = pools.put("conv", pair.first).put("window", pair.second)
        inputs = self._inputs(parts, [View(kept, columns) for columns in self.kept_gates], kernels)
        return self._recur(recurrent_verify.OP, pools, kernels, *inputs, windows)

    def _inputs(self, parts: Sequence[Array], gates: Sequence[View], kernels: Kernels) -> _Inputs:
        shape = self.shape
        q, k, v = reversed(parts) if shape.rule == "mamba2" else parts  # it convolves x, B and C
        q, k = (part.reshape(*part.shape[:-1], shape.key_heads, -1) for part in (q, k))
        return _Inputs(q, k, v.reshape(*v.shape[:-1], shape.value_heads, -1), self.gates(gates, kernels))

    def _recur(
        self, op: Op[Any], pools: LayerPools, kernels: Kernels, *inputs: Any
    ) -> tuple[Array, LayerPools]:
        pool, out = kernels(op, self.shape)(pools.state("ssm"), *inputs)
        return out, pools.put("ssm", pool)

    @property
    def _bias(self) -> list[Array]:
        return [] if self.conv_bias is None else [self.conv_bias[...]]


def delta_parts(q: Columns, k: Columns, v: Columns, key_dim: int) -> tuple[ConvPart, ...]:
    """The delta rule takes keys of unit length, and queries that are scaled as attention's are."""
    return ConvPart(q, key_dim, key_dim**-0.5), ConvPart(k, key_dim), ConvPart(v)
