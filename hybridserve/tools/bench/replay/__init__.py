"""Replays a trace through the real scheduler and cache, with no device, and counts the tokens prefilled."""
