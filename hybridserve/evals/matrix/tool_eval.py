"""tool-eval-bench's own command, run against a server of ours on a loopback port."""

import importlib.metadata
import json
import os
import re
import subprocess
import sys
from pathlib import Path
from typing import Any

from hybridserve import console, server
from hybridserve.async_llm import AsyncLLM
from hybridserve.console import log
from hybridserve.evals.matrix.suite import Outcome, Suite

_SERVED_NAME = "hybridserve"
_POINTS = 2
_TIMEOUT_SECONDS = 3600
"""For one request. A CPU compiles as it goes, and a slow answer must not count as a wrong one."""
_NOT_GRADED = "timeout", "connection_error", "server_error", "model_crash"
_REFUSAL = re.compile(r"^assistant_turn_\d+=\[server error .*", re.MULTILINE)


class ToolEvalSuite(Suite):
    name = "tool-eval-bench"
    served = True

    def __init__(
        self, *, short: bool | None, max_tokens: int | None, chat_template_kwargs: dict[str, Any] | None
    ) -> None:
        self._version = importlib.metadata.version("tool-eval-bench")
        fields = {"max_tokens": max_tokens, "chat_template_kwargs": chat_template_kwargs}
        given = {name: value for name, value in fields.items() if value is not None}
        self._arguments = ["--short"] * bool(short) + ["--backend-kwargs", json.dumps(given)] * bool(given)

    def identity(self) -> dict[str, Any]:
        return {"version": self._version, "arguments": self._arguments}

    def run(self, llm: AsyncLLM, folder: Path) -> list[Outcome]:
        folder.mkdir(parents=True, exist_ok=True)
        with server.running(llm, served_model_name=_SERVED_NAME) as url:
            report = self._report(url, folder)
        return [_outcome(scenario) for scenario in report["scores"]["scenario_results"]]

    def _report(self, url: str, folder: Path) -> dict[str, Any]:
        """The tool writes its reports and its database under the folder that it runs in."""
        # Without --base-url it would take whatever server it finds on the usual ports.
        command = [sys.executable, "-P", "-m", "tool_eval_bench", "run", "--base-url", url, *self._arguments]
        command += ["--model", _SERVED_NAME, "--no-probe-engine", "--timeout", str(_TIMEOUT_SECONDS)]
        command += ["--json-file", "report.json"]
        (folder / ".env").write_text("")  # it reads the nearest, and one further up could name a judge's URL
        with subprocess.Popen(
            command,
            cwd=folder,
            env=_environment(),
            stdin=subprocess.DEVNULL,
            stderr=subprocess.PIPE,
            text=True,
        ) as tool:
            try:
                last_words = _follow(tool)
            except BaseException:
                tool.kill()
                raise
        if tool.returncode:
            raise ValueError(f"tool-eval-bench exited with {tool.returncode}: {last_words}")
        return json.loads((folder / "report.json").read_bytes())


def _environment() -> dict[str, str]:
    """Without the variables that would send its requests, or a key, anywhere else."""
    kept = {name: value for name, value in os.environ.items() if not name.startswith("TOOL_EVAL_")}
    return kept | {"no_proxy": "*", "NO_PROXY": "*"}


def _follow(tool: subprocess.Popen[str]) -> str:
    """Shows the tool's progress until it ends, and returns the last thing that it said."""
    said = ""
    with console.progress("Scenarios", 0) as bar:
        for line in tool.stderr or ():
            event = json.loads(line) if line.startswith('{"event"') else {"message": line.strip()}
            said = event.get("message") or said
            if event.get("event") == "scenario_result":
                bar.total = event["total"]
                bar.update()
    return said


def _outcome(scenario: dict[str, Any]) -> Outcome:
    """Its trace has every reply, reasoning, call and result, and no ids or timings."""
    name, trace = scenario["scenario_id"], scenario["raw_log"]
    if scenario.get("failure_kind") in _NOT_GRADED:
        raise ValueError(f"tool-eval-bench could not grade {name}: {scenario['summary']}")
    if refusal := _REFUSAL.search(trace):  # after a tool call, it holds the model to blame
        log.warning(f"The server refused a request of {name}: {refusal[0]}")
    return Outcome(name, scenario["points"] / _POINTS, trace, scenario.get("completion_tokens", 0))
