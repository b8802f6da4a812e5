"""Saves and loads a failing case as a JSON file, for bug reports and `--replay`."""

import dataclasses
import json
from pathlib import Path
from typing import Any, NamedTuple

from hybridserve.options import EngineOptions
from hybridserve.sampling_params import SamplingParams
from hybridserve.tools.audit.cases import Case, CaseRequest, Kind
from hybridserve.tools.audit.judge import Tolerance
from hybridserve.tools.audit.report import Fault
from hybridserve.tools.reporting import describe_machine, without_secrets

FORMAT_VERSION = 2
"""Format 1 had no tiers, and so no `evicts`."""


class SavedCase(NamedTuple):
    model: str
    options: EngineOptions
    case: Case
    tolerance: Tolerance


def save(path: Path, model: str, options: EngineOptions, fault: Fault, tolerance: Tolerance) -> None:
    record = {
        "format_version": FORMAT_VERSION,
        "fault": str(fault),
        "model": model,
        "options": without_secrets(options),
        "machine": describe_machine(),
        "tolerance": {"dtype": tolerance.dtype, "noise": tolerance.noise, "limit": tolerance.limit},
        "case": dataclasses.asdict(fault.case),
    }
    if fault.attempt and fault.cold:
        record |= {
            "request": fault.attempt.number,
            "prompt_token_ids": fault.attempt.prompt,
            "answer": dataclasses.asdict(fault.attempt.answer),
            "cold_answer": dataclasses.asdict(fault.cold),
        }
    strict = json.loads(json.dumps(record), parse_constant=str)  # JSON has no NaN
    lines = (f"  {json.dumps(key)}: {json.dumps(value)}" for key, value in strict.items())
    path.write_text("{\n" + ",\n".join(lines) + "\n}\n")


def load(path: Path) -> SavedCase:
    try:
        record = json.loads(path.read_text())
        if (version := record["format_version"]) not in range(1, FORMAT_VERSION + 1):
            raise ValueError(f"its format is version {version}, and this release reads 1 to {FORMAT_VERSION}")
        case, tolerance = record["case"], record["tolerance"]
        return SavedCase(
            str(record["model"]),
            EngineOptions.from_keywords(_in_effect(record["options"])),
            Case(Kind(case["kind"]), case["name"], list(map(_ask, case["asks"])), list(case["preempt_at"])),
            Tolerance(tolerance["dtype"], float(tolerance["noise"])),
        )
    except OSError as error:
        raise ValueError(f"Cannot read {path}: {error.strerror}.") from error
    except (ValueError, TypeError, KeyError, AttributeError) as error:
        cause = f"it has no {error}" if isinstance(error, KeyError) else str(error).rstrip(".")
        raise ValueError(f"{path} is not a case that audit can replay ({cause}).") from error


def _in_effect(options: dict[str, Any]) -> dict[str, Any]:
    """Drops the options that a saved case may have, but that the engine now lacks or refuses as unused."""
    idle = {"state_memory_fraction", "hicache_storage_size"}
    idle |= set() if options.get("hicache_storage") else {"hicache_timeout"}
    return {name: value for name, value in options.items() if name not in idle}


def _ask(fields: dict[str, Any]) -> CaseRequest:
    bias = {int(token): value for token, value in (fields["params"]["logit_bias"] or {}).items()}
    params = SamplingParams(**fields["params"] | {"logit_bias": bias or None})
    others = {name: fields[name] for name in ("tokens", "messages", "continues", "delay")}
    return CaseRequest(params, **others, evicts=fields.get("evicts", False))
