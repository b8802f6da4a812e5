import contextlib
import errno
import hashlib
import logging
import os
import shutil
import signal
import socket
import subprocess
import sys
import threading
import time
import traceback
import uuid
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

from hybridserve.cli.serve_storage import storage_location
from hybridserve.tiers.stores import StoreError, folder, mooncake_store, open_store, redacted
from tests.tiers import servers
from tests.tiers.servers import HOST, PASSWORD

slow = pytest.mark.slow
BLOCK = folder.BLOCK
SECRETS = PASSWORD, servers.S3_KEY, servers.S3_SECRET, servers.S3_TOKEN
REMOTE = [pytest.param(name, marks=slow) for name in ("s3", "redis", "mooncake")]


def key(number):
    return hashlib.sha256(str(number).encode()).hexdigest()


def new_keys(count):
    return [key(uuid.uuid4()) for _ in range(count)]


def opened(location, size=10**9, timeout=60):
    return contextlib.closing(open_store(str(location), size=size, timeout=timeout))


def refusal(location, size=10**9, timeout=60):
    with pytest.raises(ValueError) as caught:
        open_store(str(location), size=size, timeout=timeout)
    assert "\n" not in str(caught.value) and str(caught.value).endswith(".")
    assert_no_secret(caught.value)
    return str(caught.value)


def assert_no_secret(error):
    assert error.__cause__ is None and error.__context__ is None
    assert not any(secret in "".join(traceback.format_exception_only(error)) for secret in SECRETS)


def assert_every_call_fails(store):
    calls = (store.has, [key(0)]), (store.get, [key(0)]), (store.put, key(0), b"x"), (store.delete, key(0))
    with ThreadPoolExecutor(4) as threads:
        for error in [future.exception() for future in [threads.submit(*call) for call in calls]]:
            assert isinstance(error, StoreError)
            assert_no_secret(error)


def assert_works_again(store):
    deadline, (name,) = time.monotonic() + 120, new_keys(1)
    while time.monotonic() < deadline:
        with contextlib.suppress(StoreError):
            store.put(name, b"back")
            if store.get([name]) == [b"back"]:
                return
        time.sleep(0.05)
    raise AssertionError("it never worked again")


def files(path, pattern="*.entry"):
    return list(Path(path).rglob(pattern))


def python(script, *arguments):
    start = "import os, sys; from hybridserve.tiers.stores import open_store\n"
    return subprocess.Popen([sys.executable, "-c", start + script, *map(str, arguments)])


@pytest.fixture(autouse=True)
def _no_secret_is_logged(caplog, capfd):
    caplog.set_level(logging.DEBUG)
    yield
    written = "".join([*map(logging.Formatter().format, caplog.get_records("call")), *capfd.readouterr()])
    assert not any(secret in written for secret in SECRETS)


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


@pytest.mark.parametrize(
    ("location", "shown"),
    [
        ("/a/folder@home", "/a/folder@home"),
        ("./a:folder@home:1", "./a:folder@home:1"),
        (f":a@b/{PASSWORD}@host:1/0", "host:1/0"),
        (f"host:1?password=a@{PASSWORD}", "..."),
        ("s3://bucket/prefix", "s3://bucket/prefix"),
        (f"redis://user:{PASSWORD}@host:1/2", "redis://host:1/2"),
        (f"redis://:a/b@c#{PASSWORD}@host", "redis://host"),
        (f"redis://:{PASSWORD}?a=b@host", "redis://..."),
        (f"rediss://[::1]:1?password=a@{PASSWORD}", "rediss://[::1]:1"),
        (f"unix:///run/a@b.sock?password={PASSWORD}", "unix:///run/a@b.sock"),
        (f"mooncake://host:1?metadata_server=redis://:{PASSWORD}@other", "mooncake://host:1"),
    ],
)
def test_redacted_hides_every_password(location, shown):
    assert redacted(location) == shown


