"""Loads a model's weights onto a mesh, one at a time, from a checkpoint or at random."""

import ctypes
import dataclasses
import functools
import math
import re
from collections import defaultdict
from collections.abc import Callable, Iterable
from concurrent.futures import ThreadPoolExecutor
from typing import NamedTuple

import jax
import numpy as np
from flax import nnx
from jax.sharding import Mesh

from hybridserve.models.checkpoint import dummy
from hybridserve.models.checkpoint.tensors import Renamed, Tensors, same_values
from hybridserve.models.config import ModelConfig
from hybridserve.models.families import FAMILIES
from hybridserve.models.parts import tensors_in
from hybridserve.models.quantisation import Quantisation, Quantising, Widened, scale_name
from hybridserve.models.weights import Spelling, weight_bytes
from hybridserve.utils.console import log

type ProgressCallback = Callable[[int], None]
"""Called after each weight loads, with its bytes on one device."""

_FLOATS, _INTEGERS = ("float64", "float32", "float16", "bfloat16"), ("int64", "int32")
_READERS = 8
_WORTH_RETURNING = 1 << 20
_HEAD = "lm_head.weight"


@dataclasses.dataclass(frozen=True)
class Naming:
    """How a checkpoint names a module's tensors."""

    bodies: tuple[str, ...]
    """What `{body}` may stand for, in order of preference."""
    unused: str
    """A pattern for the tensors that the module may leave."""


class WeightLoad(NamedTuple):
    param: nnx.Param
    tensors: Tensors
    spelling: Spelling


def naming_of(config: ModelConfig) -> Naming:
    family = FAMILIES[config.family]
    unused = family.UNUSED_TENSORS + (r"|lm_head\.weight" if config.tied_embeddings else "")
    if config.mtp:
        unused += "|" + tensors_in(config.mtp.names.modules, family.BODY_PREFIXES)
    return Naming(family.BODY_PREFIXES, unused)


def body_in(tensors: Tensors, naming: Naming) -> str:
    present = (prefix for prefix in naming.bodies if any(n.startswith(prefix) for n in tensors.shapes))
    return next(present, naming.bodies[0])


def plan_loads(module: nnx.Module, naming: Naming, tensors: Tensors) -> list[WeightLoad]:
    """Matches each parameter with its tensors, and checks their names, shapes and types. It reads no data."""
    body, spelled = body_in(tensors, naming), []
    for param, layer in _params(module):
        spellings = [_filled(spelling, body, layer) for spelling in param.source.spellings]
        found = (spelling for spelling in spellings if any(name in tensors.shapes for name, _ in spelling))
        spelled.append((param, next(found, spellings[0])))
    tensors = _quantised_as_asked(spelled, tensors)
    loads = [WeightLoad(param, tensors, spelling) for param, spelling in spelled]
    _check(loads, tensors, naming.unused)
    return loads


def plan_random_loads(module: nnx.Module, seed: int) -> list[WeightLoad]:
    loads, noise = [], dummy.draw_noise(seed)
    for param, layer in _params(module):
        source, dtype = param.source, param.get_value().dtype
        mean, spread = source.dummy_mean, dummy.QUANTISED_SPREAD if dtype.itemsize == 1 else dummy.SPREAD
        if source.scaling:
            mean = dummy.SPREAD / dummy.QUANTISED_SPREAD
            spread = mean / 10
        spelling = _filled(source.spellings[0], "", layer)
        kinds = {name: (shape, dtype.name, mean, spread) for name, shape in source.stored(spelling).items()}
        loads.append(WeightLoad(param, dummy.RandomTensors(kinds, noise), spelling))
    return loads


def load_weights(loads: list[WeightLoad], mesh: Mesh, progress: ProgressCallback) -> None:
    """Loads the weights. It reads only the shards that this process's devices hold, and each only once."""
    local = {number: d for number, d in enumerate(mesh.devices.flat) if d in mesh.local_devices}
    with ThreadPoolExecutor(_READERS) as readers:
        # The largest go first, so that their temporary copies come and go while little else is in memory.
        for load in sorted(loads, key=lambda load: -math.prod(load.param.source.shape)):
            source = load.param.source
            holders: dict[object, dict[int, jax.Device]] = defaultdict(dict)
            for number, device in local.items():
                holders[source.share_of(number)][number] = device
            sharding = source.sharding(mesh)
            each = readers.map if len(holders) > 1 else map  # a thread only slows a single read
            placed = each(functools.partial(_place, load, sharding.memory_kind), holders.values())
            shards = [shard for copies in placed for shard in copies]
            value = jax.make_array_from_single_device_arrays(source.global_shape, sharding, shards)
            load.param.set_value(value)
            progress(weight_bytes(load.param))
            if weight_bytes(load.param) * len(local) >= _WORTH_RETURNING:
                _return_freed_memory()


