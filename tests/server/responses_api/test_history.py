"""A conversation's items and tools, translated into a chat."""

import json
import typing

from openai.types.responses import ResponseInputItemParam
from transformers import AutoTokenizer

from hybridserve.models.checkpoint.files import DEMO_FOLDER
from hybridserve.server.responses_api.history import History
from hybridserve.server.responses_api.tools import Toolset
from hybridserve.text.chat import Chat
from hybridserve.text.content import left_out

USER = {"role": "user", "content": "U"}


def thought(text):
    return {"type": "reasoning", "summary": [], "content": [{"type": "reasoning_text", "text": text}]}


def reply(text):
    return {"type": "message", "role": "assistant", "content": [{"type": "output_text", "text": text}]}


def outline(*items):
    """Each message's role, reasoning, content and calls."""
    return [
        (
            m["role"],
            m.get("reasoning_content"),
            m["content"],
            [c["function"] for c in m.get("tool_calls") or ()],
        )
        for m in History(list(items)).messages
    ]


def test_the_items_of_one_reply_become_one_message():
    calls = (
        {"type": "function_call", "call_id": "1", "namespace": "zoo", "name": "find", "arguments": '{"a'},
        {"type": "custom_tool_call", "call_id": "2", "name": "patch", "input": "x"},
    )
    result = {"type": "custom_tool_call_output", "call_id": "2", "output": "ok"}
    functions = [{"name": "zoo__find", "arguments": '{"a'}, {"name": "patch", "arguments": {"input": "x"}}]
    items = (
        thought("R"),
        reply("A"),
        *calls,
        reply("B"),
        result,
        reply("C"),
        thought("S"),
        reply("D"),
        reply("E"),
    )
    assert outline(*items) == [
        ("assistant", "R", "AB", functions),
        ("tool", None, "ok", []),
        ("assistant", None, "C", []),
        ("assistant", "S", "D", []),
        ("assistant", None, "E", []),
    ]


def test_of_another_servers_reasoning_the_summary_is_read():
    summary = [{"type": "summary_text", "text": "S"}]
    for encrypted in "gAAAAAB", "hybridserve:!":
        item = {"type": "reasoning", "summary": summary, "encrypted_content": encrypted}
        assert outline(item, reply("A")) == [("assistant", "S", "A", [])]


def test_a_built_in_tools_call_and_result_are_shown_as_a_functions():
    search = {"type": "web_search_call", "id": "1", "status": "completed", "action": {"query": "q"}}
    shell = {"type": "shell_call", "call_id": "2", "action": {"commands": ["ls"]}}
    result = {"type": "shell_call_output", "call_id": "2", "output": [{"stdout": "a.txt"}]}
    assert outline(search, shell, result) == [
        ("assistant", None, "", [{"name": "web_search", "arguments": {"action": {"query": "q"}}}]),
        ("tool", None, "completed", []),
        ("assistant", None, "", [{"name": "shell", "arguments": {"action": {"commands": ["ls"]}}}]),
        ("tool", None, [{"stdout": "a.txt"}], []),
    ]


def test_every_kind_of_item_that_the_client_knows_is_served():
    tokenizer = AutoTokenizer.from_pretrained(DEMO_FOLDER)
    kinds = {"agent_message", "a_future_kind"}
    for item_type in typing.get_args(ResponseInputItemParam):
        kinds.update(map(str, typing.get_args(typing.get_type_hints(item_type)["type"])))
    assert {"function_call", "mcp_call", "compaction"} < kinds
    parts = [
        {"type": "input_text", "text": "T"},
        {"type": "input_image", "file_id": "1"},
        {"type": "input_audio"},
    ]
    for kind in kinds:
        for output in None, "T", parts, {"stdout": "T"}:
            item = {"type": kind, "role": "user", "name": "f", "output": output}
            assert Chat(tokenizer, History([USER, item, USER]).messages, None, None).length


def test_tools_are_flattened_into_functions():
    grammar = {"type": "grammar", "syntax": "lark", "definition": "start: /x+/"}
    members = [{"type": "function", "name": "a", "description": "A."}, {"type": "function", "name": "b"}]
    declared = [
        {"type": "namespace", "name": "zoo", "description": "Zoo.", "tools": members},
        {"type": "mcp", "server_label": "far"},
        {"type": "custom", "name": "patch", "format": grammar},
    ]
    additions = declared, [{"type": "function", "name": "c"}, declared[0]]
    loaded = History([{"type": "additional_tools", "tools": tools} for tools in additions])
    toolset = Toolset(loaded.listed_tools, loaded.loaded_tools)
    tools, callable_tools, choice = toolset.for_chat({"type": "function", "name": "zoo.b"})
    first, second, patch = (tool["function"] for tool in tools)
    assert (first, second) == ({"name": "zoo__a", "description": "Zoo.\n\nA."}, {"name": "zoo__b"})
    assert "start: /x+/" in patch["description"] and '"input"' in json.dumps(patch["parameters"])
    assert choice["function"] == {"name": "zoo__b"}
    # A tool that is added later is described where it was added, so the prompt's start stays the same.
    assert callable_tools == [*tools, {"type": "function", "function": {"name": "c"}}]
    assert '{"name": "c"}' in loaded.messages[0]["content"]


def test_an_uploaded_image_that_has_been_answered_is_left_out_in_words():
    image = {"role": "user", "content": [{"type": "input_image", "file_id": "file-1"}]}
    assert outline(image, reply("A"), USER)[0][2] == [{"type": "text", "text": left_out("An image")}]
