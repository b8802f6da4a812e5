"""The tool-eval-bench suite. It runs in a subprocess, against our server on a loopback port."""

import dataclasses
import importlib.metadata
import json
import os
import re
import secrets
import subprocess
import sys
import urllib.request
from collections import Counter
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from prometheus_client.parser import text_string_to_metric_families

from hybridserve.async_llm import AsyncLLM
from hybridserve.evals.journal import Journal
from hybridserve.evals.suites.base import Outcome, Suite, worst_ending
from hybridserve.server.lifecycle import running
from hybridserve.utils import console
from hybridserve.utils.console import log

_DRIVER = Path(__file__).with_name("tool_eval_driver.py")
_SERVED_NAME = "hybridserve"
_POINTS = 2
_TIMEOUT_SECONDS = 3600
"""The timeout of one request. A CPU compiles as it goes, and a slow answer must not count as a wrong one."""
_NOT_GRADED = "timeout", "connection_error", "server_error", "model_crash"
_REFUSAL = re.compile(r"^assistant_turn_\d+=\[server error .*", re.MULTILINE)


class ToolEvalSuite(Suite):
    name = "tool-eval-bench"
    served = True

    def __init__(
        self, *, short: bool | None, max_tokens: int | None, chat_template_kwargs: dict[str, Any] | None
    ) -> None:
        self._version, self._short = importlib.metadata.version("tool-eval-bench"), bool(short)
        fields = {"max_tokens": max_tokens, "chat_template_kwargs": chat_template_kwargs}
        self._fields = {name: value for name, value in fields.items() if value is not None}

    def identity(self) -> dict[str, Any]:
        return {"version": self._version, "short": self._short, **self._fields}

    def run(self, llm: AsyncLLM, folder: Path, journal: Journal) -> list[Outcome]:
        folder.mkdir(parents=True, exist_ok=True)
        outcomes = [Outcome(**kept) for kept in journal.kept.values()]
        key = secrets.token_hex()  # or any user of this machine could use the model
        with (
            running(llm, served_model_name=_SERVED_NAME, api_key=[key]) as url,
            console.progress("Scenarios", 0) as bar,
        ):
            before: Counter[str] = Counter()
            for event in _events(self._job(url, key, list(journal.kept)), folder):
                # The tool is waiting, so the replies since a scenario's start are all its own.
                if "result" not in event:
                    before, bar.total = _endings(url, key), event["total"]
                    continue
                outcome = _outcome(event["result"], worst_ending(_endings(url, key) - before))
                outcomes.append(outcome)
                journal.keep(outcome.id, dataclasses.asdict(outcome))
                bar.update()
        return outcomes

    def _job(self, url: str, key: str, finished: list[str]) -> dict[str, Any]:
        options = {
            "model": _SERVED_NAME,
            "base_url": url,
            "api_key": key,
            "probe_engine": False,
            "timeout_seconds": _TIMEOUT_SECONDS,
            "extra_params": self._fields or None,
        }
        return {"short": self._short, "skip": finished, "options": options}


def _events(job: dict[str, Any], folder: Path) -> Iterator[dict[str, Any]]:
    """Starts the tool in `folder`, where it writes its reports, and yields the events that it sends."""
    with (
        (log_file := folder / "log.txt").open("w") as errors,
        subprocess.Popen(
            [sys.executable, "-P", _DRIVER],
            cwd=folder,
            env=_environment(),
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=errors,
            text=True,
        ) as tool,
    ):
        try:
            print(json.dumps(job), file=tool.stdin, flush=True)
            for line in tool.stdout or ():
                yield json.loads(line)
                print(file=tool.stdin, flush=True)
        except BrokenPipeError:
            pass  # it has ended, and its exit code says how
        except BaseException:
            tool.kill()
            raise
    if tool.returncode:
        last_words = log_file.read_text(errors="replace").strip().rpartition("\n")[2]
        raise ValueError(f"tool-eval-bench exited with {tool.returncode} ({last_words}); see {log_file}.")


def _environment() -> dict[str, str]:
    """The tool's environment, without the variables that could send its requests or the key elsewhere."""
    kept = {name: value for name, value in os.environ.items() if not name.startswith("TOOL_EVAL_")}
    return kept | {"no_proxy": "*", "NO_PROXY": "*"}


def _endings(url: str, key: str) -> Counter[str]:
    """Counts replies by finish reason, from /metrics, since the tool's results do not have them."""
    request = urllib.request.Request(f"{url}/metrics", headers={"Authorization": f"Bearer {key}"})
    with urllib.request.build_opener(urllib.request.ProxyHandler({})).open(request) as response:
        families = text_string_to_metric_families(response.read().decode())
    endings = Counter[str]()
    for sample in (
        s for family in families for s in family.samples if s.name == "vllm:request_success_total"
    ):
        endings[sample.labels["finished_reason"]] += int(sample.value)  # each rank has its own
    return endings


def _outcome(scenario: dict[str, Any], finish_reason: str | None) -> Outcome:
    """Converts a scenario's result. Its answer is the tool's trace, which has no ids or timings."""
    name, trace = scenario["scenario_id"], scenario["raw_log"]
    if scenario.get("failure_kind") in _NOT_GRADED:
        raise ValueError(f"tool-eval-bench could not grade {name}: {scenario['summary']}")
    error = None
    if refusal := _REFUSAL.search(trace):  # after a tool call, it holds the model to blame
        finish_reason, error = "error", f"The server refused a request: {refusal[0]}"
        log.warning(f"{name}: {error}")
    tokens = scenario.get("completion_tokens", 0)
    return Outcome(name, scenario["points"] / _POINTS, trace, tokens, finish_reason, error)
