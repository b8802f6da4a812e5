"""Benchmarks, and descriptions of the machine that they ran on."""
