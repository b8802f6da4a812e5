"""What one chunk does to 64 value channels of a head's state, and the outputs that it gives.

Each product is started one step before it is read, so on Hopper the matrix units and the ALUs overlap.
"""

import dataclasses
from collections.abc import Callable
from typing import Any, NamedTuple

import jax.numpy as jnp
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu
from jaxtyping import Array

from hybridserve.pallas_kernels.common.mosaic_gpu import load
from hybridserve.pallas_kernels.common.op import Ref
from hybridserve.pallas_kernels.recurrent_prefill.gpu_hardware import Hardware, Sum
from hybridserve.pallas_kernels.recurrent_prefill.gpu_tiles import (
    PER_COLUMN,
    PER_ROW,
    TILE,
    by_column,
    by_row,
    decay_between,
    indices,
    keep_columns,
    keep_rows,
    stage,
    transposed,
)


class Operands(NamedTuple):
    """What the scan reads: as arrays, as references, or as one tile's buffers. A rule leaves some None."""

    q: Any
    """[T, key_heads * key_dim]. Where channels decay, q and k have decayed from their chunk's start."""
    k: Any
    v: Any
    mixers: Any = None
    """[tiles, value_heads, 2, size, size]: M_state, then M_out."""
    log_decay: Any = None
    """[value_heads, T]: G, where heads decay."""
    k_to_end: Any = None
    """Where channels decay, the keys as they will be at their chunk's end."""
    chunk_decay: Any = None
    """Shaped as k: exp(G_last) for each channel, at each chunk's first token."""


class Workspace(NamedTuple):
    state: Ref
    mixed: Ref
    """The errors that the mixers multiply. With no errors, the mixer that multiplies the values."""
    updates: Ref
    out: Ref
    unswizzled_out: Ref


@dataclasses.dataclass(frozen=True)
class Chunk:
    """Some rows of a tile that has arrived. The other rows belong to its neighbours, and may be NaN."""

    hardware: Hardware
    tile: Operands
    smem: Workspace
    offset: Array
    length: Array
    release: Callable[[], None]
    """Is called once nothing more will be read of the tile but the written keys and the decays."""
    finish: Callable[[Array], None]
    """Takes the tile of outputs, while the state's change is being multiplied."""

    def advance(self, state: Array, *, in_place: bool) -> Array:
        """The state after the chunk. `smem.state` must hold the state before it, or as much as fits.

        `in_place` makes the state the last product's accumulator, which saves registers but starts it later.
        """
        out = self._write_values(state) if self.tile.mixers is None else self._correct_errors()
        self.release()

        def add_change(total: Sum) -> None:
            self.hardware.multiply((total, transposed(self.smem.updates), self._written_keys))
            self.finish(out)

        def update(change: Sum) -> Array:
            add_change(change)
            return self._decay(state) + change.read()

        if in_place:
            return self.hardware.add_to(self._decay(state), add_change)
        return self.hardware.with_sums(update, state.shape)

    def _correct_errors(self) -> Array:
        """The delta rule and KDA. Leaves M_state E in `smem.updates`, and returns the outputs."""
        hardware, tile, smem, shape = self.hardware, self.tile, self.smem, self.tile.v.shape
        self._clear_neighbours(self._written_keys)

        def read_state(recalled: Sum, old_out: Sum) -> Array:
            state = transposed(smem.state)
            hardware.multiply((recalled, tile.k, state), (old_out, tile.q, state))
            v = plgpu.load(tile.v, layout=TILE).astype(jnp.float32)
            decay = 1.0 if tile.log_decay is None else by_row(jnp.exp(load(tile.log_decay, PER_ROW)), shape)
            hardware.publish(smem.mixed, self._only_own(v - decay * recalled.read(pending=1)))
            return decay * old_out.read()

        def mix_errors(updates: Sum, new_out: Sum) -> Array:
            to_state, to_output = tile.mixers.at[0], tile.mixers.at[1]
            hardware.multiply((updates, to_state, smem.mixed), (new_out, to_output, smem.mixed))
            hardware.publish(smem.updates, self._only_own(updates.read(pending=1)))
            return new_out.read()

        out = hardware.with_sums(read_state, shape, shape)
        return out + hardware.with_sums(mix_errors, shape, shape)

    def _write_values(self, state: Array) -> Array:
        """Mamba-2, whose mixers are cheaper to make than to fetch. Leaves M_state V in `smem.updates`."""
        hardware, tile, smem, shape = self.hardware, self.tile, self.smem, self.tile.v.shape
        self._clear_neighbours(tile.k, tile.v)

        def read_state(overlaps: Sum, old_out: Sum) -> Array:
            hardware.multiply((overlaps, tile.q, transposed(tile.k)))
            width = smem.state.shape[1]
            for first in range(0, state.shape[1], width):
                if first:
                    hardware.publish(smem.state, state[:, first : first + width])
                hardware.multiply((old_out, tile.q.at[:, first : first + width], transposed(smem.state)))
            log_decay = load(tile.log_decay, PER_ROW)
            to_end = by_row(jnp.exp(self._last_log_decay() - log_decay), shape)
            stage(smem.updates, self._only_own(to_end * plgpu.load(tile.v, layout=TILE).astype(jnp.float32)))
            mixer = overlaps.read(pending=1)
            mixer *= decay_between(log_decay, tile.log_decay)
            hardware.publish(smem.mixed, keep_columns(mixer, self.offset, indices(mixer.shape, 0) + 1))
            return by_row(jnp.exp(log_decay), shape) * old_out.read()

        out = hardware.with_sums(read_state, smem.mixed.shape, shape)
        return out + hardware.matmul(smem.mixed, tile.v)

    @property
    def _written_keys(self) -> Ref:
        return self.tile.k if self.tile.k_to_end is None else self.tile.k_to_end

    def _last_log_decay(self) -> Array:
        return self.tile.log_decay[self.offset + self.length - 1]

    def _decay(self, state: Array) -> Array:
        if self.tile.chunk_decay is None:
            return jnp.exp(self._last_log_decay()) * state
        return by_column(load(self.tile.chunk_decay, PER_COLUMN), state.shape) * state

    def _only_own(self, x: Array) -> Array:
        return keep_rows(x, self.offset, self.offset + self.length)

    def _clear_neighbours(self, *refs: Ref) -> None:
        """Their rows would meet only zeros, but NaN times zero is NaN."""

        @pl.when(self.length < refs[0].shape[0])
        def _() -> None:
            for ref in refs:
                stage(ref, self._only_own(plgpu.load(ref, layout=TILE)))
            self.hardware.commit()