def _return_freed_memory() -> None:
    """Has glibc give back the holes that temporary copies leave between weights."""
    if trim := getattr(ctypes.CDLL(None), "malloc_trim", None):
        trim(0)


def _place(load: WeightLoad, memory: str | None, devices: dict[int, jax.Device]) -> list[jax.Array]:
    share = load.param.source.read(load.tensors, load.spelling, min(devices), load.param.get_value().dtype)
    # Waiting keeps one weight in host memory at a time, however far reading could run ahead.
    places = (jax.sharding.make_single_device_sharding(d, memory_kind=memory) for d in devices.values())
    return [jax.device_put(share, place).block_until_ready() for place in places]


def _params(model: nnx.Module) -> list[tuple[nnx.Param, int | None]]:
    """Lists each parameter with the index of its layer."""
    params = ((path, node) for path, node in nnx.iter_graph(model) if isinstance(node, nnx.Param))
    return [(param, next((key for key in path if isinstance(key, int)), None)) for path, param in params]


def _filled(spelling: Spelling, body: str, layer: int | None) -> Spelling:
    return tuple((name.format(body=body, layer=layer), extents) for name, extents in spelling)


def _quantised_as_asked(spelled: list[tuple[nnx.Param, Spelling]], tensors: Tensors) -> Tensors:
    wanted: dict[Quantisation, list[str]] = defaultdict(list)
    for param, spelling in spelled:
        if (scaling := param.source.scaling) and not scaling.quantisation.stored:
            wanted[scaling.quantisation] += [n for n, _ in spelling if tensors.dtypes.get(n) in _FLOATS]
    for quantisation, names in wanted.items():
        tensors = Quantising(tensors, names, quantisation.dtype, quantisation.block)
    return tensors


def _check(loads: list[WeightLoad], tensors: Tensors, unused: str) -> None:
    expected = {
        name: (shape, _stored_types(param.get_value().dtype))
        for param, _, spelling in loads
        for name, shape in param.source.stored(spelling).items()
    }
    if missing := expected.keys() - tensors.shapes.keys():
        raise ValueError(f"The checkpoint lacks {_listed(missing)}.")
    if extra := [name for name in tensors.shapes if name not in expected and not re.fullmatch(unused, name)]:
        raise ValueError(f"The checkpoint has {_listed(extra)}, which its config.json gives no place to.")
    for name, (shape, types) in expected.items():
        if tensors.shapes[name] != shape:
            raise ValueError(
                f"The tensor {name} has shape {tensors.shapes[name]}, but config.json implies {shape}."
            )
        if tensors.dtypes[name] not in types:
            raise ValueError(
                f"The tensor {name} is stored as {tensors.dtypes[name]}, but config.json implies "
                f"{' or '.join(types)}."
            )


def _stored_types(dtype: np.dtype) -> tuple[str, ...]:
    return (dtype.name,) if dtype.itemsize == 1 else _INTEGERS if dtype.kind in "iu" else _FLOATS


def _listed(names: Iterable[str], most: int = 5) -> str:
    names = sorted(names)
    rest = f" and {len(names) - most} more" if len(names) > most else ""
    return f"the tensor{'s' * (len(names) > 1)} {', '.join(names[:most])}{rest}"


def settle_head(config: ModelConfig, tensors: Tensors) -> tuple[ModelConfig, Tensors]:
    """Decides whether the output head is tied to the embedding. Returns the config and tensors to use."""
    if _HEAD not in tensors.shapes:
        return config, tensors
    if config.quantisation and scale_name(_HEAD) in tensors.shapes:  # logits have no quantised product
        tensors = Widened(tensors, _HEAD, config.quantisation.block)
    if not config.tied_embeddings:
        return config, tensors
    embedding = f"{body_in(tensors, naming_of(config))}{config.embedding_name}.weight"
    if embedding not in tensors.shapes:
        names = {embedding if name == _HEAD else name: name for name in tensors.shapes}
        return config, Renamed(tensors, names)
    if same_values(tensors, embedding, tensors, _HEAD):
        return config, tensors
    log.warning(
        f"config.json sets tie_word_embeddings, but the stored {_HEAD} differs from the embedding, so it is "
        "used as the output head, as in transformers. Set tie_word_embeddings to false to say so."
    )
    return dataclasses.replace(config, tied_embeddings=False), tensors
