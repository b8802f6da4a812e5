"""What every job is given: the device to run on, or a stand-in for it on which to rehearse."""

import dataclasses
import functools
from collections.abc import Callable, Iterable
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any, NamedTuple

import jax

from hybridserve.pallas_kernels.common import tiles
from hybridserve.pallas_kernels.common.dispatch import KernelChoice, Kernels, Use, choose_kernels
from hybridserve.pallas_kernels.common.gpus import H100, Gpu
from hybridserve.pallas_kernels.common.op import Backend
from hybridserve.tools.plan import deviceless
from hybridserve.tools.plan.chips import Chip


class Job(NamedTuple):
    label: str
    work: Callable[[], object]
    """Compiles, runs and prints its part of the report. It raises if something is wrong."""


def job(label: str, work: Callable[..., object], *args: Any) -> Job:
    return Job(label, functools.partial(work, *args))


@dataclasses.dataclass(frozen=True)
class Machine:
    device: jax.Device
    output: Path
    """The reports' folder."""
    absent: Chip | None = None
    """If given, `device` is such a chip that is not here. Jobs then only compile what they would run."""

    @property
    def tiny(self) -> bool:
        """A CPU runs the same code on tiny models and fewer cases, and its figures mean nothing."""
        return self.device.platform == "cpu"

    @property
    def table(self) -> Path:
        """The tuned copy of `tiles.json`."""
        return self.output / tiles.TABLE.name

    def devices(self, count: int) -> list[jax.Device]:
        """Fewer, if it lacks them."""
        return deviceless.devices(self.absent, count) if self.absent else jax.local_devices()[:count]

    def kernels(self, uses: Iterable[Use]) -> Kernels:
        """Each kernel that supports its shape, even where `tiles.json` prefers XLA. None is checked."""
        choices = choose_kernels(uses, "auto", self.device, verify=lambda *_: None).choices
        return Kernels(tuple(map(self._despite_the_table, choices)))

    def mma_kernels(self, uses: Iterable[Use]) -> list[KernelChoice]:
        """The other generations' forms of these ops, if it is a Hopper GPU. A CPU stands in with its own."""
        gpu = Gpu.of(self.device, prefers_mma=True)
        if not (gpu and gpu.prefers_mma):
            return list(self.kernels(uses).choices) if self.tiny else []
        return [
            KernelChoice(op, shape, Backend("gpu", gpu=gpu))
            for op, shape in dict.fromkeys(uses)
            if not op.unsupported("gpu", shape, self.device, prefers_mma=True)
        ]

    def _despite_the_table(self, choice: KernelChoice) -> KernelChoice:
        name: Any = self.device.platform
        if choice.reason and not choice.op.unsupported(name, choice.shape, self.device):
            return KernelChoice(choice.op, choice.shape, Backend(name, gpu=Gpu.of(self.device) or H100))
        return choice

    def each[Item, Result](self, compile_: Callable[[Item], Result], items: Iterable[Item]) -> list[Result]:
        """Compiles side by side, where there are cores to spare."""
        with ThreadPoolExecutor(1 if self.tiny or self.absent else 4) as pool:
            return list(pool.map(compile_, items))

    def abstract(self, tree: Any) -> Any:
        """The shapes of `tree`, as arguments that make `lower` compile for the device."""
        sharding = jax.sharding.make_single_device_sharding(self.device)
        return jax.tree.map(lambda x: x.update(sharding=sharding), jax.eval_shape(lambda x: x, tree))


def row(*cells: object) -> None:
    print(f"| {' | '.join(map(str, cells))} |")
