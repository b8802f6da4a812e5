"""An inference engine for hybrid models, in JAX and Pallas."""
