"""The gates before a state update and the norm after it in plain JAX, for a back end that fuses neither."""

from collections.abc import Callable

from jaxtyping import Array

from hybridserve.pallas_kernels.common.gates import GatedNorm, Gates
from hybridserve.pallas_kernels.common.rows import Rows, StateSlots
from hybridserve.pallas_kernels.common.states import StatePool


def unfused(
    update: Callable[..., tuple[StatePool, Array]],
    pool: StatePool,
    q: Array,
    k: Array,
    v: Array,
    gates: Gates,
    norm: GatedNorm | None,
    rows: Rows,
    slots: StateSlots,
) -> tuple[StatePool, Array]:
    """`update` takes `linear_recurrence`'s arguments, with one token for each row."""
    num_rows = len(rows.starts)
    q, k, v, gates = q[:num_rows], k[:num_rows], v[:num_rows], gates.head(num_rows)
    pool, out = update(pool, q, k, *gates.applied(v), rows, slots)
    out = gates.with_skip(out, v)
    return pool, norm(out) if norm else out
