"""The gated delta rule for prefill rows, a chunk at a time on the matrix units, with snapshots.

See `gated_delta` for the arguments. Decode rows and their slots are left alone.
"""

from hybridserve.pallas_kernels import gated_delta
from hybridserve.pallas_kernels.examples import Scenario
from hybridserve.pallas_kernels.op import Op, Work
from hybridserve.pallas_kernels.shapes import DeltaShape


def _work(shape: DeltaShape, scenario: Scenario) -> Work:
    return Work(*gated_delta.least_work(shape, scenario.of_kind("prefill")))


OP = Op("gated_delta_prefill", gated_delta.example, _work, serves=("prefill",))
