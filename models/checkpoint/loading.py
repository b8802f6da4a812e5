"""Loads a model's weights onto a mesh, one at a time, from a checkpoint or at random."""

import ctypes
import dataclasses
import functools
import math
import re
from collections import defaultdict
from collections.abc import Callable, Collection, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from typing import NamedTuple

import jax
import numpy as np
from flax import nnx
from jax.sharding import Mesh

from hybridserve.models.checkpoint import dummy
from hybridserve.models.checkpoint.kv_scales import KV_SCALE, first_kv_scale, with_kv_scales
from hybridserve.models.checkpoint.tensors import (
    ACTIVATION_SCALES,
    Derived,
    Renamed,
    Tensors,
    same_values,
    single_value,
)
from hybridserve.models.config import ModelConfig
from hybridserve.models.families import FAMILIES
from hybridserve.models.parts import tensors_in
from hybridserve.models.quantisation import SIDE_FILES
from hybridserve.models.quantisation.blocks import Quantising
from hybridserve.models.quantisation.scheme import FLOATS, FP8, Quantisation, Scheme, module_of
from hybridserve.models.quantisation.widening import widened
from hybridserve.models.weights import Spelling, weight_bytes
from hybridserve.utils.console import log

type ProgressCallback = Callable[[int], None]
"""Called after each weight loads, with its bytes on one device."""

_INTEGERS, _BYTES = ("int64", "int32"), (FP8, "int8", "uint8")
_READERS = 8
_WORTH_RETURNING = 1 << 20
HEAD = "lm_head.weight"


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


def body_in(names: Collection[str], naming: Naming) -> str:
    present = (prefix for prefix in naming.bodies if any(name.startswith(prefix) for name in names))
    return next(present, naming.bodies[0])


def spellings_in(
    module: nnx.Module, body: str, names: Collection[str]
) -> Iterator[tuple[nnx.Param, list[Spelling], int]]:
    """Each parameter, its spellings filled in, and the index of the one that these names have, or else 0."""
    for param, layer in _params(module):
        spellings = [_filled(spelling, body, layer) for spelling in param.source.spellings]
        found = (at for at, spelling in enumerate(spellings) if any(name in names for name, _ in spelling))
        yield param, spellings, next(found, 0)


def plan_loads(
    module: nnx.Module, naming: Naming, tensors: Tensors, quantisation: Quantisation | None = None
) -> list[WeightLoad]:
    """Matches each parameter with its tensors, and checks their names, shapes and types. It reads no weight.

    `tensors` and `quantisation` are as `settle` gives them.
    """
    found = spellings_in(module, body_in(tensors.shapes, naming), tensors.shapes)
    spelled = [(param, spellings[chosen]) for param, spellings, chosen in found]
    tensors = with_kv_scales(tensors, (name for _, spelling in spelled for name, _ in spelling))
    tensors = _quantised_as_asked(spelled, tensors)
    if quantisation:
        tensors = _widened_as_asked(spelled, tensors, quantisation)
    loads = [WeightLoad(param, tensors, spelling) for param, spelling in spelled]
    _check(loads, tensors, naming.unused)
    return loads


def plan_random_loads(module: nnx.Module, seed: int) -> list[WeightLoad]:
    loads, noise = [], dummy.draw_noise(seed)
    for param, layer in _params(module):
        source, kind = param.source, (param.get_value().dtype.name, param.source.dummy_mean, dummy.SPREAD)
        if source.quantised:
            kind = dummy.distribution(source.quantised.scheme, source.quantised.role)
        spelling = _filled(source.spellings[0], "", layer)
        kinds = {name: (shape, *kind) for name, shape in source.stored(spelling).items()}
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
    wanted: dict[Scheme, list[str]] = defaultdict(list)
    for param, spelling in spelled:
        if (part := param.source.quantised) and part.role == "weights" and not part.scheme.stored:
            wanted[part.scheme] += [name for name, _ in spelling if tensors.dtypes.get(name) in FLOATS]
    for scheme, names in wanted.items():
        assert scheme.block
        tensors = Quantising(tensors, names, scheme.dtype, scheme.block)
    return tensors


def _widened_as_asked(
    spelled: list[tuple[nnx.Param, Spelling]], tensors: Tensors, quantisation: Quantisation
) -> Tensors:
    """Widens the quantised weights of routers, embeddings and the like, which are used as plain numbers."""
    plain = (s for param, s in spelled if not param.source.quantised and param.get_value().dtype.itemsize > 1)
    names = [name for spelling in plain for name, _ in spelling if tensors.dtypes.get(name) in _BYTES]
    found = ((name, quantisation.scheme([module_of(name)])) for name in names)
    schemes = {name: scheme for name, scheme in found if scheme and scheme.stored}
    if grouped := [name for name, scheme in schemes.items() if not scheme.has_matmul]:
        log.info(
            f"No kernel takes 8-bit integers in groups, so {listed(grouped, 1)} will be dequantised, "
            "to the size of plain weights."
        )
    return widened(tensors, schemes)


