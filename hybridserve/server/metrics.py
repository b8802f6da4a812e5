"""The Prometheus metrics of `/metrics`.

One that vLLM has takes its name, meaning, buckets and labels. The others start with `hybridserve:`.
"""

import dataclasses
import functools
import itertools
from collections import Counter
from collections.abc import Iterator, Mapping

from prometheus_client import CollectorRegistry, ProcessCollector, generate_latest
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, HistogramMetricFamily, Metric
from prometheus_client.registry import Collector

from hybridserve.cache.coordinator import Usage
from hybridserve.engine.core import Engine
from hybridserve.engine.stats import LENGTHS, Histogram, RankStats
from hybridserve.server.limits import RequestQueue
from hybridserve.server.responses_api.store import ResponseStore
from hybridserve.server.uploads import Uploads
from hybridserve.tiers.tiers import Tiers

type _Family = type[GaugeMetricFamily | CounterMetricFamily]


class Metrics(Collector):
    """Reads the engine's numbers at each scrape. They are plain numbers, so a step may run meanwhile."""

    def __init__(
        self,
        engine: Engine,
        queue: RequestQueue,
        uploads: Uploads,
        responses: ResponseStore,
        model_name: str,
        context: int,
    ) -> None:
        self._engine, self._queue, self._uploads, self._responses = engine, queue, uploads, responses
        self._model_name, self._context = model_name, context
        self.registry = CollectorRegistry()
        self.registry.register(self)
        ProcessCollector(registry=self.registry)

    def text(self) -> bytes:
        return b"".join([generate_latest(self.registry), *self._histograms_text()])

    def collect(self) -> Iterator[Metric]:
        families: dict[str, Metric] = {}
        for rank, waiting in enumerate(self._engine.waiting_by_rank()):
            for family in self._of_rank(rank, waiting):
                if (first := families.setdefault(family.name, family)) is not family:
                    first.samples += family.samples
        yield from families.values()
        yield _family(
            CounterMetricFamily,
            "vllm:admission_rejections",
            "Requests that were refused because the queue was full.",
            {"max_num_queued_reqs": self._queue.refusals},
            by="reason",
            labels={"model_name": self._model_name},
        )
        yield from self._of_server()
        yield from _of_cache(self._engine)
        if self._engine.tiers:
            yield from _of_tiers(self._engine.tiers)

    def _of_rank(self, rank: int, waiting: int) -> Iterator[Metric]:
        """vLLM's gauges and counters, for one data-parallel rank. vLLM calls a rank an engine."""
        scheduler = self._engine.schedulers[rank]
        cache, stats = scheduler.coordinator, scheduler.recorded
        labels = {"model_name": self._model_name, "engine": str(rank)}
        pages = cache.usage()[cache.attention.name]
        for name, description, value in (
            ("num_requests_running", "Replies being computed.", len(scheduler.running)),
            ("num_requests_waiting", "Replies waiting for the engine.", waiting),
            ("kv_cache_usage_perc", "The share of pages that running replies hold.", pages.used / pages.size),
        ):
            yield _family(GaugeMetricFamily, f"vllm:{name}", description, value, labels=labels)
        config = {
            "block_size": str(cache.layout.page_size),
            "num_gpu_blocks": str(pages.size),
            "kv_cache_size_tokens": str(pages.size * cache.layout.page_size),
            "enable_prefix_caching": str(cache.off_because is None),
            "engine": str(rank),
        }
        yield _family(GaugeMetricFamily, "vllm:cache_config_info", "The cache's sizes.", 1, labels=config)
        for name, description, totals, by in _counters(stats, has_tiers=self._engine.tiers is not None):
            yield _family(CounterMetricFamily, f"vllm:{name}", description, totals, by=by, labels=labels)

    def _histograms_text(self) -> Iterator[bytes]:
        by_rank = [_histograms(scheduler.recorded) for scheduler in self._engine.schedulers]
        for same in zip(*by_rank, strict=True):
            name, description, first = same[0]
            bounds = tuple(b for b in first.bounds if first.bounds is not LENGTHS or b <= self._context)
            ranks = tuple((tuple(histogram.counts), histogram.sum) for *_, histogram in same)
            yield _histogram_text(f"vllm:{name}", description, self._model_name, bounds, ranks)

    def _of_server(self) -> Iterator[Metric]:
        executor = self._engine.executor
        compiling = sum(not future.done() for future in executor.runner.under_way())
        for name, description, value in (
            ("num_requests_in_flight", "Replies accepted and not yet sent.", self._queue.length),
            ("upload_bytes", "The room held by bodies that are not yet prepared.", self._uploads.used),
            ("stored_response_bytes", "The memory that stored responses take.", self._responses.size),
            ("compilations_pending", "Programs still compiling in the background.", compiling),
        ):
            yield GaugeMetricFamily(f"hybridserve:{name}", description, value)
        compiled = executor.compiler.compilations
        yield CounterMetricFamily("hybridserve:compilations", "Programs compiled.", compiled)


