"""What to send to a server, and how fast. This one definition feeds the command-line flags."""

import dataclasses
from urllib.parse import urlsplit

from hybridserve.options import option
from hybridserve.utils import checks

DEFAULT_CONCURRENCY = 8


@dataclasses.dataclass(frozen=True, kw_only=True)
class TrafficOptions:
    base_url: str | None = option(
        None, "Loads the OpenAI-compatible server at this URL, in place of an engine of our own."
    )
    api_key: str | None = option(None, "With --base-url: the server's key.")
    traffic: str = option(
        "random",
        "With --base-url: unrelated prompts, prompts that open alike, or conversations that grow by turns.",
        ("random", "shared-prefix", "agent"),
    )
    endpoint: str = option(
        "chat", "With --base-url: completions is for a model with no chat template.", ("chat", "completions")
    )
    num_requests: int = option(64, "With --base-url or --trace: the requests, counting each turn.")
    max_concurrency: int | None = option(
        None,
        "With --base-url: the most conversations under way at once. "
        f"Default: {DEFAULT_CONCURRENCY}, or no limit with --request-rate.",
    )
    request_rate: float | None = option(
        None, "With --base-url: the mean requests a second, at random times. Default: as fast as they end."
    )
    prefix_len: int = option(1024, "Words in the system prompt of shared-prefix and agent traffic.")
    turns: int = option(4, "Requests in each conversation of agent traffic.")
    ignore_eos: bool = option(True, "With --base-url: asks that every reply run to its full length.")
    warm_ups: int = option(1, "With --base-url: untimed requests to send first, on other prompts.")
    timeout: float = option(600.0, "With --base-url: the seconds after which a request has failed.")
    # The engine's benchmark has these three too, and `bench` describes them for both.
    input_len: int = option(512, "Words that each request adds.")
    output_len: int = option(128, "Tokens in each reply.")
    seed: int | None = option(None, "Repeats a run's prompts and arrival times.")

    def __post_init__(self) -> None:
        for field in dataclasses.fields(self):
            if field.metadata["choices"]:
                checks.one_of(field.name, getattr(self, field.name), field.metadata["choices"])
        for name in "num_requests", "prefix_len", "turns", "input_len", "output_len":
            checks.integer(name, getattr(self, name), low=1)
        checks.integer("warm_ups", self.warm_ups, low=0)
        checks.number("timeout", self.timeout, 0, above=True)
        if self.max_concurrency is not None:
            checks.integer("max_concurrency", self.max_concurrency, low=1)
        if self.request_rate is not None:
            checks.number("request_rate", self.request_rate, 0, above=True)

    @property
    def api_root(self) -> str:
        """A bare address gets "/v1". One with a path is taken as it stands, as OpenAI's client takes it."""
        url = (self.base_url or "").rstrip("/")
        try:
            parts = urlsplit(url)
            valid = parts.scheme in ("http", "https") and parts.hostname and parts.port != 0
        except ValueError:
            valid = False
        if not valid:
            raise ValueError(f"base_url must look like http://HOST:PORT, not {self.base_url!r}.")
        return url if parts.path else f"{url}/v1"

    @property
    def concurrency(self) -> int | None:
        return self.max_concurrency or (None if self.request_rate else DEFAULT_CONCURRENCY)
