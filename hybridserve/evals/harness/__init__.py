"""Runs lm-eval's tasks on the engine. Importing `model` registers it with lm-eval as "hybridserve"."""