def _counters(
    stats: RankStats, *, has_tiers: bool
) -> Iterator[tuple[str, str, int | Mapping[str, int], str]]:
    """vLLM's counters: a name, a description, and either a total or the totals by a further label."""
    totals, hits = stats.totals, stats.hits_by_source.copy()
    prompt, resident, restored = totals.prompt_tokens, hits["device"], hits["host"] + hits["storage"]
    yield "request_success", "Replies that have ended.", stats.endings, "finished_reason"
    yield "num_preemptions", "Preemptions.", totals.preemptions, ""
    yield "generation_tokens", "Tokens generated.", totals.generation_tokens, ""
    yield "prompt_tokens", "Prompt tokens admitted.", prompt, ""
    yield "prompt_tokens_cached", "Prompt tokens that were not computed.", totals.cached_tokens, ""
    sources = {"local_compute": stats.computed_tokens, "local_cache_hit": resident}
    sources["external_kv_transfer"] = restored
    yield "prompt_tokens_by_source", "Prompt tokens, by how they were got.", sources, "source"
    sources = {"device": resident, "host": hits["host"], "disk": hits["storage"]}
    yield "prompt_tokens_cached_by_source", "Cached prompt tokens, by tier.", sources, "source"
    yield "prefix_cache_queries", "Tokens looked up in the device's cache.", prompt, ""
    yield "prefix_cache_hits", "Those that it held.", resident, ""
    asked = stats.computed_tokens + restored if has_tiers else 0
    yield "external_prefix_cache_queries", "Tokens looked up in the lower tiers.", asked, ""
    yield "external_prefix_cache_hits", "Those that they held.", restored, ""
    if len(rows := stats.drafts_by_accepted.copy()) > 1:
        yield "spec_decode_num_drafts", "Decodes that verified drafts.", sum(rows), ""
        yield "spec_decode_num_draft_tokens", "Tokens drafted.", totals.draft_tokens, ""
        yield "spec_decode_num_accepted_tokens", "Those that were accepted.", totals.accepted_tokens, ""
        accepted = {str(position): sum(rows[position + 1 :]) for position in range(len(rows) - 1)}
        yield "spec_decode_num_accepted_tokens_per_pos", "Those by place in a draft.", accepted, "position"


def _histograms(stats: RankStats) -> list[tuple[str, str, Histogram]]:
    """vLLM's histograms, each with its name and a description."""
    return [
        ("iteration_tokens_total", "Tokens prefilled and generated in a step.", stats.step_tokens),
        ("time_to_first_token_seconds", "From arrival to the first token.", stats.time_to_first_token),
        ("inter_token_latency_seconds", "Between a reply's steps.", stats.inter_token_latency),
        ("request_time_per_output_token_seconds", "A reply's mean.", stats.time_per_output_token),
        ("e2e_request_latency_seconds", "From arrival to the last token.", stats.e2e_latency),
        ("request_queue_time_seconds", "From reaching the engine to starting.", stats.queue_time),
        ("request_prefill_time_seconds", "From starting to the first token.", stats.prefill_time),
        ("request_decode_time_seconds", "From the first token to the last.", stats.decode_time),
        ("request_inference_time_seconds", "From starting to the last token.", stats.inference_time),
        ("request_prompt_tokens", "A prompt's tokens.", stats.prompt_length),
        ("request_prefill_kv_computed_tokens", "A prompt's tokens that missed.", stats.computed_length),
        ("request_generation_tokens", "A reply's tokens.", stats.reply_length),
        (
            "request_max_num_generation_tokens",
            "The tokens of a request's longest reply.",
            stats.longest_reply,
        ),
        ("request_params_max_tokens", "The most tokens that a reply could have.", stats.max_tokens),
        ("request_params_n", "A request's replies.", stats.samples),
        ("request_num_preemptions", "How often a reply was preempted.", stats.preemptions),
    ]


