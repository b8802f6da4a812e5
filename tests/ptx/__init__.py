"""Runs a compiled kernel's PTX in numpy, which checks what Pallas's interpreter replaces or cannot see.

That is the register layouts, `mma`, `ldmatrix`, `cp.async`, inline PTX and the barriers. It follows NVIDIA's
"Parallel Thread Execution ISA", for blocks of one warpgroup, and knows only what our `mma` kernels use.
"""

from tests.ptx.block import Fault, run_kernel
from tests.ptx.instructions import instruction

__all__ = ["Fault", "instruction", "run_kernel"]
