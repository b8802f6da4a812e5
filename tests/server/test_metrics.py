"""`/metrics` has what vLLM's dashboards, autoscalers and gateways read, and its values are right."""

import math
import re
from pathlib import Path

import pytest

from tests.engines import BLOCK, SMALL, on_worker_of
from tests.server.talk import ASK, CHAT, COMPLETIONS, PROMPT, answer, assert_error, joined_stream
from tests.server.test_lifecycle import LONG, outcome, sent
from tests.servers import MODEL, braked, serving, wait_until

pytestmark = on_worker_of("recall")

# What the readers of vLLM 0.36 ask for.
SERIES = [
    *("num_requests_running", "num_requests_waiting", "kv_cache_usage_perc", "num_preemptions_total"),
    *("prompt_tokens_total", "generation_tokens_total", "request_success_total"),
    *("prefix_cache_queries_total", "prefix_cache_hits_total"),
    *("spec_decode_num_drafts_total", "spec_decode_num_accepted_tokens_per_pos_total"),
]
BUCKETS = {  # how many are finite, the first, and the last
    "time_to_first_token_seconds": (22, "0.001", "2560.0"),
    "inter_token_latency_seconds": (19, "0.01", "80.0"),
    "request_time_per_output_token_seconds": (19, "0.01", "80.0"),
    "e2e_request_latency_seconds": (21, "0.3", "7680.0"),
    **{
        f"request_{p}_time_seconds": (21, "0.3", "7680.0")
        for p in ("queue", "prefill", "decode", "inference")
    },
    "iteration_tokens_total": (13, "1.0", "16384.0"),
    "request_params_n": (5, "1.0", "20.0"),
    **{
        f"request_{of}_tokens": (10, "1.0", "1000.0") for of in ("prompt", "generation", "max_num_generation")
    },
}


def test_vllms_names_labels_and_buckets_are_there_before_any_request():
    with serving("recall+mtp1", served_model_name=[MODEL, "alias"]) as url:
        samples, pages = url.samples(), url.metrics()["pool_size{attention}"]
    (config,) = [sample for sample in samples if sample.name == "vllm:cache_config_info"]
    assert (config.value, config.labels["enable_prefix_caching"]) == (1, "True")
    assert (int(config.labels["block_size"]), int(config.labels["num_gpu_blocks"])) == (BLOCK, pages)
    labelled = [s for s in samples if (s.labels.get("model_name"), s.labels.get("engine")) == (MODEL, "0")]
    assert {f"vllm:{name}" for name in SERIES} <= {sample.name for sample in labelled}
    assert SMALL["max_model_len"] == 1024
    for name, expected in BUCKETS.items():
        *bounds, last = [s.labels["le"] for s in labelled if s.name == f"vllm:{name}_bucket"]
        assert (len(bounds), bounds[0], bounds[-1], last) == (*expected, "+Inf"), name


def test_metrics_agree_with_the_replies():
    with serving("recall+mtp1") as url:
        usages = [answer(url, CHAT, ASK)["usage"], joined_stream(url, CHAT, ASK)["usage"]]
        url.wait_until_idle()
        metrics = url.metrics()
    cached = usages[1]["prompt_tokens_details"]["cached_tokens"]
    prompt, generated = (
        sum(usage[kind] for usage in usages) for kind in ("prompt_tokens", "completion_tokens")
    )
    computed, drafts = prompt - cached, metrics["spec_decode_num_drafts_total"]
    expected = {
        "prefix_cache_hits_total": cached,
        "prefix_cache_tier_hits_total{device}": cached,
        "prefix_cache_queries_total": prompt,
        "external_prefix_cache_queries_total": 0,
        "prompt_tokens_total": prompt,
        "prompt_tokens_by_source_total{local_compute}": computed,
        "request_prompt_tokens_sum": prompt,
        "request_prefill_kv_computed_tokens_sum": computed,
        "generation_tokens_total": generated,
        "request_generation_tokens_sum": generated,
        "iteration_tokens_total_sum": computed + generated,
        "request_success_total{stop}": 2,
        "time_to_first_token_seconds_count": 2,
        "e2e_request_latency_seconds_count": 2,
        "spec_decode_num_draft_tokens_total": drafts,
        "spec_decode_num_accepted_tokens_per_pos_total{0}": metrics["spec_decode_num_accepted_tokens_total"],
    }
    assert {name: metrics[name] for name in expected} == expected and cached > 0
    assert drafts >= metrics["spec_decode_num_accepted_tokens_total"] > 0
    assert all(metrics[f"prefix_cache_group_hits_total{{{g}}}"] >= cached for g in ("attention", "recurrent"))
    assert 0 < metrics["pool_cached{recurrent}"] < metrics["pool_size{recurrent}"]


