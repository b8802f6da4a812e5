"""The parts of `scripts/check-device`. Start at `stages.py`, which says what each of its runs does."""
