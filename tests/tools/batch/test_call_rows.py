"""OpenAI's batch format, whose answers the `openai` package's own types must accept."""

import json

import pytest
from openai.types import Completion, ErrorObject
from openai.types.chat import ChatCompletion

from tests import commands
from tests.engines import on_worker_of
from tests.recorded import cases

pytestmark = on_worker_of("recall")
command = commands.command
CASE = cases("recall")[0]


def call(name, route="chat/completions", **body):
    return {"custom_id": name, "method": "POST", "url": f"/v1/{route}", "body": {"model": "gpt-4o", **body}}


def piped(*rows):
    return "\n".join(map(json.dumps, rows))


def test_calls_are_answered_in_openais_format_and_resume(command, tmp_path):
    rows = piped(
        call("chat", messages=CASE["messages"], temperature=0, logprobs=True),
        call("long", "completions", prompt="1" * 2000),
        call("text", "completions", prompt=["a", "b"], ignore_eos=True),
        call("streamed", messages=CASE["messages"], stream=True),
        call("short", messages=CASE["messages"], temperature=0, max_completion_tokens=2),
    )
    output = tmp_path / "out.jsonl"
    assert command("generate", "demo", "-o", output, stdin=rows)[0] == 1
    output.write_text("".join(output.read_text().splitlines(keepends=True)[:3]))
    assert command("generate", "demo", "-o", output, "--resume", stdin=rows)[0] == 1

    results = list(map(json.loads, output.read_text().splitlines()))
    assert [(r["custom_id"], r["response"]["status_code"], r["error"] is None) for r in results] == [
        ("chat", 200, True),
        ("long", 400, False),
        ("text", 200, True),
        ("streamed", 400, False),
        ("short", 200, True),
    ]
    assert len({r["id"] for r in results}) == len({r["response"]["request_id"] for r in results}) == 5
    chat, long, text, streamed, short = (result["response"]["body"] for result in results)
    answer = ChatCompletion.model_validate(chat)
    assert answer.model == "gpt-4o" and CASE["text"].endswith(answer.choices[0].message.content)
    logprobs = [token.logprob for token in answer.choices[0].logprobs.content]
    assert logprobs == pytest.approx(CASE["logprobs"], abs=1e-3)
    assert Completion.model_validate(text).usage.completion_tokens == 2 * 16
    assert ChatCompletion.model_validate(short).usage.completion_tokens == 2
    assert ErrorObject.model_validate(long["error"]).code == "context_length_exceeded"
    assert ErrorObject.model_validate(streamed["error"]).param == "stream"


@pytest.mark.parametrize(
    ("rows", "flags", "cause"),
    [
        ([call("a"), call("b"), call("a")], (), "line 3: an earlier row has the custom_id 'a'"),
        ([call("a"), {"prompt": "b"}], (), "line 2: rows in OpenAI's batch format cannot be mixed"),
        ([call("a", "embeddings")], (), "line 1: url must be"),
        ([call("a") | {"max_tokens": 1}], (), "line 1: max_tokens belongs in body"),
        ([call("a")], ("--max-tokens", 256), "--max-tokens does not go with"),
        ([call("a")], ("--chat",), "--chat does not go with"),
    ],
)
def test_a_bad_batch_is_refused_before_the_model_loads(command, rows, flags, cause):
    code, out, errors = command("generate", "./never-opened", *flags, stdin=piped(*rows))
    assert (code, out) == (2, "") and cause in errors
