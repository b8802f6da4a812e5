import socket

import pytest

from hybridserve.tiers.stores import StoreError, redacted
from tests.tiers import servers
from tests.tiers.servers import HOST, PASSWORD
from tests.tiers.stores.helpers import assert_works_again, key, opened, refusal

slow = pytest.mark.slow


@slow
def test_redis_refuses_a_wrong_password_or_database():
    with servers.redis() as location:
        assert "password is wrong" in refusal(location.replace(PASSWORD, PASSWORD + "x"))
        assert "password is wrong" in refusal(redacted(location))
        assert "database's number" in refusal(location + "/cache")
        assert "decode_responses" in refusal(location + "?decode_responses=1")


@slow
def test_redis_takes_its_password_from_the_environment_unless_the_url_has_one(monkeypatch):
    with servers.redis() as location:
        monkeypatch.setenv("HYBRIDSERVE_REDIS_PASSWORD", PASSWORD)
        with opened(redacted(location)) as store:
            store.put(key(0), b"kept")
        monkeypatch.setenv("HYBRIDSERVE_REDIS_PASSWORD", PASSWORD + "x")
        assert "HYBRIDSERVE_REDIS_PASSWORD" in refusal(redacted(location))
        with opened(location) as store:
            assert store.get([key(0)]) == [b"kept"]


@slow
def test_redis_over_a_socket_file_survives_being_full_or_read_only():
    import redis

    with servers.redis("--unixsocket", "redis.sock") as location:
        path = f"unix://{location.servers[0].folder}/redis.sock?password={PASSWORD}"
        with opened(path) as store, redis.Redis.from_url(location) as admin:
            store.put(key(0), b"kept")
            assert admin.keys() == [f"hybridserve:{key(0)}".encode()]
            for setting, words in ("maxmemory", "maxmemory"), ("min-replicas-to-write", "replicas"):
                admin.config_set(setting, 1)
                with pytest.raises(StoreError, match=words):
                    store.put(key(1), b"")
                assert (store.has([key(0)]), store.get([key(0)])) == ([True], [b"kept"])
                admin.config_set(setting, 0)
                assert_works_again(store)


@slow
def test_a_silent_redis_is_refused():
    with socket.create_server((HOST, 0)) as silent:
        assert "Timeout" in refusal(f"redis://:{PASSWORD}@{HOST}:{silent.getsockname()[1]}", timeout=0.2)
