"""What one request's reply can hold."""

import dataclasses
from collections.abc import Mapping
from typing import Any

from hybridserve.text.grammars.schema import Schema
from hybridserve.text.parsers.formats import ReplyFormat
from hybridserve.text.parsers.tool_calls import NAME, CallSyntax
from hybridserve.utils import checks


@dataclasses.dataclass(frozen=True)
class ReplyShape:
    """What the reply to one chat request looks like. Its parser and its grammar both follow this."""

    reasoning_markers: tuple[str, str] | None
    """What opens and closes the reasoning. None if this reply cannot reason."""
    after_reasoning: str
    starts_in_reasoning: bool
    call_syntax: CallSyntax | None
    """None if this reply makes no calls."""
    functions: Mapping[str, Schema]
    """The parameters of each function that it may call."""
    must_call: bool
    valid_calls: bool
    """Whether a grammar holds its calls to their schemas: they are forced, or a tool is strict."""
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
        syntax = format.call_syntax if functions else None
        valid = syntax is not None and (must_call or any(t["function"].get("strict") is True for t in tools))

        markers, gap = format.reasoning_syntax or (None, "")
        ending = prompt_text.rstrip()
        if markers and ending.endswith(markers[1]):
            markers = None
        opened = markers is not None and ending.endswith(markers[0])
        return cls(
            markers, gap, opened, syntax, functions, must_call, valid, parallel_tool_calls, constrained
        )

    @property
    def has_grammar(self) -> bool:
        return self.constrained or self.valid_calls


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
