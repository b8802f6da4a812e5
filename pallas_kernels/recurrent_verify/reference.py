"""The recurrence itself, token by token, through both windows."""

from jaxtyping import Array

from hybridserve.pallas_kernels.common import linear_recurrence
from hybridserve.pallas_kernels.common.gates import Gates
from hybridserve.pallas_kernels.common.recurrence import scan_windows
from hybridserve.pallas_kernels.common.rows import Windows
from hybridserve.pallas_kernels.common.states import StatePool


def run(
    pool: StatePool, q: Array, k: Array, v: Array, gates: Gates, windows: Windows
) -> tuple[StatePool, Array]:
    pool, out = scan_windows(linear_recurrence.step, pool, (q, k, *gates.applied(v)), windows)
    return pool, gates.with_skip(out, v)[:, out.shape[1] // 2 :]
