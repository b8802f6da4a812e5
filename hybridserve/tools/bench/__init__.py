"""The benchmarks of `hybridserve bench`."""
