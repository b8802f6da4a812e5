"""lm-eval's tasks as a suite of `hybridserve eval`, with one item for each document."""

import hashlib
import importlib.metadata
import json
import math
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from lm_eval.api.metrics import bits_per_byte, mean, nanmean
from lm_eval.api.task import Task
from lm_eval.defaults import DEFAULT_OTHER_SEED
from lm_eval.evaluator import simple_evaluate
from lm_eval.tasks import TaskManager

from hybridserve.evals.harness.model import HarnessModel
from hybridserve.evals.journal import Journal
from hybridserve.evals.suites.base import Outcome, Suite, worst_ending
from hybridserve.utils import checks


class HarnessSuite(Suite):
    name = "lm-eval"

    def __init__(
        self, tasks: Sequence[str], include_path: Path | None = None, limit: int | None = None
    ) -> None:
        self._limit = limit
        self._manager, self._tasks = load_tasks(tasks, include_path)
        self._measures = {name: measure_of(task) for name, task in self._tasks.items()}
        self._identities = {
            name: {"metric": self._measures[name].metric, "digest": digest(task, limit)}
            for name, task in self._tasks.items()
        }

    def identity(self) -> dict[str, Any]:
        version = importlib.metadata.version("lm_eval")
        return {"lm_eval": version, "tasks": self._identities, "limit": self._limit}

    def run(self, llm: Any, folder: Path, journal: Journal) -> list[Outcome]:
        model = HarnessModel(llm)
        model.journal = journal
        results = simple_evaluate(
            model=model,
            tasks=list(self._tasks.values()),
            task_manager=self._manager,
            limit=self._limit,
            bootstrap_iters=0,
        )
        outcomes = []
        for name, task in self._tasks.items():
            samples, (metric, sign) = results["samples"][name], self._measures[name]
            # A document has a sample for each of the task's filters, and may count towards only some metrics.
            scored = [each for each in samples if each["filter"] == samples[0]["filter"] and metric in each]
            if not scored:
                raise ValueError(f"No document of the task {name} was given a score for {metric}.")
            for sample in scored:
                value = _number(sample[metric])
                tokens = model.generated_tokens[name, sample["doc_id"]]
                ending = worst_ending(model.finish_reasons[name, sample["doc_id"]])
                answer = _answer(task.OUTPUT_TYPE, sample, value)
                outcomes.append(Outcome(f"{name}/{sample['doc_id']}", sign * value, answer, tokens, ending))
        return outcomes


def _number(value: Any) -> float:
    """Converts a metric's value to a float. For bits_per_byte, lm-eval gives a logprob and a size."""
    if not isinstance(value, tuple):
        return float(value)
    logprob, size = value
    # Rounded, or the last digits of float32 would count as a difference between configurations.
    return round(-logprob / max(size, 1) / math.log(2), 4)


def _answer(output_type: str, sample: Mapping[str, Any], value: float) -> str:
    if output_type == "generate_until":
        return "\n".join(str(text) for repeats in sample["resps"] for text in repeats)
    if output_type == "loglikelihood_rolling":
        return f"{value:.2f}"
    logprobs, greedy = zip(*sample["filtered_resps"], strict=True)
    if len(logprobs) == 1:
        return "greedy" if greedy[0] else "not greedy"
    return f"choice {logprobs.index(max(logprobs))}"


class Measure(NamedTuple):
    metric: str
    sign: int
    """-1 where lower is better."""


def load_tasks(given: Sequence[str], include_path: Path | None) -> tuple[TaskManager, dict[str, Task]]:
    """Loads lm-eval tasks by name, group, tag or pattern. Commas separate several."""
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
    """Picks the task's first per-document metric. A corpus metric like BLEU cannot be compared by item."""
    for metric, aggregation in task.aggregation().items():
        if aggregation in (mean, nanmean, bits_per_byte):
            return Measure(metric, -1 if task.higher_is_better().get(metric) is False else 1)
    raise ValueError(f"The task {task.task_name} has no metric that scores each document by itself.")


def digest(task: Task, limit: int | None) -> str:
    """Hashes the task's settings, documents and prompts."""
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
