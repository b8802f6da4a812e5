"""Makes command-line flags from the dataclasses that define the options."""

import contextlib
import dataclasses
import functools
import importlib.metadata
import inspect
import json
import re
from collections.abc import Callable, Sequence
from fractions import Fraction
from types import GenericAlias
from typing import Annotated, Any, get_args, get_origin

import typer

from hybridserve.options import LONGEST_THAT_FITS, EngineOptions
from hybridserve.sampling_params import FROM_CHECKPOINT, SamplingParams
from hybridserve.utils import checks

type Command = Callable[..., None]

MODEL_HELP = 'A hub name, a folder, the URL of a converted checkpoint, or "demo".'

_SUFFIXES = {"k": 10**3, "m": 10**6, "g": 10**9, "K": 2**10, "M": 2**20, "G": 2**30}  # as in vLLM
_BYTE_SUFFIXES = {"kB": 10**3, "MB": 10**6, "GB": 10**9, "KiB": 2**10, "MiB": 2**20, "GiB": 2**30}
SIZE_SUFFIXES = {
    "max_model_len": _SUFFIXES,
    "max_num_batched_tokens": _SUFFIXES,
    "kv_cache_memory_bytes": _SUFFIXES | _BYTE_SUFFIXES,
}
"""The options whose flags take a suffix."""


def _print_version(asked: bool) -> None:
    if asked:
        print(importlib.metadata.version("hybridserve"))
        raise typer.Exit


Version = Annotated[
    bool,
    typer.Option("--version", help="Print the version and exit.", callback=_print_version, is_eager=True),
]


def with_flags(
    argument: str, source: type, without: tuple[str, ...] = (), **defaults: Any
) -> Callable[[Command], Command]:
    """Replaces a command's `argument` by one flag per field of `source`, and passes their values in it."""
    fields = [field for field in dataclasses.fields(source) if field.name not in without]
    if source is SamplingParams:
        defaults = {**FROM_CHECKPOINT, **defaults}

    def decorate(command: Command) -> Command:
        signature = inspect.signature(command)
        kept = [parameter for parameter in signature.parameters.values() if parameter.name != argument]
        # Engine and sampling options both have a seed. The inner decorator's flag serves both.
        new = [field for field in fields if field.name not in signature.parameters]
        flags = [_flag(field, defaults.get(field.name, field.default)) for field in new]

        @functools.wraps(command)
        def wrapper(**values: Any) -> None:
            given = {field.name: values[field.name] for field in fields if values[field.name] is not None}
            rest = {parameter.name: values[parameter.name] for parameter in kept}
            command(**rest, **{argument: defaults | given})

        wrapper.__signature__ = signature.replace(parameters=[*kept, *flags])  # type: ignore[attr-defined]
        wrapper.__annotations__ = {parameter.name: parameter.annotation for parameter in (*kept, *flags)}
        return wrapper

    return decorate


engine_flags = with_flags("engine", EngineOptions)


def sampling_params(values: dict[str, Any]) -> SamplingParams:
    """Makes `SamplingParams` from flags or JSON, in which objects may be text and token ids strings."""
    bias = values.get("logit_bias")
    try:
        bias = json.loads(bias) if isinstance(bias, str) else bias
        bias = {int(token): value for token, value in bias.items()} if bias is not None else None
    except (ValueError, AttributeError):
        raise ValueError(
            'logit_bias must be a JSON object of token ids and numbers, such as {"13": -5}.'
        ) from None
    objects = {
        name: json_object(name, text)
        for name in ("response_format", "structured_outputs", "tool_choice")
        if isinstance(text := values.get(name), str) and (name != "tool_choice" or text.startswith("{"))
    }
    return SamplingParams(**{**FROM_CHECKPOINT, **values, **objects, "logit_bias": bias})


def json_object(name: str, text: str | None) -> dict[str, Any] | None:
    try:
        value = None if text is None else json.loads(text)
    except ValueError:
        value = text
    if not isinstance(value, dict | None):
        raise ValueError(f"{name} must be a JSON object, not {text!r}.")
    return value


def _flag(field: dataclasses.Field[Any], default: Any) -> inspect.Parameter:
    """The parameter from which typer makes an option's flag."""
    choices = [choice for choice in checks.choices_of(field) if choice is not None]
    inherited = " Default: the checkpoint's." * (field.name in FROM_CHECKPOINT)
    is_size = field.name in SIZE_SUFFIXES
    option = typer.Option(
        help=field.metadata["help"] + inherited,
        metavar="<size>" if is_size else "|".join(map(str, choices)) or None,
        parser=(lambda text: parse_size(field.name, text)) if is_size else None,  # click needs a __name__
    )
    kind = type(choices[0]) if choices else _flag_type(checks.types_of(field))
    return inspect.Parameter(
        field.name, inspect.Parameter.KEYWORD_ONLY, default=default, annotation=Annotated[kind | None, option]
    )


def parse_size(option: str, text: str | int) -> int:
    """Reads a size such as 4096, 32k or 1.5G. A flag's default comes as an integer."""
    suffixes = SIZE_SUFFIXES[option]
    if option == "max_model_len" and str(text).lower() == "auto":
        return LONGEST_THAT_FITS
    with contextlib.suppress(ValueError):
        return int(text)
    match = re.fullmatch(r"(\d+(?:\.\d+)?) ?([a-zA-Z]+)", str(text))
    if not (match and match[2] in suffixes):
        raise typer.BadParameter(
            f"{text!r} is not an integer, or a number with one of the suffixes {', '.join(suffixes)}."
        )
    return round(Fraction(match[1]) * suffixes[match[2]])


def _flag_type(kinds: tuple[Any, ...]) -> Any:
    """A sequence is a flag that repeats. A mapping comes as JSON, and a path as text."""
    for kind in kinds:
        if get_origin(kind) in (list, Sequence):
            return GenericAlias(list, get_args(kind))
    return kinds[0] if kinds[0] in (bool, int, float) else str
