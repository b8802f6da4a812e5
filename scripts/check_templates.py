"""Checks that each chat template in a folder serves clients' histories, and that its own replies parse back.

Usage: python -m scripts.check_templates FOLDER
"""

import argparse
import copy
import functools
import itertools
import json
import re
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import hybridserve
from hybridserve import SamplingParams
from hybridserve.text.chat import Chat
from hybridserve.text.grammars.builder import grammar_for
from hybridserve.text.grammars.vocabulary import Vocabulary
from hybridserve.text.parsers.formats import choose_format
from hybridserve.text.parsers.parser import ReplyParser
from hybridserve.text.parsers.reply import ParsedReply
from hybridserve.text.parsers.shape import ReplyShape
from hybridserve.text.tokenizer import load_tokenizer

type Message = dict[str, Any]


def said(role: str, content: Any, **fields: Any) -> Message:
    return {"role": role, "content": content, **fields}


def calling(*arguments: Any, content: Any = None, **fields: Any) -> Message:
    functions = ({"name": "save", "arguments": each} for each in arguments)
    calls = [{"id": f"id{n}", "type": "function", "function": f} for n, f in enumerate(functions)]
    return said("assistant", content, tool_calls=calls, **fields)


def result(content: Any, number: int = 0) -> Message:
    return said("tool", content, tool_call_id=f"id{number}")


def text(words: str) -> Message:
    return {"type": "text", "text": words}


def tool(**function: Any) -> Message:
    return {"type": "function", "function": {"name": "save", **function}}


_PROPERTIES = {
    "path": {"type": "string"},
    "lines": {"type": "integer"},
    "force": {"type": "boolean"},
    "tags": {"type": "array", "items": {"type": "string"}},
}
TOOLS = [tool(description="Saves a file.", parameters={"type": "object", "properties": _PROPERTIES})]
_RULES, _ASK, _DONE = said("system", "RULES"), said("user", "ASK"), result("DONE")
_CALL, _AGAIN, _NOTE = calling('{"path": "FILE"}'), said("user", "AGAIN"), said("system", "NOTE")
_IMAGE = {"type": "image_url", "image_url": {"url": "data:,"}}
_PDF = {"type": "file", "file": {"filename": "NAME", "file_data": "data:application/pdf;base64,JVBERi0xLjQ="}}

