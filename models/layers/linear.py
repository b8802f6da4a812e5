"""Products with weights, plain or quantised, whole or divided among devices."""

import itertools
from collections.abc import Sequence
from typing import NamedTuple

import jax.numpy as jnp
import numpy as np
from flax import nnx
from jaxtyping import Array, Float, Int

from hybridserve.models.config import Formats
from hybridserve.models.layers.basic import SublayerInput, added
from hybridserve.models.layers.matrices import Matrices
from hybridserve.models.quantisation import Scheme
from hybridserve.models.sharding import Axis, Extent, Layout, axes_in
from hybridserve.models.weights import WeightSource, weight, weight_from
from hybridserve.pallas_kernels import gated_matmul, grouped_matmul, matvec
from hybridserve.pallas_kernels.common.columns import Columns
from hybridserve.pallas_kernels.common.dispatch import Kernels, Use
from hybridserve.pallas_kernels.common.shapes import ProjectionShape
from hybridserve.pallas_kernels.common.xla_projection import projected, swiglu
from hybridserve.pallas_kernels.common.xla_support import product


class LowRank(NamedTuple):
    """Several LoRA adapters' updates to the projections of one `Linear`."""

    down: Float[Array, "slots projections*rank inputs"]
    up: Float[Array, "slots rank outputs"]
    slots: Int[Array, "T"]
    """The slot of each token's adapter, or -1."""

    def __call__(self, x: Float[Array, "T inputs"], splits: Sequence[int]) -> Float[Array, "T outputs"]:
        """In float32. A token meets every adapter, since a few thin matmuls cost less than sorting tokens."""
        narrow = self._of_its_adapter(product("ti,sri->tsr", x, self.down))
        pairs = zip(jnp.split(narrow, len(splits) + 1, -1), jnp.split(self.up, splits, -1), strict=True)
        return jnp.concatenate([product("tsr,sro->to", *pair) for pair in pairs], axis=-1)

    def by_head(self, x: Float[Array, "T heads inputs"], outputs: slice) -> Float[Array, "T heads some"]:
        """For one projection whose outputs are heads: `outputs` of each head, from an input of its own."""
        up = self.up.reshape(*self.up.shape[:2], x.shape[1], -1)[..., outputs]
        return product("tsrh,srho->tho", self._of_its_adapter(product("thi,sri->tsrh", x, self.down)), up)

    def back_by_head(self, y: Float[Array, "T heads some"], outputs: slice) -> Float[Array, "T heads inputs"]:
        """The transpose of `by_head`."""
        up = self.up.reshape(*self.up.shape[:2], y.shape[1], -1)[..., outputs]
        return product("tsrh,sri->thi", self._of_its_adapter(product("tho,srho->tsrh", y, up)), self.down)

    def _of_its_adapter(self, narrow: Float[Array, "T slots ..."]) -> Float[Array, "T slots ..."]:
        is_its_own = self.slots[:, None] == jnp.arange(len(self.down))
        return jnp.where(jnp.expand_dims(is_its_own, range(2, narrow.ndim)), narrow, 0).astype(self.up.dtype)


