"""The store of responses."""

import tracemalloc

import pytest

from hybridserve.server.errors import ApiError
from hybridserve.server.responses_api.store import ResponseStore, item_id, new_response_id


def add(store, key, given, reply=b"reply"):
    response_id = new_response_id()
    store.add(key, response_id, b"{}", given, {item_id("msg", response_id, 0): reply})
    return response_id


def holds(store, key, response_id):
    try:
        return store.response(key, response_id) == b"{}"
    except ApiError:
        return False


@pytest.mark.parametrize("resends", [False, True])
def test_a_long_conversation_takes_memory_in_proportion_and_the_size_counts_it(resends):
    store, sizes, last = ResponseStore(1 << 30), [], None
    tracemalloc.start()
    try:
        for turn in range(200):
            earlier = store.conversation(b"", last) if last else []
            earlier = [bytes(bytearray(item)) for item in earlier] if resends else earlier
            last = add(store, b"", [*earlier, b"%200d" % turn])
            sizes.append(store.size)
        del earlier
        used, _ = tracemalloc.get_traced_memory()
    finally:
        tracemalloc.stop()
    assert sizes[-1] == 200 * sizes[0]
    assert store.size / 2 < used <= store.size


def test_a_conversation_outlives_its_earlier_responses_and_goes_with_its_last():
    store = ResponseStore(1 << 20)
    first = add(store, b"", [b"a"], b"b")
    branches = [add(store, b"", [*store.conversation(b"", first), item], b"z") for item in (b"c", b"d")]
    store.delete(b"", first)
    store.delete(b"", branches[0])
    assert store.conversation(b"", branches[1]) == [b"a", b"b", b"d", b"z"]
    assert store.item(b"", item_id("msg", first, 0)) is None
    assert store.item(b"", item_id("msg", branches[1], 0)) == b"z"
    store.delete(b"", branches[1])
    assert store.size == 0


def test_a_key_that_floods_the_store_loses_its_own_least_recently_used():
    store = ResponseStore(100_000)
    quiet = [add(store, b"alice", [b"%10000d" % index]) for index in range(4)]
    used, unused = add(store, b"bob", [b"used"]), add(store, b"bob", [b"unused"])
    for index in range(50):
        add(store, b"bob", [b"%10000d" % index])
        assert holds(store, b"bob", used) and store.size <= store.capacity
    assert not holds(store, b"bob", unused)
    assert not holds(store, b"bob", add(store, b"bob", [b"x" * 100_000]))
    assert all(holds(store, b"alice", response_id) for response_id in quiet)
