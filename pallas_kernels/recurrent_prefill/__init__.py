"""A linear recurrence for prefill rows, a chunk at a time on the matrix units, with snapshots.

See `linear_recurrence` for the arguments. Decode rows and their slots are left alone.
"""

from hybridserve.pallas_kernels.common import linear_recurrence
from hybridserve.pallas_kernels.common.examples import Scenario
from hybridserve.pallas_kernels.common.op import Op, Work
from hybridserve.pallas_kernels.common.shapes import RecurrentShape


def _work(shape: RecurrentShape, scenario: Scenario) -> Work:
    return Work(*linear_recurrence.least_work(shape, scenario.of_kind("prefill")))


OP = Op("recurrent_prefill", linear_recurrence.example, _work, serves=("prefill",))
