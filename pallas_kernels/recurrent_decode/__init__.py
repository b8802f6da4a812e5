"""A linear recurrence for decode rows: each state is read once and written once, by slot.

See `linear_recurrence` for the arguments. Only the first R tokens are looked at, and `out` has R entries.
"""

from hybridserve.pallas_kernels.common import linear_recurrence
from hybridserve.pallas_kernels.common.examples import Scenario
from hybridserve.pallas_kernels.common.op import Op, Work
from hybridserve.pallas_kernels.common.shapes import RecurrentShape


def _work(shape: RecurrentShape, scenario: Scenario) -> Work:
    return Work(*linear_recurrence.least_work(shape, scenario.of_kind("decode")))


OP = Op("recurrent_decode", linear_recurrence.example, _work, serves=("decode",))
