"""Translates Anthropic's tools, and follows which of them a conversation has loaded or removed.

A template lists the tools at the prompt's start, so changing that list would spoil the cached prefix. A tool
that comes or goes later is announced in words instead, at the place where it does.
"""

from typing import Any

from hybridserve.server.anthropic_api.fields import ToolChoice
from hybridserve.server.protocol import Json, warn_once
from hybridserve.text.content import as_json


class Toolbox:
    """A request's tools, in chat form."""

    def __init__(self, definitions: list[Any]) -> None:
        self._defined: dict[str, Json] = {}
        self._offered: dict[str, Json] = {}
        # Only a search would load a deferred tool, so if that search is hosted, none can be deferred.
        defers = not any(_kind(each).startswith("tool_search_tool") for each in definitions)
        for index, definition in enumerate(definitions):
            if tool := _in_chat_form(definition, f"tools.{index}"):
                if (name := definition["name"]) in self._defined:
                    raise ValueError(f"Two tools are named {name!r}.")
                self._defined[name] = tool
                if not (defers and definition.get("defer_loading")):
                    self._offered[name] = tool
        self.listed = list(self._offered.values())
        """The tools for the template."""
        self._described = dict(self._offered)

    def define(self, definition: Any, place: str) -> str:
        """Adds a tool that a message defines, and returns the words that announce it."""
        if not (tool := _in_chat_form(definition, place)):
            return ""
        self._defined[definition["name"]] = tool
        return self.load(definition["name"])

    def load(self, name: str) -> str:
        """Offers a tool from here on, and returns the words that announce it."""
        if (tool := self._defined.get(name)) is None:
            return f"The tool {name} is not available."
        self._offered[name] = tool
        if not self.listed:  # a template explains how to write a call only if it has a tool
            self.listed = [tool]
        if self._described.get(name) is tool:  # or a short body could make a prompt of gigabytes
            return f"The tool {name} is available."
        self._described[name] = tool
        return f"The tool {name} is now available: {as_json(tool['function'])}"

    def remove(self, name: str) -> str:
        """Withdraws a tool from here on, and returns the words that say so."""
        self._offered.pop(name, None)
        return f"The tool {name} is no longer available."

    def offered(self, choice: ToolChoice) -> list[Json]:
        """Returns the tools that the reply may call."""
        if choice.type == "tool" and choice.name not in self._offered:
            raise ValueError(
                f"tool_choice names {choice.name!r}, which the model is not offered. "
                "A hosted tool is left out, and a deferred one must be loaded first."
            )
        if choice.type == "any" and not self._offered:
            raise ValueError("tool_choice asks for a call, but no tool has an input_schema and is loaded.")
        return list(self._offered.values())


def _kind(definition: Any) -> str:
    return str((isinstance(definition, dict) and definition.get("type")) or "custom")


def _in_chat_form(definition: Any, place: str) -> Json | None:
    """Returns None for a tool of Anthropic's own, which only its servers can run or describe."""
    match definition:
        case {"name": str(name), "input_schema": dict(schema)}:
            description = definition.get("description") or ""
            if not isinstance(description, str):
                raise ValueError(f"{place}.description should be a string.")
            if examples := definition.get("input_examples"):
                description += f"\nExamples of its input: {as_json(examples)}"
            function: Json = {"name": name, "description": description, "parameters": schema}
            if not description:
                del function["description"]
            if definition.get("strict"):
                function["strict"] = True
            return {"type": "function", "function": function}
        case {"function": _}:
            raise ValueError(f"{place} is in OpenAI's form; here a tool has a name and an input_schema.")
    if (kind := _kind(definition)) == "custom":
        raise ValueError(f"{place} needs a name and an input_schema.")
    warn_once(f"Requests have a tool of type {kind[:80]!r}, which is not supported here and is left out.")
    return None
