"""`hybridserve plan`: estimates a model's memory and speed on an accelerator, from its config alone."""
