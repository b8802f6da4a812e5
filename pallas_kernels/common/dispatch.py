"""Which back end serves each op, chosen once at start-up and never silently."""

import dataclasses
from collections.abc import Callable, Iterable
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import jax

from hybridserve.pallas_kernels.common.gpus import H100, Gpu
from hybridserve.pallas_kernels.common.op import Backend, BackendName, Op
from hybridserve.pallas_kernels.common.tiles import tiles_for, why_xla

type Use = tuple[Op[Any], Any]
"""An op, and the shape at which a model calls it."""

type Verifier = Callable[[Op[Any], Backend, Any], str | None]
"""Runs a kernel against its reference, and returns what went wrong, if anything."""

_CHECKS_AT_ONCE = 4
"""Each may hold a few copies of one real matrix, on the host and on the device."""


@dataclasses.dataclass(frozen=True)
class KernelChoice:
    op: Op[Any]
    shape: Any
    backend: Backend
    reason: str | None = None
    """Why the XLA form serves on an accelerator."""
    failed_check: bool = False


@dataclasses.dataclass(frozen=True)
class Kernels:
    choices: tuple[KernelChoice, ...]

    def __call__(self, op: Op[Any], shape: Any) -> Callable[..., Any]:
        chosen = (choice.backend for choice in self.choices if (choice.op, choice.shape) == (op, shape))
        return op.in_a_step(next(chosen, Backend("xla")) if op.gpu_only else next(chosen))


def choose_kernels(uses: Iterable[Use], wanted: str, device: jax.Device, verify: Verifier) -> Kernels:
    """`wanted` is the option `kernels`. A kernel that is named must serve, or this raises."""
    for_tpu = (device.platform if wanted == "auto" else wanted) == "tpu"
    gpu = _gpu_for(wanted, device)
    open_uses = [
        (op, shape)
        for op, shape in dict.fromkeys(uses)
        if not (op.gpu_only and for_tpu) and (gpu.wgmma or not op.hopper_only)
    ]
    # A check is mostly compiling, and the first request waits for them all.
    with ThreadPoolExecutor(_CHECKS_AT_ONCE, thread_name_prefix="hybridserve-check") as pool:
        return Kernels(tuple(pool.map(lambda use: _choose(use, wanted, device, verify), open_uses)))


def _gpu_for(wanted: str, device: jax.Device) -> Gpu:
    prefers_mma = wanted == "gpu-mma"
    return Gpu.of(device, prefers_mma) or dataclasses.replace(H100, prefers_mma=prefers_mma)


def _choose(use: Use, wanted: str, device: jax.Device, verify: Verifier) -> KernelChoice:
    op, shape = use
    if wanted == "xla" or (wanted == "auto" and device.platform == "cpu"):
        return KernelChoice(op, shape, Backend("xla"))
    name: BackendName = "tpu" if (device.platform if wanted == "auto" else wanted) == "tpu" else "gpu"
    gpu = _gpu_for(wanted, device)
    if device.platform == "cpu":
        return KernelChoice(op, shape, Backend(name, interpret=True, gpu=gpu))
    if (name == "tpu") != (device.platform == "tpu"):
        raise ValueError(f'kernels="{name}" cannot run on {device.device_kind}; use kernels="auto".')

    if wanted == "auto" and (slower := why_xla(device.device_kind, op.name, shape)):
        return KernelChoice(op, shape, Backend("xla"), slower)
    unsupported = op.unsupported(name, shape, device, gpu.prefers_mma)
    # The table's sizes for a Hopper GPU were measured with `wgmma`.
    tiles = () if gpu.prefers_mma else tiles_for(device.device_kind, op.name, shape, op.tile_candidates(name))
    backend = Backend(name, tiles=tiles, gpu=gpu)
    problem = unsupported or verify(op, backend, shape)
    if problem is None:
        return KernelChoice(op, shape, backend)
    if wanted != "auto":
        raise ValueError(f'The {name} kernel for {op.name} cannot serve ({problem}); use kernels="auto".')
    return KernelChoice(op, shape, Backend("xla"), problem, failed_check=not unsupported)
