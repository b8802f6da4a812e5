"""Flax models: shared layers, one short file per family, and checkpoint loading."""
