"""`/v1/completions`, and the routes about tokens."""

import importlib.metadata
import math
import shutil

import pytest
from tokenizers import Tokenizer, decoders, models, pre_tokenizers

from hybridserve.models.checkpoint.files import DEMO_FOLDER
from hybridserve.server.lifecycle import running
from hybridserve.server.protocol import finite
from hybridserve.text.detokenizer import TokenPieces
from tests.engines import on_worker_of
from tests.recorded import cases
from tests.server.talk import ASK, CHAT, COMPLETIONS, PROMPT, answer, assert_error, comparable, joined_stream
from tests.servers import MODEL, braked, connected, serving, wait_until

pytestmark = on_worker_of("recall")
CASE = cases("recall")[0]


@pytest.fixture
def url():
    with serving("recall") as url:
        yield url


@pytest.mark.filterwarnings("ignore:deprecated")  # the client's own view of this route
def test_a_prompt_is_text_or_ids_or_a_list_of_either(url):
    def texts(prompt, **fields):
        completion = url.client.completions.create(
            model=MODEL, prompt=prompt, temperature=0, max_tokens=48, **fields
        )
        assert [choice.index for choice in completion.choices] == list(range(len(completion.choices)))
        return [choice.text for choice in completion.choices]

    first, second = cases("recall")[:2]
    ids = first["prompt_token_ids"]
    text = answer(url, "/detokenize", {"tokens": ids})["prompt"]
    assert texts(ids) == texts(text) == [first["text"]]
    assert texts([text, second["prompt_token_ids"]], n=2) == [first["text"]] * 2 + [second["text"]] * 2
    assert texts(ids, echo=True) == [text + first["text"]]


def test_echo_scores_the_prompt_as_transformers_does(url):
    prompt, reply = CASE["prompt_token_ids"], CASE["token_ids"]
    for max_tokens in 0, 1:
        body = {"prompt": [prompt + reply], "echo": True, "logprobs": 1, "max_tokens": max_tokens}
        result = answer(url, COMPLETIONS, body | {"temperature": 0})
        scores = result["choices"][0]["logprobs"]
        assert result["usage"]["completion_tokens"] == max_tokens
        assert {len(column) for column in scores.values()} == {len(prompt + reply) + max_tokens}
        assert scores["token_logprobs"][0] is scores["top_logprobs"][0] is None
        span = slice(len(prompt), len(prompt + reply))
        assert scores["token_logprobs"][span] == pytest.approx(CASE["logprobs"], abs=1e-3)
        assert scores["token_logprobs"][span] == [max(top.values()) for top in scores["top_logprobs"][span]]


def test_offsets_point_at_each_token_in_the_text(url):
    body = PROMPT | {"prompt": "é€ " + PROMPT["prompt"], "echo": True, "logprobs": 0, "max_tokens": 3}
    (choice,) = answer(url, COMPLETIONS, body)["choices"]
    tokens = list(zip(choice["logprobs"]["tokens"], choice["logprobs"]["text_offset"], strict=True))
    assert tokens[:3] == [("bytes:\\xc3", 0), ("bytes:\\xa9", 0), ("bytes:\\xe2", 1)]
    assert all(choice["text"].startswith(token, offset) for token, offset in tokens[5:])


def test_streaming_changes_nothing(url):
    everything = {
        "prompt": [PROMPT["prompt"], "Notes:"],
        "n": 2,
        "temperature": 2,
        "seed": 1,
        "max_tokens": 6,
    }
    for fields in (
        {"max_tokens": 5},
        {"stop": ["82", "never"], "logprobs": 0},
        {"stop": "8", "include_stop_str_in_output": True, "return_token_ids": True},
        {"echo": True, "max_tokens": 0, "logprobs": 1},
        everything | {"echo": True, "logprobs": 2, "return_token_ids": True},
    ):
        body = PROMPT | fields
        assert comparable(joined_stream(url, COMPLETIONS, body)) == comparable(answer(url, COMPLETIONS, body))


def test_prompt_logprobs_come_in_vllms_form(url):
    body = PROMPT | {"prompt_logprobs": 0, "max_tokens": 1, "return_token_ids": True}
    (choice,) = answer(url, COMPLETIONS, body)["choices"]
    first, *scored = choice["prompt_logprobs"]
    assert first is None and [int(*entry) for entry in scored] == choice["prompt_token_ids"][1:]


def test_salts_and_a_reset_keep_requests_from_reusing(url):
    def cached(**fields):
        usage = answer(url, COMPLETIONS, PROMPT | fields | {"max_tokens": 1})["usage"]
        return usage["prompt_tokens_details"]["cached_tokens"] > 0

    assert [cached(), cached(), cached(cache_salt="a"), cached(cache_salt="a")] == [False, True, False, True]
    assert url.http.post("/reset_prefix_cache").status_code == 200
    assert not cached()


