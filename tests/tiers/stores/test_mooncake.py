import contextlib
import os
import signal
import sys
from pathlib import Path

import pytest

from hybridserve.tiers.stores import StoreError, mooncake_store
from tests.tiers import servers
from tests.tiers.stores.helpers import (
    key,
    new_keys,
    opened,
    refusal,
)

slow = pytest.mark.slow


@slow
def test_mooncake_refuses_bad_settings_and_a_cluster_without_memory():
    with servers.mooncake(memory=None) as location:
        assert "has no memory" in refusal(location)
        assert "colour is not one of" in refusal(location + "?colour=red")
        assert "segment_size must be" in refusal(location + "?segment_size=lots")
        with opened(location + "?segment_size=64MB&buffer_size=4MB") as store:
            names, value = new_keys(4), os.urandom(1_500_000)
            for name in names:
                store.put(name, value)
            assert store.get(names) == [value] * 4  # more than the buffer holds at once
            with pytest.raises(StoreError, match="buffer_size"):
                store.put(key(0), bytes(5 * 2**20))


@slow
def test_mooncake_keeps_to_loopback_and_to_a_process_that_is_replaced(monkeypatch):
    with servers.mooncake() as location, opened(location) as store:
        store.put(key(0), b"kept")
        child = store._store._child[0]
        assert "mooncake.store" not in sys.modules
        for process in child, *(server.process for server in location.servers):
            assert listening_addresses(process.pid) <= {"0100007F", "0000000000000000FFFF00000100007F"}
        child.send_signal(signal.SIGSTOP)
        os.waitpid(child.pid, os.WUNTRACED)
        with monkeypatch.context() as patch, pytest.raises(StoreError):
            patch.setattr(mooncake_store, "STUCK", 0.1)
            patch.setattr(store._store, "_timeout", 0.1)
            store.has([key(0)])
        assert child.wait(120) == -signal.SIGKILL
        assert store.get([key(0)]) == [b"kept"]
        child = store._store._child[0]
        store.close()
        assert child.wait(120) == 0


def listening_addresses(pid):
    own = set()
    for descriptor in Path(f"/proc/{pid}/fd").iterdir():
        with contextlib.suppress(FileNotFoundError):
            own.add(os.readlink(descriptor))
    tables = [table for table in (Path("/proc/net/tcp"), Path("/proc/net/tcp6")) if table.exists()]
    rows = [line.split() for table in tables for line in table.read_text().splitlines()[1:]]
    found = {row[1].split(":")[0] for row in rows if row[3] == "0A" and f"socket:[{row[9]}]" in own}
    assert found
    return found
