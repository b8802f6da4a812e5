"""How a model writes its replies, and what one request's reply can hold."""

import dataclasses
import re
from collections.abc import Mapping
from typing import Any

from hybridserve import checks
from hybridserve.parsers import hermes, qwen3_coder
from hybridserve.parsers.calls import CALL_OPEN, NAME, CallSyntax
from hybridserve.parsers.schema import Schema

_REASONING_MARKERS = {"qwen3": ("<think>", "</think>")}
_CALL_SYNTAXES = {
    "qwen3_coder": CallSyntax(qwen3_coder.read, qwen3_coder.write),
    "hermes": CallSyntax(hermes.read, hermes.write),
}
_ALIASES = {"none": None, "qwen3_xml": "qwen3_coder"}


@dataclasses.dataclass(frozen=True)
class ReplyFormat:
    """The names of a model's parsers. None is off."""

    reasoning: str | None
    tool_calls: str | None


def choose_format(template: str | None, reasoning_parser: str, tool_call_parser: str) -> ReplyFormat:
    checks.one_of("reasoning_parser", reasoning_parser, ("auto", "none", *_REASONING_MARKERS))
    checks.one_of("tool_call_parser", tool_call_parser, ("auto", *_ALIASES, *_CALL_SYNTAXES))
    template = template or ""
    if reasoning_parser == "auto":
        reasoning_parser = next((n for n, (_, end) in _REASONING_MARKERS.items() if end in template), "none")
    if tool_call_parser == "auto":
        tool_call_parser = _syntax_of(template)
    return ReplyFormat(*(_ALIASES.get(name, name) for name in (reasoning_parser, tool_call_parser)))


def _syntax_of(template: str) -> str:
    if CALL_OPEN not in template:
        return "none"
    if qwen3_coder.FUNCTION_OPEN in template:
        return "qwen3_coder"
    # Other families put a syntax of their own between the same tags.
    return "hermes" if re.search(r'"arguments\\?":', template) else "none"


@dataclasses.dataclass(frozen=True)
class ReplyShape:
    """What the reply to one chat request looks like. Its parser and its grammar both follow this."""

    reasoning_markers: tuple[str, str] | None
    """What opens and closes the reasoning. None if this reply cannot reason."""
    starts_in_reasoning: bool
    call_syntax: CallSyntax | None
    """None if this reply makes no calls."""
    functions: Mapping[str, Schema]
    """The parameters of each function that it may call."""
    must_call: bool
    parallel_calls: bool
    constrained: bool
    """Whether its content has a format to follow."""

    @classmethod
    def of(
        cls,
        format: ReplyFormat,
        prompt_text: str,
        tools: Any,
        tool_choice: Any,
        parallel_tool_calls: bool,
        *,
        constrained: bool,
    ) -> "ReplyShape":
        checks.flag("parallel_tool_calls", parallel_tool_calls)
        functions = _chosen(functions_of(tools), tool_choice)
        must_call = tool_choice not in ("none", "auto")
        if must_call and format.tool_calls is None:
            raise ValueError("tool_choice can force a call only with a tool_call_parser, and there is none.")
        syntax = _CALL_SYNTAXES[format.tool_calls] if format.tool_calls and functions else None

        markers = _REASONING_MARKERS[format.reasoning] if format.reasoning else None
        ending = prompt_text.rstrip()
        if markers and ending.endswith(markers[1]):
            markers = None
        opened = markers is not None and ending.endswith(markers[0])
        return cls(markers, opened, syntax, functions, must_call, parallel_tool_calls, constrained)

    @property
    def has_grammar(self) -> bool:
        return self.constrained or self.must_call


def functions_of(tools: Any) -> dict[str, Schema]:
    if not isinstance(tools, list | tuple | None):
        raise ValueError("tools must be a list of tool definitions.")
    functions: dict[str, Schema] = {}
    for index, tool in enumerate(tools or ()):
        name = _function_name(tool)
        if name is None:
            raise ValueError(f'Tool {index} must be {{"type": "function", "function": {{"name": ...}}}}.')
        if not NAME.fullmatch(name):
            raise ValueError(f"The name of tool {index} must be one line of text without < or >.")
        if name in functions:
            raise ValueError(f"Two tools are named {name!r}.")
        parameters = tool["function"].get("parameters")
        if not isinstance(parameters, Mapping | None) or (parameters or {}).get("type", "object") != "object":
            raise ValueError(f"The parameters of tool {name!r} must be the JSON schema of an object.")
        functions[name] = parameters or {}
    return functions


def _chosen(functions: dict[str, Schema], tool_choice: Any) -> dict[str, Schema]:
    if tool_choice == "none":
        return {}
    if tool_choice == "auto":
        return functions
    name = _function_name(tool_choice)
    if name is None and tool_choice != "required":
        raise ValueError(
            'tool_choice must be none, auto, required or {"type": "function", "function": {"name": ...}}.'
        )
    if not functions:
        raise ValueError("tool_choice asks for a call, but there are no tools.")
    if name is None:
        return functions
    checks.known_names("tool", [name], functions)
    return {name: functions[name]}


def _function_name(value: Any) -> str | None:
    match value:
        case {"function": {"name": str(name)}} if value.get("type", "function") == "function":
            return name
    return None
