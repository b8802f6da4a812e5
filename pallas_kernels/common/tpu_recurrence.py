"""What the recurrences' decode and verify kernels share on a TPU.

States stream through a ring of buffers, a block of heads at a time, and are updated in float32.
A token's vectors have the block's heads along the sublanes, so that each fills a register.
"""

import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, Self

import jax
import jax.numpy as jnp
from jax.experimental.pallas import tpu as pltpu
from jaxtyping import Array, Float, Int

from hybridserve.pallas_kernels.common import mosaic_tpu
from hybridserve.pallas_kernels.common.mosaic_tpu import IN_HBM, LANES, iota, matmul, quotient, remainder
from hybridserve.pallas_kernels.common.op import Ref
from hybridserve.pallas_kernels.common.shapes import RecurrentShape
from hybridserve.pallas_kernels.common.states import StatePool
from hybridserve.pallas_kernels.common.tpu_ring import Copy, Ring, Transfer
from hybridserve.pallas_kernels.common.tpu_states import PageList, RowPages, StateParts, unsupported_page

TILES = {"block_elements": (8 << 14, 16 << 14)}
_BUFFERS = 8


def unsupported(shape: RecurrentShape, device: jax.Device) -> str | None:
    if shape.state_dtype == "float16":
        return 'TPU kernels cannot hold float16 states; set mamba_ssm_cache_dtype="bfloat16"'
    return (
        _unsupported_heads(shape)
        or unsupported_page(shape.page)
        or mosaic_tpu.unsupported(device, shape.dtype)
    )


