"""Accelerators' published figures, for one device as JAX counts them. A tpu7x chip is two."""

import dataclasses
import math
from typing import Literal

from hybridserve.pallas_kernels.common.gpus import Gpu

_MIB, _GIB = 1 << 20, 1 << 30
_FLAT = "1x1", "2x2", "2x4", "4x4", "4x8", "8x8", "8x16", "16x16"
_CUBIC = "2x2x1", "2x2x2", "2x2x4", "2x4x4", "4x4x4", "4x4x8"
_MOST_GPUS = 256


@dataclasses.dataclass(frozen=True)
class Chip:
    name: str
    platform: Literal["gpu", "tpu"]
    memory: int
    """The bytes that the driver or the runtime reports, which is less than the nominal size."""
    bytes_per_second: float
    flops_per_second: float
    """The dense bfloat16 rate, with sums in float32."""
    gpu: Gpu | None = None
    topologies: tuple[str, ...] = ()
    devices_per_chip: int = 1

    def slices(self) -> dict[int, str]:
        """Returns the name of each available slice by its number of devices, smallest first."""
        if not self.topologies:
            return {1 << n: f"{1 << n} x {self.name}" for n in range(_MOST_GPUS.bit_length())}
        chips = {topology: math.prod(map(int, topology.split("x"))) for topology in self.topologies}
        return {count * self.devices_per_chip: f"{self.name}:{topology}" for topology, count in chips.items()}

    def slice_for(self, devices: int) -> str:
        slices = self.slices()
        if devices > max(slices):
            raise ValueError(f"plan knows no slice of {self.name} with more than {max(slices)} devices.")
        return next(name for size, name in slices.items() if size >= devices)


CHIPS = {
    chip.name: chip
    for chip in (
        Chip("a100", "gpu", 81920 * _MIB, 2.039e12, 312e12, Gpu((8, 0), 108)),
        Chip("rtx3090", "gpu", 24576 * _MIB, 0.936e12, 71e12, Gpu((8, 6), 82)),
        Chip("l4", "gpu", 23034 * _MIB, 0.3e12, 121e12, Gpu((8, 9), 58)),
        Chip("l40s", "gpu", 46068 * _MIB, 0.864e12, 362e12, Gpu((8, 9), 142)),
        Chip("rtx4090", "gpu", 24564 * _MIB, 1.008e12, 165e12, Gpu((8, 9), 128)),
        Chip("h20", "gpu", 97871 * _MIB, 4.0e12, 148e12, Gpu((9, 0), 78)),
        Chip("h100", "gpu", 81559 * _MIB, 3.35e12, 989e12, Gpu((9, 0), 132)),
        Chip("h200", "gpu", 143771 * _MIB, 4.8e12, 989e12, Gpu((9, 0), 132)),
        Chip("b200", "gpu", 183359 * _MIB, 8.0e12, 2250e12, Gpu((10, 0), 148)),
        Chip("rtx5090", "gpu", 32607 * _MIB, 1.792e12, 209e12, Gpu((12, 0), 170)),
        Chip("rtx-pro-6000", "gpu", 97887 * _MIB, 1.792e12, 503e12, Gpu((12, 0), 188)),
        Chip("dgx-spark", "gpu", 122570 * _MIB, 0.273e12, 125e12, Gpu((12, 1), 48)),
        Chip("v5e", "tpu", int(15.75 * _GIB), 0.819e12, 197e12, topologies=_FLAT),
        Chip("v5p", "tpu", 95 * _GIB, 2.765e12, 459e12, topologies=_CUBIC),
        Chip("v6e", "tpu", int(31.25 * _GIB), 1.638e12, 918e12, topologies=_FLAT),
        Chip("tpu7x", "tpu", int(94.75 * _GIB), 3.69e12, 1153e12, topologies=_CUBIC, devices_per_chip=2),
    )
}
