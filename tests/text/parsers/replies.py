"""Tools, and scripted replies that call them."""

import json
from collections import namedtuple

from hybridserve import SamplingParams
from hybridserve.text.events import CallArguments, CallEnd, CallStart, TextDelta
from hybridserve.text.parsers.formats import choose_format
from hybridserve.text.parsers.parser import ReplyParser
from hybridserve.text.parsers.reply import ParsedReply
from hybridserve.text.parsers.shape import ReplyShape

Parsed = namedtuple("Parsed", "reasoning content calls reasoning_end")
PARTIAL = "not a whole object"
SYNTAXES = "qwen3_coder", "hermes", "nemotron_json", "glm47", "kimi_k2"
UNQUOTED = "qwen3_coder", "glm47"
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
    syntax="qwen3_coder",
    prompt=THINKING,
    tools=TOOLS,
    choice="auto",
    parallel=True,
    constrained=False,
    reasoning="qwen3",
    continued="",
):
    reply_format = choose_format(None, reasoning, syntax)
    response_format = {"type": "json_object"} if constrained else None
    params = SamplingParams(tool_choice=choice, parallel_tool_calls=parallel, response_format=response_format)
    return ReplyShape.of(reply_format, prompt + continued, tools, params, continued)


def strict(tools):
    return [{**each, "function": {**each["function"], "strict": True}} for each in tools]


def wrapped(syntax, inside):
    markers = shape_of(syntax).call_syntax
    return markers.opening + inside + markers.closing


def call(syntax, name, **arguments):
    return calls(syntax, (name, arguments))


def calls(syntax, *made):
    """Spaced as the published chat templates space an earlier turn's calls."""
    objects = [json.dumps({"name": name, "arguments": arguments}) for name, arguments in made]

    def tagged(form, arguments):
        return "".join(
            form.format(k, v if isinstance(v, str) else json.dumps(v)) for k, v in arguments.items()
        )

    match syntax:
        case "hermes":
            return "\n".join(f"<tool_call>\n{text}\n</tool_call>" for text in objects)
        case "nemotron_json":
            return f"<TOOLCALL>[{', '.join(objects)}]</TOOLCALL>"
        case "qwen3_coder":
            form = "<parameter={}>\n{}\n</parameter>\n"
            return "\n".join(
                f"<tool_call>\n<function={name}>\n{tagged(form, arguments)}</function>\n</tool_call>"
                for name, arguments in made
            )
        case "glm47":
            form = "<arg_key>{}</arg_key><arg_value>{}</arg_value>"
            return "".join(
                f"<tool_call>{name}{tagged(form, arguments)}</tool_call>" for name, arguments in made
            )
    section = "".join(
        f"<|tool_call_begin|>functions.{name}:{index}"
        f"<|tool_call_argument_begin|>{json.dumps(arguments)}<|tool_call_end|>"
        for index, (name, arguments) in enumerate(made)
    )
    return f"<|tool_calls_section_begin|>{section}<|tool_calls_section_end|>"


def events_of(shape, *pieces, cut_off=False):
    parser = ReplyParser(shape, "")
    events = [event for piece in pieces for event in parser.feed(piece)] + parser.finish(cut_off=cut_off)
    require_order(events)
    started, ended = (sum(isinstance(event, kind) for event in events) for kind in (CallStart, CallEnd))
    assert parser.has_unfinished_call == (started > ended)
    return events, parser.reasoning_end


def require_order(events):
    """Calls count up and never interleave, and just those that end have a JSON object for arguments."""
    arguments, ended, current = [], set(), None
    for event in events:
        match event:
            case CallStart(index):
                assert index == len(arguments)
                arguments.append("")
                current = index
            case CallArguments(index, text):
                assert index == current and text
                arguments[index] += text
            case CallEnd(index):
                assert index == current
                ended.add(index)
                current = None
            case _:
                assert event != TextDelta("")
                current = None
    for index, text in enumerate(arguments):
        assert text.startswith("{") and (decoded(text) is not PARTIAL) == (index in ended), text


def decoded(arguments):
    def refuse(constant):
        raise AssertionError(f"{constant} is not JSON")

    try:
        return json.loads(arguments, parse_constant=refuse)
    except json.JSONDecodeError:
        return PARTIAL


def summed(events, reasoning_end=None):
    reply = ParsedReply()
    reply.add(events)
    made = [(call.name, call.arguments) for call in reply.tool_calls]
    return Parsed(reply.reasoning, reply.content, made, reasoning_end)


def parse(shape, *pieces, cut_off=False):
    return summed(*events_of(shape, *pieces, cut_off=cut_off))


def result(shape, text):
    """The reasoning, content and calls, which must be the same whole and by the character."""
    whole, streamed = parse(shape, text), parse(shape, *text)
    assert whole == streamed
    return whole[0], whole[1], [(name, decoded(arguments)) for name, arguments in whole[2]]
