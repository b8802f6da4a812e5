"""Tools for working on hybridserve. They are not installed with it."""
