"""Chooses a model's reasoning and tool call parsers, by vLLM's or SGLang's name or from its template."""

import dataclasses
import re
from typing import Any, NamedTuple

from hybridserve.text.parsers import tool_calls
from hybridserve.text.parsers.call import CALL_OPEN
from hybridserve.text.parsers.tool_calls import FUNCTION_OPEN, KEY_OPEN, CallSyntax

_THINK = "<think>", "</think>"


class ReasoningSyntax(NamedTuple):
    gap: str
    """The text between the closing marker and the content, in the template and so in grammars."""
    markers: tuple[str, str] = _THINK
    call_gap: str = ""
    """The text between the closing marker and a call that has no content before it."""


# Each syntax by its name here, and then by vLLM's and SGLang's other names for it.
_REASONING = {
    **dict.fromkeys(("qwen3", "qwen3-thinking", "deepseek_r1", "deepseek-r1"), ReasoningSyntax("\n\n")),
    **dict.fromkeys(("nemotron_v3", "nemotron_3", "nano_v3"), ReasoningSyntax("\n")),
    **dict.fromkeys(("glm45", "glm47", "kimi_k2"), ReasoningSyntax("")),
}
_CALLS = {
    **dict.fromkeys(("qwen3_coder", "qwen3_xml"), tool_calls.QWEN3_CODER),
    **dict.fromkeys(("hermes", "qwen", "qwen25", "granite4"), tool_calls.HERMES),
    "nemotron_json": tool_calls.NEMOTRON_JSON,
    **dict.fromkeys(("glm47", "glm45", "glm"), tool_calls.GLM47),
    "kimi_k2": tool_calls.KIMI_K2,
}


@dataclasses.dataclass(frozen=True)
class ReplyFormat:
    """How a model marks its reasoning and its tool calls. None means that the parser is off."""

    reasoning: ReasoningSyntax | None
    tool_calls: CallSyntax | None

    @property
    def markers(self) -> set[str]:
        """The markup that the parsers must see, and that a tokenizer may have tokens for."""
        reasoning, calls = self.reasoning, self.tool_calls
        return {
            *(reasoning.markers if reasoning else ()),
            *((calls.opening, calls.closing, *calls.inner_markers) if calls else ()),
        }


def choose_format(template: str | None, reasoning_parser: str, tool_call_parser: str) -> ReplyFormat:
    """Returns the named parsers. "auto" looks for each one's markers in the chat template."""
    source = (template or "").replace("\\n", "\n")
    reasoning = _REASONING.get(_reasoning_of(source) if reasoning_parser == "auto" else reasoning_parser)
    calls = _CALLS.get(_calls_of(source) if tool_call_parser == "auto" else tool_call_parser)
    return ReplyFormat(_spaced(reasoning, calls, template) if reasoning and template else reasoning, calls)


def _spaced(syntax: ReasoningSyntax, calls: CallSyntax | None, template: str) -> ReasoningSyntax:
    """Takes the gaps from the template's rendering of two replies, if that shows their reasoning."""
    from transformers.utils.chat_template_utils import render_jinja_template  # takes seconds

    def gap_before(text: str, reply: dict[str, Any]) -> str | None:
        reply = {"role": "assistant", "reasoning_content": "(reasoning)", **reply}
        chat: Any = [{"role": "user", "content": "(question)"}, reply]
        variables: Any = {"enable_thinking": True, "bos_token": "", "eos_token": ""}
        try:
            rendered = render_jinja_template([chat], chat_template=template, **variables)[0][0]
        except Exception:  # a template can raise anything, and each chat will report that
            return None
        found = re.search(rf"\(reasoning\)\s*{syntax.markers[1]}(\s*){re.escape(text)}", rendered)
        return found[1] if found else None

    call = {"id": "call00000", "type": "function", "function": {"name": "f", "arguments": {}}}
    gap = gap_before("(answer)", {"content": "(answer)"})
    call_gap = calls and gap_before(calls.opening, {"content": "", "tool_calls": [call]})
    return syntax._replace(gap=syntax.gap if gap is None else gap, call_gap=call_gap or "")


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
