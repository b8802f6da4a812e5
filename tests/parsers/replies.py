"""Tools, and scripted replies that call them."""

import json

from hybridserve.parsers import ReplyFormat, ReplyParser, ReplyShape

SYNTAXES = "qwen3_coder", "hermes"
THINKING, NOT_THINKING, UNDECIDED = "assistant\n<think>\n", "<think>\n\n</think>\n\n", "assistant\n"


def tool(name, properties, required=(), **more):
    parameters = {"type": "object", "properties": properties, "required": list(required), **more}
    return {"type": "function", "function": {"name": name, "parameters": parameters}}


def named(name):
    return {"type": "function", "function": {"name": name}}


TOOLS = [
    tool("weather", {"city": {"type": "string"}, "days": {"type": "integer"}}, ["city"]),
    tool("note", {"text": {"type": "string"}, "tags": {"type": "array", "items": {"type": "string"}}}),
    named("now"),
]


def shape_of(
    syntax="qwen3_coder", prompt=THINKING, tools=TOOLS, choice="auto", parallel=True, constrained=False
):
    return ReplyShape.of(
        ReplyFormat("qwen3", syntax), prompt, tools, choice, parallel, constrained=constrained
    )


def call(syntax, name, **arguments):
    if syntax == "hermes":
        return f"<tool_call>\n{json.dumps({'name': name, 'arguments': arguments})}\n</tool_call>"
    values = {key: v if isinstance(v, str) else json.dumps(v) for key, v in arguments.items()}
    parameters = "".join(f"<parameter={key}>\n{value}\n</parameter>\n" for key, value in values.items())
    return f"<tool_call>\n<function={name}>\n{parameters}</function>\n</tool_call>"


def parse(shape, *pieces):
    parser = ReplyParser(shape)
    for piece in pieces:
        parser.feed(piece)
    parser.finish()
    return parser


def result(shape, text):
    """The reasoning, content and calls, which must be the same whole and by the character."""
    whole, streamed = state(parse(shape, text)), state(parse(shape, *text))
    assert whole == streamed
    return whole[0], whole[1], [(name, json.loads(arguments)) for name, arguments in whole[2]]


def state(parser):
    return parser.reasoning, parser.content, parser.calls, parser.reasoning_end
