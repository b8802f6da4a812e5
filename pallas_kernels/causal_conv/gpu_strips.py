"""The convolution on a strip of channels in a block's registers, with plain vector loads and stores."""

import dataclasses
import functools
import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu
from jaxtyping import Array

from hybridserve.pallas_kernels.common import mosaic_gpu
from hybridserve.pallas_kernels.common.conv_inputs import L2_EPS, ConvInputs, ConvPart
from hybridserve.pallas_kernels.common.gpu_states import Pieces, SlotPages, unsupported_page
from hybridserve.pallas_kernels.common.gpus import Gpu
from hybridserve.pallas_kernels.common.mosaic_gpu import load, store
from hybridserve.pallas_kernels.common.op import Ref
from hybridserve.pallas_kernels.common.rows import NULL_SLOT
from hybridserve.pallas_kernels.common.shapes import ConvShape

THREADS = 128
CHANNELS_PER_THREAD = 4
"""Eight would take twice the registers, and leave too few blocks to hide latency."""
_MAX_BLOCKS = 4096
"""A block that takes several tiles loads its weights once."""


class Filter(NamedTuple):
    """As arrays, as references to them, or a row at a time in registers."""

    weight: Any
    bias: Any
    """None if there is none."""


@dataclasses.dataclass(frozen=True)
class Strips:
    """One part's channels, cut into strips. A part that is normalised has a head in each."""

    part: ConvPart
    offset: int
    """Of the part, among the channels."""
    width: int
    layout: Any
    piece: int
    """A state is read in runs of this many channels, which lie within a page. On a chip it is `width`."""

    @property
    def count(self) -> int:
        return self.part.columns.count // self.width


@dataclasses.dataclass(frozen=True)
class Strip:
    """A block's strip. Each of its threads has the same few channels of every token."""

    strips: Strips
    first: Array
    """Its first channel, within the part."""

    def load(self, x_ref: Ref) -> Array:
        """Its columns of some tokens of the projection."""
        return self._load(x_ref, self.strips.part.columns.locate(self.first))

    def load_tokens(self, x_ref: Ref) -> list[Array]:
        return _rows(self.load(x_ref))

    def load_filter(self, refs: Filter) -> Filter:
        weight, bias = jax.tree.map(lambda ref: _rows(self._load(ref, self.channel)), refs)
        return Filter(weight, bias and bias[0])

    def finished(self, outputs: Array) -> Array:
        """Normalises float32 outputs, if the part asks for that."""
        part = self.strips.part
        if part.head_dim is None:
            return outputs
        factors = lax.rsqrt(jnp.sum(outputs * outputs, axis=1) + L2_EPS) * part.gain
        return outputs * plgpu.layout_cast(
            lax.broadcast_in_dim(factors, outputs.shape, (0,)), self.strips.layout
        )

    def store(self, out_ref: Ref, outputs: Array) -> None:
        """Writes some tokens of the part's output."""
        store(out_ref.at[:, pl.ds(self.first, self.strips.width)], outputs.astype(out_ref.dtype))

    @property
    def channel(self) -> Array:
        return self.strips.offset + self.first

    def _load(self, ref: Ref, column: Array) -> Array:
        return load(ref.at[:, pl.ds(column, self.strips.width)], self.strips.layout)


class KeptTokens:
    """A strip of some tokens' inputs that a slot keeps, such as the convolution's state."""

    def __init__(self, pages: Pieces, strip: Strip, tokens: int, stride: int) -> None:
        """`pages` has a whole page in each piece, and the tokens lie `stride` numbers apart."""
        self._pages, self._strips = pages, strip.strips
        pieces = range(0, self._strips.width, self._strips.piece)
        self._starts = [[strip.channel + (token * stride + at) for at in pieces] for token in range(tokens)]

    def locate(self, slots: SlotPages, index: Array) -> list[list[Array]]:
        """The page of each piece of each token, in the slot at `index`."""
        size = self._pages.ref.shape[-1]
        return jax.tree.map(
            lambda start: self._pages.locate(slots, index, lax.div(start, size)), self._starts
        )

    def read(self, pages: list[list[Array]]) -> list[Array]:
        layout, dtype = self._strips.layout, self._pages.ref.dtype
        return lax.cond(
            pages[0][0] == NULL_SLOT,
            lambda: [plgpu.layout_cast(jnp.zeros((1, self._strips.width), dtype), layout)] * len(pages),
            lambda: [
                jnp.concatenate([load(ref, layout) for ref in refs], axis=1) for refs in self._refs(pages)
            ],
        )

    def write(self, pages: list[list[Array]], tokens: Callable[[], list[Array]]) -> None:
        """Calls `tokens` only if the slot is not null."""

        @pl.when(pages[0][0] != NULL_SLOT)
        def _() -> None:
            piece = self._strips.piece
            for refs, token in zip(self._refs(pages), tokens(), strict=True):
                for index, ref in enumerate(refs):
                    store(ref, token[:, index * piece : (index + 1) * piece])

    def _refs(self, pages: list[list[Array]]) -> list[list[Ref]]:
        ref, piece = self._pages.ref, self._strips.piece

        def within(page: Array, start: Array) -> Ref:
            return ref.at[page, :, pl.ds(lax.rem(start, ref.shape[-1]), piece)]

        return [list(map(within, *pair)) for pair in zip(pages, self._starts, strict=True)]


