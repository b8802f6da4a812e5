"""Anthropic's requests in chat form."""

import json

import pytest

from hybridserve.server.anthropic_api.exchange import MessagesExchange
from hybridserve.server.anthropic_api.fields import MessagesBody
from hybridserve.server.protocol import Caller
from hybridserve.text.content import left_out
from hybridserve.text.messages import normalised
from tests.server.anthropic_api.talk import LOOKUP, text
from tests.server.talk import LOOKUP_TOOL

SEARCH = {"name": "search", "input_schema": {"type": "object"}}
DEFERRED = LOOKUP | {"defer_loading": True}
HELLO = {"role": "user", "content": "Hello"}
CACHED = {"cache_control": {"type": "ephemeral", "ttl": "1h"}}


def exchange(*messages, defaults=None, **fields):
    body = MessagesBody.parse({"max_tokens": 100, "messages": list(messages or [HELLO])} | fields)
    return MessagesExchange(body, Caller("model", defaults or {}))


def chat(*messages, **fields):
    """Each message's role and text."""

    def words(content):
        return content if isinstance(content, str) else "\n".join(part["text"] for part in content)

    return [(each["role"], words(each["content"])) for each in exchange(*messages, **fields).messages]


def by(role, *blocks):
    return {"role": role, "content": list(blocks)}


def use(call_id, name="search", kind="tool_use"):
    return {"type": kind, "id": call_id, "name": name, "input": {"query": "q"}}


def result(call_id, content, kind="tool_result", **fields):
    return {"type": kind, "tool_use_id": call_id, "content": content, **fields}


def names(tools):
    return [tool["function"]["name"] for tool in tools]


def test_billing_headers_and_cache_marks_leave_no_trace():
    plain = exchange(HELLO, system="Be brief.", tools=[LOOKUP])
    header = "x-anthropic-billing-header: cc_version=2.1.0.abc; cch=1f2e;"
    for system in [text(header), text("Be brief.", **CACHED)], f"{header}\nBe brief.":
        marked = exchange(
            by("user", text("Hello", **CACHED)), system=system, tools=[LOOKUP | CACHED], **CACHED
        )
        assert json.dumps([marked.messages, marked.tools]) == json.dumps([plain.messages, [LOOKUP_TOOL]])
    assert chat({"role": "user", "content": header}, system=[text(header)]) == [("user", header)]


def test_a_tool_loop_becomes_calls_and_results():
    thinking = {"type": "thinking", "thinking": "Two.", "signature": "of another server"}
    redacted = {"type": "redacted_thinking", "data": "EmwKAhgB"}
    turn = (
        by("assistant", thinking, redacted, text("One "), text("moment.")),
        by("assistant", use("a"), use("b")),
    )
    results = by("user", result("a", None), result("b", [text("No such file")], is_error=True), text("Stop."))
    _, assistant, *rest = exchange(HELLO, *turn, results).messages
    function = {"name": "search", "arguments": {"query": "q"}}
    calls = [{"id": each, "type": "function", "function": function} for each in "ab"]
    assert assistant == {
        "role": "assistant",
        "content": "One moment.",
        "reasoning_content": "Two.",
        "tool_calls": calls,
    }
    assert rest == [
        {"role": "tool", "tool_call_id": "a", "content": []},
        {"role": "tool", "tool_call_id": "b", "content": [text("Error:"), text("No such file")]},
        by("user", text("Stop.")),
    ]


def test_a_reminder_beside_a_result_does_not_end_the_tool_loop():
    reminder = "<system-reminder>Be brief.</system-reminder>"
    messages = HELLO, by("assistant", use("a")), by("user", result("a", "Found."), text(reminder))
    assert chat(*messages)[2:] == [("tool", f"Found.\n{reminder}")]


def test_hosted_tools_are_left_out_and_their_results_are_served():
    page = {
        "type": "web_search_result",
        "title": "Herons",
        "url": "https://a.example",
        "encrypted_content": "Eq",
    }
    found = use("s", "web_search", "server_tool_use"), result("s", [page], "web_search_tool_result")
    turn = by("assistant", *found, text("They wade.", citations=[]), {"type": "of_next_year"})
    tools = [{"type": "web_search_20250305", "name": "web_search"}, {"type": "mcp_toolset"}, LOOKUP]
    assert exchange(tools=tools).tools == [LOOKUP_TOOL]
    assert chat(HELLO, turn, HELLO, tools=tools)[1:4] == [
        ("assistant", ""),
        ("tool", "title: Herons\nurl: https://a.example"),
        ("assistant", "They wade."),
    ]


def test_documents_and_images_reach_the_prompt():
    def document(kind, **source):
        return {"type": "document", "source": {"type": kind, **source}}

    image = {"type": "image", "source": {"type": "url", "url": "https://a.example/a.png"}}
    message = by(
        "user",
        document("text", media_type="text/plain", data="They wade.") | {"title": "Herons"},
        document("base64", media_type="application/pdf", data="JVBERi0xLjQK"),
        {"type": "search_result", "source": "a.example", "title": "Yaks", "content": [text("They graze.")]},
        document("content", content=[text("Look:"), image]),
    )
    (translated,) = normalised(exchange(message).messages)
    words = f"title: Herons\nThey wade.\n{left_out('A file')}\n"
    words += "source: a.example\ntitle: Yaks\nThey graze.\nLook:"
    assert translated["content"] == [text(words), {"type": "image", "image": "https://a.example/a.png"}]


