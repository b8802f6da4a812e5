"""Good requests to the demo model, and their answers from Python."""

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
    previous: "ColdCase | None" = None
    """The turn before. Its chat is that turn's, then that turn's reply, and then one more message."""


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

    def equals(self, other: "LoadAnswer", *, logprobs: bool) -> bool:
        ours, theirs = ([p for _, c in sorted(a.choices.items()) for p in c.logprobs] for a in (self, other))
        close = all(abs(a - b) <= LOGPROB_TOLERANCE for a, b in zip(ours, theirs, strict=False))
        return self == other and (not logprobs or (len(ours) == len(theirs) and close))


type ColdCase = tuple[LoadCase, LoadAnswer]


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
        LoadCase("cut-off call", {"messages": asked, **tools}, greedy | {"max_tokens": rng.randint(12, 20)}),
        LoadCase("bad words", chat(0), greedy | {"bad_words": ["It is", "notes"]}),
        LoadCase("allowed tokens", text, sampled | {"allowed_token_ids": rng.sample(range(10, 250), 30)}),
        LoadCase("truncated", chat(2), greedy | {"truncate_prompt_tokens": rng.randint(20, 60)}),
        LoadCase("chosen logprobs", text, greedy | {"logprobs": 2, "logprob_token_ids": [20, 30]}),
    ]


def cold_answers(llm: LLM, cases: list[LoadCase], rng: random.Random) -> list[ColdCase]:
    """Answers the cases, and then the next two turns of each plain chat and tool call."""
    answered = [(case, _cold_answer(llm, case)) for case in cases]
    for turn in [turn for turn in answered if turn[0].kind in ("chat", "tool call")]:
        for _ in range(2):
            if turn[1].choices[0].finish_reason == "length":
                break
            case = _next_turn(turn, rng)
            answered.append(turn := (case, _cold_answer(llm, case)))
    return answered


def _next_turn(previous: ColdCase, rng: random.Random) -> LoadCase:
    case, reply = previous[0], previous[1].choices[0]
    said: JsonObject = {"role": "assistant", "content": reply.content, "reasoning_content": reply.reasoning}
    then = corpus.question(rng.choice(corpus.NAMES))
    if reply.calls:
        functions = [{"name": name, "arguments": arguments} for name, arguments in reply.calls]
        said["tool_calls"] = [{"id": "a", "type": "function", "function": each} for each in functions]
        then = {"role": "tool", "tool_call_id": "a", "content": f"Found it {rng.randrange(100, 1000)}."}
    messages = [*case.given["messages"], said, then]
    return LoadCase("next turn", case.given | {"messages": messages}, case.params, previous)


def _cold_answer(llm: LLM, case: LoadCase) -> LoadAnswer:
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
