"""Compiles the programs of the table from shapes alone, for one device or for a mesh."""

import functools
import os
from collections.abc import Callable, Hashable, Mapping
from typing import Any

import jax
from flax import nnx
from jax.sharding import PartitionSpec
from jax.stages import Compiled, Lowered, Traced

from hybridserve.runner.program_table import PROGRAMS, ProgramKey, Variant
from hybridserve.runner.state import Shapes

_GPU_OPTIONS = {
    # The pools fill the device on purpose. To make room, XLA would repeat matmuls and reread their weights.
    # It would also fuse slices with kernels or turn them into copies, which need CUDA 12.9 to join a
    # command buffer.
    "xla_disable_hlo_passes": "rematerialization,dynamic-slice-annotator",
    "xla_gpu_enable_dynamic_slice_fusion": False,
}
_UNTUNED = {
    # For the programs that compile while requests run. XLA's autotuner would lock the GPU to time each
    # matmul, on copies of its operands for which the pools leave no room, and would wait for the other hosts.
    "xla_gpu_autotune_level": 0,
    "xla_gpu_shard_autotuning": False,
    "xla_gpu_enable_triton_gemm": False,  # cuBLAS chooses a good kernel without timing any
}
_WITH_COLLECTIVES = {
    # XLA's own kinds, and collectives, at each of which it would otherwise end a command buffer.
    "xla_gpu_enable_command_buffer": "FUSION,CUBLAS,CUBLASLT,CUDNN,CUSTOM_CALL,CONDITIONAL,COLLECTIVES"
}
_ON_ONE_CORE = {
    # For a CPU's decode. Only its matmuls are long enough to repay moving their data between cores.
    "xla_disable_hlo_passes": "cpu-parallel-task-assigner"
}

type ProgramStore = dict[Hashable, dict[ProgramKey, Compiled]]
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

    def everything(self, *, transfers: bool = False) -> list[ProgramKey]:
        """Each program that the engine may call, most useful first. With `transfers`, the tiers' too.

        After those that serving needs, each halves a range of sizes that must share one program.
        """
        first = self.before_serving(transfers=transfers)
        by_use: dict[ProgramKey, int] = {}
        for name, variants in self._variants(transfers).items():
            by_use |= {(name, v): _halvings(at, len(variants) - 1) for at, v in enumerate(variants[:-1])}
        return first + sorted((program for program in by_use if program not in first), key=by_use.__getitem__)

    def before_serving(self, *, transfers: bool = False) -> list[ProgramKey]:
        """The programs that can run any step, so that requests need not wait for the others."""
        return [
            (name, variant)
            for name, variants in self._variants(transfers).items()
            for variant in (variants[-1:] if PROGRAMS[name].last_covers_all else variants)
        ]

    def _variants(self, transfers: bool) -> dict[str, list[Variant]]:
        names = [name for name, program in PROGRAMS.items() if transfers or not program.for_tiers]
        return {name: list(PROGRAMS[name].variants(self.shapes)) for name in names}

    def lower(self, name: str, *variant: int) -> Lowered:
        return trace(self.shapes, name, *variant).lower()

    def traced(self, name: str, *variant: int) -> Callable[[], Compiled]:
        """Does the half of `program` that holds the GIL. Calling the result does XLA's half."""
        lowered = None if (name, variant) in self._stored else self.lower(name, *variant)

        def finish() -> Compiled:
            if lowered is not None:
                self._compile(name, variant, lowered)
            return self.program(name, *variant)

        return finish

    def _program(self, name: str, *variant: int) -> Compiled:
        if (name, variant) not in self._stored:
            self._compile(name, variant, self.lower(name, *variant))
        return self._stored[name, variant]

    def _compile(self, name: str, variant: Variant, lowered: Lowered) -> None:
        self._stored.setdefault((name, variant), lowered.compile(self._options(name, variant) or None))

    def _options(self, name: str, variant: Variant) -> dict[str, Any]:
        untuned = self._device.platform == "gpu" and (name, variant) not in self.before_serving(
            transfers=True
        )
        options = {**(_UNTUNED if untuned else {}), **self.xla_options}
        if PROGRAMS[name].launch_bound(self.shapes, *variant):
            if self._device.platform == "cpu":
                options = _ON_ONE_CORE | options
            elif self._records_collectives:
                options = _WITH_COLLECTIVES | options
        for kind, further in PROGRAMS[name].xla_options.items():
            if self._device.device_kind.startswith(kind):
                options |= further
        return options

    @property
    def _records_collectives(self) -> bool:
        """Not across hosts, where others have seen that hang, nor if the user has chosen the kinds."""
        mesh, chosen = self.shapes.mesh, "xla_gpu_enable_command_buffer" in os.environ.get("XLA_FLAGS", "")
        return self._device.platform == "gpu" and mesh.size > 1 and not mesh.is_multi_process and not chosen


def trace(shapes: Shapes, name: str, *variant: int) -> Traced:
    """Traces a program. It needs no device, so the mesh may be abstract."""
    program = PROGRAMS[name]
    args = [getattr(shapes.state, taken) for taken in program.takes]
    uploads = filter(None, (program.upload, program.optional))
    args += [shapes.array(*shape(shapes, *variant)) for shape in uploads]
    if program.arrays:
        args.append(program.arrays(shapes, *variant))
    function: Callable[..., Any] = functools.partial(program.function, **program.static(shapes, *variant))
    if isinstance(args[0], nnx.Module):
        args[0], structure = jax.tree.flatten(args[0])
        function = functools.partial(_with_module, function, structure)
    function.__name__ = program.function.__name__  # for profiles
    donated = tuple(map(program.takes.index, program.donates))
    if shapes.mesh.size > 1:
        function = _on_every_device(shapes, function, args, donated, program.results_by_rank)
    return jax.jit(function, donate_argnums=donated).trace(*args)


def _on_every_device(
    shapes: Shapes, function: Callable[..., Any], args: list[Any], donated: tuple[int, ...], by_rank: bool
) -> Callable[..., Any]:
    """Wraps a one-device function in `shard_map`. With `by_rank`, its results are all-gathered."""
    in_specs = jax.tree.map(lambda x: x.sharding.spec, tuple(args))
    out_specs = tuple(in_specs[index] for index in donated), PartitionSpec()

    def on_one(*shares: Any) -> Any:
        returned = function(*shares)
        state, results = returned[: len(donated)], returned[len(donated) :]
        if by_rank:
            results = jax.tree.map(lambda x: shapes.layout.joined(x, "requests"), results)
        return state, results

    @functools.wraps(function)
    def on_all(*whole: Any) -> Any:
        state, results = jax.shard_map(
            on_one, mesh=shapes.mesh, in_specs=in_specs, out_specs=out_specs, check_vma=False
        )(*whole)
        return *state, *results

    return on_all


def _with_module(function: Callable[..., Any], structure: Any, weights: list[Any], *args: Any) -> Any:
    return function(jax.tree.unflatten(structure, weights), *args)


def _halvings(index: int, count: int) -> int:
    """How many times a binary search of `count` items halves them before it looks at `index`."""
    middle = count // 2
    if index == middle:
        return 0
    return 1 + (
        _halvings(index, middle) if index < middle else _halvings(index - middle - 1, count - middle - 1)
    )