@functools.lru_cache(maxsize=64)
def _histogram_text(
    name: str,
    description: str,
    model_name: str,
    bounds: tuple[float, ...],
    ranks: tuple[tuple[tuple[int, ...], float], ...],
) -> bytes:
    """Writes a histogram from each rank's counts and sum.

    It is cached, since a gateway may scrape many times a second, and writing takes the GIL from the engine.
    """
    family = HistogramMetricFamily(name, description, labels=["model_name", "engine"])
    for rank, (counts, total) in enumerate(ranks):
        at_most = zip(map(str, map(float, bounds)), itertools.accumulate(counts), strict=False)
        family.add_metric([model_name, str(rank)], [*at_most, ("+Inf", sum(counts))], total)
    return generate_latest(_One(family))


@dataclasses.dataclass
class _One(Collector):
    family: Metric

    def collect(self) -> list[Metric]:
        return [self.family]


def _of_cache(engine: Engine) -> Iterator[Metric]:
    """Each cache group's pool and hits, summed over all ranks."""
    by_rank = [coordinator.usage() for coordinator in engine.coordinators]
    descriptions = (
        "A group's pages or state slots.",
        "Those that running requests hold.",
        "Those that only the prefix cache holds.",
    )
    for field, description in zip(Usage._fields, descriptions, strict=True):
        pools = {group: sum(getattr(usage[group], field) for usage in by_rank) for group in by_rank[0]}
        yield _family(GaugeMetricFamily, f"hybridserve:pool_{field}", description, pools, by="group")
    by_group, by_tier = Counter[str](), Counter[str]()
    for scheduler in engine.schedulers:
        by_group.update(scheduler.recorded.hits_by_group)
        by_tier.update(scheduler.recorded.hits_by_tier)
    yield _family(
        CounterMetricFamily,
        "hybridserve:prefix_cache_group_hits",
        "Tokens of each request's first sample that would have been cached if only this group mattered.",
        by_group,
        by="group",
    )
    yield _family(
        CounterMetricFamily,
        "hybridserve:prefix_cache_tier_hits",
        "Cached tokens of each request's first sample, by the slowest tier that was read.",
        {tier: by_tier[tier] for tier in ("device", *(engine.tiers.names if engine.tiers else ()))},
        by="tier",
    )


def _of_tiers(tiers: Tiers) -> Iterator[Metric]:
    if tiers.host.budget:
        yield GaugeMetricFamily("hybridserve:host_tier_budget_bytes", "What it may hold.", tiers.host.budget)
        yield GaugeMetricFamily("hybridserve:host_tier_used_bytes", "What it holds.", tiers.host.used)
    if (reader := tiers.reader) and (writer := tiers.writer):
        for name, description, total in (
            ("read_bytes", "Bytes of intact entries read from the store.", reader.read),
            ("written_bytes", "Bytes of entries written to the store.", writer.written),
            ("skipped_writes", "Prefixes not stored because the queue was full.", writer.skipped),
            ("damaged_entries", "Entries that failed their check.", reader.damaged),
        ):
            yield CounterMetricFamily(f"hybridserve:storage_{name}", description, total)
        failures = {"read": reader.health.failures, "write": writer.health.failures}
        name, description = "hybridserve:storage_failures", "Errors and time-outs of the store."
        yield _family(CounterMetricFamily, name, description, failures, by="operation")


def _family(
    kind: _Family,
    name: str,
    description: str,
    values: float | Mapping[str, int],
    *,
    by: str = "",
    labels: Mapping[str, str] = {},
) -> Metric:
    """A metric with these labels. It has one value, or one for each value of the further label `by`."""
    family = kind(name, description, labels=[*labels, by] if by else list(labels))
    if isinstance(values, Mapping):
        for label, value in values.items():
            family.add_metric([*labels.values(), label], value)
    else:
        family.add_metric(list(labels.values()), values)
    return family
