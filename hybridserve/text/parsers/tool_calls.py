"""Each model family's syntax for tool calls: its markers, its reader and its grammar.

`ReplyParser` finds a syntax's opening marker in a reply, and its `read` takes over from there.
"""

import json
import uuid
from collections.abc import Callable
from typing import NamedTuple

from hybridserve.text.grammars.arguments import json_arguments, tagged_arguments
from hybridserve.text.grammars.lark import LarkWriter, literal, regex
from hybridserve.text.grammars.schema import Schema
from hybridserve.text.parsers import json_calls, tagged_calls
from hybridserve.text.parsers.call import CALL_CLOSE, CALL_OPEN, Call
from hybridserve.text.parsers.cursor import Cursor, Reading
from hybridserve.text.parsers.json_calls import KIMI_ARGUMENTS, KIMI_BEGIN, KIMI_END
from hybridserve.text.parsers.tagged_calls import GLM_TAGS, QWEN_TAGS

FUNCTION_OPEN, KEY_OPEN = QWEN_TAGS.function[0], GLM_TAGS.key[0]


def _random_id(name: str, number: int) -> str:
    return f"call_{uuid.uuid4().hex[:24]}"


class CallSyntax(NamedTuple):
    """A model's markup for tool calls. `read` accepts any spacing, but `grammar` only the template's."""

    opening: str
    closing: str
    read: Callable[[Cursor, Call], Reading[bool]]
    """Reads one call, after the opening marker, and returns whether it is whole. It stops at a fault."""
    close: Callable[[Cursor, str], Reading[bool]]
    """Moves over the markup after a call. Returns whether another follows before the closing marker."""
    grammar: Callable[[LarkWriter, str, Schema], str]
    """Returns the Lark expression for a valid call of one function, after any `bare_opening`."""
    padding: tuple[str, str] = "", ""
    """The text just inside each marker."""
    separator: str = ""
    grouped: bool = False
    """Whether a reply's calls share one pair of markers."""
    closes_itself: bool = False
    """Whether `grammar` includes the closing marker."""
    inner_markers: tuple[str, ...] = ()
    bare_opening: str | None = None
    """The inner marker that starts each call. It is enough where a model has left out the opening marker."""
    call_id: Callable[[str, int], str] = _random_id
    """Makes a call's id from the function's name and the call's number in the chat."""

    @property
    def openings(self) -> tuple[str, ...]:
        return (self.opening, self.bare_opening) if self.bare_opening else (self.opening,)


def _json_grammar(lark: LarkWriter, name: str, parameters: Schema) -> str:
    opening = f'{{"name": {json.dumps(name, ensure_ascii=False)}, "arguments": '
    return f"{literal(opening)} {json_arguments(lark, parameters)} {literal('}')}"


HERMES = CallSyntax(
    CALL_OPEN,
    CALL_CLOSE,
    json_calls.read_object,
    json_calls.close_object,
    _json_grammar,
    padding=("\n", "\n"),
    separator="\n",
)
NEMOTRON_JSON = HERMES._replace(
    opening="<TOOLCALL>", closing="</TOOLCALL>", padding=("[", "]"), separator=", ", grouped=True
)


def _qwen_grammar(lark: LarkWriter, name: str, parameters: Schema) -> str:
    return f"{literal(f'{name}>\n')} {tagged_arguments(lark, QWEN_TAGS, parameters)}"


QWEN3_CODER = CallSyntax(
    CALL_OPEN,
    CALL_CLOSE,
    tagged_calls.read_qwen,
    tagged_calls.close,
    _qwen_grammar,
    padding=("\n", "\n"),
    separator="\n",
    inner_markers=(*QWEN_TAGS.function, QWEN_TAGS.key[0], QWEN_TAGS.value[1]),
    bare_opening=FUNCTION_OPEN,
)


def _glm_grammar(lark: LarkWriter, name: str, parameters: Schema) -> str:
    return f"{literal(name)} {tagged_arguments(lark, GLM_TAGS, parameters)}"


GLM47 = CallSyntax(
    CALL_OPEN,
    CALL_CLOSE,
    tagged_calls.read_glm,
    tagged_calls.close,
    _glm_grammar,
    closes_itself=True,
    inner_markers=(*GLM_TAGS.key, *GLM_TAGS.value),
)


def _kimi_grammar(lark: LarkWriter, name: str, parameters: Schema) -> str:
    # The markers that can follow a call start alike. Forced, that start would rule out both their tokens.
    lark.allow_any_tokens()
    label = f"{literal(f'functions.{name}:')} {regex('[0-9]{1,4}')}"
    return f"{label} {literal(KIMI_ARGUMENTS)} {json_arguments(lark, parameters)} {literal(KIMI_END)}"


def _kimi_id(name: str, number: int) -> str:
    """Returns an id in the model's form, since its template shows an earlier call's id and not its name."""
    return f"functions.{name}:{number}"


KIMI_K2 = CallSyntax(
    "<|tool_calls_section_begin|>",
    "<|tool_calls_section_end|>",
    json_calls.read_kimi,
    json_calls.close_kimi,
    _kimi_grammar,
    grouped=True,
    inner_markers=(KIMI_BEGIN, KIMI_ARGUMENTS, KIMI_END),
    bare_opening=KIMI_BEGIN,
    call_id=_kimi_id,
)
