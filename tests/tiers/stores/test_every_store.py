import contextlib
import os
import uuid
from concurrent.futures import ThreadPoolExecutor

import pytest

from hybridserve.tiers.stores import redacted
from tests.tiers import servers
from tests.tiers.servers import PASSWORD
from tests.tiers.stores.helpers import (
    SECRETS,
    assert_every_call_fails,
    assert_works_again,
    key,
    new_keys,
    opened,
    python,
    refusal,
)

slow = pytest.mark.slow
REMOTE = [pytest.param(name, marks=slow) for name in ("s3", "redis", "mooncake")]


@pytest.fixture(scope="class", params=["folder", "memory", *REMOTE])
def location(request):
    in_memory = contextlib.nullcontext(f"memory://{uuid.uuid4().hex}")
    with in_memory if request.param == "memory" else servers.STORES[request.param]() as location:
        yield location


@pytest.fixture(scope="class")
def store(location):
    with opened(location) as store:
        yield store


class TestEveryStore:
    def test_values_come_back_in_the_order_asked(self, store):
        names = new_keys(4)
        values = [b"small", None, b"", os.urandom(3_000_000)]
        for name, value in zip(names, values, strict=True):
            if value is not None:
                store.put(name, value)
        assert store.get([*names, names[0]]) == [*values, values[0]]
        assert store.has([*names, names[0]]) == [True, False, True, True, True]
        assert store.has([]) == store.get([]) == []
        assert not any(secret in store.name for secret in SECRETS)

    def test_a_long_batch_keeps_its_order(self, store):
        names = new_keys(40)
        for name in names[::13]:
            store.put(name, name.encode())
        assert store.get(names) == [name.encode() if name in names[::13] else None for name in names]

    def test_put_replaces_and_delete_removes(self, store):
        (name,) = new_keys(1)
        for value in b"first", b"other", b"", b"a longer one":
            store.put(name, value)
            assert store.get([name]) == [value]
        store.delete(name)
        store.delete(name)
        assert (store.has([name]), store.get([name])) == ([False], [None])

    def test_threads_see_whole_values_only(self, store):
        (shared,) = new_keys(1)
        values = [bytes([number]) * 200_000 for number in range(10)]

        def work(value):
            (own,) = new_keys(1)
            store.put(own, value)
            store.put(shared, value)
            mine, common = store.get([own, shared])
            assert mine == value and (common is None or common in values)

        with ThreadPoolExecutor(10) as threads:
            list(threads.map(work, values))
        assert store.get([shared])[0] in values

    def test_entries_outlive_their_writer(self, location, store):
        (name,) = new_keys(1)
        assert store.has([name]) == [False]
        with opened(location) as writer:
            writer.put(name, b"kept")
        assert store.get([name]) == [b"kept"]
        assert_every_call_fails(writer)

    @slow
    @pytest.mark.exhaustive
    def test_the_largest_value_comes_back(self, store):
        (name,), value = new_keys(1), os.urandom(10**6) * 250
        store.put(name, value)
        assert store.get([name, name]) == [value, value]
        store.delete(name)


@slow
@pytest.mark.exhaustive
@pytest.mark.parametrize("kind", servers.STORES)
def test_a_store_takes_writes_while_python_exits(kind, monkeypatch):
    script = """
import atexit, time
store = open_store(sys.argv[1], size=10**6, timeout=60)
atexit.register(lambda: (store.put(sys.argv[2], b"last"), store.close(), os._exit(0)))
time.sleep(11 * sys.argv[1].startswith("s3"))  # until its client must look the host's name up again
sys.exit(1)
"""
    with servers.STORES[kind]() as location, monkeypatch.context() as patch:
        if kind == "s3":
            patch.setenv("AWS_ENDPOINT_URL", f"http://localhost:{location.port}")
        assert python(script, location, key(0)).wait() == 0


@pytest.mark.parametrize("kind", REMOTE)
def test_a_server_that_falls_silent_or_dies_is_used_again(kind):
    with servers.STORES[kind]() as location, opened(location, timeout=2) as store:
        if kind == "s3":  # here, since its server takes seconds to start
            assert "no bucket called absent" in refusal("s3://absent/prefix")
            assert "its form is" in refusal(f"s3://{servers.S3_KEY}:{PASSWORD}@cache")
        with location.servers[0].silent():
            assert_every_call_fails(store)
        assert_works_again(store)
        location.stop()
        assert_every_call_fails(store)
        assert redacted(location) in refusal(location, timeout=1)
        location.start()
        assert_works_again(store)
