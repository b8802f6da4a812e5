"""The engine, which sees only tokens: requests, the scheduler, and the step loop with its thread."""
