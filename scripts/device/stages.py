"""The runs of `scripts/check-device`, and their stages. It imports no jax, which would claim the device."""

import math
from typing import NamedTuple


class Stage(NamedTuple):
    """A list of jobs, and the section of the report that they write."""

    jobs: str
    """The function in this package that lists them, most valuable first."""
    title: str
    intro: str = ""
    columns: tuple[str, ...] = ()
    """If it has any, its jobs print the rows of one table."""
    processes: int = 1
    """How many share its jobs on a large GPU. Tracing holds the GIL, so threads would gain little."""
    gigabytes: int | None = None
    """The most that each of them may take of that GPU. With None, each holds only the arrays that it has."""
    weight: int = 1
    """When the remaining time is shared out."""
    job_seconds: float = math.inf
    """On a large GPU, a job that runs for longer is taken to have hung."""
    cold: bool = False
    """Whether it times a start, and so must not find programs that an earlier stage has compiled."""

    @property
    def name(self) -> str:
        return self.jobs.rpartition(".")[2]


def _choices(jobs: str, model: str, processes: int, gigabytes: int) -> Stage:
    intro = "Each row changes one thing in a step of a few layers. Under 1, the change is faster."
    columns = "Change", "Step", "ms as it is", "ms changed", "Ratio", "Note"
    return Stage(f"choices.{jobs}", f"Open choices, {model}", intro, columns, processes, gigabytes, weight=3)


_ERRORS = "Op", "Back end", "Batch", "Error", "Allowed"
_TIMES = "Op", "Work", "Back end", "us", "XLA form, us", "Roofline, us", "Of roofline"

RUNS: dict[str, list[list[Stage]]] = {
    "answers": [
        [
            Stage(
                "answers.kernels",
                "Kernels against their references",
                "At the shapes that real models declare, in bfloat16.",
                _ERRORS,
                processes=7,
                job_seconds=60,
                weight=3,
            ),
            Stage("answers.parity", "Parity with transformers", gigabytes=3, weight=2),
            Stage("answers.whole_steps", "Kernels in a whole step", processes=3, gigabytes=10, weight=3),
            Stage("targets.decode", "Qwen3.5-4B", gigabytes=24, weight=3),
        ],
        [
            Stage(
                "kernel_speed.kernel_speed",
                "Kernel speed",
                "Calls take turns among copies of their arrays, so that none finds them in the L2 cache.",
                _TIMES,
                processes=10,
                job_seconds=90,
                weight=2,
            )
        ],
    ],
    "speed": [
        [
            Stage(
                "targets.dense_throughput",
                "Qwen3.5-9B",
                "It starts with nothing compiled.",
                weight=2,
                cold=True,
            )
        ],
        [Stage("targets.expert_throughput", "Qwen3.5-35B-A3B-FP8", weight=3)],
    ],
    "portable": [
        [
            Stage(
                "answers.portable_kernels",
                "Four-bit and mma kernels against their references",
                columns=_ERRORS,
                processes=9,
                job_seconds=60,
                weight=3,
            ),
            Stage(
                "answers.portable_steps", "Those kernels in a whole step", processes=3, gigabytes=10, weight=3
            ),
        ],
        [
            Stage(
                "kernel_speed.portable_speed",
                "Their speed",
                "The target for attention's decodes is 75% of the roofline.",
                _TIMES,
                processes=10,
                job_seconds=90,
                weight=2,
            )
        ],
        [Stage("targets.four_bit_decode", "Qwen3.5-27B in four bits and in bfloat16", weight=3)],
    ],
    "choices": [
        [
            _choices("small_choices", "Qwen3.5-4B", 2, 9),
            _choices("dense_choices", "Qwen3.5-9B", 1, 12),
            _choices("expert_choices", "Qwen3.5-35B-A3B-FP8", 2, 15),
            _choices("mtp_choices", "Qwen3.5-4B with MTP", 1, 9),
        ],
        [
            Stage(
                "kernel_speed.tile_sizes",
                "Tile sizes",
                "The winners are in `tiles.json`, beside this report. To use them, copy it to "
                "`pallas_kernels/common/`.",
                ("Op", "Size", "Of the best time so far", "Note"),
                processes=10,
                weight=3,
            )
        ],
    ],
}
"""Each run is groups of stages, one after another. On a large GPU, a group's stages compile side by side."""

PURPOSES = {
    "answers": "Checks the kernels and whole steps, and times the kernels and a lone request's decode.",
    "speed": "Times a dense model and a mixture of experts under load.",
    "portable": "Checks and times the 4-bit kernels, and on Hopper those of the other GPUs.",
    "choices": "Times other ways to run a step, and writes a tuned tiles.json.",
}

STAGES = {stage.name: stage for groups in RUNS.values() for group in groups for stage in group}
