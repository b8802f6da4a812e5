"""Checkpoints: finding their files, reading their formats, and loading their tensors into a model."""
