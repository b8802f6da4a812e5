"""Cache-free float64 references. They import nothing from `hybridserve`, so they share no bug with it."""