@pytest.mark.parametrize(
    ("location", "words"),
    [
        ("", "is empty"),
        (Path(f"redis://:{PASSWORD}@{HOST}"), "two slashes"),
        (f"nonsense://:{PASSWORD}@{HOST}", "nonsense:// is not"),
        (f"redis://:{PASSWORD}/x@{HOST}", "percent-encoded"),
        (f"redis://:{PASSWORD}?x=y@{HOST}", "percent-encoded"),
    ],
)
def test_a_bad_location_is_refused(location, words):
    assert words in refusal(location)


@pytest.mark.parametrize(
    "location",
    ["host:6379", "[::1]:1", f":{PASSWORD}@{HOST}:1/0", f"me:{PASSWORD}@host", f"host:1?password={PASSWORD}"],
)
def test_an_address_with_no_scheme_does_not_become_a_folder(location, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    assert "redis://" in refusal(location)
    for backend in "redis", "file":
        with pytest.raises(ValueError, match="redis://") as caught:
            storage_location(backend, location, None)
        assert_no_secret(caught.value)
    assert not list(tmp_path.iterdir())
    with opened("./host:6379"):
        assert (tmp_path / "host:6379").is_dir()


@pytest.mark.parametrize(
    ("scheme", "module", "extra"),
    [("redis", "redis", "redis"), ("s3", "s3fs", "s3"), ("gs", "gcsfs", "gcs"), ("mooncake",) * 3],
)
def test_a_missing_client_names_its_extra(monkeypatch, scheme, module, extra):
    monkeypatch.setitem(sys.modules, module, None)
    assert f"hybridserve[{extra}]" in refusal(f"{scheme}://{HOST}")


def test_folder_evicts_what_was_used_least_lately(tmp_path):
    names = new_keys(6)
    with opened(tmp_path, size=4 * BLOCK) as store:
        for name in names[:4]:
            store.put(name, b"")
        store.has([names[1], names[0]])
        store.put(names[4], bytes(BLOCK))
        store.has([names[3]])  # after it was noted as the next to go
        store.put(names[5], b"")
        store.put(names[5], b"replacing takes no more room")
        assert store.has(names) == [True, False, False, True, True, True]
        with pytest.raises(StoreError, match="exceeds"):
            store.put(key(0), bytes(4 * BLOCK + 1))
    with opened(f"file://{tmp_path}", size=2 * BLOCK) as store:
        assert store.has(names) == [False] * 4 + [True] * 2


def test_folder_keeps_its_limit_among_processes(tmp_path):
    script = """
import time
store = open_store(sys.argv[1], size=100 * 4096, timeout=60)
write = os.pwrite
os.pwrite = lambda *arguments: time.sleep(0.01) or write(*arguments)  # so that the two would interleave
for _ in range(30):
    store.put(os.urandom(32).hex(), bytes(5000))
"""
    writers = [python(script, tmp_path) for _ in range(2)]
    assert [writer.wait() for writer in writers] == [0, 0]
    assert len(files(tmp_path)) == 50


def test_folder_lists_nothing_to_look_up_and_seldom_to_evict(tmp_path, monkeypatch):
    names, listed, scandir = new_keys(100), [], os.scandir
    with opened(tmp_path, size=50 * BLOCK) as store:
        monkeypatch.setattr(os, "scandir", lambda path: listed.append(path) or scandir(path))
        for name in names[:50]:
            store.put(name, b"")
        assert store.has(names).count(True) == store.get(names).count(b"") == 50
        assert not listed
        for name in names[50:]:
            store.put(name, b"")
        assert listed.count(str(tmp_path)) == 1


def test_folder_is_private_and_deletes_only_its_own(tmp_path):
    root = tmp_path / "new" / "cache"
    with opened(root, size=BLOCK) as store:
        store.put(key(0), b"")
        assert {(p.is_dir(), p.stat().st_mode & 0o777) for p in files(tmp_path, "*")} == {
            (True, 0o700),
            (False, 0o600),
        }
        others = [root / "notes.part", root / key(0)[:2] / key(0), root / f"{key(1)}.entry"]
        for other in others:
            other.write_bytes(bytes(BLOCK))
            os.utime(other, (0, 0))
        store.put(key(2), b"")
        assert store.has([key(0), key(2)]) == [False, True]
        assert all(other.exists() for other in others)


def test_folder_survives_deletion_and_a_damaged_count(tmp_path):
    with opened(tmp_path, size=2 * BLOCK) as store:
        store.put(key(0), b"")
        shutil.rmtree(tmp_path)
        assert (store.has([key(0)]), store.get([key(0)])) == ([False], [None])
        store.delete(key(0))
        for number in range(4):
            store.put(key(number), b"")
            (tmp_path / "hybridserve-usage").write_bytes(b"damage")
        assert store.has(list(map(key, range(4)))) == [False, False, True, True]


def test_folder_cleans_up_after_a_killed_writer_but_not_a_live_one(tmp_path):
    script = """
import signal
store = open_store(sys.argv[1], size=10**6, timeout=600)
store.put(sys.argv[2], b"old")
write = os.write
os.write = lambda file, data: (write(file, data[:1]), os.kill(os.getpid(), signal.SIGSTOP))
store.put(sys.argv[2], b"new")
"""
    writer = python(script, tmp_path, key(0))
    try:
        os.waitpid(writer.pid, os.WUNTRACED)
        with opened(tmp_path):
            assert len(files(tmp_path, "*.part")) == 1
    finally:
        writer.kill()
        writer.wait()
    with opened(tmp_path) as store:
        assert store.get([key(0)]) == [b"old"]
        assert not files(tmp_path, "*.part")


def test_a_full_disk_leaves_no_debris(tmp_path, monkeypatch):
    write = os.write

    def fill(file, data):
        if os.fstat(file).st_size:
            raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))
        return write(file, data[:1])

    with opened(tmp_path) as store:
        store.put(key(0), b"old")
        with monkeypatch.context() as patch, pytest.raises(StoreError, match="No space left"):
            patch.setattr(os, "write", fill)
            store.put(key(0), b"new")
        assert store.get([key(0)]) == [b"old"]
        assert not files(tmp_path, "*.part")
        assert_works_again(store)


