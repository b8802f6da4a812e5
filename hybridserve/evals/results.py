"""What each configuration did, and the JSON file that keeps it."""

import dataclasses
import json
import os
from pathlib import Path
from typing import Any, Self

from hybridserve.evals.matrix.suite import Outcome

FORMAT_VERSION = 2
"""Format 1 has no finish reasons, errors or resumes."""


@dataclasses.dataclass(frozen=True)
class Run:
    """One pass of the suite, on a fresh engine."""

    seconds: float
    """Without start-up or compiling."""
    compile_seconds: float
    prompt_tokens: int
    cached_tokens: int
    draft_tokens: int
    accepted_tokens: int
    outcomes: list[Outcome]
    resumes: int = 0
    """How often it went on after a stop, with another engine and an empty cache. The figures are sums."""


@dataclasses.dataclass
class Results:
    settings: dict[str, Any]
    dtype: str
    """The narrowest type that the engines compute or cache in."""
    runs: dict[str, Run] = dataclasses.field(default_factory=dict)

    @property
    def missing(self) -> list[str]:
        return [name for name in self.settings["configurations"] if name not in self.runs]

    def save(self, path: Path, summary: list[dict[str, Any]] | None = None) -> None:
        """Whenever it is interrupted, the file is either as it was or whole."""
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
                name: Run(**run | {"outcomes": [Outcome(**outcome) for outcome in run["outcomes"]]})
                for name, run in record["runs"].items()
            }
            return cls(dict(record["settings"]), record["dtype"], runs)
        except (ValueError, TypeError, KeyError, AttributeError) as error:
            cause = f"it has no {error}" if isinstance(error, KeyError) else str(error).rstrip(".")
            raise ValueError(
                f"{path} holds no results of eval ({cause}); choose another --output."
            ) from error
