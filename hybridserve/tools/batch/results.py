"""Writes a job's output as whole rows in the input's order, so that a stopped job can be resumed."""

import contextlib
import dataclasses
import fcntl
import json
import os
import sys
import time
from collections.abc import Iterator
from pathlib import Path
from typing import IO, Any

from hybridserve.tools.batch.job import FORMAT, differences
from hybridserve.utils.console import log

_SYNC_SECONDS = 5
_FIRST_ROW = b'{"index": 0, '
_JOB_FIELDS = {"rows": int, "prompts": str, "model": str, "settings": dict}
_COMPRESSED = ".gz", ".bz2", ".xz", ".zst", ".zip"


@dataclasses.dataclass
class Tally:
    rows: int = 0
    failures: int = 0

    def count(self, record: dict[str, Any]) -> None:
        self.rows += 1
        self.failures += bool(record.get("error"))


class OutputFile:
    """The job's output. Only a regular file can be resumed, and not standard output, a pipe or a device."""

    def __init__(self, path: Path | None, *, resume: bool) -> None:
        self.path, self._resume = path, resume
        self.resumable = path is not None and (path.is_file() or not path.exists())
        self.tally = Tally()
        self._stream: IO[bytes] | None = None
        self._job: dict[str, Any] = {}
        self._kept_bytes: int | None = None
        self._synced = time.monotonic()
        if path is not None:
            _require_writable(path)
        if resume and not self.resumable:
            raise ValueError("--resume needs --output to name a file.")

    def check(self, job: dict[str, Any]) -> None:
        """Makes the checks of `writing` before the model loads. It only reads, since every host calls it."""
        if self.path and self.path.is_file():
            with self.path.open("rb") as file:
                self._lock(file, fcntl.LOCK_SH)
                self._review(file, job)

    @contextlib.contextmanager
    def writing(self, job: dict[str, Any]) -> Iterator[None]:
        """Opens and locks the output. `tally` then counts the rows that a resume has kept."""
        if self.path is None:
            yield
            return
        self._job, existed = job, self.path.exists()
        with self.path.open("a+b" if self.resumable else "wb") as self._stream:
            if not self.resumable:
                yield
                return
            self._lock(self._stream, fcntl.LOCK_EX)
            self.tally, self._kept_bytes = self._review(self._stream, job)
            if not self._resume and os.fstat(self._stream.fileno()).st_size:
                log.info(f"This job replaces the earlier results in {self.path}.")
            try:
                yield
            finally:
                os.fsync(self._stream.fileno())
                if not (existed or os.fstat(self._stream.fileno()).st_size):
                    self.path.unlink(missing_ok=True)

    def write(self, record: dict[str, Any]) -> None:
        line = json.dumps(record | {"job": self._job} if self.resumable else record) + "\n"
        if self._stream is None:
            sys.stdout.write(line)
            sys.stdout.flush()
        else:
            if self._kept_bytes is not None:  # so an earlier output lasts until there is a row to replace it
                self._stream.truncate(self._kept_bytes)
                self._kept_bytes = None
            self._stream.write(line.encode())
            self._stream.flush()
            if self.resumable and time.monotonic() > self._synced + _SYNC_SECONDS:
                os.fsync(self._stream.fileno())
                self._synced = time.monotonic()
        self.tally.count(record)

    def _lock(self, file: IO[bytes], kind: int) -> None:
        try:
            fcntl.flock(file, kind | fcntl.LOCK_NB)
        except BlockingIOError:
            raise ValueError(f"Another job is writing to {self.path}.") from None
        except OSError as error:  # some network file systems have no locks
            log.warning(f"{self.path} cannot be locked ({error.strerror}), so run only one job on it.")

    def _review(self, file: IO[bytes], job: dict[str, Any]) -> tuple[Tally, int]:
        """Checks that this job may write to the file. Returns the rows to keep, and their size in bytes."""
        tally, size, earlier = self._scan(file)
        afresh = "To start over, delete it or choose another --output."
        if not self._resume:
            if earlier and tally.rows < earlier["rows"]:
                raise ValueError(
                    f"{self.path} holds {tally.rows:,} of the {earlier['rows']:,} rows of an unfinished job. "
                    f"To go on with it, add --resume. {afresh}"
                )
            if earlier is None and 0 < tally.rows < job["rows"]:
                raise ValueError(f"{self.path} has fewer rows than this job, so it may be partial. {afresh}")
            return Tally(), 0
        if tally.rows and earlier is None:
            raise ValueError(f"{self.path} does not say what job made it, so it cannot be resumed. {afresh}")
        if earlier and (found := differences(earlier, job)):
            raise ValueError(f"Cannot resume {self.path}: it was made with {'; '.join(found)}. {afresh}")
        return tally, size

    def _scan(self, file: IO[bytes]) -> tuple[Tally, int, dict[str, Any] | None]:
        """Returns the file's whole rows, their bytes and their job. Rows from standard output have no job."""
        tally, size, job = Tally(), 0, None
        file.seek(0)
        start = file.read(len(_FIRST_ROW))
        if not _FIRST_ROW.startswith(start):
            raise self._not_ours()
        file.seek(0)
        for line in file:
            if not line.endswith(b"\n") and (tally.rows or _record_in(line) is None):
                break  # the job was killed while it wrote this row
            record = _record_in(line)
            if not tally.rows:
                if record is None or not record.keys() & {"outputs", "error"}:
                    raise self._not_ours()
                job = self._job_in(record)
            if record is None or record.get("index") != tally.rows or record.get("job") != job:
                if job and tally.rows == job["rows"] and not line.strip():
                    continue
                raise ValueError(
                    f"{self.path}, line {tally.rows + 1}: this is not the job's next row. To keep the rows "
                    "before it, remove this line and all after it, and use --resume. To start over, delete "
                    "the file."
                )
            if line.endswith(b"\n"):
                tally.count(record)
                size += len(line)
        return tally, size, job

    def _job_in(self, record: dict[str, Any]) -> dict[str, Any] | None:
        if (job := record.get("job")) is None:
            return None
        if isinstance(job, dict) and job.get("format", FORMAT) != FORMAT:
            raise ValueError(
                f"{self.path} has the format {job['format']}, and this version of hybridserve reads {FORMAT}."
            )
        if not (isinstance(job, dict) and all(isinstance(job.get(k), t) for k, t in _JOB_FIELDS.items())):
            raise self._not_ours()
        return job

    def _not_ours(self) -> ValueError:
        return ValueError(
            f"{self.path} exists and is not an output of generate, so it is not overwritten; "
            "delete it or choose another --output."
        )


def _record_in(line: bytes) -> dict[str, Any] | None:
    try:
        record = json.loads(line)
    except ValueError:
        return None
    return record if isinstance(record, dict) else None


def _require_writable(path: Path) -> None:
    target = path if path.exists() else path.absolute().parent
    if path.is_dir() or not os.access(target, os.W_OK):
        cause = "it is a folder" if path.is_dir() else f"{target} is missing or read-only"
        raise ValueError(f"Cannot write the results to {path}: {cause}.")
    if path.suffix.lower() in _COMPRESSED:
        raise ValueError(
            f"Results are plain JSON Lines, so --output cannot end in {path.suffix}; compress them later."
        )
