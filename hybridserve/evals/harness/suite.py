"""lm-eval's tasks as a suite of `hybridserve eval`, with one item for each document."""

import importlib.metadata
import math
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from lm_eval.evaluator import simple_evaluate

from hybridserve.evals.harness.model import HarnessModel
from hybridserve.evals.harness.tasks import digest, load_tasks, measure_of
from hybridserve.evals.matrix.journal import Journal
from hybridserve.evals.matrix.replies import worst_ending
from hybridserve.evals.matrix.suite import Outcome, Suite


class HarnessSuite(Suite):
    name = "lm-eval"

    def __init__(
        self, tasks: Sequence[str], include_path: Path | None = None, limit: int | None = None
    ) -> None:
        self._limit = limit
        self._manager, self._tasks = load_tasks(tasks, include_path)
        self._measures = {name: measure_of(task) for name, task in self._tasks.items()}
        self._digests = {name: digest(task, self._limit) for name, task in self._tasks.items()}

    def identity(self) -> dict[str, Any]:
        tasks = {
            name: {"metric": self._measures[name].metric, "digest": self._digests[name]}
            for name in self._tasks
        }
        return {"lm_eval": importlib.metadata.version("lm_eval"), "tasks": tasks, "limit": self._limit}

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
    """For bits_per_byte, lm-eval gives a document's logprob and its size."""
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
