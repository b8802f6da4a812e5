"""The folder of an evaluation: whether a run resumes what it holds, and what is set aside if not."""

import contextlib
import fcntl
import os
from collections.abc import Iterator
from pathlib import Path

from hybridserve.evals.matrix import journal, settings
from hybridserve.evals.matrix.results import Results
from hybridserve.utils.console import log

RESULTS, PREVIOUS, JOURNAL, PLOT = "results.json", "results.previous.json", "journal.jsonl", "plot.png"


@contextlib.contextmanager
def claimed(folder: Path) -> Iterator[None]:
    """Makes it, and keeps other runs out of it."""
    try:
        folder.mkdir(parents=True, exist_ok=True)
    except OSError as error:
        raise ValueError(f"Cannot make the folder {folder} ({error.strerror}); see --output.") from error
    if not os.access(folder, os.W_OK):
        raise ValueError(f"The folder {folder} is read-only; see --output.")
    descriptor = os.open(folder, os.O_RDONLY)
    try:
        try:
            fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            raise ValueError(f"Another eval is writing to {folder}; choose another --output.") from None
        except OSError as error:  # some network file systems cannot lock a folder
            log.warning(f"Cannot lock {folder} ({error.strerror}), so start no other eval there.")
        yield
    finally:
        os.close(descriptor)


def begin(folder: Path, fresh: Results) -> Results:
    """The results to go on with. A finished evaluation runs anew, since what changed may be no setting."""
    path = folder / RESULTS
    saved = Results.load(path) if path.exists() else None
    if saved and (saved.runs or journal.holds_answers(folder / JOURNAL)):
        if saved.settings.get("rules") != fresh.settings["rules"]:
            log.warning(f"{path} was scored by another release's rules, so it is now {PREVIOUS}.")
        elif difference := settings.first_difference(saved.settings, fresh.settings):
            raise ValueError(
                f"{path} is from another experiment ({difference} differs); "
                "delete it or choose another --output."
            )
        elif saved.missing:
            log.info(f"Resuming {path}, which lacks {', '.join(saved.missing)}.")
            return saved
        else:
            log.info(f"{path} is finished, so it is now {PREVIOUS}, and this run starts anew.")
        path.replace(folder / PREVIOUS)
    for name in JOURNAL, PLOT:
        (folder / name).unlink(missing_ok=True)
    fresh.save(path)
    return fresh
