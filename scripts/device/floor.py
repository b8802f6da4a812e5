"""The floor of a forward pass: its layers' matmuls alone, with no launch gaps, which no engine beats."""

import collections
import itertools
from collections.abc import Sequence
from typing import Any

import jax

from hybridserve.models.weights import weight_bytes, weights_of
from hybridserve.pallas_kernels.common.op import Work
from hybridserve.pallas_kernels.common.xla_projection import projected
from hybridserve.runner.state import Shapes
from scripts.device.machine import Machine
from scripts.device.timers import Peak, device_seconds

_LIBRARY_MATMULS = {"xla_gpu_enable_triton_gemm": False, "xla_gpu_autotune_level": 0}
"""cuBLAS's own choice of kernel. An engine's pools leave no room to time others."""
_NARROWEST = 16
"""A convolution's weights are narrower."""


class Floor:
    """Plain matrices are timed in XLA. It has no fast form for the others, so those get a roofline."""

    def __init__(self, machine: Machine, shapes: Shapes, tokens: int, chosen: int) -> None:
        """`chosen` is how many experts a token goes through."""
        matrices = [w for w in weights_of(shapes.model.target.blocks) if _is_of_a_matrix(w)]
        plain = collections.Counter((w.shape, w.dtype) for w in matrices if _is_plain(w))
        self._others = [w for w in matrices if not _is_plain(w)]
        self._tokens, self._chosen = tokens, chosen

        def compiled(kind: tuple[tuple[int, ...], Any]) -> Any:
            shape, dtype = kind
            arguments = jax.ShapeDtypeStruct((tokens, shape[1]), dtype), jax.ShapeDtypeStruct(shape, dtype)
            lowered = jax.jit(lambda x, w: projected(x, w, dtype)).lower(*machine.abstract(arguments))
            return lowered.compile(_LIBRARY_MATMULS if machine.device.platform == "gpu" else None)

        self._plain = list(zip(plain.items(), machine.each(compiled, plain), strict=True))

    @property
    def is_estimated(self) -> bool:
        return bool(self._others)

    def seconds(self, weights: Sequence[jax.Array], peak: Peak) -> float:
        """Each product goes through all the layers' weights in turn, so that the L2 cache holds none."""
        total = sum(self._roofline(weight, peak) for weight in self._others)
        for ((shape, dtype), count), multiply in self._plain:
            x = jax.random.normal(jax.random.key(0), (self._tokens, shape[1]), dtype)
            alike = itertools.cycle([w for w in weights if (w.shape, w.dtype) == (shape, dtype)])
            total += count * device_seconds(lambda: multiply(x, next(alike)), count)  # noqa: B023
        return total

    def _roofline(self, weight: Any, peak: Peak) -> float:
        """For even routing, and FP8 activations at twice the rate of bfloat16. Scales count as bytes."""
        used = min(self._chosen / weight.shape[0], 1) if weight.ndim == 3 else 1
        read, quantised = 1 - (1 - used) ** self._tokens, weight.source.quantised
        operations = weight.source.parameters * (1 if quantised and quantised.scheme.activations else 2)
        return peak.seconds_for(Work(self._tokens * used * operations, read * weight_bytes(weight)))


def _is_of_a_matrix(weight: Any) -> bool:
    if weight.source.quantised:
        return bool(weight.source.quantised.role != "row_scales")
    return weight.dtype != "float32" and weight.ndim > 1 and min(weight.shape[-2:]) >= _NARROWEST


def _is_plain(weight: Any) -> bool:
    return weight.ndim == 2 and not weight.source.quantised
