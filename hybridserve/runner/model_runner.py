"""Owns the devices' arrays, and runs programs on them without waiting.

It knows nothing of requests. A call is plain data, so another host can be sent it and do the same.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import Mesh

from hybridserve.models.model import Model
from hybridserve.models.vision import Tower
from hybridserve.runner.compiler import Compiler, DeviceState, compiling_meanwhile
from hybridserve.runner.portable import KINDS
from hybridserve.runner.sampling import SamplerKind, ScoreArrays

type TowerLoader = Callable[[Mesh], Tower]


class ProgramCall(NamedTuple):
    program: str
    variant: tuple[int, ...] = ()
    upload: np.ndarray | None = None
    """In int32: the ranks' arguments, end to end."""
    arrays: tuple[Any, ...] = ()
    """In host memory, for every device."""


class ModelRunner:
    def __init__(self, model: Model, compiler: Compiler, load_tower: TowerLoader | None = None) -> None:
        self.model, self.weights, self.compiler = model, jax.tree.leaves(model), compiler
        self.sizes, self.kernels, self.mesh = compiler.sizes, compiler.kernels, compiler.mesh
        self.state: DeviceState = jax.tree.map(_zeros, self.compiler.state)
        self.tower: Tower | None = None
        self._tower_loader = load_tower
        self._held_image: Any = None
        self._open_masks: dict[int, jax.Array] = {}
        self._programs: dict[str, Callable[..., Any]] = {
            "add_request": self._add_request,
            "set_seen": self._set_seen,
            "commit": self._commit,
            "load_tower": self._load_tower,
            "encode_image": self._encode_image,
            "place_image": self._place_image,
            "forward": self._forward,
            "sample": self._sample,
            "propose": self._propose,
            "score_prompt": self._score_prompt,
            "read": self._read,
            "write": self._write,
            "warm_up": self._warm_up,
            "close": self._close,
        }

    def run(self, call: ProgramCall) -> Any:
        """Its results hold the ranks' own, end to end."""
        uploads: list[Any] = [] if call.upload is None else [call.upload]
        if self.mesh.is_multi_process:  # a program takes NumPy's arrays only from a single process
            uploads = list(map(self._uploaded, uploads))
        return self._programs[call.program](*call.variant, *uploads, *map(self._on_every_device, call.arrays))

    def _add_request(self, packed: Any) -> None:
        state, paged = self.state, self.compiler.paged
        pages = [state.pools[layer][name] for layer, name in paged]
        pages, table, request_slots = self.compiler.add_request()(
            pages, state.table, state.request_slots, packed
        )
        for (layer, name), pool in zip(paged, pages, strict=True):
            state.pools[layer][name] = pool
        self.state = state._replace(table=table, request_slots=request_slots)

    def _set_seen(self, packed: Any) -> None:
        (seen,) = self.compiler.set_seen()(self.state.seen, packed)
        self.state = self.state._replace(seen=seen)

    def _commit(self, packed: Any) -> None:
        (pools,) = self.compiler.commit()(self.weights, self.state.pools, packed)
        self.state = self.state._replace(pools=pools)

    def _encode_image(self, tokens: int, packed: Any) -> None:
        (self._held_image,) = self.compiler.encode_image(tokens)(
            jax.tree.leaves(self.tower), self._held_image, packed
        )

    def _place_image(self, packed: Any) -> None:
        hidden = self.state.hidden
        (vectors,) = self.compiler.place_image()(hidden.vectors, self._held_image, packed)
        self.state = self.state._replace(hidden=hidden._replace(vectors=vectors))

    def _load_tower(self) -> None:
        if self._tower_loader:
            self.tower, self._tower_loader = self._tower_loader(self.mesh), None
            self._held_image = _zeros(self.compiler.held_image)

    def _forward(self, tokens: int, rows: int, decode_only: int, packed: Any) -> jax.Array:
        buckets, (pools, table, request_slots, seen, hidden) = self.sizes.buckets, self.state
        run = self.compiler.forward(buckets.decoding(rows) if decode_only else buckets.mixed(tokens))
        pools, table, request_slots, hidden, finished = run(
            self.weights, pools, table, request_slots, hidden, packed
        )
        self.state = DeviceState(pools, table, request_slots, seen, hidden)
        return finished

    def _sample(
        self, rows: int, sampler_kind: int, masks: Any = None
    ) -> tuple[jax.Array, ScoreArrays | None]:
        state, run = self.state, self.compiler.sample(rows, SamplerKind(sampler_kind))
        masks = self._open_mask(rows) if masks is None else masks
        request_slots, seen, tokens, scores = run(
            self.weights, state.request_slots, state.seen, state.hidden, masks
        )
        self.state = state._replace(request_slots=request_slots, seen=seen)
        return tokens, scores

    def _propose(self, rows: int, sampler_kind: int) -> jax.Array:
        run, (pools, table, request_slots, seen, hidden) = (
            self.compiler.propose(rows, SamplerKind(sampler_kind)),
            self.state,
        )
        pools, request_slots, drafts = run(self.weights, pools, request_slots, table, seen, hidden)
        self.state = self.state._replace(pools=pools, request_slots=request_slots)
        return drafts

    def _score_prompt(self, pairs: Any) -> ScoreArrays:
        return self.compiler.score_prompt()(self.weights, self.state.hidden, pairs)[0]

    def _read(self, kind: int, packed: Any) -> tuple[jax.Array, ...]:
        return self.compiler.read(KINDS[kind])(self.state.pools, packed)

    def _write(self, kind: int, packed: Any, *arrays: jax.Array) -> None:
        (pools,) = self.compiler.write(KINDS[kind])(self.state.pools, packed, arrays)
        self.state = self.state._replace(pools=pools)

    def _warm_up(self, transfers: int) -> None:
        self._load_tower()
        with compiling_meanwhile(self.compiler, transfers=bool(transfers)):
            pass

    def _close(self) -> None:
        for array in jax.tree.leaves(
            (self.state, self.model, self._open_masks, self.tower, self._held_image)
        ):
            array.delete()

    def _open_mask(self, rows: int) -> jax.Array:
        """Kept, so that a step with no masks uploads none."""
        if rows not in self._open_masks:
            window, *rest = self.compiler.mask_shape(rows)
            self._open_masks[rows] = self._uploaded(
                np.full((self.model.layout.data * window, *rest), -1, np.int32)
            )
        return self._open_masks[rows]

    def _on_every_device(self, array: Any) -> jax.Array:
        """It leaves host memory once. The other devices have faster links to the first."""
        first, *others = map(jax.sharding.make_single_device_sharding, self.mesh.local_devices)
        copies = [jax.device_put(array, first.with_memory_kind("device"))]
        copies += [jax.device_put(copies[0], other) for other in others]
        return jax.make_array_from_single_device_arrays(array.shape, self.compiler.everywhere, copies)

    def _uploaded(self, array: np.ndarray) -> jax.Array:
        return jax.make_array_from_callback(array.shape, self.compiler.by_rank, array.__getitem__)


def _zeros(like: Any) -> Any:
    return jnp.zeros(like.shape, like.dtype, device=like.sharding)
