"""What passes between the engine and a model: cache declarations one way, a batch the other."""

import dataclasses
from typing import Literal

import jax
import numpy as np
from jaxtyping import Array, Int

from hybridserve.pallas_kernels.dispatch import Kernels
from hybridserve.pallas_kernels.rows import PageTable, Rows, StateSlots

type LayerPools = dict[str, Array]
type Pools = list[LayerPools]


@dataclasses.dataclass(frozen=True)
class Cache:
    """One pool that a layer needs: pages that grow with a sequence, or one fixed state for it."""

    kind: Literal["paged", "state"]
    shape: tuple[int, ...]
    """Of one page or one slot."""
    dtype: str

    @property
    def nbytes(self) -> int:
        return int(np.prod(self.shape)) * np.dtype(self.dtype).itemsize


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Batch:
    tokens: Int[Array, "T"]
    positions: Int[Array, "T"]
    rows: Rows
    table: PageTable
    slots: StateSlots
    kernels: Kernels = dataclasses.field(metadata={"static": True})
