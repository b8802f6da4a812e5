"""Seeded agent traffic, replayed on the real scheduler and cache with no model."""
