"""The process in which tool-eval-bench runs. It is started as a script, and imports nothing of ours.

Its first line of input is the job. It reports each scenario's start and result, and waits for a line back.
"""

import asyncio
import json
import os
import sys
from typing import Any

from tool_eval_bench import api


def _report(**event: Any) -> None:
    try:
        print(json.dumps(event), flush=True)
        heard = sys.stdin.readline()
    except BrokenPipeError:
        heard = ""
    if not heard:  # `eval` was killed, and another program may take its port
        os._exit(1)


async def _started(scenario: Any, index: int, total: int) -> None:
    _report(total=total)


async def _finished(scenario: Any, result: Any, index: int, total: int) -> None:
    _report(result=result.to_dict())


def main() -> None:
    job = json.loads(sys.stdin.readline())
    every, skip = api.SCENARIOS if job["short"] else api.ALL_SCENARIOS, job["skip"]
    if scenarios := [scenario for scenario in every if scenario.id not in skip]:
        callbacks = {"on_scenario_start": _started, "on_scenario_result": _finished}
        asyncio.run(api.run_benchmark(scenarios=scenarios, **callbacks, **job["options"]))


if __name__ == "__main__":
    main()