def test_tools_come_and_go_without_changing_what_is_before_them():
    reference, named = (
        {"type": "tool_reference", "tool_name": "lookup"},
        {"type": "tool_reference", "name": "lookup"},
    )
    inline = {"type": "tool_definition", "definition": SEARCH | {"name": "grep"}}
    messages = [
        by("assistant", use("a")),
        by("user", result("a", [reference, reference])),
        by("system", {"type": "tool_removal", "tool": named}),
        by("user", text("Go on.")),
        by("system", {"type": "tool_addition", "tool": inline}, {"type": "tool_addition", "tool": named}),
    ]
    tools = [DEFERRED, SEARCH]
    offered = [["search"]] * 2 + [["search", "lookup"]] + [["search"]] * 2 + [["search", "grep", "lookup"]]
    whole = chat(HELLO, *messages, tools=tools)
    for count, wanted in enumerate(offered):
        made = exchange(HELLO, *messages[:count], tools=tools)
        assert (names(made.tools), names(made.callable_tools)) == (["search"], wanted)
        assert chat(HELLO, *messages[:count], tools=tools) == whole[: count + 1]
    definition = json.dumps(LOOKUP_TOOL["function"])
    assert definition in whole[2][1] and "".join(words for _, words in whole).count(definition) == 1
    assert whole[3] == ("system", "The tool lookup is no longer available.")
    assert '"name": "grep"' in whole[5][1]


def test_nothing_is_deferred_if_only_a_hosted_search_could_load_it():
    hosted = {"type": "tool_search_tool_regex_20251119", "name": "tool_search_tool_regex"}
    assert exchange(tools=[hosted, DEFERRED]).tools == [LOOKUP_TOOL]


def test_the_template_gets_a_tool_once_any_is_loaded():
    addition = by("system", {"type": "tool_addition", "tool": {"type": "tool_reference", "name": "lookup"}})
    assert exchange(tools=[DEFERRED]).tools == []
    assert exchange(HELLO, addition, tools=[DEFERRED]).tools == [LOOKUP_TOOL]


def test_a_strict_tool_and_the_tool_choice_reach_the_grammar():
    assert (
        not exchange(tools=[LOOKUP]).constrained and exchange(tools=[LOOKUP | {"strict": True}]).constrained
    )
    for choice, wanted in (
        ({"type": "none"}, ("none", True)),
        ({"type": "any", "disable_parallel_tool_use": True}, ("required", False)),
        ({"type": "tool", "name": "lookup"}, ({"type": "function", "function": {"name": "lookup"}}, True)),
    ):
        params = exchange(tools=[LOOKUP], tool_choice=choice).params
        assert (params.tool_choice, params.parallel_tool_calls) == wanted


@pytest.mark.parametrize(
    ("fields", "variables", "budget"),
    [
        ({}, {"enable_thinking": False}, None),
        ({"thinking": {"type": "enabled", "budget_tokens": 20}}, {"enable_thinking": True}, 20),
        ({"thinking": {"type": "enabled", "budget_tokens": 99}}, {"enable_thinking": True}, None),
        (
            {"thinking": {"type": "adaptive"}, "output_config": {"effort": "max"}},
            {"enable_thinking": True, "reasoning_effort": "max"},
            None,
        ),
        (
            {"thinking": {"type": "disabled"}, "output_config": {"effort": "high"}},
            {"enable_thinking": False, "reasoning_effort": "none"},
            None,
        ),
        (
            {"messages": [HELLO, {"role": "system", "output_config": {"effort": "low"}}]},
            {"enable_thinking": False, "reasoning_effort": "low"},
            None,
        ),
    ],
)
def test_thinking_and_effort_override_the_servers_default(fields, variables, budget):
    made = exchange(defaults={"enable_thinking": False}, **fields)
    assert (made.template_kwargs, made.params.thinking_token_budget) == (variables, budget)


def test_a_request_to_keep_all_thinking_reaches_the_template():
    def variables(keep):
        edits = [{"type": "clear_thinking_20251015", "keep": keep}]
        return exchange(context_management={"edits": edits}).template_kwargs

    assert variables("all").items() >= {"preserve_thinking": True, "truncate_history_thinking": False}.items()
    assert variables({"type": "thinking_turns", "value": 1}) == {}


def test_a_malformed_block_from_a_tool_is_left_out_in_words():
    as_in_mcp = {"type": "image", "data": "AAAA", "mimeType": "image/png"}
    blocks = [as_in_mcp, {"type": "text", "text": None}, text("Done.")]
    notes = [left_out(f"A malformed {kind} block") for kind in ("image", "text")]
    assert chat(by("user", result("a", blocks))) == [("tool", "\n".join([*notes, "Done."]))]
