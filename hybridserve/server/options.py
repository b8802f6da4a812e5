"""The server's options, which are also its flags."""

import dataclasses
import functools
import json
import re
from typing import Any

from hybridserve.options import option
from hybridserve.utils import checks

type Domain = tuple[str, int | None]
"""A host, and its port unless that is the scheme's own."""

_DOMAIN = re.compile(r"(?:([a-z0-9_.-]+)|\[([0-9a-f:.]+)\])(?::([0-9]{1,5}))?")
_DEEPEST_JSON = 190  # the parser has a limit of its own, a little beyond this


@dataclasses.dataclass(frozen=True, kw_only=True)
class ServerOptions:
    host: str = option("127.0.0.1", "The address to listen on. 0.0.0.0 lets other machines connect.")
    port: int = option(8000, "The port to listen on. 0 takes any free one.")
    served_model_name: list[str] | None = option(  # noqa: RUF009
        None, "One or more names that requests may give as their model. Default: MODEL as it was written."
    )
    api_key: list[str] | None = option(  # noqa: RUF009
        None,
        "One or more keys, which share no cached prefix. Every route but /health then needs one of them "
        "as its bearer token. Default: VLLM_API_KEY.",
    )
    default_chat_template_kwargs: str | None = option(
        None, "A JSON object of chat template variables, for requests that do not set them."
    )
    max_body_bytes: int = option(8 << 20, "A larger request body gets 413.")
    max_json_depth: int = option(64, "A body whose arrays and objects nest deeper gets 400.")
    max_schema_bytes: int = option(
        256 << 10, "A larger tools, response_format or structured_outputs, as compact JSON, gets 400."
    )
    max_queued_requests: int = option(
        2048, "How many replies may wait, beyond the max_num_seqs that run. A request for more gets 429."
    )
    max_images: int = option(64, "A chat with more images, over all its turns, gets 400.")
    allowed_media_domains: list[str] | None = option(  # noqa: RUF009
        None, "One or more hosts from which images may be fetched. Default: none, so only data: URLs work."
    )
    max_fetched_bytes: int = option(32 << 20, "A request whose fetched images are larger in all gets 400.")
    fetch_timeout: float = option(10.0, "A request whose images take more seconds to fetch gets 400.")
    shutdown_timeout: float = option(
        300.0, "The seconds that requests, and then writes to a store, have after SIGTERM."
    )
    access_log: bool = option(True, "Whether each request is logged.")

    def __post_init__(self) -> None:
        checks.integer("port", self.port, 0, 65535)
        checks.integer("max_body_bytes", self.max_body_bytes, low=1)
        checks.integer("max_json_depth", self.max_json_depth, 1, _DEEPEST_JSON)
        checks.integer("max_schema_bytes", self.max_schema_bytes, low=1)
        checks.integer("max_queued_requests", self.max_queued_requests, low=0)
        checks.integer("max_images", self.max_images, low=0)
        checks.integer("max_fetched_bytes", self.max_fetched_bytes, low=1)
        checks.number("fetch_timeout", self.fetch_timeout, 0, above=True)
        checks.number("shutdown_timeout", self.shutdown_timeout, 0)
        # An unset shell variable gives an empty value, which must not open the server to everyone.
        for name, values in ("host", [self.host]), ("api_key", self.keys), ("served_model_name", self.names):
            if not all(value.strip() for value in values):
                raise ValueError(f"{name} must not be empty.")
        _ = self.template_defaults, self.media_domains  # so that bad ones fail here

    @property
    def names(self) -> list[str]:
        return _listed(self.served_model_name)

    @property
    def keys(self) -> list[str]:
        return _listed(self.api_key)

    @functools.cached_property
    def media_domains(self) -> frozenset[Domain]:
        return frozenset(map(_domain, _listed(self.allowed_media_domains)))

    @functools.cached_property
    def template_defaults(self) -> dict[str, Any]:
        text = self.default_chat_template_kwargs
        try:
            values = {} if text is None else json.loads(text)
        except ValueError:
            values = None
        if not isinstance(values, dict):
            raise ValueError(f"default_chat_template_kwargs must be a JSON object, not {text!r}.")
        return values


def _domain(text: str) -> Domain:
    if not (match := _DOMAIN.fullmatch(text.lower())):
        raise ValueError(
            f"Each of allowed_media_domains must be HOST or HOST:PORT, with no wildcard, not {text!r}."
        )
    name, bracketed, port = match.groups()
    return name or bracketed, int(port) if port else None


def _listed(values: str | list[str] | None) -> list[str]:
    return [values] if isinstance(values, str) else list(values or ())
