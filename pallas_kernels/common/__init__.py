"""What the ops share: their contract, the choice of a back end, and each back end's helpers."""
