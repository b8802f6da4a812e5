"""Fills a model's weights on a device, one at a time, from files or at random."""

import dataclasses
import re
from collections.abc import Callable, Iterable
from typing import NamedTuple

import jax
import numpy as np
from flax import nnx

from hybridserve.models.checkpoint import TensorFiles
from hybridserve.models.config import ModelConfig
from hybridserve.models.families import FAMILIES

type Progress = Callable[[int], None]
"""Is told the bytes of each weight as it arrives."""

type _Expected = dict[str, tuple[tuple[int, ...], tuple[str, ...]]]
"""By name, each tensor's shape and the types that it may have."""

_FLOATS, _INTEGERS = ("F64", "F32", "F16", "BF16"), ("I64", "I32")


@dataclasses.dataclass(frozen=True)
class Naming:
    """How a checkpoint names a module's tensors."""

    bodies: tuple[str, ...]
    """What `{body}` may stand for, in order of preference."""
    unused: str
    """A pattern for the tensors that the module may leave."""


class Load(NamedTuple):
    param: nnx.Param
    files: TensorFiles
    names: list[str]


def naming_of(config: ModelConfig) -> Naming:
    family = FAMILIES[config.family]
    return Naming(
        family.BODY_PREFIXES, family.UNUSED_TENSORS + (r"|lm_head\.weight" if config.tied_embeddings else "")
    )


def weight_bytes(model: nnx.Module) -> int:
    return sum(leaf.size * leaf.dtype.itemsize for leaf in jax.tree.leaves(model))


def plan_loads(module: nnx.Module, naming: Naming, files: TensorFiles) -> list[Load]:
    """Checks every name and shape, and reads no tensor."""
    present = (prefix for prefix in naming.bodies if any(n.startswith(prefix) for n in files.shapes))
    body = next(present, naming.bodies[0])
    loads: list[Load] = []
    expected: _Expected = {}
    for param, layer in _params(module):
        tensors = {name.format(body=body, layer=layer): shape for name, shape in param.source.tensors}
        types = _INTEGERS if param.get_value().dtype == np.int32 else _FLOATS
        expected |= {name: (shape, types) for name, shape in tensors.items()}
        loads.append(Load(param, files, list(tensors)))
    _check(expected, files, naming.unused)
    return loads


def load_weights(loads: list[Load], device: jax.Device, progress: Progress) -> None:
    for param, files, names in loads:
        _place(param, [files.read(name) for name in names], device, progress)


def randomise_weights(model: nnx.Module, seed: int, device: jax.Device, progress: Progress) -> None:
    rng = np.random.default_rng(seed)
    # Drawing billions of numbers takes minutes. Repeating a run of prime length leaves no two rows alike.
    noise = 0.02 * rng.standard_normal(1_000_003, np.float32)
    for param, _ in _params(model):
        shape = param.source.joined_shape
        run = np.roll(noise, rng.integers(len(noise)))[: np.prod(shape)] + param.source.dummy_mean
        _place(param, [np.resize(run.astype(param.get_value().dtype), shape)], device, progress)


def _params(model: nnx.Module) -> list[tuple[nnx.Param, int | None]]:
    """Each parameter, with the index of its layer."""
    return [
        (node, next((key for key in path if isinstance(key, int)), None))
        for path, node in nnx.iter_graph(model)
        if isinstance(node, nnx.Param)
    ]


def _place(param: nnx.Param, parts: list[np.ndarray], device: jax.Device, progress: Progress) -> None:
    array = param.source.assemble(parts, param.get_value().dtype)
    # Waiting keeps one weight in host memory at a time, however far reading could run ahead.
    param.set_value(jax.device_put(array, device).block_until_ready())
    progress(array.nbytes)


def _check(expected: _Expected, files: TensorFiles, unused: str) -> None:
    if missing := expected.keys() - files.shapes.keys():
        raise ValueError(f"The checkpoint lacks {_listed(missing)}.")
    if extra := [name for name in files.shapes if name not in expected and not re.fullmatch(unused, name)]:
        raise ValueError(f"The checkpoint has {_listed(extra)}, which its config.json gives no place to.")
    for name, (shape, types) in expected.items():
        if files.shapes[name] != shape:
            raise ValueError(
                f"The tensor {name} has shape {files.shapes[name]}, but config.json implies {shape}."
            )
        if files.dtypes[name] not in types:
            raise ValueError(f"The tensor {name} is stored as {files.dtypes[name]}, which is not supported.")


def _listed(names: Iterable[str], most: int = 5) -> str:
    names = sorted(names)
    rest = f" and {len(names) - most} more" if len(names) > most else ""
    return f"the tensor{'s' * (len(names) > 1)} {', '.join(names[:most])}{rest}"
