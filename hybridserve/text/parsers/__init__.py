"""Splits a chat's reply into reasoning, content and tool calls. Calls are parsed in `tool_calls`."""
