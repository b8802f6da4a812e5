"""The grouped MLP's arguments."""

from typing import NamedTuple

from hybridserve.pallas_kernels.grouped_matmul.operands import Matrix, Nonlinearity


class Mlps(NamedTuple):
    """One MLP for each group."""

    gate_up: Matrix
    down: Matrix
    nonlinearity: Nonlinearity
