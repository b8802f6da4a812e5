"""A load test's throughput and latency. A figure is None if the server did not report what it needs."""

import collections
import dataclasses
import math
import statistics
from typing import Any, Self

from hybridserve.tools.bench.traffic.client import Reply
from hybridserve.tools.bench.traffic.options import TrafficOptions

BUSY_CLIENT = 0.7
_CAUSES_SHOWN = 10
_UNKNOWN = "not reported by the server"


@dataclasses.dataclass(frozen=True)
class Spread:
    median: float
    p99: float

    @classmethod
    def of(cls, values: list[float]) -> Self | None:
        if not values:
            return None
        return cls(statistics.median(values), sorted(values)[math.ceil(0.99 * len(values)) - 1])

    def __str__(self) -> str:
        return f"{1000 * self.median:,.1f} ms median, {1000 * self.p99:,.1f} ms p99"


@dataclasses.dataclass(frozen=True)
class TrafficFigures:
    """The figures of the completed requests, over the time of the whole run."""

    model: str
    settings: dict[str, Any]
    completed: int
    failed: int
    failures: dict[str, int]
    """The number of failures, by cause."""
    seconds: float
    prompt_tokens: int | None
    output_tokens: int | None
    requests_per_second: float
    prompt_tokens_per_second: float | None
    output_tokens_per_second: float | None
    first_token_seconds: Spread | None
    per_token_seconds: Spread | None
    between_tokens_seconds: Spread | None
    request_seconds: Spread | None
    hit_rate: float | None
    client_cpu_share: float
    """The client's use of its one core. Near 1, the client is the bottleneck."""

    @classmethod
    def of(
        cls,
        model: str,
        options: TrafficOptions,
        replies: list[Reply],
        failures: collections.Counter[str],
        seconds: float,
        cpu_seconds: float,
    ) -> Self:
        prompt = _total([reply.prompt_tokens for reply in replies])
        output = _total([reply.output_tokens for reply in replies])
        # Some servers leave out a count of 0, so one reply that has a count vouches for the rest.
        cached = [reply.cached_tokens for reply in replies if reply.cached_tokens is not None]
        paces = [
            (reply.last_token - reply.first_token) / (reply.output_tokens - 1)
            for reply in replies
            if reply.first_token is not None and reply.output_tokens and reply.output_tokens > 1
        ]
        settings = dataclasses.asdict(options) | {"max_concurrency": options.concurrency}
        return cls(
            model=model,
            settings={name: value for name, value in settings.items() if name != "api_key"},
            completed=len(replies),
            failed=failures.total(),
            failures=dict(failures.most_common()),
            seconds=seconds,
            prompt_tokens=prompt,
            output_tokens=output,
            requests_per_second=len(replies) / seconds,
            prompt_tokens_per_second=None if prompt is None else prompt / seconds,
            output_tokens_per_second=None if output is None else output / seconds,
            first_token_seconds=Spread.of([r.first_token for r in replies if r.first_token is not None]),
            per_token_seconds=Spread.of(paces),
            between_tokens_seconds=Spread.of([gap for reply in replies for gap in reply.gaps]),
            request_seconds=Spread.of([reply.last_token for reply in replies]),
            hit_rate=sum(cached) / prompt if cached and prompt else None,
            client_cpu_share=cpu_seconds / seconds,
        )

    def table(self) -> str:
        rate, at_once = self.settings["request_rate"], self.settings["max_concurrency"]
        pace = [f"{rate:g} requests/s"] if rate else []
        pace += [f"up to {at_once} at once"] if at_once else []
        rows = {
            "Model": self.model,
            "Traffic": ", ".join([self.settings["traffic"], *pace, f"seed {self.settings['seed']}"]),
            "Requests": f"{self.completed:,} completed and {self.failed:,} failed, in {self.seconds:,.1f} s",
        }
        causes = [f"{'Failed':<24}{count:,} x {cause}" for cause, count in self.failures.items()]
        if len(causes) > _CAUSES_SHOWN:
            causes[_CAUSES_SHOWN:] = [f"{'Failed':<24}and for other causes, which --json lists"]
        rows |= self._measured() if self.completed else {}
        return "\n".join([*(f"{name:<24}{value}" for name, value in rows.items()), *causes])

    def _measured(self) -> dict[str, str]:
        no_pace = _UNKNOWN if self.output_tokens is None else "no reply had a second token"
        return {
            "Throughput": f"{self.requests_per_second:,.2f} requests/s",
            "Prompt tokens": self._tokens(self.prompt_tokens),
            "Output tokens": self._tokens(self.output_tokens),
            "Time to first token": str(self.first_token_seconds),
            "Time per later token": str(self.per_token_seconds or no_pace),
            "Time between tokens": str(self.between_tokens_seconds or "no reply came in several pieces"),
            "Time per request": str(self.request_seconds),
            "Hit rate": _UNKNOWN if self.hit_rate is None else f"{self.hit_rate:.1%} of prompt tokens",
            "This client's load": f"{self.client_cpu_share:.0%} of one core",
        }

    def _tokens(self, total: int | None) -> str:
        if total is None:
            return _UNKNOWN
        return f"{total / self.seconds:,.1f} tokens/s, {total / self.completed:,.1f} a request"


def _total(counts: list[int | None]) -> int | None:
    return None if None in counts else sum(filter(None, counts))
