"""Parses one input record into an `InputRow`: a prompt, its options and the user's extra data."""

import contextlib
import dataclasses
import difflib
import functools
import json
import re
from typing import Any

from hybridserve import unsupported
from hybridserve.sampling_params import SamplingParams

PROMPT_FIELDS = "prompt", "prompt_token_ids", "cache_salt", "multi_modal_data"
CHAT_FIELDS = "messages", "tools", "chat_template_kwargs"
SAMPLING_FIELDS = tuple(field.name for field in dataclasses.fields(SamplingParams))
KNOWN_FIELDS = *PROMPT_FIELDS, *CHAT_FIELDS, *SAMPLING_FIELDS, "max_completion_tokens", "priority"
CHAT_URL, COMPLETION_URL = "/v1/chat/completions", "/v1/completions"

_TEXT_FIELDS = "prompt", "cache_salt", "stop"
_FRACTIONS = {
    field.name for field in dataclasses.fields(SamplingParams) if field.type in (float, float | None)
}
_COMMON_COLUMNS = "reasoning", "thinking", "documents", "audio"
"""Other servers have options by these names, but far more data sets have such columns."""
_SERVER_ONLY = {
    "top_logprobs": "give that number as logprobs",
    **dict.fromkeys(
        ("reasoning_effort", "enable_thinking", "add_generation_prompt", "continue_final_message"),
        "put it in chat_template_kwargs",
    ),
}
_AS_DATA = "With --prompt-field, every other field is data."


@dataclasses.dataclass(frozen=True)
class InputRow:
    place: str
    """Its file and line, for error messages."""
    fields: dict[str, Any]
    extra: dict[str, Any] = dataclasses.field(default_factory=dict)
    """The user's own data, which comes back with the result."""
    is_call: bool = False
    """Whether it is a row of OpenAI's batch format, whose fields are custom_id, url and body."""

    @property
    def sampling(self) -> dict[str, Any]:
        """The arguments of `SamplingParams` that this row sets."""
        values = {name: value for name, value in self.fields.items() if name in SAMPLING_FIELDS}
        if isinstance(bias := values.get("logit_bias"), dict):  # JSON's keys are strings
            values["logit_bias"] = {int(key) if key.isdecimal() else key: add for key, add in bias.items()}
        return values


def entry_from(
    place: str, record: Any, more_fields: tuple[str, ...], prompt_field: str | None, *, in_table: bool
) -> InputRow:
    """Parses a record, and refuses one of the wrong form. Its values are checked later, when it runs."""
    try:
        if isinstance(record, str) and prompt_field is None:
            return InputRow(place, {"prompt": record})
        if not isinstance(record, dict):
            raise ValueError(f"expected a JSON object{' or string' * (prompt_field is None)}.")
        if prompt_field is not None:
            return _by_field(place, record, more_fields, prompt_field, in_table)
        if not in_table and _is_call(record):
            return _call(place, record)
        return _by_names(place, record, KNOWN_FIELDS + more_fields, in_table)
    except ValueError as error:
        raise ValueError(f"{place}: {error}") from None


def _by_field(
    place: str, record: dict[str, Any], more_fields: tuple[str, ...], name: str, in_table: bool
) -> InputRow:
    if name not in record:
        raise ValueError(f"--prompt-field is {name!r}, but {_listing(record, in_table)}.")
    value = record[name]
    if in_table and (name == "prompt_token_ids" or _is_chat(_parsed(value))):
        value = _parsed(value)
    kind = "messages" if _is_chat(value) else "prompt_token_ids" if isinstance(value, list) else "prompt"
    wanted = {key: record[key] for key in more_fields if not _is_empty(record.get(key), in_table)}
    extra = {key: item for key, item in record.items() if key != name and key not in more_fields}
    return InputRow(place, {**wanted, kind: value}, extra)


def _by_names(place: str, record: dict[str, Any], known: tuple[str, ...], in_table: bool) -> InputRow:
    if in_table:  # people write a header as "Prompt" or "Max tokens"
        named = {_column(key, known): cell for key, cell in record.items()}
        if len(named) < len(record):
            raise ValueError(f"two columns differ only in spelling; {_listing(record, in_table)}.")
        record = named
    extra = {key: item for key, item in record.items() if key not in known}
    fields = {
        key: _typed(key, item, in_table)
        for key, item in record.items()
        if key in extra or not _is_empty(item, in_table)
    }
    for key, item in extra.items():
        _require_data(key, item, known, in_table)
    if (limit := fields.pop("max_completion_tokens", None)) is not None:
        if fields.get("max_tokens", limit) != limit:
            raise ValueError("max_tokens and max_completion_tokens differ; give one of them.")
        fields["max_tokens"] = limit
    prompts = fields.keys() & {"prompt", "prompt_token_ids", "messages"}
    if not prompts and "prompt" in record:
        fields["prompt"] = ""  # one empty cell is that row's fault, not the file's
    elif not prompts or ("messages" in prompts and len(prompts) > 1):
        raise ValueError(
            'give exactly one of "prompt", "prompt_token_ids" and "messages", or name the prompt with '
            f"--prompt-field; {_listing(record, in_table)}."
        )
    if "messages" not in fields and fields.keys() & set(CHAT_FIELDS):
        raise ValueError('"tools" and "chat_template_kwargs" need "messages".')
    if "messages" in fields and "multi_modal_data" in fields:
        raise ValueError('"multi_modal_data" needs "prompt"; in "messages", an image is a part of a message.')
    return InputRow(place, fields, extra)