def test_a_folder_that_turns_read_only_still_hits(tmp_path, monkeypatch):
    def refuse(*arguments, **options):
        raise OSError(errno.EROFS, os.strerror(errno.EROFS))

    with opened(tmp_path) as store:
        store.put(key(0), b"kept")
        with monkeypatch.context() as patch:  # root, which CI may be, ignores permissions
            patch.setattr(os, "open", refuse)
            patch.setattr(os, "utime", refuse)
            assert (store.has([key(0), key(1)]), store.get([key(0)])) == ([True, False], [b"kept"])
            with pytest.raises(StoreError, match="Read-only"):
                store.put(key(1), b"")
            assert "Read-only" in refusal(tmp_path)
        assert_works_again(store)


def test_a_hung_disk_is_an_error_and_ties_up_few_threads(tmp_path, monkeypatch):
    back, waiting = threading.Event(), []
    with opened(tmp_path, timeout=0.05) as store:
        monkeypatch.setattr(folder, "_read", lambda path: waiting.append(path) or back.wait(120))
        with ThreadPoolExecutor(30) as threads:
            calls = [threads.submit(store.get, [key(0)]) for _ in range(30)]
        assert all("No answer within" in str(call.exception()) for call in calls)
        monkeypatch.undo()
        back.set()
        assert_works_again(store)
        assert len(waiting) <= 16


def test_what_cannot_be_a_folder_is_refused(tmp_path):
    (tmp_path / "file").touch()
    assert "is a file" in refusal(tmp_path / "file")
    assert "Not a directory" in refusal(tmp_path / "file" / "below")
    assert "size limit" in refusal(tmp_path, size=1)


@slow
def test_redis_refuses_a_wrong_password_or_database():
    with servers.redis() as location:
        assert "password is wrong" in refusal(location.replace(PASSWORD, PASSWORD + "x"))
        assert "password is wrong" in refusal(redacted(location))
        assert "database's number" in refusal(location + "/cache")
        assert "decode_responses" in refusal(location + "?decode_responses=1")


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
