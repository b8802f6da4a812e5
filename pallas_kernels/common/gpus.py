"""What a kernel needs to know about the NVIDIA GPU that it is compiled for."""

import dataclasses
from typing import TYPE_CHECKING, Self

if TYPE_CHECKING:  # the command line lists the chips before it imports jax
    import jax

type Capability = tuple[int, int]

_KIB = 1 << 10
_SHARED_MEMORY = {(8, 0): 163 * _KIB, (8, 7): 163 * _KIB, (9, 0): 227 * _KIB, (10, 0): 227 * _KIB}
_LEAST_SHARED_MEMORY = 99 * _KIB
"""That of 8.6, 8.9, 12.0 and 12.1. It is also assumed of a generation that is not listed."""
_AMPERE, _HOPPER = 8, 9


@dataclasses.dataclass(frozen=True)
class Gpu:
    capability: Capability
    cores: int
    """Its streaming multiprocessors."""
    prefers_mma: bool = False
    """Whether a Hopper GPU is to run the other generations' kernels, so as to check them."""

    @classmethod
    def of(cls, device: "jax.Device", prefers_mma: bool = False) -> Self | None:
        """None unless it is NVIDIA's, from Ampere on. AMD's report a name, such as "gfx942"."""
        major, _, minor = str(getattr(device, "compute_capability", "")).partition(".")
        if device.platform != "gpu" or not major.isdigit() or int(major) < _AMPERE:
            return None
        return cls((int(major), int(minor)), device.core_count, prefers_mma and int(major) == _HOPPER)

    @property
    def wgmma(self) -> bool:
        """Whether the kernels multiply with `wgmma`, which only Hopper has. Otherwise they use `mma`."""
        return self.capability[0] == _HOPPER and not self.prefers_mma

    @property
    def shared_memory(self) -> int:
        """The most bytes that one block may use."""
        if self.prefers_mma:  # so that it runs the tiles that most other GPUs do
            return _LEAST_SHARED_MEMORY
        return _SHARED_MEMORY.get(self.capability, _LEAST_SHARED_MEMORY)

    @property
    def converts_fp8(self) -> bool:
        """Whether kernels use instructions that convert to and from FP8. Ampere has none."""
        return self.capability >= (8, 9) and not self.prefers_mma


H100 = Gpu((9, 0), 132)
"""The interpreter stands for this one."""
