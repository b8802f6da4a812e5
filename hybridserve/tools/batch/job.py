"""Describes a job by its prompts and settings. Each output row stores that, and `--resume` compares it."""

import contextlib
import hashlib
import json
import os
import sqlite3
from collections.abc import Iterable
from pathlib import Path
from typing import Any, NamedTuple

from hybridserve.options import EngineOptions
from hybridserve.tools.batch.entries import KNOWN_FIELDS, InputRow
from hybridserve.utils.console import log

FORMAT = 1

_ENGINE_SETTINGS = (
    *("dtype", "kv_cache_dtype", "mamba_ssm_cache_dtype", "quantization", "max_model_len", "seed"),
    *("language_model_only", "max_image_tokens", "reasoning_parser", "tool_call_parser", "hf_overrides"),
    *("generation_config", "override_generation_config", "logprobs_mode"),
)
"""`revision` and `tokenizer` count by their files. The other options change only speed and memory."""
_LONGEST_SETTING = 60
_DIGITS = 16


class InputSummary(NamedTuple):
    rows: int
    digest: str
    openai_format: bool
    """Whether the rows are in OpenAI's batch format."""


def summarise(entries: Iterable[InputRow]) -> InputSummary:
    """Counts and hashes the rows. It reads them all, so a malformed file fails before any work is done."""
    digest, rows, openai_format = hashlib.sha256(), 0, False
    unused: set[str] = set()
    with contextlib.closing(sqlite3.connect("")) as ids:  # a set that spills to disk
        ids.execute("CREATE TABLE seen (id TEXT PRIMARY KEY)")
        for rows, entry in enumerate(entries, 1):
            if rows > 1 and entry.is_call != openai_format:
                raise ValueError(f"{entry.place}: rows in OpenAI's batch format cannot be mixed with others.")
            if openai_format := entry.is_call:
                name = repr(entry.fields["custom_id"])
                if not ids.execute("INSERT OR IGNORE INTO seen VALUES (?)", [name]).rowcount:
                    raise ValueError(f"{entry.place}: an earlier row has the custom_id {name} too.")
            unused.update(name for name in entry.extra if name in KNOWN_FIELDS)
            asked = {name: value for name, value in entry.fields.items() if name not in entry.extra}
            # Only the top level is sorted: the order of a schema's keys shapes the reply.
            digest.update(json.dumps([sorted(asked.items()), sorted(entry.extra.items())]).encode())
    if unused:
        log.warning(f"With --prompt-field, these are data and not options: {', '.join(sorted(unused))}.")
    return InputSummary(rows, digest.hexdigest()[:_DIGITS], openai_format)


def describe(prompts: InputSummary, flags: dict[str, Any], options: EngineOptions) -> dict[str, Any]:
    """Describes a job, but for its model. `flags` has the command's flags that are not at their defaults."""
    changed = [name for name in _ENGINE_SETTINGS if getattr(options, name) != getattr(EngineOptions, name)]
    settings = flags | {name: getattr(options, name) for name in changed}
    if options.chat_template is not None:
        template = os.fspath(options.chat_template)
        text = Path(template).read_bytes() if os.path.isfile(template) else os.fsencode(template)
        settings["chat_template"] = short_digest(text)
    shown = {name: _short(value) for name, value in sorted(settings.items())}
    return {"format": FORMAT, "rows": prompts.rows, "prompts": prompts.digest, "settings": shown}


def differences(earlier: dict[str, Any], now: dict[str, Any]) -> list[str]:
    """Lists how two jobs differ, in words. The model is compared only if `now` has one."""
    found = []
    if earlier["rows"] != now["rows"]:
        found.append(f"other prompts ({earlier['rows']:,} rows, and now there are {now['rows']:,})")
    elif earlier["prompts"] != now["prompts"]:
        found.append("other prompts (as many rows, but their fields or their order differ)")
    if now.get("model", earlier["model"]) != earlier["model"]:
        found.append("another model (its weights, config, tokenizer or chat template differ)")
    for name in sorted(earlier["settings"].keys() | now["settings"].keys()):
        before, after = (job["settings"].get(name) for job in (earlier, now))
        if before != after:
            flag = "--" + name.replace("_", "-")
            found.append(f"another {flag} ({_shown(before)}, and now it is {_shown(after)})")
    return found


def _shown(value: Any) -> str:
    return "the default" if value is None else json.dumps(value)


def _short(value: Any) -> Any:
    """Returns a setting as it is stored. Every row repeats it, so a long one becomes its digest."""
    text = json.dumps(value)
    return json.loads(text) if len(text) <= _LONGEST_SETTING else short_digest(text.encode())


def short_digest(data: bytes) -> str:
    return hashlib.sha256(data).hexdigest()[:_DIGITS]
