"""A format's config as a list of rules, and the view of its tensors in the common layout."""

import dataclasses
import functools
import re
from collections import defaultdict
from collections.abc import Sequence

import ml_dtypes
import numpy as np

from hybridserve.models.checkpoint.tensors import Computed, Derived, Region, Tensors
from hybridserve.models.quantisation.packings import OPTIONAL_LEAVES, Expected, Module, Packing
from hybridserve.models.quantisation.scheme import (
    FLOATS,
    Quantisation,
    Role,
    Scheme,
    StoredSchemes,
    module_of,
)

EVERY_MODULE = ("",)
"""Patterns that match any name."""


@dataclasses.dataclass(frozen=True)
class Rule:
    """Gives some modules a packing, or with None leaves them plain."""

    packing: Packing | None
    names: frozenset[str] = frozenset()
    patterns: tuple[str, ...] = ()
    """Regular expressions, matched from the start of a name."""

    def matches(self, names: Sequence[str]) -> bool:
        in_patterns = (pattern.match(name) for pattern in self._compiled for name in names)
        return not self.names.isdisjoint(names) or any(in_patterns)

    @functools.cached_property
    def _compiled(self) -> list[re.Pattern[str]]:
        return list(map(re.compile, self.patterns))


@dataclasses.dataclass(frozen=True)
class Rules:
    """The first rule that matches a module decides. A module that none matches is plain."""

    name: str
    rules: tuple[Rule, ...]
    unlisted: Packing | None = None
    """Of a module that the rules leave plain, but whose tensors are packed."""

    def scheme(self, names: Sequence[str]) -> Scheme | None:
        packing = self._packing(names)
        return packing.scheme if packing else None

    def settled(self, tensors: Tensors, bodies: Sequence[str]) -> tuple[Quantisation, Tensors]:
        """A module that is stored in floating point is plain, whatever the rules say.

        They cannot tell: libraries pass over routers, MTP layers and narrow projections without listing them.
        """
        leaves: dict[str, set[str]] = defaultdict(set)
        for name in tensors.shapes:
            module, _, leaf = name.rpartition(".")
            leaves[module].add(leaf)
        schemes, computed, hidden = {}, {}, set()
        for module, present in leaves.items():
            # An n-gram table has a layout of its own, in every format.
            if tensors.dtypes.get(f"{module}.weight") in FLOATS or module.endswith(".ngram_embedding"):
                continue
            name = module_of(module)
            packing = self._packing(_aliases(name, bodies)) or self._packing([name]) or self.unlisted
            if packing is None or present.isdisjoint(packing.leaves):
                continue
            packing = packing.spelled_as(present)
            scheme, shape = _checked(tensors, module, packing)
            schemes[name] = scheme
            hidden |= {f"{module}.{leaf}" for leaf in packing.leaves}
            for role, part in scheme.parts.items():
                read = functools.partial(_read, tensors, module, packing, role)
                computed[f"{module}.weight{part.suffix}"] = Computed(part.shape(shape), part.dtype, read)
        return StoredSchemes(self.name, schemes), Derived(tensors, computed, hidden)

    def _packing(self, names: Sequence[str]) -> Packing | None:
        return next((rule.packing for rule in self.rules if rule.matches(names)), None)


def _aliases(module: str, bodies: Sequence[str]) -> list[str]:
    """A config names modules as transformers does, which may not be as the file does."""
    body = next((body for body in bodies if module.startswith(body)), None)
    return [module] if body is None else [other + module.removeprefix(body) for other in bodies]


def _checked(tensors: Tensors, module: str, packing: Packing) -> tuple[Scheme, tuple[int, ...]]:
    """Checks a module's tensors against each other. Returns its scheme, and the shape of its weight."""
    named = [f"{module}.{leaf}" for leaf in packing.leaves if leaf not in OPTIONAL_LEAVES]
    if missing := [name for name in named if name not in tensors.shapes]:
        raise ValueError(f"The checkpoint lacks the tensor{'s' * (len(missing) > 1)} {', '.join(missing)}.")
    weights, scales, *_ = named
    if len(stored := tensors.shapes[weights]) < 2:
        raise ValueError(f"The tensor {weights} has shape {stored}, which is not that of a matrix.")
    experts, size = stored[:-2], packing.size(*stored[-2:])
    for leaf, expected in packing.expected(*size).items():
        if (name := f"{module}.{leaf}") in tensors.shapes:
            _require(tensors, name, expected, experts)
    scheme = packing.scheme
    if scheme.is_four_bit:
        scheme = dataclasses.replace(scheme, scale_dtype=tensors.dtypes[scales])
    return scheme, (*experts, *size)


def _require(tensors: Tensors, name: str, expected: Expected, experts: tuple[int, ...]) -> None:
    if tensors.dtypes[name] not in expected.dtypes:
        raise ValueError(
            f"The tensor {name} is stored as {tensors.dtypes[name]}, but the quantisation config implies "
            f"{' or '.join(expected.dtypes)}."
        )
    if tensors.shapes[name] not in (shapes := [experts + shape for shape in expected.shapes]):
        raise ValueError(
            f"The tensor {name} has shape {tensors.shapes[name]}, but its weights and the quantisation "
            f"config imply {shapes[0]}."
        )


def _read(tensors: Tensors, module: str, packing: Packing, role: Role, index: Region) -> np.ndarray:
    values = packing.read(Module(tensors, module, index[:-2]), role, *index[-2:])
    return finite_scales(module, values) if role in ("scales", "row_scales") else values


def finite_scales(module: str, values: np.ndarray) -> np.ndarray:
    if not _are_finite(values):
        raise ValueError(f"{module} has a scale that is NaN or infinite, so the checkpoint is damaged.")
    return values


def _are_finite(values: np.ndarray) -> bool:
    """It compares bits, which is far faster than NumPy's test for narrow floats."""
    bits = f"u{values.itemsize}"
    magnitudes = values.view(bits) & np.iinfo(bits).max >> 1
    return bool(magnitudes.max(initial=0) <= ml_dtypes.finfo(values.dtype).max.view(bits))