class Linear(nnx.Module):
    """One matmul for all the projections that share an input, or one for each of their schemes.

    `outputs` gives their names and widths. Where the input is divided, the devices' results are summed.
    `gains` multiply the outputs: one for each, or for each axis of one that has several.
    With `swiglu`, a call gives the second half of the outputs, gated by the first.
    """

    def __init__(
        self,
        inputs: Extent,
        outputs: dict[str, Extent],
        formats: Formats,
        *,
        bias: bool = False,
        gains: Sequence[float] = (),
        swiglu: bool = False,
    ) -> None:
        layout = self.layout = formats.layout
        self.swiglu = swiglu
        self.summands = layout.tensor if axes_in(inputs) else 1
        by_scheme: dict[Scheme | None, list[str]] = {None: []}
        for name in outputs:
            by_scheme.setdefault(formats.scheme(name), []).append(name)
        names, plain = list(itertools.chain(*by_scheme.values())), by_scheme.pop(None)
        self.order = tuple(names.index(name) for name in outputs)
        *splits, self.outputs = itertools.accumulate(layout.size(outputs[name]) for name in names)
        self.splits = tuple(splits)
        pieces = [(name, piece) for name, size in outputs.items() for piece in axes_in(size) or (size,)]
        scaled = (
            sorted(zip(pieces, gains, strict=True), key=lambda pair: names.index(pair[0][0]))
            if set(gains) - {1.0}
            else ()
        )
        self.gains = tuple((gain, layout.size(piece)) for (_, piece), gain in scaled)

        def source(some: list[str]) -> WeightSource:
            return WeightSource(
                (tuple((f"{name}.weight", (outputs[name], inputs)) for name in some),), layout
            )

        self.kernel = weight_from(source(plain), formats.dtype) if plain else None
        starts = dict(zip(names, (0, *splits), strict=True))
        self.quantised = nnx.List(
            [Matrices(source(some), formats.dtype, key, starts[some[0]]) for key, some in by_scheme.items()]
        )
        self.bias = weight({f"{n}.bias": (outputs[n],) for n in names}, "float32", layout) if bias else None
        self.adaptable = inputs, tuple((name, outputs[name]) for name in names)
        self.low_rank: LowRank | None = nnx.data(None)
        """It is set inside a step."""
        self.is_bare = not (bias or self.gains or formats.lora)
        is_plain = self.is_bare and not by_scheme
        shape = ProjectionShape(self.outputs, layout.size(inputs), formats.dtype, swiglu)
        self.shape = shape if is_plain else None
        """Only a plain product has fused forms."""
        self.is_called = True
        """False if its owner gives the weights to an op of its own."""

    def ops(self) -> list[Use]:
        if not self.is_called:
            return []
        if self.quantised:
            return [(grouped_matmul.OP, matrices.shape) for matrices in self.quantised]
        return [(op.OP, self.shape) for op in (matvec, gated_matmul) if self.shape and op.suits(self.shape)]

    def __call__(
        self, x: Array | SublayerInput, kernels: Kernels, residual: Float[Array, "T outputs"] | None = None
    ) -> Float[Array, "T outputs"]:
        given = x if isinstance(x, SublayerInput) else SublayerInput(x)
        if self.summands == 1:
            return self._local(given, kernels, residual)
        return added(residual, self.layout.total(self._local(given, kernels, None)))

    def columns(self) -> list[Columns]:
        """Where each of `outputs` lies in a call's result."""
        bounds = 0, *self.splits, self.outputs
        return [Columns(bounds[index], bounds[index + 1] - bounds[index]) for index in self.order]

    def parts(self, x: Array | SublayerInput, kernels: Kernels) -> list[Array]:
        parts = jnp.split(self(x, kernels), self.splits, axis=-1)
        return [parts[index] for index in self.order]

    def partial(self, x: Float[Array, "T inputs"], kernels: Kernels) -> Float[Array, "T outputs"]:
        """This device's summand, in float32."""
        if self.quantised:
            first, *others = self.quantised
            y = first(x, kernels, None if self.kernel is None else projected(x, self.kernel[...], x.dtype))
            for matrices in others:
                y = matrices(x, kernels, y)
            y = y.astype(jnp.float32)
        else:
            y = projected(x, self.matrix(), jnp.float32)
        y = y if self.low_rank is None else y + self.low_rank(x, self.splits)
        y = y if self.bias is None else y + self.bias[...] / self.summands
        return (
            y * np.concatenate([np.full(n, gain, np.float32) for gain, n in self.gains]) if self.gains else y
        )

    def matrix(self) -> Float[Array, "outputs inputs"]:
        """The weights of the plain projections."""
        assert self.kernel is not None
        return self.kernel[...]

    def _local(self, x: SublayerInput, kernels: Kernels, residual: Array | None) -> Array:
        shape = self.shape
        if self.kernel is None or shape is None:
            y = self.partial(x.normed, kernels).astype(x.dtype)
            return added(residual, swiglu(y) if self.swiglu else y)
        kernel = self.kernel[...]
        if len(x) <= matvec.MOST_TOKENS and matvec.suits(shape):
            norm = matvec.Norm(x.norm.scale[...], x.norm.eps, x.norm.offset) if x.norm else None
            activation = matvec.SwiGlu() if self.swiglu else None
            return kernels(matvec.OP, shape)(kernel, x.x, norm, residual, activation)
        if gated_matmul.suits(shape) and gated_matmul.fills_a_gpu(shape, len(x)):
            return added(residual, kernels(gated_matmul.OP, shape)(kernel, x.normed))
        y = projected(x.normed, kernel, x.dtype)
        return added(residual, swiglu(y) if self.swiglu else y)


