"""The prefix cache's bookkeeping: plain Python on integers, with no tensors."""
