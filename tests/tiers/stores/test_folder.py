import errno
import fcntl
import os
import shutil
import threading
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

from hybridserve.tiers.stores import StoreError, folder, open_store
from hybridserve.tiers.stores.guarded import MOST_CALLS
from tests.servers import wait_until
from tests.tiers.stores.helpers import assert_works_again, key, new_keys, opened, python, refusal

BLOCK = folder.BLOCK


def files(path, pattern="*.entry"):
    return list(Path(path).rglob(pattern))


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
write = os.write  # the signal is for the writing thread, which would run on if another one took it
os.write = lambda file, data: (write(file, data[:1]), signal.raise_signal(signal.SIGSTOP))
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


def test_a_folder_that_is_locked_from_outside_opens_and_is_read_while_writes_wait(tmp_path):
    with opened(tmp_path) as store:
        store.put(key(0), b"kept")
    with open(tmp_path / "hybridserve-usage") as usage, ThreadPoolExecutor(2 * MOST_CALLS) as threads:
        fcntl.flock(usage, fcntl.LOCK_EX)
        try:
            store = threads.submit(open_store, str(tmp_path), size=10**9, timeout=60).result(60)
            writes = [threads.submit(store.put, name, b"") for name in new_keys(2 * MOST_CALLS)]
            wait_until(lambda: len(files(tmp_path, "*.part")) == MOST_CALLS)
            assert (store.has([key(0)]), store.get([key(0)])) == ([True], [b"kept"])
            assert not any(write.done() for write in writes)
        finally:
            fcntl.flock(usage, fcntl.LOCK_UN)
    store.close()
    assert not any(write.exception() for write in writes) and len(files(tmp_path)) == 1 + len(writes)
