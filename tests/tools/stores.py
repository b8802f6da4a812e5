from hybridserve.setup import tiers
from hybridserve.tiers.stores import open_store


def stand_in_for_stores(monkeypatch, folder):
    """Any location opens `folder`, so a URL needs no server. Returns the list of those that are asked for."""
    locations = []

    def open_folder(location, **limits):
        locations.append(location)
        return open_store(str(folder), **limits)

    monkeypatch.setattr(tiers, "open_store", open_folder)
    return locations