def test_tokenize_agrees_with_the_engine(url):
    chat = answer(url, CHAT, ASK | {"max_tokens": 1, "return_token_ids": True})
    assert answer(url, "/tokenize", {"messages": ASK["messages"]})["tokens"] == chat["prompt_token_ids"]

    text = "otter 482. " * 200  # more than the context, which is what a client wants to find out
    result = answer(url, "/tokenize", {"model": MODEL, "prompt": text, "return_token_strs": True})
    assert result["count"] == len(result["token_strs"]) > result["max_model_len"] == 1024
    assert answer(url, "/detokenize", {"tokens": result["tokens"]}) == {"prompt": text}
    info = url.http.get("/tokenizer_info").json()
    assert info["eos_token"] == "<|im_end|>" and "Tokenizer" in info["tokenizer_class"]


def test_a_checkpoint_with_no_tokenizer_serves_token_ids(tmp_path):
    shutil.copytree(DEMO_FOLDER, tmp_path, dirs_exist_ok=True, ignore=shutil.ignore_patterns("tokenizer*"))
    body = {
        "prompt": CASE["prompt_token_ids"],
        "temperature": 0,
        "max_tokens": 2,
        "echo": True,
        "logprobs": 0,
    }
    with serving("recall", model=tmp_path) as url:
        names = joined_stream(url, COMPLETIONS, body)["choices"][0]["logprobs"]["tokens"]
        assert names == [f"token_id:{token}" for token in body["prompt"] + CASE["token_ids"][:2]]
        for route, text in (COMPLETIONS, PROMPT), ("/tokenize", {"prompt": "a"}), (CHAT, ASK):
            assert_error(url.http.post(route, json=text), 400, "This checkpoint has no")


def test_sentencepiece_tokens_keep_their_spaces_and_bytes():
    class Wrapper:
        backend_tokenizer = Tokenizer(models.BPE({"▁the": 0, "<0xE2>": 1}, [], byte_fallback=True))
        backend_tokenizer.pre_tokenizer = pre_tokenizers.Metaspace()
        backend_tokenizer.decoder = decoders.Sequence([decoders.ByteFallback(), decoders.Metaspace()])

    assert [TokenPieces(Wrapper).piece(token).data for token in range(3)] == [b" the", b"\xe2", b""]


def test_logprobs_that_json_cannot_hold_become_the_floor():
    assert [finite(value) for value in (-math.inf, math.nan, -1.5)] == [-9999.0, -9999.0, -1.5]


def test_a_completion_takes_vllms_token_lists_and_truncation(url):
    body = PROMPT | {"max_tokens": 3, "return_tokens_as_token_ids": True, "logprobs": 5, "echo": True}
    lists = {"allowed_token_ids": [7], "logprob_token_ids": [8], "truncate_prompt_tokens": 2}
    (choice,) = answer(url, COMPLETIONS, body | lists)["choices"]
    assert choice["text"].startswith(". otter") and choice["logprobs"]["tokens"][2:] == ["token_id:7"] * 3
    assert choice["logprobs"]["top_logprobs"][-1].keys() == {"token_id:7", "token_id:8"}
    assert choice["prompt_logprobs"] is choice["prompt_token_ids"] is choice["token_ids"] is None


def test_a_whole_number_may_be_written_as_a_float(url):
    def body(number):
        counts = dict.fromkeys(("top_k", "n", "seed", "max_tokens", "min_tokens", "logprobs"), number(2))
        return counts | {"prompt": [[number(5), 6]], "stop_token_ids": [number(9)], "temperature": 1}

    floats, integers = (comparable(answer(url, COMPLETIONS, body(number))) for number in (float, int))
    assert floats == integers
    assert answer(url, "/detokenize", {"tokens": [70.0]}) == answer(url, "/detokenize", {"tokens": [70]})


def test_the_server_describes_itself_as_vllm_does(url):
    (card,) = url.client.models.list()
    assert (card.root, card.parent, card.permission[0]["allow_sampling"]) == ("demo", None, True)
    assert url.http.get("/version").json() == {"version": importlib.metadata.version("hybridserve")}
    body = PROMPT | {"n": 3, "stream": True}
    with braked(url.llm, 0), url.http.stream("POST", COMPLETIONS, json=body):
        assert url.http.get("/load").json() == {"server_load": 1}
    wait_until(lambda: url.http.get("/load").json() == {"server_load": 0})


def test_root_leaves_out_a_urls_secrets(url, monkeypatch):
    monkeypatch.setattr(url.llm, "_model", "s3://me:secret@bucket/model?token=secret")
    with running(url.llm, served_model_name=MODEL) as root, connected(root) as other:
        assert other.client.models.retrieve(MODEL).root == "s3://bucket/model"
