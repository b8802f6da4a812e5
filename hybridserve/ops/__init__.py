"""The engine's kernels as functions of plain arrays."""
