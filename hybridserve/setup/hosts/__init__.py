"""How several hosts find each other, prove that they belong together, and agree on one model."""