def _check(loads: list[WeightLoad], tensors: Tensors, unused: str) -> None:
    expected = {
        name: (shape, stored_types(param.get_value().dtype))
        for param, _, spelling in loads
        for name, shape in param.source.stored(spelling).items()
    }
    if missing := expected.keys() - tensors.shapes.keys():
        raise ValueError(f"The checkpoint lacks {listed(missing)}{_in_their_place(missing, tensors)}.")
    left = (name for name in tensors.shapes if name not in expected and not ACTIVATION_SCALES.fullmatch(name))
    if not first_kv_scale(expected):  # the cache is not in FP8
        unused += f"|{KV_SCALE.pattern}"
    if extra := [name for name in left if not (re.fullmatch(unused, name) or _is_zero_bias(tensors, name))]:
        plain = (name for name, (_, types) in expected.items() if types == FLOATS)
        if packed := min((name for name in plain if tensors.dtypes[name] in _BYTES), default=None):
            raise ValueError(f"{_uncovered(f'{packed} in {tensors.dtypes[packed]}')}.")
        raise ValueError(f"The checkpoint has {listed(extra)}, which its config.json gives no place to.")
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


def _is_zero_bias(tensors: Tensors, name: str) -> bool:
    """AutoGPTQ gives such a bias to every projection that has none."""
    is_bias = name.endswith(".bias") and tensors.dtypes[name] in FLOATS
    return is_bias and not tensors.read(name, tuple(map(range, tensors.shapes[name]))).any()


def _in_their_place(missing: Iterable[str], tensors: Tensors) -> str:
    """Names a packed weight that the quantisation config does not account for."""
    modules = {name.removesuffix(".weight") for name in missing}
    found = (n for n in tensors.shapes if n.rpartition(".")[0] in modules and tensors.dtypes[n] not in FLOATS)
    name = min(found, default=None)
    return f". {_uncovered(name)}" if name else ""


def _uncovered(tensor: str) -> str:
    return (
        f"The weights look quantised: there is {tensor}, but no quantisation config covers that module. "
        f"It would be quantization_config in config.json, or a file beside it: {' or '.join(SIDE_FILES)}"
    )


def stored_types(dtype: np.dtype) -> tuple[str, ...]:
    return (dtype.name,) if dtype.itemsize == 1 else _INTEGERS if dtype.kind in "iu" else FLOATS


def listed(names: Iterable[str], most: int = 5) -> str:
    names = sorted(names)
    rest = f" and {len(names) - most} more" if len(names) > most else ""
    return f"the tensor{'s' * (len(names) > 1)} {', '.join(names[:most])}{rest}"


def settle(config: ModelConfig, tensors: Tensors) -> tuple[ModelConfig, Tensors]:
    """Decides what only the tensors can tell. Returns the config, and the tensors in the common layout."""
    if config.quantisation:
        quantisation, tensors = config.quantisation.settled(tensors, naming_of(config).bodies)
        config = dataclasses.replace(config, quantisation=quantisation)
    if unused := min(filter(ACTIVATION_SCALES.fullmatch, tensors.shapes), default=None):
        log.info(f"The checkpoint's scales of activations, such as {unused}, go unused.")
    if not config.kv_scales and first_kv_scale(tensors.shapes):  # not every config declares them
        config = dataclasses.replace(config, kv_scales="FP8")
    return _settle_head(*_settle_tables(config, tensors))


def _settle_tables(config: ModelConfig, tensors: Tensors) -> tuple[ModelConfig, Tensors]:
    """N-gram tables may be in FP8 whatever the config says."""
    tables = [name for name in tensors.shapes if name.endswith(".ngram_embedding.weight")]
    in_fp8 = any(tensors.dtypes[name] == FP8 for name in tables)
    scales = [f"{name}_scale" for name in tables if f"{name}_scale" in tensors.shapes]
    tensors = Derived(tensors, {name: single_value(tensors, name) for name in scales}) if scales else tensors
    return dataclasses.replace(config, fp8_tables=in_fp8), tensors


def _settle_head(config: ModelConfig, tensors: Tensors) -> tuple[ModelConfig, Tensors]:
    """Decides whether the output head is tied to the embedding."""
    if HEAD not in tensors.shapes or not config.tied_embeddings:
        return config, tensors
    embedding = f"{body_in(tensors.shapes, naming_of(config))}{config.embedding_name}.weight"
    if embedding not in tensors.shapes:
        if config.quantisation and tensors.dtypes[HEAD] in _BYTES:
            scheme = config.quantisation.scheme([module_of(HEAD)])
            tensors = widened(tensors, {HEAD: scheme} if scheme else {})
        names = {embedding if name == HEAD else name: name for name in tensors.shapes}
        return config, Renamed(tensors, names)
    if same_values(tensors, embedding, tensors, HEAD):
        return config, tensors
    log.warning(
        f"config.json sets tie_word_embeddings, but the stored {HEAD} differs from the embedding, so it is "
        "used as the output head, as in transformers. Set tie_word_embeddings to false to say so."
    )
    return dataclasses.replace(config, tied_embeddings=False), tensors
