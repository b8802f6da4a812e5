"""The model runner, which owns the devices' arrays and launches programs on them without waiting.

It knows nothing of requests. A call is plain data, so another host can be sent it and do the same.
"""

import dataclasses
import weakref
from collections.abc import Callable
from concurrent.futures import Future
from typing import Any, NamedTuple

import jax
import numpy as np
from jax.sharding import Mesh

from hybridserve.models.model import Model
from hybridserve.models.vision import Tower
from hybridserve.runner.background import BackgroundCompiler
from hybridserve.runner.memory_orders import put_in_order
from hybridserve.runner.program_table import PROGRAMS, ProgramKey, Variant
from hybridserve.runner.state import zeros

type TowerLoader = Callable[[Mesh], Tower]

_REBUILT = "pools", "table", "request_slots", "seen", "hidden", "held_image", "adapters"
"""The arrays of `DeviceState` that an idle engine can do without."""


class ProgramCall(NamedTuple):
    """One launch of a program."""

    program: str
    """A name in `PROGRAMS`, or a command that every host must carry out: load_tower, warm_up or close."""
    variant: Variant = ()
    upload: np.ndarray | None = None
    """The ranks' int32 arguments, concatenated."""
    arrays: tuple[Any, ...] = ()
    """Further arguments in host memory, which every device gets whole."""
    optional: np.ndarray | None = None
    """Like `upload`, for a program that has an `optional` one."""


class ModelRunner:
    def __init__(
        self, model: Model, background: BackgroundCompiler, load_tower: TowerLoader | None = None
    ) -> None:
        """If `background` has not started, each program compiles at its first use."""
        self.model, self.compiler, self.shapes = model, background.compiler, background.compiler.shapes
        self.sizes, self.kernels, self.mesh = self.shapes.sizes, self.shapes.kernels, self.shapes.mesh
        like = self.shapes.state
        put_in_order(model, like.model)
        self.state = dataclasses.replace(like, model=jax.tree.leaves(model), tower=None)
        self.allocate_pools()
        self._background, self._tower_loader = background, load_tower
        self.compiling = {program: [future] for program, future in background.futures.items()}
        """For each program, a future of each host's compilation."""
        self._unready = self.compiling.keys() - background.before_serving if background.started else set()
        weakref.finalize(self, background.stop)
        self._default_uploads: dict[tuple[int, ...], jax.Array] = {}
        self._commands: dict[str, Callable[..., None]] = {
            "load_tower": self._load_tower,
            "warm_up": self._warm_up,
            "close": self._close,
        }

    def is_ready(self, program: ProgramKey) -> bool:
        """Whether a step may call it: not while it compiles on any host's threads, nor if that failed."""
        if program in self._unready:
            if not all(future.done() and not future.exception() for future in self.compiling[program]):
                return False
            self._unready.remove(program)
        return True

    def under_way(self) -> list[Future[None]]:
        """The futures of `compiling`, if that has started."""
        return [f for futures in self.compiling.values() for f in futures] if self._background.started else []

    def run(self, call: ProgramCall) -> tuple[Any, ...]:
        """Launches a program, and stores the arrays that it updates. Returns its other results."""
        name, variant, upload, arrays, optional = call
        if name in self._commands:
            self._commands[name](*variant)
            return ()
        program, state = PROGRAMS[name], self.state
        args = [getattr(state, taken) for taken in program.takes]
        for array in upload, optional:
            if array is not None:  # a program takes NumPy's arrays only from a single process
                args.append(self._uploaded(array) if self.mesh.is_multi_process else array)
        if program.optional and optional is None:
            args.append(self._default_upload(program.optional(self.shapes, *variant)))
        if program.arrays:
            args.append(tuple(map(self._on_every_device, arrays)))
        returned = self.compiler.program(name, *variant)(*args)
        for donated, array in zip(program.donates, returned, strict=False):
            setattr(state, donated, array)
        return returned[len(program.donates) :]

    def allocate_pools(self) -> None:
        """Makes the pools and every other array but the weights. If memory runs out, none is kept."""
        like = self.shapes.state
        vars(self.state).update(zeros({name: getattr(like, name) for name in _REBUILT}))

    def free_pools(self) -> None:
        """The inverse of `allocate_pools`."""
        _delete(([getattr(self.state, name) for name in _REBUILT], self._default_uploads))
        self._default_uploads.clear()

    def _load_tower(self) -> None:
        if self._tower_loader:
            self.state.tower, self._tower_loader = jax.tree.leaves(self._tower_loader(self.mesh)), None

    def _warm_up(self) -> None:
        self._load_tower()
        self._background.start()

    def _close(self) -> None:
        self._background.stop()
        _delete((vars(self.state), self._default_uploads))

    def _default_upload(self, shape: tuple[int, ...]) -> jax.Array:
        if shape not in self._default_uploads:
            self._default_uploads[shape] = self._uploaded(
                np.full(self.shapes.array(*shape).shape, -1, np.int32)
            )
        return self._default_uploads[shape]

    def _on_every_device(self, array: Any) -> jax.Array:
        """Copies from the host to the first device, and from there to the others, over faster links."""
        first, *others = map(jax.sharding.make_single_device_sharding, self.mesh.local_devices)
        copies = [jax.device_put(array, first.with_memory_kind("device"))]
        copies += [jax.device_put(copies[0], other) for other in others]
        return jax.make_array_from_single_device_arrays(array.shape, self.shapes.everywhere, copies)

    def _uploaded(self, array: np.ndarray) -> jax.Array:
        return jax.make_array_from_callback(array.shape, self.shapes.by_rank, array.__getitem__)


def _delete(tree: Any) -> None:
    for array in jax.tree.leaves(tree):
        if isinstance(array, jax.Array):
            array.delete()
