"""What every op has: four back ends behind one contract, and examples to check them on."""

import dataclasses
import functools
import importlib
import inspect
from collections.abc import Callable
from types import ModuleType
from typing import Any, Literal, NamedTuple

import jax
import numpy as np

from hybridserve.pallas_kernels.common.examples import RowKind, Scenario
from hybridserve.pallas_kernels.common.gpus import H100, Gpu
from hybridserve.pallas_kernels.common.interpreting import one_device_at_a_time
from hybridserve.pallas_kernels.common.tiles import Candidates, Tiles

type BackendName = Literal["reference", "xla", "gpu", "tpu"]
type Ref = Any
"""A kernel's view of memory. JAX has no one public type that covers refs and their slices."""


@dataclasses.dataclass(frozen=True)
class Backend:
    name: BackendName
    interpret: bool = False
    tiles: Tiles = ()
    """Those that differ from the kernel's own."""
    gpu: Gpu = H100
    """What a GPU's kernel is made for."""

    @property
    def is_on_a_gpu(self) -> bool:
        """Whether it is a GPU's kernel, compiled for the chip."""
        return self.name == "gpu" and not self.interpret

    def __str__(self) -> str:
        name = "gpu-mma" if self.gpu.prefers_mma else self.name
        return f"{name} (interpreted)" if self.interpret else name


class Work(NamedTuple):
    """The least that one call must do, from which its roofline follows."""

    flops: int
    bytes: int


@dataclasses.dataclass(frozen=True)
class Op[Shape]:
    """An op's folder holds `reference`, `xla`, `gpu` and `tpu`, each with a function `run`.

    `run` takes the pool first. In `gpu` and `tpu` it also takes `interpret`, and beside it stands
    `unsupported(shape, device)`: None, or why the kernel cannot be compiled for that case. For a GPU's
    kernel the device is a `Gpu`, which `run` is given too if it has an argument `gpu`.
    """

    name: str
    example: Callable[[Shape, Scenario], tuple[Any, ...]]
    """Arguments for `run`, with NaN wherever the op must not look."""
    work: Callable[[Shape, Scenario], Work]
    serves: tuple[RowKind, ...]
    """The kinds of row whose output is defined. At every other token it is arbitrary."""
    live_outputs: Callable[[Scenario], np.ndarray] | None = None
    """Where the output is defined, if it does not lie along the step's token axis."""
    as_served: Callable[[Shape, Backend], Shape] | None = None
    """The shape that a back end computes when it is given this one, if that can differ."""
    gpu_only: bool = False
    """Whether it only saves a GPU's launches or traffic. It then has no `tpu`, and a TPU runs `xla`."""
    hopper_only: bool = False
    """Whether it gains only with `wgmma`. On other GPUs `xla` is then its proper form, and no fallback."""
    gpu_checks: Callable[[Shape, Gpu], list[tuple[Shape, Scenario]]] | None = None
    """What start-up checks on a GPU, if the kernel takes other paths at other sizes of a step."""

    def applies_to(self, shape: Any, scenario: Scenario) -> bool:
        return any(row.kind in self.serves for row in scenario.widened(shape.window, self.serves).rows)

    def implementation(self, backend: Backend) -> Callable[..., Any]:
        return _jitted(self.name, backend)

    def in_a_step(self, backend: Backend) -> Callable[..., Any]:
        return _isolated(self.name, backend) if backend.interpret else self.implementation(backend)

    def tile_candidates(self, name: BackendName) -> Candidates:
        return getattr(_module(self.name, name), "TILES", {})

    def unsupported(
        self, name: BackendName, shape: Shape, device: jax.Device, prefers_mma: bool = False
    ) -> str | None:
        target = Gpu.of(device, prefers_mma) if name == "gpu" else device
        if target is None:
            return f"needs an NVIDIA GPU from Ampere on, not {device.device_kind}"
        return _module(self.name, name).unsupported(shape, target) if name in ("gpu", "tpu") else None


def _module(op: str, backend: BackendName) -> ModuleType:
    return importlib.import_module(f"hybridserve.pallas_kernels.{op}.{backend}")


@functools.cache
def _jitted(op: str, backend: Backend) -> Callable[..., Any]:
    """Jitted, so that a model's layers trace and lower each kernel once between them."""
    run = _module(op, backend.name).run
    if backend.name in ("gpu", "tpu"):
        target = {"gpu": backend.gpu} if "gpu" in inspect.signature(run).parameters else {}
        run = functools.partial(run, interpret=backend.interpret, **target, **dict(backend.tiles))
    return jax.jit(run)


@functools.cache
def _isolated(op: str, backend: Backend) -> Callable[..., Any]:
    return jax.jit(one_device_at_a_time(_jitted(op, backend), _module(op, "reference").run))
