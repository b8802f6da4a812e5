"""The convolution on a strip of channels in a block's registers, with plain vector loads and stores."""

import math
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu
from jaxtyping import Array

from hybridserve.pallas_kernels.common import mosaic_gpu
from hybridserve.pallas_kernels.common.gpu_states import Pieces, SlotPages, unsupported_page
from hybridserve.pallas_kernels.common.mosaic_gpu import load, store
from hybridserve.pallas_kernels.common.op import Ref
from hybridserve.pallas_kernels.common.rows import NULL_SLOT
from hybridserve.pallas_kernels.common.shapes import ConvShape
from hybridserve.pallas_kernels.common.states import StatePool

_THREADS = 128
_CHANNELS_PER_THREAD = 4
"""Eight would take twice the registers, and leave too few blocks to hide latency."""
_MAX_BLOCKS = 4096
"""A block that takes several tiles loads its weights once."""


class Filter(NamedTuple):
    """As arrays, as references to them, or a row at a time in registers."""

    weight: Any
    bias: Any
    """None if there is none."""


class Strips:
    """Gives each block a strip of channels, and each of its threads the same few of every token."""

    def __init__(self, pool: StatePool, items: int, interpret: bool) -> None:
        channels = math.prod(pool.shape[1:])
        widest = math.gcd(channels, pool.page.holds(pool.dtype))  # a strip of a state lies within a page
        vector = math.gcd(pl.cdiv(widest, _THREADS), _CHANNELS_PER_THREAD)
        # The interpreter ignores layouts and pays by the block, so a tiny model's channels make few strips.
        is_tiny = widest < _THREADS * _CHANNELS_PER_THREAD or widest % _THREADS
        self.width = widest if interpret and is_tiny else _THREADS * vector
        self.count = channels // self.width
        self.blocks = mosaic_gpu.grid_size(min(items, pl.cdiv(_MAX_BLOCKS, self.count)), interpret)
        self.interpret = interpret
        self.layout = plgpu.Layout.TILED(
            plgpu.Tiling(((1, _THREADS * vector), (32 * vector,), (vector,))),
            warp_dims=(-3,),
            lane_dims=(-2,),
            vector_dim=-1,
        )

    def launch(self, kernel: Callable[..., None], name: str) -> Callable[..., object]:
        return plgpu.kernel(
            kernel,
            grid=(self.blocks, self.count),
            grid_names=("block", "strip"),
            kernel_name=name,
            # No thread touches another's channels, so stores need no barriers.
            compiler_params=mosaic_gpu.compiler_params(unsafe_no_auto_barriers=True),
            interpret=mosaic_gpu.interpret_params(self.interpret),
        )

    def load(self, ref: Ref) -> list[Array]:
        """This block's strip of each of `ref`'s rows."""
        tile = load(self._strip_of(ref), self.layout)
        return [tile[row : row + 1] for row in range(len(tile))]

    def load_filter(self, refs: Filter) -> Filter:
        return Filter(self.load(refs.weight), None if refs.bias is None else self.load(refs.bias)[0])

    def store(self, ref: Ref, tokens: list[Array]) -> None:
        store(self._strip_of(ref), jnp.concatenate(tokens))

    def _strip_of(self, ref: Ref) -> Ref:
        return ref.at[:, pl.ds(lax.axis_index("strip") * self.width, self.width)]


class ConvStates:
    """A block's strip of the states in a pool."""

    def __init__(self, pool: StatePool, strips: Strips) -> None:
        self.pieces, self._strips, self._past = Pieces(pool, (1, strips.width)), strips, pool.shape[0]

    def locate(self, pages: SlotPages, index: Array) -> list[Array]:
        """The piece that holds each past input of the slot at `index`."""
        strip, count = lax.axis_index("strip"), self._strips.count
        return [self.pieces.locate(pages, index, token * count + strip) for token in range(self._past)]

    def read(self, pieces: list[Array]) -> list[Array]:
        ref, layout = self.pieces.ref, self._strips.layout
        return lax.cond(
            pieces[0] == NULL_SLOT,
            lambda: [plgpu.layout_cast(jnp.zeros(ref.shape[1:], ref.dtype), layout)] * self._past,
            lambda: [load(ref.at[piece], layout) for piece in pieces],
        )

    def write(self, pieces: list[Array], state: Callable[[], list[Array]]) -> None:
        """Calls `state` only if the slot is not null."""

        @pl.when(pieces[0] != NULL_SLOT)
        def _() -> None:
            for piece, token in zip(pieces, state(), strict=True):
                store(self.pieces.ref.at[piece], token)


def unsupported(shape: ConvShape, device: jax.Device) -> str | None:
    if shape.channels % _THREADS:
        return f"needs a multiple of {_THREADS} channels"
    return unsupported_page(shape.page, _THREADS, shape.dtype) or mosaic_gpu.needs_nvidia(device)


def as_filter(weight: Array, bias: Array | None) -> Filter:
    return Filter(weight, None if bias is None else bias[None])


def convolve(inputs: list[Array], taps: Filter) -> list[Array]:
    """One output for each full window of `inputs`."""
    wide = [token.astype(jnp.float32) for token in inputs]
    weights, bias = taps
    outputs = []
    for first in range(len(inputs) - len(weights) + 1):
        head, *rest = (token * weight for token, weight in zip(wide[first:], weights, strict=False))
        total = sum(rest, head if bias is None else head + bias)
        outputs.append((total / (1 + jnp.exp(-total))).astype(inputs[0].dtype))
    return outputs
