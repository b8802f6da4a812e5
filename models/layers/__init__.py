"""Layers that families share. Each takes the name under which a checkpoint stores it."""
