"""The code behind the commands `audit`, `plan`, `bench`, `convert` and `generate` (in `batch`)."""
