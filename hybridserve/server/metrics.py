"""The Prometheus metrics of `/metrics`. Names follow vLLM's where it has one."""

import time
from collections.abc import Iterator

from prometheus_client import CollectorRegistry, Counter, Histogram, ProcessCollector, generate_latest
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, Metric
from prometheus_client.registry import Collector

from hybridserve.cache.coordinator import Usage
from hybridserve.engine.core import Engine
from hybridserve.outputs import RequestOutput
from hybridserve.server.limits import RequestQueue
from hybridserve.server.uploads import Uploads
from hybridserve.tiers.tiers import Tiers

_PREFIX = "hybridserve:"
_SECONDS = [round(step * 10.0**power, 3) for power in range(-3, 3) for step in (1, 2, 3, 5, 7)]


class Metrics(Collector):
    def __init__(self, engine: Engine, queue: RequestQueue, uploads: Uploads) -> None:
        self._engine, self._queue, self._uploads = engine, queue, uploads
        self._registry = CollectorRegistry()
        self._registry.register(self)
        ProcessCollector(registry=self._registry)
        self._responses = self._counter("http_responses", "Responses by status.", "status")
        self._replies = self._counter("request_success", "Replies that have ended.", "finished_reason")
        self._generated = self._counter("generation_tokens", "Tokens of the replies that have ended.")
        self._group_hits = self._counter(
            "prefix_cache_group_hits",
            "Tokens of each request's first sample that would have been cached if only this group mattered.",
            "group",
        )
        self._tier_hits = self._counter(
            "prefix_cache_tier_hits",
            "Cached tokens of each request's first sample, by the slowest tier that was read.",
            "tier",
        )
        self._first_token = self._histogram("time_to_first_token", "From arrival to the first token.")
        self._per_token = self._histogram("request_time_per_output_token", "A reply's mean, after its first.")
        self._whole = self._histogram("e2e_request_latency", "From arrival to the last token.")
        for tier in "device", *(engine.tiers.names if engine.tiers else ()):
            self._tier_hits.labels(tier)
        for group in engine.coordinators[0].groups:
            self._group_hits.labels(group.name)

    def text(self) -> bytes:
        return generate_latest(self._registry)

    def note_response(self, status: int) -> None:
        self._responses.labels(status).inc()

    def note_end(self, arrived: float, submitted: float, output: RequestOutput) -> None:
        for reply in output.outputs:
            self._replies.labels(reply.finish_reason).inc()
            self._generated.inc(len(reply.token_ids))
        for group, tokens in output.cache.group_hits.items():
            self._group_hits.labels(group).inc(tokens)
        if output.cache.tier:
            self._tier_hits.labels(output.cache.tier).inc(output.num_cached_tokens)
        if output.time_to_first_token is None:
            return
        first_token, now = submitted + output.time_to_first_token, time.perf_counter()
        self._first_token.observe(first_token - arrived)
        if all(reply.finish_reason != "abort" for reply in output.outputs):
            self._whole.observe(now - arrived)
            if later_tokens := max(len(reply.token_ids) for reply in output.outputs) - 1:
                self._per_token.observe((now - first_token) / later_tokens)

    def collect(self) -> Iterator[Metric]:
        """Sums over all ranks. It reads only integers, so any thread may call it during a step."""
        ranks, stats, pools = self._engine.schedulers, self._engine.stats(), _pool_use(self._engine)
        pages = pools[self._engine.coordinators[0].attention.name]
        usage = pages["used"] / pages["size"]
        compiling = sum(not future.done() for future in self._engine.executor.runner.under_way())
        for name, description, value in (
            ("num_requests_running", "Replies being computed.", sum(len(rank.running) for rank in ranks)),
            ("num_requests_waiting", "Replies waiting for the engine.", self._engine.num_waiting),
            ("num_requests_in_flight", "Replies accepted and not yet sent.", self._queue.length),
            ("upload_bytes", "The room held by bodies that are not yet prepared.", self._uploads.used),
            ("compilations_pending", "Programs still compiling in the background.", compiling),
            (
                "kv_cache_usage_perc",
                "The share of pages that running requests hold, with their states.",
                usage,
            ),
        ):
            yield GaugeMetricFamily(_PREFIX + name, description, value)
        for field, description in (
            ("size", "A group's pages or state slots."),
            ("used", "Those that running requests hold."),
            ("cached", "Those that only the prefix cache holds."),
        ):
            family = GaugeMetricFamily(f"{_PREFIX}pool_{field}", description, labels=["group"])
            for group, pool in pools.items():
                family.add_metric([group], pool[field])
            yield family
        for name, description, total in (
            ("prompt_tokens", "Prompt tokens admitted.", stats.prompt_tokens),
            ("prefix_cache_hits", "Those that were reused.", stats.cached_tokens),
            ("spec_decode_num_draft_tokens", "Tokens drafted.", stats.draft_tokens),
            ("spec_decode_num_accepted_tokens", "Those that were accepted.", stats.accepted_tokens),
            ("num_preemptions", "Preemptions.", stats.preemptions),
            ("compilations", "Programs compiled.", stats.compilations),
        ):
            yield CounterMetricFamily(_PREFIX + name, description, total)
        if self._engine.tiers:
            yield from _of_tiers(self._engine.tiers)

    def _counter(self, name: str, description: str, *labels: str) -> Counter:
        return Counter(_PREFIX + name, description, labels, registry=self._registry)

    def _histogram(self, name: str, description: str) -> Histogram:
        return Histogram(f"{_PREFIX}{name}_seconds", description, buckets=_SECONDS, registry=self._registry)


def _pool_use(engine: Engine) -> dict[str, dict[str, int]]:
    """Each cache group's pages or state slots, summed over all ranks."""
    by_rank = [coordinator.usage() for coordinator in engine.coordinators]
    return {
        group: {field: sum(getattr(usage[group], field) for usage in by_rank) for field in Usage._fields}
        for group in by_rank[0]
    }


def _of_tiers(tiers: Tiers) -> Iterator[Metric]:
    if tiers.host.budget:
        yield GaugeMetricFamily(f"{_PREFIX}host_tier_budget_bytes", "What it may hold.", tiers.host.budget)
        yield GaugeMetricFamily(f"{_PREFIX}host_tier_used_bytes", "What it holds.", tiers.host.used)
    if (reader := tiers.reader) and (writer := tiers.writer):
        for name, description, total in (
            ("read_bytes", "Bytes of intact entries read from the store.", reader.read),
            ("written_bytes", "Bytes of entries written to the store.", writer.written),
            ("skipped_writes", "Prefixes not stored because the queue was full.", writer.skipped),
            ("damaged_entries", "Entries that failed their check.", reader.damaged),
        ):
            yield CounterMetricFamily(f"{_PREFIX}storage_{name}", description, total)
        failures = CounterMetricFamily(
            f"{_PREFIX}storage_failures", "Errors and time-outs of the store.", labels=["operation"]
        )
        failures.add_metric(["read"], reader.health.failures)
        failures.add_metric(["write"], writer.health.failures)
        yield failures
