"""Detects changes to a checkpoint's files by their stamps (inode, size and times), without reading them."""

import contextlib
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

from hybridserve.models.checkpoint import converted
from hybridserve.models.checkpoint.files import weight_files
from hybridserve.models.quantisation import SIDE_FILES

type FileStamp = tuple[str, int, int, int, int]


class Stamp(NamedTuple):
    config: Sequence[FileStamp | None]
    weights: Sequence[FileStamp | str | None]
    """A converted checkpoint is known by its id."""


def stamp_of(folder: Path) -> Stamp:
    """Stamps a checkpoint. A missing or damaged file gets None, and the loader reports it later."""
    weights: Sequence[FileStamp | str | None] = [None]
    with contextlib.suppress(ValueError):
        if converted.is_converted(folder):
            weights = [converted.present_id(folder)]
        else:
            weights = [stamp_of_file(path) for path in weight_files(folder)]
    return Stamp([stamp_of_file(folder / name) for name in ("config.json", *SIDE_FILES)], weights)


class Watch:
    """Watches the checkpoints that are being loaded, since a trainer may overwrite them meanwhile."""

    def __init__(self, folder: Path) -> None:
        self.stamps = {folder: stamp_of(folder)}
        """By folder, in the order in which they were added."""

    def add(self, folder: Path) -> None:
        """Watches another checkpoint. Call it before reading any of its files."""
        self.stamps.setdefault(folder, stamp_of(folder))

    def require_unchanged(self) -> None:
        for folder, stamp in self.stamps.items():
            if stamp_of(folder) != stamp:
                raise changed_error(folder)

    @contextlib.contextmanager
    def explaining(self) -> Iterator[None]:
        """Reports a change in place of the errors that it causes, such as a file that seems truncated."""
        try:
            yield
        except (ValueError, OSError):
            self.require_unchanged()
            raise


def changed_error(folder: Path) -> ValueError:
    return ValueError(
        f"The checkpoint in {folder} changed while it was being read; try again once it is saved."
    )


def stamp_of_file(path: Path) -> FileStamp | None:
    try:
        stat = path.stat()
    except OSError:
        return None
    # Tools that copy files can restore the time of modification, but not the time of change.
    return str(path.resolve()), stat.st_ino, stat.st_size, stat.st_mtime_ns, stat.st_ctime_ns
