"""Tells a chat reply's reasoning, content and tool calls apart, and writes the grammars that enforce them."""

from hybridserve.text.parsers.formats import ReplyFormat, choose_format
from hybridserve.text.parsers.grammar import grammar_for
from hybridserve.text.parsers.reply import ReplyParser
from hybridserve.text.parsers.shape import ReplyShape

__all__ = ["ReplyFormat", "ReplyParser", "ReplyShape", "choose_format", "grammar_for"]
