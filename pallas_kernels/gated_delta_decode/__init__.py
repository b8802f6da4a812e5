"""The gated delta rule for decode rows: each state is read once and written once, by slot.

See `gated_delta` for the arguments. Only the first R tokens are looked at, and `out` has R entries.
"""

from hybridserve.pallas_kernels import gated_delta
from hybridserve.pallas_kernels.examples import Scenario
from hybridserve.pallas_kernels.op import Op, Work
from hybridserve.pallas_kernels.shapes import DeltaShape


def _work(shape: DeltaShape, scenario: Scenario) -> Work:
    return Work(*gated_delta.least_work(shape, scenario.of_kind("decode")))


OP = Op("gated_delta_decode", gated_delta.example, _work, serves=("decode",))