def _require_data(name: str, value: Any, known: tuple[str, ...], in_table: bool) -> None:
    """Refuses an extra field that looks like a misspelt or unsupported option."""
    if name in _COMMON_COLUMNS:
        return
    if not _is_empty(value, in_table):
        if name in _SERVER_ONLY:
            raise ValueError(f"{name} is not read here; {_SERVER_ONLY[name]}. {_AS_DATA}")
        if refusal := unsupported.refusal(name, _parsed(value) if in_table else value):
            raise ValueError(f"{refusal} {_AS_DATA}")
    if meant := _meant(name, known):
        raise ValueError(f"there is no field {name!r}; did you mean {meant!r}? {_AS_DATA}")


@functools.lru_cache(maxsize=1024)
def _meant(name: str, known: tuple[str, ...]) -> str | None:
    return next(iter(difflib.get_close_matches(name.lower(), known, n=1, cutoff=0.9)), None)


def _is_call(record: dict[str, Any]) -> bool:
    """Whether a record is in OpenAI's batch format. A scraped page has a url too, but a text body."""
    addressed = "custom_id" in record or ("url" in record and isinstance(record.get("body"), dict))
    return addressed and "body" in record and not record.keys() & {"prompt", "prompt_token_ids", "messages"}


def _call(place: str, record: dict[str, Any]) -> InputRow:
    custom_id, url, body = (record.get(name) for name in ("custom_id", "url", "body"))
    if not (isinstance(custom_id, str) and custom_id):
        raise ValueError(f"custom_id must be a non-empty string, not {custom_id!r}.")
    if record.get("method", "POST") != "POST":
        raise ValueError(f"method must be POST, not {record['method']!r}.")
    if url not in (CHAT_URL, COMPLETION_URL):
        raise ValueError(f"url must be {CHAT_URL} or {COMPLETION_URL}, not {url!r}.")
    if not isinstance(body, dict):
        raise ValueError("body must be a JSON object.")
    extra = {key: item for key, item in record.items() if key not in ("custom_id", "method", "url", "body")}
    if misplaced := [key for key in extra if key in KNOWN_FIELDS]:
        raise ValueError(f"{misplaced[0]} belongs in body.")
    return InputRow(place, {"custom_id": custom_id, "url": url, "body": body}, extra, is_call=True)


def _typed(name: str, value: Any, in_table: bool) -> Any:
    """Converts a cell to its option's type. A table may hold 3 as text, or as 3.0 if the column has gaps."""
    if name == "stop" and in_table and isinstance(stops := _parsed(value), list) and stops:
        return stops if all(isinstance(stop, str) for stop in stops) else value
    if name in _TEXT_FIELDS or name not in KNOWN_FIELDS:
        return value
    if isinstance(value, str):
        if name in _FRACTIONS and (number := re.fullmatch(r"\s*(-?\d*)[.,](\d+)\s*", value)):
            return float(f"{number[1]}.{number[2]}")  # a decimal comma too, as spreadsheets write it
        if re.fullmatch(r"\s*\d+\.\d{3}\s*", value):
            return value  # a count of 1.000 may be one or a thousand, so it is refused
        value = _parsed(value)
    return int(value) if isinstance(value, float) and value.is_integer() else value


def _parsed(cell: str) -> Any:
    """Parses a cell as JSON. Anything else stays text, which the option's check then refuses."""
    with contextlib.suppress(ValueError, RecursionError):
        return json.loads(cell.lower() if cell.strip().lower() in ("true", "false") else cell)
    return cell


def _column(name: str, known: tuple[str, ...]) -> str:
    plain = "_".join(name.lower().replace("-", " ").split())
    return plain if plain in known else name


def _is_empty(value: Any, in_table: bool) -> bool:
    """Whether a value is missing. Tables export an empty cell to JSON as null."""
    return value is None or (in_table and value == "")


def _is_chat(value: Any) -> bool:
    return isinstance(value, list) and bool(value) and all(isinstance(m, dict) and "role" in m for m in value)


def _listing(record: dict[str, Any], in_table: bool) -> str:
    names = ", ".join(repr(name[:60]) for name in record) or "none"
    return f"the first row names the columns {names}" if in_table else f"the fields are {names}"
