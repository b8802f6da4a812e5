"""What the commands `audit`, `plan`, `bench`, `convert` and `generate` do."""
