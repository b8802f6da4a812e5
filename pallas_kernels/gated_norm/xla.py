"""The reference is already plain enough for XLA."""

from hybridserve.pallas_kernels.gated_norm.reference import run

__all__ = ["run"]
