"""A reply's events, rendered as output items."""

import json

from hybridserve.server.responses_api.output import OutputWriter
from hybridserve.server.responses_api.tools import Toolset
from hybridserve.text.events import CallArguments, CallEnd, CallStart, Finish, ReasoningDelta, TextDelta
from tests.server.responses_api.talk import assert_add_up, assert_typed, text_of

TOOLS = Toolset([{"type": "custom", "name": "patch"}, {"type": "function", "name": "save"}], [])
STOP, LENGTH = Finish("stop", None, 0), Finish("length", None, 0)
PATCH = 'a "b"\\n\n\t\\u00e9 é 😀'


def written(*events):
    """The output, and the stream that adds up to it."""
    writer = OutputWriter("resp_1", TOOLS, packs_reasoning=True)
    stream = [each for event in events for each in writer.write([event])]
    for event in stream:
        assert_typed(event | {"sequence_number": 0})
    assert_add_up(stream, writer.output())
    return [(item["type"], item["status"], text_of(item)) for item in writer.output()], stream


def call(name, *pieces, index=0):
    return CallStart(index, f"call_{index}", name), *(CallArguments(index, piece) for piece in pieces)


def test_items_come_in_the_order_of_the_reply():
    thought, saves = (ReasoningDelta(""), ReasoningDelta("Hm.")), (*call("save", "{", "}"), CallEnd(0))
    output, _ = written(*thought, *saves, ReasoningDelta("So."), TextDelta("Do"), TextDelta("ne."), STOP)
    assert output == [
        ("reasoning", "completed", "Hm."),
        ("function_call", "completed", "{}"),
        ("reasoning", "completed", "So."),
        ("message", "completed", "Done."),
    ]
    assert written(ReasoningDelta(""), STOP)[0] == [("message", "completed", "")]


def test_a_call_with_no_end_is_incomplete_and_never_done():
    whole = *call("save", "{}", index=1), CallEnd(1)
    for after in (), (TextDelta("Oh."),), whole:
        for name, kind, text in (
            ("save", "function_call", '{"input": "rm /'),
            ("patch", "custom_tool_call", "rm /"),
        ):
            output, _ = written(*call(name, '{"input": "rm /'), *after, LENGTH)
            assert output[0] == (kind, "incomplete", text)


def test_a_custom_tools_input_streams_however_its_arguments_are_cut():
    for arguments in json.dumps({"input": PATCH}), json.dumps({"input": PATCH, "n": 1}, ensure_ascii=False):
        for pieces in [*((arguments[:cut], arguments[cut:]) for cut in range(len(arguments))), arguments]:
            output, _ = written(*call("patch", *pieces), CallEnd(0), STOP)
            assert output == [("custom_tool_call", "completed", PATCH)]
        assert [event["delta"] for event in written(*call("patch", *arguments))[1][1:]] == list(PATCH)


def test_a_custom_tool_gets_what_the_model_wrote_under_any_name():
    for arguments, text in ('{"diff": "x"}', "x"), ('{"n": 1, "input": "x"}', "x"), ('{"n": 1}', '{"n": 1}'):
        assert written(*call("patch", *arguments), CallEnd(0), STOP)[0][0][2] == text


def test_a_search_for_tools_is_the_clients_to_run():
    tools = Toolset([{"type": "tool_search", "execution": "client"}, {"type": "tool_search"}], [])
    writer = OutputWriter("resp_1", tools, packs_reasoning=False)
    added, done = writer.write([*call("tool_search", '{"query"', ': "q"}'), CallEnd(0), STOP])
    for event in added, done:
        assert_typed(event | {"sequence_number": 0})
    assert (done["item"]["type"], done["item"]["arguments"]) == ("tool_search_call", {"query": "q"})


def test_a_number_that_python_cannot_write_is_passed_on_as_text():
    tools = Toolset([{"type": "tool_search", "execution": "client"}, {"type": "custom", "name": "patch"}], [])
    for name in "tool_search", "patch":
        for number in "1e999", "9" * 5000:
            writer, arguments = OutputWriter("resp_1", tools, packs_reasoning=False), f'{{"n": {number}}}'
            *_, done = writer.write([*call(name, arguments), CallEnd(0), STOP])
            assert text_of(done["item"]) == arguments
