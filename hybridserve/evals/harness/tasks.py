"""Finds lm-eval's tasks by name, and says how each is scored document by document."""

import hashlib
import json
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple

from lm_eval.api.metrics import bits_per_byte, mean, nanmean
from lm_eval.api.task import Task
from lm_eval.defaults import DEFAULT_OTHER_SEED
from lm_eval.tasks import TaskManager

from hybridserve.utils import checks


class Measure(NamedTuple):
    metric: str
    sign: int
    """-1 where lower is better."""


def load_tasks(given: Sequence[str], include_path: Path | None) -> tuple[TaskManager, dict[str, Task]]:
    """A name may be a task's, a group's or a tag's, a pattern, or several with commas between them."""
    patterns = [pattern.strip() for names in given for pattern in names.split(",") if pattern.strip()]
    if not patterns:
        raise ValueError("The lm-eval suite needs at least one --task.")
    if include_path is not None and not include_path.is_dir():
        raise ValueError(
            f"--include-path must be a folder of task files, and {include_path} is not a folder."
        )
    manager = TaskManager(include_path=include_path, include_defaults=False)
    if not set(patterns) <= set(manager.all_subtasks):  # indexing lm-eval's own takes many seconds
        manager = TaskManager(include_path=include_path)
    unmatched = [pattern for pattern in patterns if not manager.match_tasks([pattern])]
    checks.known_names("lm-eval task", unmatched, manager.all_tasks)
    try:
        tasks = manager.load(manager.match_tasks(patterns))["tasks"]
    except Exception as error:  # a task brings its own code and data, and can raise anything
        raise ValueError(f"lm-eval cannot load {', '.join(patterns)} ({_cause(error)}).") from error
    for name, task in tasks.items():
        if getattr(task, "UNSAFE_CODE", False):
            raise ValueError(f"The task {name} runs code that the model writes, which `eval` does not allow.")
    return manager, tasks


def measure_of(task: Task) -> Measure:
    """Configurations are compared item by item, so a metric of the whole corpus, like BLEU, cannot serve."""
    for metric, aggregation in task.aggregation().items():
        if aggregation in (mean, nanmean, bits_per_byte):
            return Measure(metric, -1 if task.higher_is_better().get(metric) is False else 1)
    raise ValueError(f"The task {task.task_name} has no metric that scores each document by itself.")


def digest(task: Task, limit: int | None) -> str:
    """Of the task's settings, documents and prompts."""
    task.set_fewshot_seed(DEFAULT_OTHER_SEED)
    try:
        task.build_all_requests(limit=limit)
    except Exception as error:
        raise ValueError(f"lm-eval cannot make the prompts of {task.task_name} ({_cause(error)}).") from error
    hashed = hashlib.sha256()
    for part in task.dump_config(), *((request.doc, request.args) for request in task.instances):
        hashed.update(json.dumps(part, default=_without_address).encode())
    return hashed.hexdigest()


def _without_address(value: Any) -> str:
    return getattr(value, "__qualname__", type(value).__name__) if callable(value) else str(value)


def _cause(error: Exception) -> str:
    return f"{type(error).__name__}: {' '.join(str(error).split()).rstrip('.')}"
