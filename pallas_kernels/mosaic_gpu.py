"""What the Mosaic GPU kernels share: how they are interpreted, and which devices can run them."""

import jax
from jax.experimental.pallas import mosaic_gpu as plgpu

_AMPERE, _HOPPER = 8, 9


def interpret_params(interpret: bool) -> plgpu.InterpretGPUParams | None:
    """The `interpret` argument of `plgpu.kernel`."""
    return plgpu.InterpretGPUParams(detect_races=True) if interpret else None


def needs_nvidia(device: jax.Device) -> str | None:
    """Why `device` cannot run a kernel that uses plain loads and stores, or None if it can."""
    if (_generation(device) or 0) < _AMPERE:
        return f"needs an NVIDIA GPU from Ampere on, not {device.device_kind}"
    return None


def needs_hopper(device: jax.Device) -> str | None:
    """Why `device` cannot run a kernel that uses `wgmma`, which later generations dropped, or None."""
    if _generation(device) != _HOPPER:
        return f"needs an NVIDIA Hopper GPU, not {device.device_kind}"
    return None


def _generation(device: jax.Device) -> int | None:
    """The major compute capability of an NVIDIA GPU. AMD's report a name instead, such as "gfx942"."""
    major = str(getattr(device, "compute_capability", "")).partition(".")[0]
    return int(major) if device.platform == "gpu" and major.isdigit() else None