def test_tokens_are_counted_while_a_reply_that_does_not_stream_runs():
    with serving("recall") as url, braked(url.llm, steps=6) as brake:
        connection = sent(url, COMPLETIONS, LONG | {"max_tokens": 20})
        url.wait_for(generation_tokens_total=5, inter_token_latency_seconds_count=4)
        metrics = url.metrics()
        assert (metrics["time_to_first_token_seconds_count"], metrics["request_params_n_count"]) == (1, 0)
        assert metrics["prompt_tokens_total"] > 0 and metrics["kv_cache_usage_perc"] > 0
        brake.steps = math.inf
        assert outcome(connection)[0] == 200


def test_each_sample_counts_as_a_reply_and_all_as_one_request():
    with serving("recall") as url:
        answer(url, COMPLETIONS, LONG | {"n": 3, "max_tokens": 4})
        metrics = url.metrics()
    assert metrics["request_success_total{length}"] == metrics["e2e_request_latency_seconds_count"] == 3
    assert (metrics["request_params_n_count"], metrics["request_params_n_sum"]) == (1, 3)
    assert (metrics["request_max_num_generation_tokens_sum"], metrics["request_params_max_tokens_sum"]) == (
        4,
        12,
    )
    assert not any(name.startswith("spec_decode") for name in metrics)


@pytest.mark.slow
def test_each_data_parallel_rank_is_an_engine():
    with serving("recall+mtp1@4x2") as url:
        answer(url, COMPLETIONS, LONG | {"prompt": ["a", "b", "c", "d"], "max_tokens": 3})
        generated = [sample for sample in url.samples() if sample.name == "vllm:generation_tokens_total"]
        assert url.http.get("/metrics").text.count("# TYPE vllm:generation_tokens_total") == 1
    assert {sample.labels["engine"]: sample.value for sample in generated} == dict.fromkeys("0123", 3)


def test_http_requests_are_counted_by_labels_that_no_client_can_add_to():
    with serving("recall") as url:
        reply = url.http.post(COMPLETIONS, json=PROMPT)
        for word in "one", "two":
            url.http.get(f"/{word}")
            url.http.get(f"/v1/models/{word}")
            url.http.request(word.upper(), CHAT)
        url.http.get("/health")
        wait_until(lambda: url.metrics()["http_request_duration_highr_seconds_count"] == 7)
        samples, metrics = url.samples(), url.metrics()
    requests = [sample for sample in samples if sample.name == "http_requests_total"]
    assert {(s.labels["method"], s.labels["handler"], s.labels["status"]): s.value for s in requests} == {
        ("POST", COMPLETIONS, "2xx"): 1,
        ("GET", "none", "4xx"): 2,
        ("GET", "/v1/models/{name}", "4xx"): 2,
        ("other", CHAT, "4xx"): 2,
    }
    assert metrics[f"http_request_size_bytes_sum{{{COMPLETIONS}}}"] == len(reply.request.content)
    assert metrics[f"http_response_size_bytes_sum{{{COMPLETIONS}}}"] == len(reply.content)
    assert (metrics["http_responses_total{404}"], metrics["http_responses_total{405}"]) == (4, 2)


def test_public_metrics_opens_no_other_route():
    with serving("recall", api_key="secret", public_metrics=True) as url:
        for route in "/v1/models", "/metrics/", "/server_info":
            assert_error(url.http.get(route), 401)
        assert url.metrics()["http_responses_total{401}"] == 3


def test_the_docs_list_every_metric(tmp_path):
    page = Path(__file__).parents[2].joinpath("docs/reference/metrics.md").read_text()
    with serving("recall+mtp1", hicache_size=0.1, hicache_storage=tmp_path) as url:
        names = re.findall(r"^# TYPE ((?:\w+:|http_)\w+)", url.http.get("/metrics").text, re.MULTILINE)
    documented = set(re.findall(r"`((?:vllm:|hybridserve:|http_)\w+)`", page))
    assert {name for name in names if not name.endswith("_created")} == documented
