"""Good requests to the demo model, and their answers in one form, from Python or over HTTP."""

import dataclasses
import json
import random
from typing import Any

from hybridserve import LLM, SamplingParams
from hybridserve.sampling_params import FROM_CHECKPOINT
from scripts.fixtures import corpus

type JsonObject = dict[str, Any]

LOGPROB_TOLERANCE = 1e-3
SYSTEM_PROMPTS = 4
_CODE = {
    "type": "object",
    "properties": {"code": {"type": "integer", "minimum": 0, "maximum": 999}},
    "required": ["code"],
    "additionalProperties": False,
}
_SCHEMA = {"type": "json_schema", "json_schema": {"name": "code", "schema": _CODE}}


@dataclasses.dataclass(frozen=True)
class LoadCase:
    kind: str
    given: JsonObject
    """The "prompt", or the "messages" and perhaps "tools"."""
    params: JsonObject
    """The sampling parameters, by the names that `SamplingParams` and HTTP share."""

    @property
    def route(self) -> str:
        return "/v1/chat/completions" if "messages" in self.given else "/v1/completions"

    def body(self, model: str, *, stream: bool) -> JsonObject:
        body = {"model": model, **self.given, **self.params}
        if "messages" in body and "logprobs" in body:
            body |= {"logprobs": True, "top_logprobs": body["logprobs"]}
        return body | ({"stream": True, "stream_options": {"include_usage": True}} if stream else {})


@dataclasses.dataclass
class ReplyChoice:
    content: str = ""
    reasoning: str = ""
    calls: list[list[str]] = dataclasses.field(default_factory=list)
    """A name and its arguments each."""
    finish_reason: str | None = None
    logprobs: list[float] = dataclasses.field(default_factory=list, compare=False)


@dataclasses.dataclass(frozen=True)
class LoadAnswer:
    choices: dict[int, ReplyChoice]
    prompt_tokens: int
    completion_tokens: int
    cached_tokens: int = dataclasses.field(compare=False)

    def equals(self, other: "LoadAnswer") -> bool:
        ours, theirs = ([p for _, c in sorted(a.choices.items()) for p in c.logprobs] for a in (self, other))
        close = all(abs(a - b) <= LOGPROB_TOLERANCE for a, b in zip(ours, theirs, strict=False))
        return self == other and len(ours) == len(theirs) and close


def make_cases(count: int, rng: random.Random) -> list[LoadCase]:
    """Makes cases of each kind in turn, which share a few system prompts."""
    shared = [corpus.notes(rng, rng.randint(4, 12)) for _ in range(SYSTEM_PROMPTS)]
    cases: list[LoadCase] = []
    while len(cases) < count:
        cases += _one_of_each(rng.choice(shared), rng)
    return cases[:count]


def _one_of_each(facts: dict[str, str], rng: random.Random) -> list[LoadCase]:
    def chat(turns: int) -> JsonObject:
        history = corpus.conversation(rng, facts, turns, tools=False)
        return {"messages": [*history, corpus.question(rng.choice(list(facts)))]}

    system, unknown = corpus.system_message(facts), rng.choice([n for n in corpus.NAMES if n not in facts])
    asked = [system, {"role": "user", "content": f"Look up {unknown}."}]
    arguments = json.dumps({"name": unknown})
    call = {"id": "a", "type": "function", "function": {"name": "lookup", "arguments": arguments}}
    found = [
        {"role": "assistant", "reasoning_content": "I need the tool.", "tool_calls": [call]},
        {"role": "tool", "tool_call_id": "a", "content": f"Found {unknown} {rng.randrange(100, 1000)}."},
    ]
    tools, text = {"tools": [corpus.LOOKUP_TOOL]}, {"prompt": corpus.drill(rng, facts, 2)}
    greedy = {"temperature": 0, "max_tokens": 40}
    sampled = {"temperature": 1.5, "top_k": 20, "seed": rng.randrange(2**31), "max_tokens": 20}
    return [
        LoadCase("chat", chat(0), greedy),
        LoadCase("later turn", chat(rng.randint(1, 3)), greedy | {"logprobs": 1}),
        LoadCase("sampled chat", chat(1), sampled | {"n": 2}),
        LoadCase("tool call", {"messages": asked, **tools}, greedy),
        LoadCase("tool result", {"messages": [*asked, *found], **tools}, greedy),
        LoadCase("forced call", chat(0) | tools, greedy | {"tool_choice": "required"}),
        LoadCase("schema", chat(0), greedy | {"response_format": _SCHEMA}),
        LoadCase("thinking budget", chat(0), greedy | {"thinking_token_budget": rng.randint(1, 4)}),
        LoadCase("stop string", chat(1), greedy | {"stop": [" is "]}),
        LoadCase("completion", text, greedy | {"max_tokens": rng.randint(1, 12), "logprobs": 1}),
        LoadCase("sampled completion", text, sampled | {"presence_penalty": 0.5}),
        LoadCase("token ids", {"prompt": rng.choices(range(10, 250), k=rng.randint(1, 70))}, sampled),
    ]


def cold_answer(llm: LLM, case: LoadCase) -> LoadAnswer:
    """Answers a case through the Python API, so that it shares no fault with the server."""
    params, given = SamplingParams(**{**FROM_CHECKPOINT, **case.params}), case.given
    if "messages" in given:
        (output,) = llm.chat(given["messages"], params, tools=given.get("tools"))
    else:
        prompt = given["prompt"]
        (output,) = llm.generate(prompt if isinstance(prompt, str) else {"prompt_token_ids": prompt}, params)
    choices = {
        reply.index: ReplyChoice(
            (reply.content if "messages" in given else reply.text) or "",
            reply.reasoning or "",
            [[call.name, call.arguments] for call in reply.tool_calls],
            "tool_calls" if reply.tool_calls and reply.finish_reason == "stop" else reply.finish_reason,
            [top[token].logprob for token, top in zip(reply.token_ids, reply.logprobs or (), strict=False)],
        )
        for reply in output.outputs
    }
    generated = sum(len(reply.token_ids) for reply in output.outputs)
    return LoadAnswer(choices, len(output.prompt_token_ids), generated, output.num_cached_tokens)


def served_answer(events: list[JsonObject]) -> LoadAnswer:
    """Assembles an answer from a stream's events, or from a whole response as the only event."""
    choices: dict[int, ReplyChoice] = {}
    for part in (part for event in events for part in event["choices"]):
        choice = choices.setdefault(part["index"], ReplyChoice())
        message, logprobs = part.get("message") or part.get("delta") or {}, part.get("logprobs") or {}
        choice.content += part.get("text") or message.get("content") or ""
        choice.reasoning += message.get("reasoning_content") or ""
        for call in message.get("tool_calls") or ():
            if name := call["function"].get("name"):
                choice.calls.append([name, ""])
            choice.calls[-1][1] += call["function"].get("arguments") or ""
        choice.logprobs += logprobs.get("token_logprobs") or []
        choice.logprobs += [entry["logprob"] for entry in logprobs.get("content") or ()]
        choice.finish_reason = part.get("finish_reason") or choice.finish_reason
    usage = events[-1]["usage"]
    cached = usage["prompt_tokens_details"]["cached_tokens"]
    return LoadAnswer(choices, usage["prompt_tokens"], usage["completion_tokens"], cached)
