"""Compiles the programs of the table from shapes alone, for one device or for a mesh."""

import contextlib
import functools
from collections.abc import Callable, Hashable, Iterator, Mapping
from concurrent.futures import ThreadPoolExecutor, as_completed
from typing import Any

import jax
from flax import nnx
from jax.sharding import PartitionSpec
from jax.stages import Compiled, Lowered

from hybridserve.runner.program_table import PROGRAMS, Variant
from hybridserve.runner.state import Shapes
from hybridserve.utils import console

_GPU_OPTIONS = {
    # The pools fill the device on purpose. To make room, XLA would repeat matmuls and reread their weights.
    # It would also fuse slices with kernels or turn them into copies, which need CUDA 12.9 to join a
    # command buffer.
    "xla_disable_hlo_passes": "rematerialization,dynamic-slice-annotator",
    "xla_gpu_enable_dynamic_slice_fusion": False,
}
_THREADS = 8

type ProgramStore = dict[Hashable, dict[tuple[str, Variant], Compiled]]
"""Compiled programs that several engines share, filed under everything that they depend on."""


class Compiler:
    """`program(name, *variant)` gives a compiled program. It compiles at first use, if not in `store`."""

    def __init__(
        self, shapes: Shapes, store: ProgramStore | None = None, xla_options: Mapping[str, Any] | None = None
    ) -> None:
        self.shapes, self._device = shapes, shapes.mesh.devices.flat[0]
        self.xla_options = {**(_GPU_OPTIONS if self._device.platform == "gpu" else {}), **(xla_options or {})}
        self._stored = (
            {} if store is None else store.setdefault((shapes.identity, *self.xla_options.items()), {})
        )
        self.program = functools.cache(self._program)

    @property
    def compilations(self) -> int:
        """How many programs are ready, whether they were compiled or found in a cache."""
        return self.program.cache_info().currsize

    def everything(self, *, transfers: bool) -> list[tuple[str, Variant]]:
        """Each program that the engine may call. With `transfers`, also those that serve the tiers."""
        names = [name for name, program in PROGRAMS.items() if transfers or not program.for_tiers]
        return [(name, variant) for name in names for variant in PROGRAMS[name].variants(self.shapes)]

    def lower(self, name: str, *variant: int) -> Lowered:
        program, shapes = PROGRAMS[name], self.shapes
        args = [getattr(shapes.state, taken) for taken in program.takes]
        if program.upload:
            args.append(shapes.array(*program.upload(shapes, *variant)))
        if program.arrays:
            args.append(program.arrays(shapes, *variant))
        function: Callable[..., Any] = functools.partial(program.function, **program.static(shapes, *variant))
        if isinstance(args[0], nnx.Module):
            args[0], structure = jax.tree.flatten(args[0])
            function = functools.partial(_with_module, function, structure)
        function.__name__ = program.function.__name__  # for profiles
        donated = tuple(map(program.takes.index, program.donates))
        if shapes.mesh.size > 1:
            function = self._on_every_device(function, args, donated, program.results_by_rank)
        return jax.jit(function, donate_argnums=donated).lower(*args)

    def _program(self, name: str, *variant: int) -> Compiled:
        if (name, variant) not in self._stored:
            options = dict(self.xla_options)
            for kind, further in PROGRAMS[name].xla_options.items():
                if self._device.device_kind.startswith(kind):
                    options |= further
            self._stored[name, variant] = self.lower(name, *variant).compile(options or None)
        return self._stored[name, variant]

    def _on_every_device(
        self, function: Callable[..., Any], args: list[Any], donated: tuple[int, ...], by_rank: bool
    ) -> Callable[..., Any]:
        """Wraps a one-device function in `shard_map`. With `by_rank`, its results are all-gathered."""
        in_specs = jax.tree.map(lambda x: x.sharding.spec, tuple(args))
        out_specs = tuple(in_specs[index] for index in donated), PartitionSpec()

        def on_one(*shares: Any) -> Any:
            returned = function(*shares)
            state, results = returned[: len(donated)], returned[len(donated) :]
            if by_rank:
                results = jax.tree.map(lambda x: self.shapes.layout.joined(x, "requests"), results)
            return state, results

        @functools.wraps(function)
        def on_all(*whole: Any) -> Any:
            state, results = jax.shard_map(
                on_one, mesh=self.shapes.mesh, in_specs=in_specs, out_specs=out_specs, check_vma=False
            )(*whole)
            return *state, *results

        return on_all


def _with_module(function: Callable[..., Any], structure: Any, weights: list[Any], *args: Any) -> Any:
    return function(jax.tree.unflatten(structure, weights), *args)


@contextlib.contextmanager
def compiling_meanwhile(compiler: Compiler, *, transfers: bool) -> Iterator[None]:
    """Compiles every program on other threads, so that the block can load the weights. Leaving it waits."""
    pool = ThreadPoolExecutor(_THREADS, thread_name_prefix="hybridserve-compile")
    try:
        wanted = compiler.everything(transfers=transfers)
        programs = [pool.submit(compiler.program, name, *variant) for name, variant in wanted]
        yield
        with console.progress("Compiling", len(programs)) as bar:
            for compiled in as_completed(programs):
                compiled.result()
                bar.update()
    finally:
        pool.shutdown(cancel_futures=True)  # after Ctrl-C or an error, the rest are not wanted
