"""Requests, the scheduler and the step loop."""
