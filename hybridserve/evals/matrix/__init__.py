"""Runs one suite under several configurations, and holds each to the cold run."""
