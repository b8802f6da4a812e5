"""Bodies that use most of a route's fields, and random damage to them, which may be served or refused."""

import copy
import random
from collections.abc import Iterator
from typing import Any

from scripts.fixtures.corpus import LOOKUP_TOOL
from scripts.load.cases import JsonObject
from scripts.load.protocols import CHAT, COMPLETIONS, MESSAGES, PROTOCOLS, RESPONSES

_MOST_TOKENS = 12
_ODD_VALUES: list[Any] = [
    *(None, True, False, 0, 1, -1, 3, 0.5, 2.0, 1e308, 2**31, 2**70),
    *("", " ", "x" * 300, "\x00", "\ud83d", "é😀", "<|im_end|>", "</think>", "{", "[1]", '{"a": 1e999}'),
    *([], [None], [[]], [{}], [-1], [""], {}, {"": None}, {"type": None}, {"type": []}, {"type": "text"}),
]

_FUNCTION = LOOKUP_TOOL["function"]
_SCHEMA = {"type": "object", "properties": {"code": {"enum": [1, 2]}}, "required": ["code"]}
_SAMPLING = {"temperature": 0.5, "top_p": 0.9, "top_k": 5, "seed": 1, "stop_token_ids": [9], "min_tokens": 1}
_FILTERS = {"bad_words": ["otter", "It is"], "allowed_token_ids": list(range(30, 36))}
_TRUNCATION = {"truncate_prompt_tokens": 20, "truncation_side": "left", "add_special_tokens": False}
_HISTORY = [
    {"role": "developer", "content": "Notes: otter 482."},
    {"role": "user", "content": [{"type": "text", "text": "Look up wolf."}]},
    {
        "role": "assistant",
        "reasoning": "I need the tool.",
        "tool_calls": [{"id": "a", "type": "function", "function": {"name": "lookup", "arguments": "{}"}}],
    },
    {"role": "tool", "tool_call_id": "a", "content": "Found wolf 615."},
]
_ANTHROPIC_HISTORY = [
    {
        "role": "user",
        "content": [
            {"type": "text", "text": "Look up wolf.", "cache_control": {"type": "ephemeral"}},
            {"type": "document", "title": "Notes", "source": {"type": "text", "data": "otter 482."}},
        ],
    },
    {
        "role": "assistant",
        "content": [
            {"type": "thinking", "thinking": "I need the tool.", "signature": "c2ln"},
            {"type": "redacted_thinking", "data": "c2ln"},
            {"type": "tool_use", "id": "a", "name": "lookup", "input": {"name": "wolf"}},
        ],
    },
    {
        "role": "user",
        "content": [
            {
                "type": "tool_result",
                "tool_use_id": "a",
                "is_error": False,
                "content": [
                    {"type": "text", "text": "615"},
                    {"type": "tool_reference", "tool_name": "later"},
                ],
            }
        ],
    },
    {
        "role": "system",
        "content": [{"type": "tool_removal", "tool": {"type": "tool_reference", "name": "later"}}],
    },
]
_ITEMS = [
    {
        "type": "message",
        "role": "developer",
        "content": [{"type": "input_text", "text": "Notes: otter 482."}],
    },
    {"role": "user", "content": "Look up wolf."},
    {"type": "reasoning", "id": "rs_1", "summary": [{"type": "summary_text", "text": "I need the tool."}]},
    {"type": "function_call", "call_id": "a", "name": "lookup", "namespace": "zoo", "arguments": "{}"},
    {"type": "custom_tool_call", "call_id": "b", "name": "patch", "input": "text"},
    {"type": "web_search_call", "id": "c", "status": "completed", "action": {"query": "wolf"}},
    {"type": "function_call_output", "call_id": "a", "output": [{"type": "input_text", "text": "615"}]},
    {"type": "custom_tool_call_output", "call_id": "b", "output": "Done."},
    {"role": "assistant", "content": [{"type": "output_text", "text": "It is 615.", "annotations": []}]},
]
_CHAT = {"messages": _HISTORY, "tools": [LOOKUP_TOOL], "chat_template_kwargs": {"keep_reasoning": True}}
_ANTHROPIC = {
    "system": [{"type": "text", "text": "x-anthropic-billing-header: a\nNotes: otter 482."}],
    "messages": _ANTHROPIC_HISTORY,
    "tools": [
        {"name": "lookup", "description": "Finds a code.", "input_schema": _SCHEMA, "strict": True},
        {"name": "later", "input_schema": _SCHEMA, "defer_loading": True},
        {"type": "web_search_20250305", "name": "web_search"},
    ],
    "thinking": {"type": "enabled", "budget_tokens": 3, "display": "omitted"},
    "context_management": {"edits": [{"type": "clear_thinking_20251015", "keep": "all"}]},
    "metadata": {"user_id": "a"},
}
_RESPONSE = {
    "instructions": "Be brief.",
    "input": _ITEMS,
    "tools": [
        {"type": "namespace", "name": "zoo", "tools": [{"type": "function", **_FUNCTION}]},
        {"type": "custom", "name": "patch", "format": {"syntax": "lark", "definition": 'start: "a"'}},
        {"type": "web_search"},
    ],
    "reasoning": {"effort": "low", "summary": "auto"},
    "include": ["reasoning.encrypted_content", "message.output_text.logprobs"],
    "metadata": {"a": "b"},
    "store": True,
}
_JSON = {"type": "json_schema", "schema": _SCHEMA}
SEEDS: list[tuple[str, JsonObject]] = [
    (
        CHAT,
        _CHAT | _SAMPLING | {"tool_choice": "required", "n": 2, "stop": ["Q:"], "reasoning_effort": "low"},
    ),
    (CHAT, _CHAT | _FILTERS | _TRUNCATION | {"echo": True, "logprobs": True, "logprob_token_ids": [7, 8]}),
    (COMPLETIONS, _FILTERS | _TRUNCATION | {"prompt": ["otter", "heron"], "logit_bias": {"31": 2}}),
    (COMPLETIONS, _SAMPLING | {"prompt": [30, 31], "logprobs": 2, "logprob_token_ids": [7, 8]}),
    ("/tokenize", _CHAT | {"add_special_tokens": True, "return_token_strs": True}),
    (MESSAGES, _ANTHROPIC | _SAMPLING | {"tool_choice": {"type": "tool", "name": "lookup"}}),
    (MESSAGES, _ANTHROPIC | {"output_config": {"effort": "high", "format": _JSON}, "stop_sequences": ["Q:"]}),
    (f"{MESSAGES}/count_tokens", _ANTHROPIC),
    (RESPONSES, _RESPONSE | _SAMPLING | {"tool_choice": {"type": "custom", "name": "patch"}}),
    (RESPONSES, _RESPONSE | {"text": {"format": _JSON | {"name": "it"}}, "top_logprobs": 1}),
    (RESPONSES, _RESPONSE | _FILTERS | _TRUNCATION),
    (f"{RESPONSES}/input_tokens", _RESPONSE),
]
"""Each is served as it is."""


def fuzzed(route: str, seed: JsonObject, rng: random.Random, changes: int) -> JsonObject:
    """Removes or replaces some of a body's values. A new value is an odd one, or another of its own."""
    limit = next((protocol.max_tokens_field for protocol in PROTOCOLS if protocol.route == route), None)
    body = copy.deepcopy(seed) | ({limit: _MOST_TOKENS, "stream": rng.random() < 0.5} if limit else {})
    for _ in range(changes):
        places = list(_places(body))
        (parent, key), (other, other_key), draw = rng.choice(places), rng.choice(places), rng.random()
        if draw < 0.2:
            del parent[key]
        else:
            parent[key] = copy.deepcopy(other[other_key] if draw < 0.45 else rng.choice(_ODD_VALUES))
    asked = body.get(limit) if limit else 0
    if limit and (asked is None or (isinstance(asked, int | float) and asked > _MOST_TOKENS)):
        body[limit] = _MOST_TOKENS  # or the reply might fill the context
    return body


def _places(node: Any) -> Iterator[tuple[Any, Any]]:
    """Each list or object within a value, with each of its indices or keys."""
    for key in node if isinstance(node, dict) else range(len(node)) if isinstance(node, list) else ():
        yield node, key
        yield from _places(node[key])
