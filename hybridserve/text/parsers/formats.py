"""The parsers by name, vLLM's and SGLang's included, and which of them a chat template calls for."""

import dataclasses
import re
from collections.abc import Mapping
from typing import Any, NamedTuple, get_args

from hybridserve.options import ReasoningParser, ToolCallParser
from hybridserve.text.grammars.schema import Schema
from hybridserve.text.parsers import tool_calls
from hybridserve.text.parsers.tool_calls import CALL_OPEN, FUNCTION_OPEN, KEY_OPEN, NAME, CallSyntax
from hybridserve.utils import checks

_THINK = "<think>", "</think>"


class ReasoningSyntax(NamedTuple):
    markers: tuple[str, str]
    gap: str
    """What the template, and so our grammars, put between the closing marker and the rest."""


_REASONING = {
    "qwen3": ReasoningSyntax(_THINK, "\n\n"),
    "nemotron_v3": ReasoningSyntax(_THINK, "\n"),
    "glm45": ReasoningSyntax(_THINK, ""),
}
_REASONING_ALIASES = {
    **dict.fromkeys(("qwen3-thinking", "deepseek_r1", "deepseek-r1"), "qwen3"),
    **dict.fromkeys(("nemotron_3", "nano_v3"), "nemotron_v3"),
    **dict.fromkeys(("glm47", "kimi_k2"), "glm45"),
}
_CALLS = {
    "qwen3_coder": tool_calls.QWEN3_CODER,
    "hermes": tool_calls.HERMES,
    "nemotron_json": tool_calls.NEMOTRON_JSON,
    "glm47": tool_calls.GLM47,
    "kimi_k2": tool_calls.KIMI_K2,
}
_CALL_ALIASES = {
    "qwen3_xml": "qwen3_coder",
    **dict.fromkeys(("qwen", "qwen25", "granite4"), "hermes"),
    **dict.fromkeys(("glm45", "glm"), "glm47"),
}


@dataclasses.dataclass(frozen=True)
class ReplyFormat:
    """The names of a model's parsers. None is off."""

    reasoning: str | None
    tool_calls: str | None

    @property
    def reasoning_syntax(self) -> ReasoningSyntax | None:
        return _REASONING[self.reasoning] if self.reasoning else None

    @property
    def call_syntax(self) -> CallSyntax | None:
        return _CALLS[self.tool_calls] if self.tool_calls else None

    @property
    def markers(self) -> set[str]:
        """The markup that the parsers must see, and that a tokenizer may have tokens for."""
        reasoning, calls = self.reasoning_syntax, self.call_syntax
        return {
            *(reasoning.markers if reasoning else ()),
            *((calls.opening, calls.closing, *calls.inner_markers) if calls else ()),
        }


def choose_format(template: str | None, reasoning_parser: str, tool_call_parser: str) -> ReplyFormat:
    checks.one_of("reasoning_parser", reasoning_parser, get_args(ReasoningParser))
    checks.one_of("tool_call_parser", tool_call_parser, get_args(ToolCallParser))
    template = (template or "").replace("\\n", "\n")
    reasoning = _reasoning_of(template) if reasoning_parser == "auto" else reasoning_parser
    calls = _calls_of(template) if tool_call_parser == "auto" else tool_call_parser
    names = _REASONING_ALIASES.get(reasoning, reasoning), _CALL_ALIASES.get(calls, calls)
    return ReplyFormat(*(None if name == "none" else name for name in names))


def _reasoning_of(template: str) -> str:
    closing = _THINK[1]
    if closing not in template:
        return "none"
    if KEY_OPEN in template or tool_calls.KIMI_K2.opening in template:
        return "glm45"
    return "nemotron_v3" if f"{closing}\n" in template and f"{closing}\n\n" not in template else "qwen3"


def _calls_of(template: str) -> str:
    if CALL_OPEN not in template:
        return next((name for name, syntax in _CALLS.items() if syntax.opening in template), "none")
    if FUNCTION_OPEN in template:
        return "qwen3_coder"
    if KEY_OPEN in template:
        return "glm47"
    # Other families put a syntax of their own between the same tags.
    return "hermes" if re.search(r"""["']arguments\\?["']:""", template) else "none"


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
