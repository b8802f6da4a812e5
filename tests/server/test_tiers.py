"""What the server says about its tiers."""

from hybridserve.tiers.stores import StoreError
from tests.engines import on_worker_of
from tests.server.talk import COMPLETIONS, PROMPT, answer
from tests.servers import serving

pytestmark = on_worker_of("recall")
HITS = "prefix_cache_tier_hits_total"


def test_metrics_follow_each_tier_from_the_start(tmp_path, monkeypatch):
    def ask(*, clears_host):
        url.http.post("/reset_prefix_cache")
        if clears_host:
            tiers.host.clear()
        return answer(url, COMPLETIONS, PROMPT)["usage"]["prompt_tokens_details"]["cached_tokens"]

    def fail(*_):
        raise StoreError("It is down.")

    with serving("recall", hicache_size=0.1, hicache_storage=tmp_path) as url:
        tiers, at_start = url.llm._engine.tiers, url.metrics()
        assert [at_start[f"{HITS}{{{tier}}}"] for tier in ("device", "host", "storage")] == [0, 0, 0]
        assert (at_start["host_tier_used_bytes"], at_start["host_tier_budget_bytes"]) == (0, 1e8)
        assert [value for name, value in at_start.items() if name.startswith("storage_")] == [0] * 6

        cold, host, storage = (ask(clears_host=clears) for clears in (False, False, True))
        assert cold == 0 < host == storage
        url.wait_for(**{f"{HITS}{{host}}": host, f"{HITS}{{storage}}": storage})
        metrics = url.metrics()
        sources = [
            metrics[f"prompt_tokens_cached_by_source_total{{{s}}}"] for s in ("device", "host", "disk")
        ]
        assert sources == [0, host, storage] and metrics["prefix_cache_hits_total"] == 0
        assert (
            metrics["external_prefix_cache_hits_total"] == metrics["prompt_tokens_cached_total"] == 2 * host
        )
        assert metrics["external_prefix_cache_queries_total"] == metrics["prompt_tokens_total"]
        assert 0 < metrics["storage_read_bytes_total"] < metrics["storage_written_bytes_total"]
        assert metrics["host_tier_used_bytes"] > metrics["storage_read_bytes_total"]

        url.http.post("/reset_prefix_cache")
        for entry in tmp_path.glob("*/*.entry"):
            entry.write_bytes(b"damaged")
        assert ask(clears_host=True) == 0 and url.metrics()["storage_damaged_entries_total"] == 1

        url.http.post("/reset_prefix_cache")
        monkeypatch.setattr(tiers.store, "has", fail)
        assert ask(clears_host=True) == 0
        url.wait_for(**{"storage_failures_total{read}": 1, "storage_failures_total{write}": 1})
        assert tmp_path.name not in url.http.get("/server_info").text + url.http.get("/metrics").text


def test_a_tier_that_is_not_configured_has_no_metrics(tmp_path):
    with serving("recall", hicache_size=0, hicache_storage=tmp_path) as url:
        assert not [name for name in url.metrics() if "host" in name and "by_source" not in name]