def linear_ops(module: nnx.Module) -> list[Use]:
    nodes = (node for _, node in nnx.iter_graph(module) if isinstance(node, Linear | QuantisedHead))
    return [use for node in nodes for use in node.ops()]


class Embedding(nnx.Module):
    """A vector for each token, which also serves as an output head."""

    def __init__(self, name: str, vocab_size: int, hidden_size: int, formats: Formats) -> None:
        self.vocab_size, self.hidden_size, self.dtype = vocab_size, hidden_size, formats.dtype
        self.layout, self.tokens = formats.layout, Axis("vocabulary", vocab_size)
        self.kernel = weight({f"{name}.weight": (self.tokens, hidden_size)}, formats.dtype, formats.layout)

    def __call__(self, tokens: Int[Array, "T"]) -> Float[Array, "T hidden"]:
        if self.layout.tensor == 1:
            return self.kernel[...][tokens]
        rows = tokens - self.layout.first(self.tokens)
        held = (rows >= 0) & (rows < self.kernel.shape[0])
        return self.layout.total(jnp.where(held[:, None], self.kernel[...][rows], 0))

    def logits(self, hidden: Float[Array, "rows hidden"], kernels: Kernels) -> Float[Array, "rows vocab"]:
        """In float32, and whole on every device, so that each draws the same tokens."""
        return _gathered(projected(hidden, self.kernel[...], jnp.float32), self.tokens, self.layout)


class QuantisedHead(nnx.Module):
    """An output head whose weights are quantised."""

    def __init__(self, name: str, vocab_size: int, hidden_size: int, formats: Formats) -> None:
        self.layout, self.tokens = formats.layout, Axis("vocabulary", vocab_size)
        source = WeightSource((((f"{name}.weight", (self.tokens, hidden_size)),),), formats.layout)
        self.matrices = Matrices(source, formats.dtype, formats.scheme(name), float32_results=True)

    def ops(self) -> list[Use]:
        return [(grouped_matmul.OP, self.matrices.shape)]

    def logits(self, hidden: Float[Array, "rows hidden"], kernels: Kernels) -> Float[Array, "rows vocab"]:
        return _gathered(self.matrices(hidden, kernels), self.tokens, self.layout)


def output_head(name: str, vocab_size: int, hidden_size: int, formats: Formats) -> Embedding | QuantisedHead:
    """A head in eight-bit blocks is widened as it loads, since a vocabulary's shares would cut its blocks."""
    scheme = formats.scheme(name)
    is_quantised = scheme and (scheme.is_four_bit or not scheme.block)
    return (QuantisedHead if is_quantised else Embedding)(name, vocab_size, hidden_size, formats)


def _gathered(logits: Float[Array, "rows share"], tokens: Axis, layout: Layout) -> Float[Array, "rows vocab"]:
    # Gathered along the vocabulary, they would lie by column, which a GPU's sampler cannot fuse.
    shares = layout.joined(logits[None], tokens.name)
    return shares.swapaxes(0, 1).reshape(len(logits), -1)[:, : tokens.count]
