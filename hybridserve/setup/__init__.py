"""From the options to a running engine: devices, memory, compiling, kernel checks and tiers."""