def _unsupported_heads(shape: RecurrentShape) -> str | None:
    if shape.rule != "mamba2":
        return mosaic_tpu.unfilled_lanes("a head", shape.key_dim, shape.value_dim)
    if shape.value_dim % (LANES // 2):
        return f"a head has {shape.value_dim} channels, which is not a multiple of {LANES // 2}"
    group = shape.value_heads // shape.key_heads * shape.value_dim
    narrow = mosaic_tpu.unfilled_lanes("a key", shape.key_dim)
    return narrow or mosaic_tpu.unfilled_lanes("a group of heads", group)


class StateBlocks(NamedTuple):
    """How a state is cut. Its rows are independent, so a head that is taller than wide runs as several.

    Mamba-2's short heads differ only in their decays, if they share a key. They run as the strips of one.
    """

    heads: int
    height: int
    key_dim: int
    size: int
    """Heads per block."""
    strips: int
    """Runs of a head's rows that each have their own decay."""

    @classmethod
    def of(
        cls,
        pool: StatePool,
        key_heads: int,
        beta: Array | None,
        block_elements: int = TILES["block_elements"][0],
    ) -> Self:
        value_heads, value_dim, key_dim = pool.shape
        height = math.gcd(value_dim, key_dim)
        if beta is None:
            height = math.gcd(value_heads // key_heads * value_dim, key_dim, LANES)
        heads = value_heads * value_dim // height
        size = mosaic_tpu.largest_divisor(heads, block_elements // (height * key_dim))
        return cls(heads, height, key_dim, size, height // math.gcd(height, value_dim))

    def spread(self, x: Float[Array, "... fewer_heads channels"]) -> Float[Array, "... heads channels"]:
        return jnp.repeat(x, self.heads // x.shape[-2], axis=-2)

    def decays(self, g: Float[Array, "... value_heads channels"]) -> list[Float[Array, "... heads channels"]]:
        """Those of each strip."""
        decays = jnp.repeat(jnp.exp(g), self.heads * self.strips // g.shape[-2], axis=-2)
        return jnp.split(decays.reshape(*g.shape[:-2], self.heads, -1), self.strips, axis=-1)

    def values(self, v: Float[Array, "... value_heads value_dim"]) -> Float[Array, "... heads key_dim"]:
        """Padded, so that they can be stacked with the keys."""
        return mosaic_tpu.pad_axis(v.reshape(*v.shape[:-2], self.heads, self.height), -1, self.key_dim)


def stream_states(
    step: Callable[..., tuple[Array, Array]],
    *,
    name: str,
    num_rows: Int[Array, ""],
    row_pages: RowPages,
    pool: StatePool,
    blocks: StateBlocks,
    inputs: Sequence[Float[Array, "blocks ..."]],
    out: jax.ShapeDtypeStruct,
    interpret: bool,
) -> tuple[StatePool, Array]:
    """Runs `step(state, *inputs) -> (state, out)` on each block of each live row, and stacks the `out`s."""
    parts = StateParts.of(pool, (blocks.size, blocks.height, blocks.key_dim))

    def kernel(plan: tuple[Array, RowPages], *refs: Any) -> None:
        num_rows, row_pages = plan
        *all_inputs, pages, all_outs, buffered_inputs, states, outs, semaphores = refs

        def locate(item: Array, row_pages: Array) -> tuple[PageList, Array]:
            return parts.of_row(row_pages, quotient(item, parts.count)), remainder(item, parts.count)

        def load(item: Array, buffer: Array) -> list[Transfer]:
            pairs: zip[tuple[Ref, Ref]] = zip(all_inputs, buffered_inputs, strict=True)
            small = [Copy(source.at[item], target.at[buffer]) for source, target in pairs]
            return [*small, parts.read(pages, *locate(item, row_pages.read), states.at[buffer])]

        def store(item: Array, buffer: Array) -> list[Transfer]:
            state = parts.write(pages, *locate(item, row_pages.write), states.at[buffer])
            return [Copy(outs.at[buffer], all_outs.at[item]), state]

        def compute(_: Array, buffer: Array) -> None:
            state = parts.unpack(states.at[buffer]).astype(jnp.float32)
            state, outs[buffer] = step(state, *(x[buffer] for x in buffered_inputs))
            parts.pack(state, states.at[buffer])

        Ring(num_rows[0] * parts.count, load, store, semaphores).stream(compute)

    pages, outs = mosaic_tpu.launch(
        kernel,
        name=name,
        plan=(num_rows, row_pages),
        pool=parts.pages_in(pool),
        inputs=[(x, IN_HBM) for x in inputs],
        outputs=[(jax.ShapeDtypeStruct((len(inputs[0]), *out.shape), out.dtype), IN_HBM)],
        scratch=[
            [pltpu.VMEM((_BUFFERS, *x.shape[1:]), x.dtype) for x in inputs],
            parts.buffers(_BUFFERS),
            pltpu.VMEM((_BUFFERS, *out.shape), out.dtype),
            pltpu.SemaphoreType.DMA((_BUFFERS,)),
        ],
        interpret=interpret,
    )
    return pool.with_pages(pages.reshape(pool.pages.shape)), outs


def decayed(
    state: Float[Array, "block height key_dim"], decay: Float[Array, "strips block key_dim"]
) -> Array:
    strips = jnp.split(state, len(decay), axis=1)
    return jnp.concatenate([strip * decay[at][:, None, :] for at, strip in enumerate(strips)], axis=1)


def recall(
    state: Float[Array, "block height key_dim"], probes: Float[Array, "probes block key_dim"], dtype: Any
) -> Float[Array, "probes block height"]:
    """Each head's state times its own probes.

    Loading a state into the MXU takes longer than a few registers of probes take to pass through it.
    So each state meets the probes of all the block's heads, which saves sorting them by head.
    """
    block, height, key_dim = state.shape
    flat = probes.reshape(-1, key_dim)
    reads = matmul("hpk,hvk->hpv", jnp.broadcast_to(flat, (block, *flat.shape)), state, dtype)
    reads = reads.reshape(block, len(probes), block, height)
    return jnp.sum(jnp.where(iota(reads.shape, 0) == iota(reads.shape, 2), reads, 0), axis=0)
