"""Transformers' recorded answers, and how to hold an engine to them. Needs no test framework."""

import json
import re
from pathlib import Path

from hybridserve import SamplingParams

FIXTURES = Path(__file__).parent / "fixtures"
FAMILIES = (
    *("llama", "qwen3_5", "qwen3_5_moe", "qwen3_next", "qwen4_exp"),
    *("nemotron_h", "granitemoehybrid", "falcon_h1", "kimi_linear", "glm5_next"),
)
MODELS = {name: str(FIXTURES / name) for name in FAMILIES} | {"recall": "demo"}
LOGPROB_TOLERANCE = 1e-3


def model_in(name):
    """An engine's name may add a drafter and a mesh to its model's."""
    return re.split("[+@]", name)[0]


def cases(name):
    return json.loads((FIXTURES / model_in(name) / "expected.json").read_text())


def ids(tokens, **fields):
    return {"prompt_token_ids": list(tokens), **fields}


def greedy(max_tokens, **params):
    return SamplingParams(
        **{"temperature": 0, "max_tokens": max_tokens, "logprobs": 0, "ignore_eos": True} | params
    )


def seeded(max_tokens, **params):
    """Hot enough that even a random head's drafts, drawn with the same noise, are often accepted."""
    return greedy(max_tokens, **{"temperature": 3, "seed": 1} | params)


def answer_of(output):
    reply = output.outputs[0]
    logprobs = [entry[token].logprob for entry, token in zip(reply.logprobs, reply.token_ids, strict=True)]
    return {"token_ids": reply.token_ids, "logprobs": logprobs}


def assert_answers(output, expected):
    actual = answer_of(output)
    assert actual["token_ids"] == expected["token_ids"], f"{actual['token_ids']} != {expected['token_ids']}"
    errors = [abs(a - b) for a, b in zip(actual["logprobs"], expected["logprobs"], strict=True)]
    assert all(error <= LOGPROB_TOLERANCE for error in errors), f"logprobs differ by {errors}"


def assert_token_lists_hold(llm, case):
    """Allowing only the recorded tokens keeps the answer, and each has its recorded logprob in its place."""
    prompt, tokens = ids(case["prompt_token_ids"]), case["token_ids"]
    listed = {"logprob_token_ids": tokens, "logprobs": None}
    others = [token for token in range(3, 250) if token != tokens[0]]
    params = [greedy(len(tokens), allowed_token_ids=each, **listed) for each in (tokens, others)]
    kept, changed = llm.generate([prompt] * 2, params, use_tqdm=False)
    assert_answers(kept, case)
    assert all(entry.keys() == {*tokens} for entry in kept.outputs[0].logprobs)
    assert {*changed.outputs[0].token_ids} <= {*others}
    assert abs(changed.outputs[0].logprobs[0][tokens[0]].logprob - case["logprobs"][0]) <= LOGPROB_TOLERANCE


def shortened(case, tokens):
    return case | {key: case[key][:tokens] for key in ("token_ids", "logprobs")}


def replay(llm, some_cases):
    """Runs the cases as one batch, checks each answer, and returns the outputs."""
    prompts = [ids(case["prompt_token_ids"]) for case in some_cases]
    outputs = llm.generate(prompts, [greedy(len(case["token_ids"])) for case in some_cases], use_tqdm=False)
    for output, case in zip(outputs, some_cases, strict=True):
        assert_answers(output, case)
    return outputs
