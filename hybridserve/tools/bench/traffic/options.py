"""The options of a load test, from which its command-line flags are made."""

import dataclasses
from typing import Literal
from urllib.parse import urlsplit

from hybridserve.utils import checks
from hybridserve.utils.checks import option

DEFAULT_CONCURRENCY = 8


@dataclasses.dataclass(frozen=True, kw_only=True)
class TrafficOptions:
    base_url: str | None = option(
        None, "Loads the OpenAI-compatible server at this URL, in place of an engine of our own."
    )
    api_key: str | None = option(None, "With --base-url: the server's key.")
    traffic: Literal["random", "shared-prefix", "agent"] = option(
        "random",
        "With --base-url: unrelated prompts, prompts that open alike, or conversations that grow by turns.",
    )
    endpoint: Literal["chat", "completions"] = option(
        "chat", "With --base-url: completions is for a model with no chat template."
    )
    num_requests: int = option(
        64, "With --base-url or a generated --trace: the requests, counting each turn.", low=1
    )
    max_concurrency: int | None = option(
        None,
        "With --base-url: the most conversations under way at once. "
        f"Default: {DEFAULT_CONCURRENCY}, or no limit with --request-rate.",
        low=1,
    )
    request_rate: float | None = option(
        None,
        "With --base-url: the mean requests a second, at random times. Default: as fast as they end.",
        low=0,
        above=True,
    )
    prefix_len: int = option(1024, "Words in the system prompt of shared-prefix and agent traffic.", low=1)
    turns: int = option(4, "Requests in each conversation of agent traffic.", low=1)
    ignore_eos: bool = option(True, "With --base-url: asks that every reply run to its full length.")
    warm_ups: int = option(1, "With --base-url: untimed requests to send first, on other prompts.", low=0)
    timeout: float = option(
        600.0, "With --base-url: the seconds after which a request has failed.", low=0, above=True
    )
    # The engine's benchmark has these three too, and `bench` describes them for both.
    input_len: int = option(512, "Words that each request adds.", low=1)
    output_len: int = option(128, "Tokens in each reply.", low=1)
    seed: int | None = option(None, "Repeats a run's prompts and arrival times.")

    def __post_init__(self) -> None:
        checks.declared_options(self)

    @property
    def api_root(self) -> str:
        """The URL with "/v1" added if it has no path. A path is kept, as in OpenAI's client."""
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
