"""An evaluation's results: their JSON file, and the output folder that holds it."""

import contextlib
import dataclasses
import fcntl
import json
import os
from collections.abc import Iterator
from pathlib import Path
from typing import Any, Self

from hybridserve.evals import journal, settings
from hybridserve.evals.suites.base import Outcome
from hybridserve.utils.console import log

COLD = "cold"
"""The configuration with no cache and no speculation, which the others are compared with."""

FORMAT_VERSION = 2
"""Format 1 has no finish reasons, errors or resumes."""
RESULTS, PREVIOUS, JOURNAL, PLOT = "results.json", "results.previous.json", "journal.jsonl", "plot.png"


@dataclasses.dataclass(frozen=True)
class SuiteRun:
    """One pass of the suite, on a fresh engine."""

    seconds: float
    """The wall time, without start-up or compiling."""
    compile_seconds: float
    prompt_tokens: int
    cached_tokens: int
    draft_tokens: int
    accepted_tokens: int
    outcomes: list[Outcome]
    resumes: int = 0
    """How many times it was resumed, each with a new engine and an empty cache. The figures are sums."""


@dataclasses.dataclass
class EvalResults:
    settings: dict[str, Any]
    dtype: str
    """The narrowest type that the engines compute or cache in."""
    runs: dict[str, SuiteRun] = dataclasses.field(default_factory=dict)

    @property
    def missing(self) -> list[str]:
        return [name for name in self.settings["configurations"] if name not in self.runs]

    def save(self, path: Path, summary: list[dict[str, Any]] | None = None) -> None:
        """Writes the file atomically, so that an interruption leaves the earlier one."""
        record = {"format_version": FORMAT_VERSION, "summary": summary} | dataclasses.asdict(self)
        draft = path.with_name(f".{path.name}.{os.getpid()}")
        try:
            with draft.open("w", encoding="utf-8") as file:
                print(json.dumps(record, indent=1, allow_nan=False), file=file, flush=True)
                os.fsync(file.fileno())
            draft.replace(path)
        finally:
            draft.unlink(missing_ok=True)

    @classmethod
    def load(cls, path: Path) -> Self:
        try:
            record = json.loads(path.read_bytes())
            if (version := record["format_version"]) not in range(1, FORMAT_VERSION + 1):
                raise ValueError(
                    f"its format is version {version}; this release reads up to {FORMAT_VERSION}"
                )
            runs = {
                name: SuiteRun(**run | {"outcomes": [Outcome(**outcome) for outcome in run["outcomes"]]})
                for name, run in record["runs"].items()
            }
            return cls(dict(record["settings"]), record["dtype"], runs)
        except (ValueError, TypeError, KeyError, AttributeError) as error:
            cause = f"it has no {error}" if isinstance(error, KeyError) else str(error).rstrip(".")
            raise ValueError(
                f"{path} holds no results of eval ({cause}); choose another --output."
            ) from error


@contextlib.contextmanager
def claimed(folder: Path) -> Iterator[None]:
    """Creates the output folder, and locks it against other runs."""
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


def resume(folder: Path, fresh: EvalResults) -> EvalResults:
    """Returns the folder's unfinished results, or else `fresh`.

    A finished evaluation runs again, since the code may have changed even if no setting has.
    """
    path = folder / RESULTS
    saved = EvalResults.load(path) if path.exists() else None
    if saved and (saved.runs or journal.holds_answers(folder / JOURNAL)):
        if saved.settings.get("rules") != fresh.settings["rules"]:
            log.warning(f"{path} was scored by another release's rules, so it is now {PREVIOUS}.")
        elif difference := settings.first_difference(
            settings.with_current_options(saved.settings), fresh.settings
        ):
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