def unsupported(shape: ConvShape, gpu: Gpu) -> str | None:
    sizes = [size for part in shape.inputs.parts for size in (part.columns.size, part.head_dim) if size]
    if any(size % THREADS for size in (*sizes, shape.inputs.gates.size)):
        return f"needs q, k and v, and each head that is normalised, to have a multiple of {THREADS} channels"
    head = max(part.head_dim or THREADS for part in shape.inputs.parts)
    if shape.channels % head:
        return f"needs a multiple of {head} channels"
    return unsupported_page(shape.page, head, shape.dtype)


def row_strips(part: ConvPart, offset: int, inputs: ConvInputs, page: int, interpret: bool) -> Strips:
    """Strips that are one token high, for states in pages of `page` numbers."""
    widest = math.gcd(part.head_dim or part.columns.size, offset, inputs.channels, page)
    vector = math.gcd(pl.cdiv(widest, THREADS), aligned_vector(part, inputs))
    # The interpreter ignores layouts and pays by the block, so a tiny model's channels make few strips.
    is_tiny = widest < THREADS * CHANNELS_PER_THREAD or widest % THREADS
    piece = widest if part.head_dim or (interpret and is_tiny) else THREADS * vector
    layout = plgpu.Layout.TILED(
        plgpu.Tiling(((1, THREADS * vector), (32 * vector,), (vector,))),
        warp_dims=(-3,),
        lane_dims=(-2,),
        vector_dim=-1,
    )
    return Strips(part, offset, part.head_dim or piece, layout, piece)


def aligned_vector(part: ConvPart, inputs: ConvInputs) -> int:
    """How many channels one load can take. A chip faults on a load that is not aligned to its size."""
    return math.gcd(CHANNELS_PER_THREAD, part.columns.alignment, inputs.width)


def launch(
    visit: Callable[..., None], parts: Sequence[Strips], items: int, name: str, interpret: bool
) -> Callable[..., object]:
    """A kernel that calls `visit(index of the part, strip, first item, step, *refs)` in each block.

    Neighbouring blocks take neighbouring strips, so that together they read whole tokens.
    """
    count = sum(strips.count for strips in parts)
    step = mosaic_gpu.grid_size(min(items, pl.cdiv(_MAX_BLOCKS, count)), interpret)

    def kernel(*refs: Ref) -> None:
        item, index = mosaic_gpu.unravel(lax.axis_index("block"), [count])
        for part, strips in enumerate(parts):
            strip = Strip(strips, index * strips.width)
            pl.when((index >= 0) & (index < strips.count))(
                functools.partial(visit, part, strip, item, step, *refs)
            )
            index -= strips.count

    return plgpu.kernel(
        kernel,
        grid=(step * count,),
        grid_names=("block",),
        kernel_name=name,
        # No thread touches another's channels, so stores need no barriers.
        compiler_params=mosaic_gpu.compiler_params(unsafe_no_auto_barriers=True),
        interpret=mosaic_gpu.interpret_params(interpret),
    )


def as_filter(weight: Array, bias: Array | None) -> Filter:
    return Filter(weight, None if bias is None else bias[None])


def convolve(inputs: list[Array], taps: Filter) -> Array:
    """One output in float32 for each full window of `inputs`, one below the other."""
    wide = [token.astype(jnp.float32) for token in inputs]
    weights, bias = taps
    outputs = []
    for first in range(len(inputs) - len(weights) + 1):
        head, *rest = (token * weight for token, weight in zip(wide[first:], weights, strict=False))
        total = sum(rest, head if bias is None else head + bias)
        outputs.append(total / (1 + jnp.exp(-total)))
    return jnp.concatenate(outputs)


def _rows(tile: Array) -> list[Array]:
    return [tile[row : row + 1] for row in range(len(tile))]
