"""A few numbers of a checkpoint's tensors: enough to tell a model from its fine-tune, and quick to read."""

import hashlib
import re
from collections import defaultdict
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor

import numpy as np

from hybridserve.models.checkpoint.loading import WeightLoad
from hybridserve.models.checkpoint.tensors import Tensors
from hybridserve.models.model import Model

_OF_EACH_KIND = 4
"""In a bucket each read fetches a whole file, so not every layer is sampled."""
_ROWS, _COLUMNS = 4, 256
_READERS = 8


def sample_hashes(model: Model, loads: Sequence[WeightLoad]) -> list[tuple[str, str]]:
    """Names and hashes, in the model's order. Neither depends on how the files are cut."""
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
