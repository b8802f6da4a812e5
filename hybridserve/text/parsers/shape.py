"""Works out what a chat's reply may contain, from its tools and from what its prompt leaves open."""

import dataclasses
from collections.abc import Mapping
from typing import Any, NamedTuple

from hybridserve.sampling_params import SamplingParams
from hybridserve.text.grammars.schema import Schema
from hybridserve.text.parsers.call import NAME
from hybridserve.text.parsers.formats import ReplyFormat
from hybridserve.text.parsers.tool_calls import CallSyntax
from hybridserve.utils import checks


@dataclasses.dataclass(frozen=True)
class ReplyShape:
    """What the reply to one chat request may contain. Its parser and its grammar both follow this."""

    reasoning_markers: tuple[str, str] | None
    """What opens and closes the reasoning. None if this reply cannot reason."""
    after_reasoning: str
    before_call: str
    """More whitespace that the template puts before a call with no content before it."""
    starts_in_reasoning: bool
    budgeted: bool
    """Whether the engine may write the reasoning's closing marker, even in the middle of a call."""
    prefill: str
    """What the prompt already has of the reasoning, if the reply starts in it, or else of what follows it."""
    call_syntax: CallSyntax | None
    """None if this reply makes no calls."""
    functions: Mapping[str, Schema]
    """The parameters of each function that it may call."""
    strict: tuple[str, ...]
    """The names of the strict functions."""
    must_call: bool
    parallel_calls: bool
    constrained: bool
    """Whether its content has a format to follow."""

    @classmethod
    def of(
        cls,
        reply_format: ReplyFormat,
        prompt: str,
        tools: Any,
        params: SamplingParams,
        continued: str | None = "",
    ) -> "ReplyShape":
        """`continued` is as `Chat.continued`. With None, the prompt's last tags are not the model's."""
        functions = _chosen(functions_of(tools), params.tool_choice)
        must_call = params.tool_choice not in ("none", "auto")
        if must_call and reply_format.tool_calls is None:
            raise ValueError(
                "tool_choice can force a call only with a tool_call_parser, and there is none. "
                "Name one, or use a model whose chat template has tool calls."
            )
        syntax = reply_format.tool_calls if functions else None
        strict = tuple(_function_name(tool) or "" for tool in tools if is_strict(tool)) if syntax else ()

        reasoning = reply_format.reasoning
        markers = reasoning.markers if reasoning else None
        start = _start_of("" if continued is None else prompt, continued or "", markers)
        gap, call_gap = (reasoning.gap, reasoning.call_gap) if reasoning else ("", "")
        written = gap if start.can_reason else prompt[len(prompt.rstrip()) :]
        return cls(
            reasoning_markers=reasoning.markers if reasoning and start.can_reason else None,
            after_reasoning=gap,
            before_call=call_gap.removeprefix(written),
            starts_in_reasoning=start.in_reasoning,
            budgeted=params.thinking_token_budget is not None,
            prefill=start.prefill,
            call_syntax=syntax,
            functions=functions,
            strict=strict,
            must_call=must_call,
            parallel_calls=params.parallel_tool_calls,
            constrained=params.constrained,
        )

    @property
    def valid_calls(self) -> bool:
        """Whether a grammar holds its calls to their schemas: they are forced, or a tool is strict."""
        return self.must_call or bool(self.strict)

    @property
    def has_grammar(self) -> bool:
        return self.constrained or self.valid_calls


class _Start(NamedTuple):
    can_reason: bool
    in_reasoning: bool
    prefill: str


def _start_of(prompt: str, continued: str, markers: tuple[str, str] | None) -> _Start:
    """Finds the part of the reply that the prompt leaves open, and what is written in it."""
    text, written = prompt.rstrip(), continued.strip()
    if markers and not text.endswith(written):  # the template has laid out the message's reasoning anew
        written = written.rpartition(markers[1])[2].lstrip()
    ends_in_message = bool(written) and text.endswith(written)
    prefill = prompt[len(text) - len(written) :] if ends_in_message else ""
    if markers is None:
        return _Start(False, False, prefill)
    opening, closing = markers
    before = text.removesuffix(written).rstrip()
    if not (before.endswith(opening) or prefill.startswith(opening)):
        return _Start(not before.endswith(closing) and opening.startswith(prefill), False, prefill)
    reasoning, closed, rest = prefill.removeprefix(opening).partition(closing)
    return _Start(False, False, rest.lstrip()) if closed else _Start(True, True, reasoning)


def functions_of(tools: Any) -> dict[str, Schema]:
    """Checks a request's tools, and returns the schema of each function's parameters by its name."""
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
        if parameters is True:  # the schema that allows anything
            parameters = {}
        if not isinstance(parameters, Mapping | None) or (parameters or {}).get("type", "object") != "object":
            raise ValueError(f"The parameters of tool {name!r} must be the JSON schema of an object.")
        functions[name] = parameters or {}
    return functions


def is_strict(tool: Any) -> bool:
    match tool:
        case {"function": {"strict": True}}:
            return True
    return False


def _chosen(functions: dict[str, Schema], tool_choice: Any) -> dict[str, Schema]:
    """Returns the functions that `tool_choice` allows."""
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
