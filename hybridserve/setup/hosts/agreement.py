"""Checks that all hosts have the same options, model and devices. Otherwise their collectives would hang."""

import dataclasses
import hashlib
import importlib.metadata
import json
import re
from collections import defaultdict
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import jax
import numpy as np

from hybridserve.models.checkpoint.loading import WeightLoad
from hybridserve.models.checkpoint.tensors import Tensors
from hybridserve.models.config import ModelConfig
from hybridserve.models.model import Model
from hybridserve.models.weights import weights_of
from hybridserve.options import HOST_OPTIONS, EngineOptions
from hybridserve.pallas_kernels.common.dispatch import Kernels
from hybridserve.runner.hosts.job import Job
from hybridserve.runner.packing import Sizes

_MAY_DIFFER = (
    *HOST_OPTIONS,
    *("gpu_memory_utilization", "kv_cache_memory_bytes", "tokenizer", "chat_template", "generation_config"),
    "hicache_storage",  # only host 0 opens it, and a refusal would print its password
)
_LONGEST_SHOWN = 200


def agree_on_settings(job: Job, config: ModelConfig, options: EngineOptions) -> None:
    """Compares versions, options and configs, but not paths. It must come before JAX claims devices."""
    if job.size == 1:
        return
    settings = {name: value for name, value in _fields(options).items() if name not in _MAY_DIFFER}
    settings["speculative_config"] = options.speculation and dataclasses.replace(
        options.speculation, model=None
    )
    installed = next(iter(importlib.metadata.distributions(name="hybridserve")), None)
    _require_same(
        job,
        {
            "hybridserve's version": installed and installed.version,
            "JAX's version": jax.__version__,
            **settings,
            **{f"the model's {name}": value for name, value in _fields(config).items()},
        },
    )


def agree_on_weights(job: Job, model: Model, loads: Sequence[WeightLoad]) -> None:
    """Compares the weights' shapes, and samples too, since a model and its fine-tune have the same shapes."""
    if job.size == 1:
        return
    shapes = [(weight.source.global_shape, weight.get_value().dtype.name) for weight in weights_of(model)]
    _require_same(
        job,
        {
            "whether the vision tower can be loaded": bool(model.vision),
            "the hash of the weights' shapes": hashlib.sha256(repr(shapes).encode()).hexdigest()[:12],
        },
    )
    first, *others = job.gather(sample_hashes(model, loads))
    for rank, other in enumerate(others, 1):
        for (name, ours), (_, theirs) in zip(first, other, strict=False):
            if ours != theirs:
                job.refuse(f"Hosts 0 and {rank} hold different weights: {name} differs.")


def agree_on_devices(job: Job, device: jax.Device, sizes: Sizes, kernels: Kernels) -> Sizes:
    """Compares devices and kernels, and returns the sizes that fit the host with the least memory."""
    backends = {
        f"the kernel for {c.op.name} at {c.shape}": ", ".join(map(str, [c.backend, *c.backend.tiles]))
        for c in kernels.choices
    }
    _require_same(job, {"the kind of device": device.device_kind, **backends})
    local = [sizes.num_pages, sizes.num_slots, sizes.buckets.max_rows, sizes.buckets.max_tokens]
    pages, slots, rows, tokens = map(min, zip(*job.gather(local), strict=True))
    buckets = dataclasses.replace(sizes.buckets, max_rows=rows, max_tokens=tokens)
    return dataclasses.replace(sizes, num_pages=pages, num_slots=slots, buckets=buckets)


def _require_same(job: Job, facts: dict[str, Any]) -> None:
    first, *others = job.gather({name: json.dumps(value, default=_plain) for name, value in facts.items()})
    for rank, other in enumerate(others, 1):
        for name in first | other:
            if (ours := first.get(name, "")) != (theirs := other.get(name, "")):
                short = len(ours + theirs) <= _LONGEST_SHOWN
                values = f": {ours or 'none'} and {theirs or 'none'}" * short
                job.refuse(f"Hosts 0 and {rank} differ in {name}{values}.")


def _plain(value: Any) -> Any:
    """A value's JSON form. Sets are sorted, since their order changes from process to process."""
    if dataclasses.is_dataclass(value):
        return _fields(value)
    return sorted(value) if isinstance(value, set | frozenset) else str(value)


def _fields(value: Any) -> dict[str, Any]:
    return {field.name: getattr(value, field.name) for field in dataclasses.fields(value)}


_OF_EACH_KIND = 4
"""How many layers of each kind of tensor are sampled. In object storage, a read fetches a whole file."""
_ROWS, _COLUMNS = 4, 256
_READERS = 8


def sample_hashes(model: Model, loads: Sequence[WeightLoad]) -> list[tuple[str, str]]:
    """The names and hashes of a sample of tensors. Neither depends on how the checkpoint is sharded."""
    found = [(load.tensors, name) for load in loads for name in load.param.source.stored(load.spelling)]
    if model.vision and loads:
        target = loads[0].tensors
        found += [(target, name) for name in sorted(target.shapes) if name.startswith(model.vision.name)]
    kinds: dict[tuple[int, str], list[tuple[Tensors, str]]] = defaultdict(list)
    for tensors, name in found:
        kinds[id(tensors), re.sub(r"\d+", "", name)].append((tensors, name))
    chosen = [
        alike[at]
        for alike in kinds.values()
        for at in np.unique(np.linspace(0, len(alike) - 1, _OF_EACH_KIND).astype(int))
    ]
    with ThreadPoolExecutor(_READERS) as readers:
        return list(readers.map(lambda pair: (pair[1], _hash_of_middle(*pair)), chosen))


def _hash_of_middle(tensors: Tensors, name: str) -> str:
    shape = tensors.shapes[name]
    lengths = [*[1] * len(shape), _ROWS, _COLUMNS][2:]
    index = tuple(range(size // 2, size)[:length] for size, length in zip(shape, lengths, strict=True))
    return hashlib.sha256(np.asarray(tensors.read(name, index), np.float64).tobytes()).hexdigest()[:12]
