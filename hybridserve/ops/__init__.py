"""The engine's kernels as functions of plain arrays.

Each takes `kernels`. With "auto", a GPU or TPU runs the Pallas kernel and a CPU runs XLA. If the kernel
cannot take the shapes, that is an error, and "xla" runs anywhere. On a CPU, "gpu", "gpu-mma" and "tpu" run
those kernels in Pallas's interpreter.
"""

from hybridserve.ops.attention import paged_attention
from hybridserve.ops.convolution import causal_conv1d
from hybridserve.ops.recurrences import gated_delta_rule, kda, mamba2

__all__ = ["causal_conv1d", "gated_delta_rule", "kda", "mamba2", "paged_attention"]
