"""Translates the Responses API's tools into the functions that a chat template shows the model."""

from collections import defaultdict
from collections.abc import Iterator
from typing import Any, NamedTuple

from hybridserve.server.errors import ApiError
from hybridserve.server.protocol import Json, warn_once

_MAX_NAMESPACE_LENGTH = 128  # each of its tools repeats it
_CUSTOM_PARAMETERS = {"type": "object", "properties": {"input": {"type": "string"}}, "required": ["input"]}
_RUNNABLE = "function", "custom", "namespace"


class Tool(NamedTuple):
    """A tool that the client runs, as the client knows it."""

    name: str
    namespace: str | None = None
    kind: str = "function"
    """Or "tool_search", or "custom", whose free text the model writes as the one parameter `input`."""


def function_name(name: str, namespace: Any) -> str:
    """Returns the name that the model sees. Templates have no namespaces, so it is flattened as in vLLM."""
    return f"{namespace}__{name}" if namespace else name


def definitions_of(tools: list[Any]) -> list[Json]:
    return [function for _, function in _flattened(list(filter(_is_runnable, tools)))]


class ChatTools(NamedTuple):
    listed: list[Json]
    """Those that the template lists."""
    callable: list[Json] | None
    """Those that the reply may call, if they differ."""
    choice: Any


class Toolset:
    """A request's tools. Those of the kinds that OpenAI builds in or hosts are left out."""

    def __init__(self, declared: list[Json], loaded: list[Json]) -> None:
        """`loaded` are the tools that the conversation's items add. They may repeat others."""
        self._functions: dict[str, tuple[Tool, Json]] = {}
        self.offered = [tool for tool in declared if _is_runnable(tool)]
        """The declared tools that the model is shown."""
        for tool, function in _flattened(self.offered):
            if function["name"] in self._functions:
                raise ApiError(400, f"Two tools are named {function['name']!r}.", param="tools")
            self._functions[function["name"]] = tool, function
        self._declared = dict(self._functions)
        for tool, function in _flattened(list(filter(_is_runnable, loaded))):
            self._functions[function["name"]] = tool, function
        self._members: defaultdict[str, list[str]] = defaultdict(list)
        self._aliases: defaultdict[str, list[str]] = defaultdict(list)
        for flat, (tool, _) in self._functions.items():
            if tool.namespace:  # a tool_choice may leave it out, or join it with a dot
                self._members[tool.namespace].append(flat)
                self._aliases[tool.name].append(flat)
                self._aliases[f"{tool.namespace}.{tool.name}"].append(flat)

    def called(self, name: str) -> Tool:
        """Returns the tool that the model means by a name. It may have made the name up."""
        return self._functions[name][0] if name in self._functions else Tool(name)

    def for_chat(self, tool_choice: Any) -> ChatTools:
        listed, functions = self._declared, self._functions
        match tool_choice:
            case "none" | "auto" | "required":
                pass
            case {"type": "function" | "custom", "name": str()}:
                (name,) = self._named(*_reference(tool_choice))
                tool_choice = {"type": "function", "function": {"name": name}}
            case {"type": "allowed_tools", "mode": "auto" | "required" as mode, "tools": [*chosen]}:
                references = {_reference(tool) for tool in chosen if _is_runnable(tool)}
                allowed = {name for reference in references for name in self._named(*reference)}
                functions = {name: each for name, each in functions.items() if name in allowed}
                if (tool_choice := mode) == "auto":  # no grammar keeps the model from the others
                    listed = {name: each for name, each in listed.items() if name in allowed}
            case {"type": str(kind)} if kind not in (*_RUNNABLE, "allowed_tools"):
                message = f"tool_choice asks for the built-in tool {kind!r}, which is not supported here."
                raise ApiError(400, message, param="tool_choice", code="unsupported_parameter")
            case _:
                message = (
                    "tool_choice must be none, auto, required, a tool's type and name, or allowed_tools."
                )
                raise ApiError(400, message, param="tool_choice")
        others = None if functions == listed else _chat_form(functions)
        return ChatTools(_chat_form(listed), others, tool_choice)

    def _named(self, name: str, whole_namespace: bool) -> list[str]:
        """Returns the functions that a tool of `tool_choice` stands for."""
        if whole_namespace:
            found = self._members.get(name, [])
        else:
            found = [name] if name in self._functions else self._aliases.get(name, [])
        if not found or (len(found) > 1 and not whole_namespace):
            problem = "several namespaces have" if found else "is not in tools"
            raise ApiError(400, f"tool_choice names {name!r}, which {problem}.", param="tool_choice")
        return found


def _chat_form(functions: dict[str, tuple[Tool, Json]]) -> list[Json]:
    return [{"type": "function", "function": function} for _, function in functions.values()]


def _reference(tool: Json) -> tuple[str, bool]:
    """Returns the name of a tool in `tool_choice`, and whether it is a whole namespace."""
    name = function_name(str(tool.get("name", tool["type"])), tool.get("namespace"))
    return name, tool["type"] == "namespace"


def _is_runnable(tool: Any) -> bool:
    if not isinstance(tool, dict) or not isinstance(kind := tool.get("type"), str):
        raise ApiError(400, "Each tool must be an object with a type.", param="tools")
    if kind in _RUNNABLE or (kind == "tool_search" and tool.get("execution") == "client"):
        return True
    warn_once(f"Requests have a tool of type {kind[:80]!r}, which is not supported here and is left out.")
    return False


def _flattened(tools: list[Json]) -> Iterator[tuple[Tool, Json]]:
    for tool in tools:
        if tool["type"] != "namespace":
            yield _function(tool, None, "")
            continue
        name, members = _name_of(tool), tool.get("tools")
        if not isinstance(members, list) or len(name) > _MAX_NAMESPACE_LENGTH:
            needs = f"a list of tools, and a name of at most {_MAX_NAMESPACE_LENGTH} characters"
            raise ApiError(400, f"A namespace needs {needs}.", param="tools")
        for index, member in enumerate(filter(_is_runnable, members)):
            if member["type"] == "namespace":
                raise ApiError(400, f"The namespace {name!r} holds another namespace.", param="tools")
            # The namespace's description can be long, so only its first tool has it.
            yield _function(member, name, "" if index else _description_of(tool))


def _function(tool: Json, namespace: str | None, introduction: str) -> tuple[Tool, Json]:
    kind = tool["type"]
    name = kind if kind == "tool_search" else _name_of(tool)
    if not isinstance(tool.get("strict"), bool | None):
        raise ApiError(400, f"The strict of tool {name!r} must be true or false.", param="tools")
    paragraphs = [introduction, _description_of(tool)]
    match tool:
        case {"type": "custom", "format": {"syntax": str(syntax), "definition": str(definition)}}:
            paragraphs.append(f"The input must match this {syntax} grammar:\n{definition}")
    fields = {
        "name": function_name(name, namespace),
        "description": "\n\n".join(filter(None, paragraphs)) or None,
        "parameters": _CUSTOM_PARAMETERS if kind == "custom" else tool.get("parameters"),
        "strict": tool.get("strict") or None,
    }
    return Tool(name, namespace, kind), {field: value for field, value in fields.items() if value is not None}


def _name_of(tool: Json) -> str:
    if not (isinstance(name := tool.get("name"), str) and name):
        hint = ' In this API it is beside "type", and not under "function".' if "function" in tool else ""
        raise ApiError(400, f"A tool of type {tool['type']} needs a name.{hint}", param="tools")
    return name


def _description_of(tool: Json) -> str:
    if not isinstance(description := tool.get("description") or "", str):
        raise ApiError(400, "A tool's description must be a string.", param="tools")
    return description
