"""A store in a folder, which drops the least recently used entries to stay within its size.

An entry's modification time is its last use. The bytes in use are kept in one small file, whose lock
every change holds, so the limit is shared by all processes. Lookups take no lock and list nothing.
"""

import contextlib
import errno
import fcntl
import heapq
import os
import re
import tempfile
import time
from collections.abc import Iterator, Sequence

BLOCK = 4096
CANDIDATES = 20_000
"""How many of the oldest entries one listing remembers, and so how many evictions share its cost."""

_USAGE, _UNFINISHED = "hybridserve-usage", "hybridserve-unfinished"
_SUBFOLDER = re.compile(r"[0-9a-f]{2}")
_ENTRY = re.compile(r"[0-9a-f]{64}\.entry")


class FolderStore:
    def __init__(self, path: str, size: int) -> None:
        self.name = self._root = os.path.abspath(os.path.expanduser(path))
        if size < BLOCK:
            raise ValueError(f"its size limit must be at least {BLOCK} bytes, not {size}")
        if os.path.exists(self._root) and not os.path.isdir(self._root):
            raise ValueError("it is a file, not a folder")
        self._size = size
        self._unfinished = os.path.join(self._root, _UNFINISHED)
        self._oldest: list[tuple[int, str]] = []  # last use and path, with the oldest at the end
        self._clock = 0
        _make_folders(self._unfinished)
        self._remove_unfinished()
        # The file proves that the folder can be written. If it is locked, the next write makes the room.
        with self._new_file(), contextlib.suppress(BlockingIOError), self._locked(wait=False) as usage:
            _write_usage(usage, self._make_room(self._read_usage(usage), 0))

    def has(self, keys: Sequence[str]) -> list[bool]:
        return [self._touch(self._path(key)) for key in keys]

    def get(self, keys: Sequence[str]) -> list[bytes | None]:
        return [_read(self._path(key)) for key in keys]

    def put(self, key: str, value: bytes) -> None:
        if _cost(len(value)) > self._size:
            raise ValueError(f"An entry of {len(value):,} bytes exceeds the folder's limit of {self._size:,}")
        try:
            self._put(self._path(key), value)
        except FileNotFoundError:  # the folder was deleted, or the new file swept before it was locked
            _make_folders(self._unfinished)
            self._put(self._path(key), value)

    def delete(self, key: str) -> None:
        with contextlib.suppress(FileNotFoundError), self._locked() as usage:
            _write_usage(usage, self._read_usage(usage) - _remove(self._path(key)))

    def close(self) -> None:
        """Nothing stays open between calls."""

    def _path(self, key: str) -> str:
        return f"{self._root}/{key[:2]}/{key}.entry"

    def _touch(self, path: str) -> bool:
        # The kernel's own time stamps are milliseconds apart, which would lose the order within a batch.
        self._clock = now = max(time.time_ns(), self._clock + 1000)
        try:
            os.utime(path, ns=(now, now))
        except FileNotFoundError:
            return False
        except OSError as error:
            if error.errno not in (errno.EROFS, errno.EPERM, errno.EACCES, errno.ENOSPC):
                raise
            return _cost_of(path) > 0  # a folder that cannot be written still gives hits
        return True

    def _put(self, path: str, value: bytes) -> None:
        with self._new_file() as (descriptor, temporary):
            rest = memoryview(value)
            while rest:
                rest = rest[os.write(descriptor, rest) :]
            with self._locked() as usage:
                _make_folders(os.path.dirname(path))
                used = self._make_room(self._read_usage(usage), _cost(len(value)), replaced=path)
                # Counted first: if the process dies here, the next listing corrects a count that is too high.
                _write_usage(usage, used + _cost(len(value)) - _cost_of(path))
                self._touch(temporary)
                os.replace(temporary, path)

    @contextlib.contextmanager
    def _new_file(self) -> Iterator[tuple[int, str]]:
        """Its lock tells other processes that its writer is alive."""
        descriptor, path = tempfile.mkstemp(".part", dir=self._unfinished)
        try:
            fcntl.flock(descriptor, fcntl.LOCK_EX)
            yield descriptor, path
        finally:
            os.close(descriptor)
            with contextlib.suppress(FileNotFoundError):
                os.unlink(path)

    def _remove_unfinished(self) -> None:
        for entry in _listing(self._unfinished):
            if entry.name.endswith(".part"):
                with contextlib.suppress(FileNotFoundError, BlockingIOError), open(entry.path, "r+b") as file:
                    fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
                    os.unlink(entry.path)

    @contextlib.contextmanager
    def _locked(self, *, wait: bool = True) -> Iterator[int]:
        """Opened anew each time, so that the lock also holds between threads."""
        usage = os.open(os.path.join(self._root, _USAGE), os.O_RDWR | os.O_CREAT, 0o600)
        try:
            fcntl.flock(usage, fcntl.LOCK_EX if wait else fcntl.LOCK_EX | fcntl.LOCK_NB)
            yield usage
        finally:
            fcntl.flock(usage, fcntl.LOCK_UN)  # a forked child may hold the descriptor too
            os.close(usage)

    def _read_usage(self, usage: int) -> int:
        text = os.pread(usage, 20, 0)
        return int(text) if len(text) == 20 and text.isdigit() else self._survey()

    def _make_room(self, used: int, wanted: int, replaced: str | None = None) -> int:
        """Returns the bytes then in use."""
        room = self._size - wanted + (_cost_of(replaced) if replaced else 0)
        while used > room:
            if not self._oldest:
                used = self._survey()
                room = self._size - wanted + (_cost_of(replaced) if replaced else 0)
                continue
            last_use, path = self._oldest.pop()
            with contextlib.suppress(FileNotFoundError):
                if path != replaced and os.stat(path).st_mtime_ns == last_use:
                    used -= _remove(path)
        return used

    def _survey(self) -> int:
        """Lists the whole folder, notes its oldest entries, and returns the bytes in use."""
        self._remove_unfinished()
        used, entries = 0, []
        for folder in _listing(self._root):
            if _SUBFOLDER.fullmatch(folder.name) and folder.is_dir():
                for entry in _listing(folder.path):
                    if _ENTRY.fullmatch(entry.name) and entry.is_file(follow_symlinks=False):
                        with contextlib.suppress(FileNotFoundError):
                            status = entry.stat()
                            used += _cost(status.st_size)
                            entries.append((status.st_mtime_ns, entry.path))
        self._oldest = heapq.nsmallest(CANDIDATES, entries)[::-1]
        return used


def _cost(length: int) -> int:
    return max(-(-length // BLOCK), 1) * BLOCK


def _cost_of(path: str) -> int:
    try:
        return _cost(os.stat(path).st_size)
    except FileNotFoundError:
        return 0


def _remove(path: str) -> int:
    """Returns the bytes freed."""
    if freed := _cost_of(path):
        os.unlink(path)
    return freed


def _read(path: str) -> bytes | None:
    try:
        with open(path, "rb", buffering=0) as file:
            return file.readall()
    except FileNotFoundError:
        return None


def _write_usage(usage: int, used: int) -> None:
    os.pwrite(usage, b"%020d" % max(used, 0), 0)


def _listing(folder: str) -> list[os.DirEntry[str]]:
    try:
        return list(os.scandir(folder))
    except FileNotFoundError:
        return []


def _make_folders(path: str) -> None:
    """`os.makedirs` would give its mode to the last folder only."""
    if not os.path.exists(path):
        _make_folders(os.path.dirname(path))
        with contextlib.suppress(FileExistsError):
            os.mkdir(path, 0o700)