HISTORIES: dict[str, tuple[list[Message], str]] = {
    "blank arguments": ([_ASK, calling(" "), _DONE], "ASK save DONE"),
    "null arguments": ([_ASK, calling(None), _DONE], "ASK save DONE"),
    "cut-off arguments": (
        [_ASK, calling('{"path": "FILE", "text": "Dear'), _DONE],
        "ASK save FILE Dear DONE",
    ),
    "badly escaped arguments": ([_ASK, calling(r'{"path": "C:\Users\d"}'), _DONE], "ASK save Users DONE"),
    "unescaped quotes": ([_ASK, calling('{"path": "A "B" C"}'), _DONE], "ASK save A B C DONE"),
    "arguments encoded twice": ([_ASK, calling(json.dumps('{"path": "FILE"}')), _DONE], "ASK save FILE DONE"),
    "a list as arguments": ([_ASK, calling('["ONE", "TWO"]'), _DONE], "ASK save ONE TWO DONE"),
    "a system message alone": ([_RULES], "RULES"),
    "no user message": ([_RULES, _CALL, _DONE], "RULES save FILE DONE"),
    "only a call and its result": ([_CALL, _DONE], "save FILE DONE"),
    "a result typed as the user's": ([said("user", "<tool_response>DONE</tool_response>")], "DONE"),
    "a null result": ([_ASK, _CALL, result(None)], "ASK save FILE"),
    "an empty result": ([_ASK, _CALL, result([])], "ASK save FILE"),
    "a dict as result": ([_ASK, _CALL, result({"KEY": ["DONE"]})], "ASK save FILE KEY DONE"),
    "a refusal field": ([_ASK, said("assistant", None, refusal="NO"), _AGAIN], "ASK NO AGAIN"),
    "a refusal part": (
        [_ASK, said("assistant", [{"type": "refusal", "refusal": "NO"}]), _AGAIN],
        "ASK NO AGAIN",
    ),
    "a thinking part": (
        [_ASK, said("assistant", [{"type": "thinking", "thinking": "HM"}, text("YES")]), _AGAIN],
        "ASK YES AGAIN",
    ),
    "several text parts": ([said("user", [text("ONE"), text("TWO")])], "ONE\nTWO"),
    "a legacy call": (
        [
            _ASK,
            said("assistant", None, function_call={"name": "save", "arguments": '{"path": "FILE"}'}),
            said("function", "DONE", name="save"),
        ],
        "ASK save FILE DONE",
    ),
    "a result with no call": ([_ASK, _DONE], "ASK DONE"),
    "a result alone": ([_RULES, _DONE], "RULES DONE"),
    "a call with no result": ([_ASK, _CALL, _AGAIN], "ASK save FILE AGAIN"),
    "a final call": ([_ASK, _CALL], "ASK save FILE"),
    "two users' messages": ([_ASK, _AGAIN], "ASK AGAIN"),
    "two replies": ([_ASK, said("assistant", "YES"), _CALL, _DONE], "ASK YES save FILE DONE"),
    "half an emoji": (
        [said("user", "ASK\ud83d"), calling(r'{"path": "\ud83d"}'), _DONE],
        "ASK\ufffd \ufffd DONE",
    ),
    "a reminder after the user": ([_RULES, _ASK, _NOTE], "RULES ASK NOTE"),
    "a reminder after a reply": ([_ASK, said("assistant", "YES"), _NOTE, _AGAIN], "ASK YES NOTE AGAIN"),
    "a reminder before a result": ([_ASK, _CALL, _NOTE, _DONE], "ASK save FILE DONE NOTE"),
    "a reminder between results": (
        [_ASK, calling("{}", "{}"), _DONE, _NOTE, result("ALSO", 1)],
        "ASK save save DONE ALSO NOTE",
    ),
    "an image in a result": ([_ASK, _CALL, result([text("DONE"), _IMAGE])], "ASK save DONE image left"),
    "an image in a system message": ([said("system", [text("RULES"), _IMAGE]), _ASK], "RULES image left ASK"),
    "a PDF": ([said("user", [_PDF, text("ASK")])], "NAME file left ASK"),
}
"""Each history, and the words that its prompt must have in this order."""

ODD_TOOLS = {
    "a tool with only a name": tool(),
    "a tool with nulls": tool(description=None, parameters=None),
    "a tool with no properties": tool(parameters={"type": "object"}),
    "true as the parameters": tool(parameters=True),
    "boolean schemas": tool(parameters={"type": "object", "properties": {"path": True, "lines": False}}),
}
EFFORTS = "none", "minimal", "low", "medium", "high", "xhigh", "max"

_ARGUMENTS = [{"path": "a b\nc", "lines": 3, "force": True, "tags": ["x", "é"]}, {"path": "12"}]
REPLIES: dict[str, tuple[str, list[Any], dict[str, Any]]] = {
    "content in a format": ('{"a": 1}', [], {"response_format": {"type": "json_object"}}),
    "one call": ("", _ARGUMENTS[:1], {"tool_choice": "required"}),
    "a call in place of a format": ("", _ARGUMENTS[:1], {"response_format": {"type": "json_object"}}),
    "two calls": ("", _ARGUMENTS, {"tool_choice": "required"}),
    "content and calls": ("I will save it.", _ARGUMENTS, {}),
}
"""Each reply's content and its calls' arguments, and the request whose grammar must accept it."""


@functools.cache
def _demo_tokenizer() -> Any:
    """Any tokenizer will do that can spell every text."""
    return load_tokenizer(Path(hybridserve.__file__).parent / "demo_model")


@functools.cache
def _vocabulary() -> Vocabulary:
    tokenizer = _demo_tokenizer()
    return Vocabulary(tokenizer.backend_tokenizer, len(tokenizer), frozenset({tokenizer.eos_token_id}))


@functools.cache
def _tokenizer_with(template: str) -> Any:
    tokenizer = copy.copy(_demo_tokenizer())
    tokenizer.chat_template = template
    return tokenizer


def prompt_of(template: str, messages: list[Message], tools: Any = TOOLS, **variables: Any) -> str:
    """Renders a chat for a model that takes no images."""
    chat = Chat(_tokenizer_with(template), messages, tools, variables, read_image=lambda image: None)
    return chat.rendered(with_hints=False).text


