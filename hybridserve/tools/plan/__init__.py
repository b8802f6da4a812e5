"""What a model needs of an accelerator, and what it would give, from its config alone."""
