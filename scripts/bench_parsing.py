"""Shows how the time to parse and render a chat's reply grows with ten times its length, up to 1 MB.

Usage: python -m scripts.bench_parsing

It runs the chat route's own reader and renderer on scripted replies, with no model.
"""

import argparse
import dataclasses
import time
import types
from collections.abc import Iterator
from typing import Any

from hybridserve.outputs import CompletionOutput
from hybridserve.sampling_params import SamplingParams
from hybridserve.server.openai_api.bodies import ChatBody
from hybridserve.server.openai_api.chat import _ChatRenderer
from hybridserve.server.protocol import to_json
from hybridserve.text.detokenizer import TokenPieces
from hybridserve.text.parsers.formats import choose_format
from hybridserve.text.parsers.reply import ChatRequest, ParsedReply, ReplyReader
from hybridserve.text.parsers.shape import ReplyShape
from hybridserve.tools.reporting import table

TOKEN = 4
"""The characters in each token, and so in each piece of a stream."""
_PROPERTIES = {"text": {"type": "string"}, "items": {"type": "array"}, "any": {}}
_TOOLS = [{"type": "function", "function": {"name": "f", "parameters": {"properties": _PROPERTIES}}}]


@dataclasses.dataclass(frozen=True)
class Reply:
    """A reply that starts in its reasoning, and grows by repeating its middle."""

    syntax: str
    start: str
    repeated: str
    end: str = ""

    def text(self, length: int) -> str:
        return self.start + self.repeated * (length // len(self.repeated)) + self.end


_QWEN, _QWEN_END = "<tool_call>\n<function=f>\n<parameter={}>\n", "\n</parameter>\n</function>\n</tool_call>"
_TEXT, _ITEMS, _ANY = ("</think>" + _QWEN.format(name) for name in _PROPERTIES)
_HERMES, _HERMES_END = '</think><tool_call>{"name": "f", "arguments": ', "}</tool_call>"
_GLM = "</think><tool_call>f<arg_key>text</arg_key><arg_value>"
_KIMI = "<|tool_call_begin|>functions.f:0<|tool_call_argument_begin|>"
_CODE, _JSON_CODE = '    print("a < b")\n', r"    print(\"a < b\")\n"

REPLIES = {
    "A file, `qwen3_coder`": Reply("qwen3_coder", _TEXT, _CODE, _QWEN_END),
    "A file, `glm47`": Reply("glm47", _GLM, _CODE, "</arg_value></tool_call>"),
    "A file, `hermes`": Reply("hermes", _HERMES + '{"text": "', _JSON_CODE, '"}' + _HERMES_END),
    "A file, `kimi_k2`": Reply("kimi_k2", f'</think>{_KIMI}{{"text": "', _JSON_CODE, '"}<|tool_call_end|>'),
    "Arguments in a string": Reply("hermes", _HERMES + r'"{\"text\": \"', r"a\\n", r'\"}"' + _HERMES_END),
    "A list of numbers": Reply("qwen3_coder", _ITEMS + "[", "1234, ", "1]" + _QWEN_END),
    "A value of open type": Reply("qwen3_coder", _ANY + "[", '"word", ', "and text" + _QWEN_END),
    "Closing tags in a value": Reply("qwen3_coder", _TEXT, "</parameter>\n</x>", _QWEN_END),
    "Ends of calls in a value": Reply("qwen3_coder", _TEXT, f"a{_QWEN_END}\n", _QWEN_END),
    "Text after a call": Reply("qwen3_coder", f"{_TEXT}a{_QWEN_END}", "So </parameter> ends it.\n"),
    "Spaces after a closing tag": Reply("qwen3_coder", _TEXT + "</parameter>", " ", "x" + _QWEN_END),
    "A file inside the reasoning": Reply("qwen3_coder", _QWEN.format("text"), _CODE, _QWEN_END),
    "Drafts that never close": Reply("qwen3_coder", "", _QWEN.format("text"), "</think>No."),
    "Opening markers alone": Reply("hermes", "</think>", '<tool_call>{"'),
    "Many calls": Reply("kimi_k2", "</think>", _KIMI + "{}<|tool_call_end|>"),
    "Reasoning, then an answer": Reply("qwen3_coder", "", "Let me see.\n", "</think>Yes."),
}


class _Start:
    """Stands for the start of a text or a list. The engine's own copying of the text is not parsing."""

    def __init__(self, whole: Any, length: int) -> None:
        self._whole, self._length = whole, length

    def __len__(self) -> int:
        return self._length

    def __getitem__(self, part: slice) -> Any:
        return self._whole[part.start : self._length]


class Pieces:
    """A tokenizer whose tokens are positions in one text."""

    def __init__(self, text: str) -> None:
        self._text, self.backend_tokenizer = text, self

    def decode(self, tokens: list[int], skip_special_tokens: bool) -> str:
        return "".join(self._text[token : token + TOKEN] for token in tokens)


def _outputs(text: str, *, stream: bool) -> Iterator[CompletionOutput]:
    tokens = list(range(0, len(text), TOKEN))
    for count in range(1, len(tokens)) if stream else ():
        starts: Any = _Start(text, count * TOKEN), _Start(tokens, count)
        yield CompletionOutput(0, starts[0], starts[1], None, None, None, None)
    yield CompletionOutput(0, text, tokens, None, None, "stop", None)


def serve(syntax: str, text: str, *, stream: bool) -> ParsedReply:
    """Reads, sums and renders a reply, as the chat route and Python's outputs do."""
    params = SamplingParams()
    shape = ReplyShape.of(choose_format(None, "qwen3", syntax), "<think>", _TOOLS, params)
    unused: Any = types.SimpleNamespace()
    reader = ReplyReader(ChatRequest("0", "", [], params, unused, unused, None, shape=shape), Pieces(text))
    body = ChatBody.parse({"messages": [], "stream": stream})
    renderer = _ChatRenderer(0, body, params, TokenPieces(None), echoed="")
    parsed = ParsedReply()
    for output in _outputs(text, stream=stream):
        parsed.add(events := reader.events(output))
        to_json(renderer.render(events, unused, output))
    return parsed


def _seconds(reply: Reply, length: int, *, stream: bool) -> float:
    text, start = reply.text(length), time.process_time()
    serve(reply.syntax, text, stream=stream)
    return time.process_time() - start


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--length", type=int, default=1_000_000, help="the longer reply's characters")
    length, rows = parser.parse_args().length, []
    for name, reply in REPLIES.items():
        row = [name]
        for stream in False, True:
            _seconds(reply, 100, stream=stream)  # compiles the patterns
            short, long = (_seconds(reply, each, stream=stream) for each in (length // 10, length))
            row += f"{long:.2f}", f"{long / short:.1f}"
        rows.append(row)
    print(table(["Reply", "Whole (s)", "Growth", "Streamed (s)", "Growth"], rows))


if __name__ == "__main__":
    main()
