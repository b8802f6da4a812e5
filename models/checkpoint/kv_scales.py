"""Finds the scales of an FP8 cache in a checkpoint. A key is its FP8 value times `k_scale`; values alike."""

import math
import re
from collections.abc import Iterable

import numpy as np

from hybridserve.models.checkpoint.tensors import Computed, Derived, Tensors, single_value
from hybridserve.utils.console import log

KV_SCALE = re.compile(r"(.*)\.([kv])_scale")

_ONE = Computed((1,), "float32", lambda _: np.ones(1, np.float32))


def first_kv_scale(names: Iterable[str]) -> str | None:
    return min(filter(KV_SCALE.fullmatch, names), default=None)


def with_kv_scales(tensors: Tensors, wanted: Iterable[str]) -> Tensors:
    """Shows each scale in `wanted` on its attention module, with the shape (1,). A missing one is 1.

    That is where compressed-tensors stores it. ModelOpt stores it on `k_proj` or `v_proj`.
    """
    stored: dict[str, str | None] = {}
    for name in filter(KV_SCALE.fullmatch, wanted):
        spellings = name, KV_SCALE.sub(r"\1.\2_proj.\2_scale", name)
        stored[name] = next((spelling for spelling in spellings if spelling in tensors.shapes), None)
    if missing := [name for name, found in stored.items() if found is None]:
        log.info(f"The checkpoint lacks {len(missing)} KV scales, such as {missing[0]}, so those are 1.")
    scales = {name: _checked(tensors, found) if found else _ONE for name, found in stored.items()}
    return Derived(tensors, scales, hidden=set(filter(None, stored.values()))) if scales else tensors


def _checked(tensors: Tensors, name: str) -> Computed:
    advice = "With a 16-bit kv_cache_dtype it would go unused."
    try:
        scale = single_value(tensors, name)
    except ValueError as error:
        raise ValueError(f"{error} {advice}") from error
    if not 0 < (value := float(scale.read((range(1),))[0])) < math.inf:
        raise ValueError(f"The KV scale {name} is {value}, but must be positive and finite. {advice}")
    return scale