def check_history(template: str, messages: list[Message], words: str, tools: Any = TOOLS) -> None:
    """Checks that the prompt has the words, and that a tool loop with reminders goes on from it."""
    prompt = prompt_of(template, messages, tools)
    if not re.search(".*".join(map(re.escape, words.split(" "))), prompt, re.DOTALL):
        raise ValueError(f"The prompt lacks some of {words!r}: {prompt[-300:]!r}")
    if messages[-1]["role"] == "assistant":
        return
    step = [calling("{}", reasoning_content="HM"), _DONE, _NOTE]
    turns = (prompt_of(template, messages + step * n, tools, add_generation_prompt=False) for n in range(3))
    for before, after in itertools.pairwise(turns):
        if not after.startswith(before):
            raise ValueError(f"The next turn changes {before[-300:]!r} to {after[-400:]!r}")


def check_reply(template: str, thinks: bool, content: str, arguments: list[Any], fields: Any) -> None:
    """Checks that the template's rendering of a reply parses back to it, and that the grammar accepts it."""
    reasoning = "First one.\n\nThen two." if thinks else ""
    reply = calling(*arguments, content=content, reasoning_content=reasoning)
    prompt, written = _as_written(template, reply, thinks)
    wanted = reasoning * (reasoning in written), content, [("save", each) for each in arguments]

    form = choose_format(template, "auto", "auto")
    strict = [tool(**TOOLS[0]["function"], strict=True)]
    for tools, params in (TOOLS, SamplingParams()), (strict, SamplingParams(**fields)):
        shape = ReplyShape.of(form, prompt, tools, params)
        parser, parsed = ReplyParser(shape, prompt), ParsedReply()
        parsed.add(parser.feed(written) + parser.finish())
        calls = [(call.name, json.loads(call.arguments)) for call in parsed.tool_calls]
        if (found := (parsed.reasoning or "", parsed.content, calls)) != wanted:
            raise ValueError(f"{written!r} is parsed as {found!r}")
        if grammar := grammar_for(shape, params.response_format, None):
            matcher = _vocabulary().compile(grammar)
            if not (matcher.consume_tokens(_vocabulary().encode(written)) and matcher.is_accepting()):
                raise ValueError(f"The grammar refuses {written!r}")


def _as_written(template: str, reply: Message, thinks: bool) -> tuple[str, str]:
    """Returns a prompt, and the text with which the template continues it up to the end of this reply."""
    render = functools.partial(prompt_of, template, enable_thinking=thinks)
    prompt = render([_ASK])
    whole = render([_ASK, reply, _DONE])
    if not whole.startswith(prompt):  # the template keeps no reasoning in earlier turns, not even its tags
        prompt = prompt.rpartition("<think>")[0]
    if not (prompt and whole.startswith(prompt)):
        raise ValueError(f"The reply does not continue its prompt: {whole[-300:]!r}")
    ending = re.findall(r"YES(\s*<[^<>]+>)", render([_ASK, said("assistant", "YES"), _DONE]))[0]
    return prompt, whole.removeprefix(prompt).partition(ending)[0]


def checks_of(template: str) -> Iterator[tuple[str, functools.partial[Any]]]:
    """Yields each check with its name. A check that fails raises ValueError."""
    for name, (messages, words) in HISTORIES.items():
        yield name, functools.partial(check_history, template, messages, words)
    for name, odd in ODD_TOOLS.items():
        yield name, functools.partial(check_history, template, [_ASK], "save ASK", [odd])
    for effort in EFFORTS:
        yield f"the effort {effort}", functools.partial(prompt_of, template, [_ASK], reasoning_effort=effort)
    for (name, reply), thinks in itertools.product(REPLIES.items(), (True, False)):
        yield name + " after reasoning" * thinks, functools.partial(check_reply, template, thinks, *reply)


def faults_of(template: str) -> list[str]:
    faults = []
    for name, check in checks_of(template):
        try:
            check()
        except ValueError as error:
            faults.append(f"{name}: {error}")
    return faults


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path, help="a folder of .jinja files")
    if not (paths := sorted(parser.parse_args().folder.glob("*.jinja"))):
        parser.error("The folder has no .jinja files.")
    failed = False
    for path in paths:
        faults, count = faults_of(template := path.read_text()), len(list(checks_of(template)))
        print(f"{path.name}: {count - len(faults)} of {count} checks pass", *faults, sep="\n  ")
        failed |= bool(faults)
    sys.exit(failed)


if __name__ == "__main__":
    main()
