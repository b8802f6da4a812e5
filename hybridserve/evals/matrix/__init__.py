"""Former paths, until their last importers have moved."""
