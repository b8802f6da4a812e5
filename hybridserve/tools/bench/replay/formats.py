"""The two formats of recorded traffic. Both give a prompt as hashes of its blocks, and hold no text."""

import contextlib
import reprlib
import sys
from collections.abc import Iterator
from typing import Any, NamedTuple

from hybridserve.tools.bench.replay.files import Record
from hybridserve.utils import checks

MOONCAKE_BLOCK = 512
_CONVERSATION_BLOCK = 64


class Prompt(NamedTuple):
    time: float
    hashes: list[int | str]
    length: int
    """In tokens. The last hash may stand for less than a block."""


class Recording(NamedTuple):
    """One record: a whole conversation, or one Mooncake request."""

    is_conversation: bool
    block: int
    scope: int | str | None
    """Equal hashes stand for equal tokens only within one scope: a record, a file, or everything."""
    prompts: list[Prompt]


class _BadRequest(ValueError):
    def __init__(self, message: str, entry: Any) -> None:
        super().__init__(message)
        self.entry = entry


def parse(record: Record, number: int) -> Recording:
    """`number` tells this record from all others."""
    with _blamed_on(record):
        fields = _object(record.value)
        if "requests" in fields:
            return _conversation(fields, number)
        if fields.keys() & {"timestamp", "input_length"}:
            return _mooncake_request(fields, record.file)
        raise ValueError(
            'this is neither a conversation, which has "requests", nor a Mooncake request, which has '
            '"timestamp", "input_length" and "hash_ids".'
        )


def _conversation(fields: dict[str, Any], number: int) -> Recording:
    """The format of WEKA's kv-cache-tester. Only whole blocks have hashes."""
    block = checks.integer('"block_size"', _whole(fields.get("block_size", _CONVERSATION_BLOCK)), low=1)
    checks.one_of('"hash_id_scope"', scope := fields.get("hash_id_scope", "local"), ("local", "global"))
    return Recording(True, block, number if scope == "local" else None, _prompts(fields, block))


def _prompts(agent: dict[str, Any], block: int) -> list[Prompt]:
    """An agent's prompts, with those of its subagents among them in order of time."""
    prompts, has_subagents = [], False
    for number, entry in enumerate(_list(agent, "requests"), 1):
        try:
            time = _time(fields := _object(entry), "t")
            if "requests" in fields:
                inner, has_subagents = _prompts(fields, block), True
                start = time if inner and inner[0].time < time else 0  # its clock may start with it
                prompts += [prompt._replace(time=start + prompt.time) for prompt in inner]
            else:
                prompts.append(Prompt(time, hashes := _hashes(fields), block * len(hashes)))
        except ValueError as error:
            raise _BadRequest(f"request {number:,}: {error}", getattr(error, "entry", entry)) from None
    return sorted(prompts, key=lambda prompt: prompt.time) if has_subagents else prompts


def _mooncake_request(fields: dict[str, Any], file: str) -> Recording:
    time, hashes = _time(fields, "timestamp"), _hashes(fields)
    length = checks.integer('"input_length"', _whole(_field(fields, "input_length")), low=0)
    if abs(length - MOONCAKE_BLOCK * len(hashes)) >= MOONCAKE_BLOCK:
        raise ValueError(
            f'an "input_length" of {length:,} needs {-(-length // MOONCAKE_BLOCK):,} hashes of '
            f'{MOONCAKE_BLOCK} tokens each, but "hash_ids" has {len(hashes):,}.'
        )
    prompt = Prompt(time, hashes, min(length, MOONCAKE_BLOCK * len(hashes)))
    return Recording(False, MOONCAKE_BLOCK, file, [prompt])


def _time(fields: dict[str, Any], name: str) -> float:
    if type(time := _field(fields, name)) not in (int, float) or not abs(time) <= sys.float_info.max:
        raise ValueError(f'"{name}" must be a number, not {reprlib.repr(time)}.')
    return time


def _hashes(fields: dict[str, Any]) -> list[int | str]:
    hashes = _list(fields, "hash_ids")
    if not set(map(type, hashes)) <= {int, str}:
        hashes = list(map(_whole, hashes))
        for value in hashes:
            if type(value) not in (int, str):
                raise ValueError(f'"hash_ids" must hold integers or strings, not {reprlib.repr(value)}.')
    return hashes


def _whole(value: Any) -> Any:
    """Tools that pass a trace through a table write 512 as 512.0."""
    return int(value) if isinstance(value, float) and value.is_integer() and abs(value) < 2**53 else value


def _object(value: Any) -> dict[str, Any]:
    if not isinstance(value, dict):
        raise ValueError(f"a JSON object is needed here, not {reprlib.repr(value)}.")
    return value


def _list(fields: dict[str, Any], name: str) -> list[Any]:
    if not isinstance(value := _field(fields, name), list):
        raise ValueError(f'"{name}" must be a list, not {reprlib.repr(value)}.')
    return value


def _field(fields: dict[str, Any], name: str) -> Any:
    if name not in fields:
        raise ValueError(f'"{name}" is missing.')
    return fields[name]


@contextlib.contextmanager
def _blamed_on(record: Record) -> Iterator[None]:
    try:
        yield
    except ValueError as error:
        raise ValueError(f"{record.place(getattr(error, 'entry', None))}: {error}") from None
