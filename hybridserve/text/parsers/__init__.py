"""Splits a chat's reply into reasoning, content and tool calls. Calls are parsed in `tool_calls`."""

from hybridserve.text.parsers.formats import ReplyFormat, ReplyShape, choose_format
from hybridserve.text.parsers.reply import ReplyParser

__all__ = ["ReplyFormat", "ReplyParser", "ReplyShape", "choose_format"]
