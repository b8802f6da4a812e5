"""What every peer is asked to do, and how it reports. The sizes are those of `hybridserve bench`."""

import argparse
import dataclasses
import json
import os
import timeit
from collections.abc import Callable
from typing import Self

PREFILL_TOKENS = 512
DECODE_CONTEXT = 32
DECODE_STEPS = 16
BATCH_SIZES = (1, 8, 32)


@dataclasses.dataclass(frozen=True)
class Rates:
    """Tokens per second, each the best of the repeats."""

    version: str
    prefill: float
    decode: dict[int, float]  # by batch size

    def to_json(self) -> str:
        return json.dumps(dataclasses.asdict(self))

    @classmethod
    def from_json(cls, text: str) -> Self:
        fields = json.loads(text)
        return cls(**fields | {"decode": {int(batch): rate for batch, rate in fields["decode"].items()}})


def timing_parser(description: str) -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(description=description, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument(
        "--repeats", type=_positive, default=3, help="each figure is the best of this many runs; default: 3"
    )
    return parser


def best_seconds(work: Callable[[], object], repeats: int) -> float:
    return min(timeit.repeat(work, number=1, repeat=repeats))


def usable_cores() -> int:
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


def _positive(text: str) -> int:
    if not text.isdigit() or int(text) < 1:
        raise argparse.ArgumentTypeError(f"must be a whole number from 1 up, not {text!r}")
    return int(text)
