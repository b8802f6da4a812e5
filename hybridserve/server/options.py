"""The server's options, which are also its flags."""

import dataclasses
import functools
import json
import re
from typing import Any, Literal

from hybridserve.lora.request import LoRARequest
from hybridserve.utils import checks
from hybridserve.utils.checks import option

type Domain = tuple[str, int | None]
"""A host and its port, which is None for the scheme's default."""

_DOMAIN = re.compile(r"(?:([a-z0-9_.-]+)|\[([0-9a-f:.]+)\])(?::([0-9]{1,5}))?")
_ORIGIN = re.compile(r"\*|null|[a-z][a-z0-9+.-]*://[a-z0-9_.:\[\]-]+")
_DEFAULT_PORT = re.compile(r"\A(http://.*):80\Z|\A(https://.*):443\Z")
_HTTP_NAME = re.compile(r"\*|[\w.-]+")
_ROOT_PATH = re.compile(r"(/[^\s?#]*)?")
_VARIABLE = re.compile(r"\$([A-Z_][A-Z0-9_]*|\{.+\}|\(.+\))")
_MAX_JSON_DEPTH = 190  # the parser has a limit of its own, a little beyond this


@dataclasses.dataclass(frozen=True, kw_only=True)
class ServerOptions:
    host: str = option("127.0.0.1", "The address to listen on. 0.0.0.0 lets other machines connect.")
    port: int = option(8000, "The port to listen on. 0 takes any free one.", low=0, high=65535)
    uds: str | None = option(None, "A Unix socket's path to listen on, in place of host and port.")
    root_path: str = option("", "A proxy's path prefix, such as /llm. Routes answer with it and without it.")
    served_model_name: list[str] | None = option(
        None, "One or more names that requests may give as their model. Default: MODEL as it was written."
    )
    lora_modules: list[str] | None = option(
        None,
        "One or more LoRA adapters, each as NAME=FOLDER, for requests whose model is NAME. "
        "It implies enable_lora.",
    )
    api_key: list[str] | None = option(
        None,
        "One or more keys, which share no cached prefix. Every route but /health and /ping then needs "
        "one of them as its bearer token. Default: VLLM_API_KEY.",
        secret=True,
    )
    public_metrics: bool = option(
        False, "Whether /metrics needs no API key, as in vLLM. It shows the sizes and timing of requests."
    )
    ssl_certfile: str | None = option(None, "Serves HTTPS with the certificate chain in this PEM file.")
    ssl_keyfile: str | None = option(None, "The certificate's private key. Default: the one in its own file.")
    ssl_keyfile_password: str | None = option(None, "The password of an encrypted key.", secret=True)
    ssl_ca_certs: str | None = option(None, "The authorities that sign clients' certificates.")
    ssl_cert_reqs: Literal[0, 1, 2] = option(
        0, "Whether a client's certificate is ignored (0), checked if it sends one (1), or required (2)."
    )
    ssl_ciphers: str | None = option(None, "OpenSSL's list of the ciphers for TLS 1.2.")
    allowed_origins: list[str] | None = option(
        None, "Turns on CORS for web pages of these origins, such as https://chat.example.com, or * for all."
    )
    allowed_methods: list[str] | None = option(None, "The methods that those pages may use. Default: all.")
    allowed_headers: list[str] | None = option(None, "The headers that they may send. Default: all.")
    allow_credentials: bool = option(False, "Whether they may send cookies and client certificates.")
    default_chat_template_kwargs: str | None = option(
        None, "A JSON object of chat template variables, for requests that do not set them."
    )
    max_body_bytes: int = option(8 << 20, "A larger request body gets 413.", low=1)
    upload_timeout: float = option(
        60.0, "A request whose body takes more seconds to arrive gets 408.", low=0, above=True
    )
    max_json_depth: int = option(
        64, "A body whose arrays and objects nest deeper gets 400.", low=1, high=_MAX_JSON_DEPTH
    )
    max_schema_bytes: int = option(
        256 << 10, "A larger tools, tool_choice or format of the output, as compact JSON, gets 400.", low=1
    )
    max_queued_requests: int = option(
        2048,
        "How many replies may wait, beyond the max_num_seqs that run. A request for more gets 429.",
        low=0,
    )
    max_stored_response_bytes: int = option(
        256 << 20, "The memory for responses that previous_response_id can continue. 0 stores none.", low=0
    )
    max_images: int = option(
        64, "The most images in a chat. More from users get 400, and tools' oldest are left out.", low=0
    )
    allowed_media_domains: list[str] | None = option(
        None, "One or more hosts from which images may be fetched. Default: none, so only data: URLs work."
    )
    max_fetched_bytes: int = option(
        32 << 20, "A request whose fetched images are larger in all gets 400.", low=1
    )
    fetch_timeout: float = option(
        10.0, "A request whose images take more seconds to fetch gets 400.", low=0, above=True
    )
    shutdown_timeout: float = option(
        300.0, "The seconds that requests, and then writes to a store, have after SIGTERM.", low=0
    )
    access_log: bool = option(True, "Whether each request is logged.")
    log_level: Literal["debug", "info", "warning", "error", "critical"] = option(
        "info", "The least that is logged. Above info, requests are not."
    )

    def __post_init__(self) -> None:
        checks.declared_options(self, skip=["access_log"])  # which may be any true or false value
        # An unset shell variable gives an empty value, which must not open the server to everyone.
        for name, values in ("host", [self.host]), ("api_key", self.keys), ("served_model_name", self.names):
            if not all(value.strip() for value in values):
                raise ValueError(f"{name} must not be empty.")
        if any(map(_VARIABLE.fullmatch, self.keys)):  # anyone could guess that key
            raise ValueError(
                "api_key is a variable that was not expanded. Give the key, or set VLLM_API_KEY."
            )
        _ = self.template_defaults, self.media_domains, self.adapters  # so that bad ones fail here
        if self.uds == "":
            raise ValueError("uds must not be empty.")
        if not _ROOT_PATH.fullmatch(self.root_path):
            raise ValueError(f"root_path must be a path that starts with /, not {self.root_path!r}.")
        self._check_cors()
        self._check_tls()

    def _check_cors(self) -> None:
        """Refuses what no browser would ever send, and which would thus shut every page out."""
        for origin in self.origins:
            if not _ORIGIN.fullmatch(origin):
                raise ValueError(
                    "Each of allowed_origins must be * or SCHEME://HOST[:PORT], with no path, slash or "
                    f"wildcard after it, not {origin!r}."
                )
        for name, values in ("allowed_methods", self.cors_methods), ("allowed_headers", self.cors_headers):
            for value in values:
                if not _HTTP_NAME.fullmatch(value):
                    raise ValueError(f"Each of {name} must be * or one name, not {value!r}.")

    def _check_tls(self) -> None:
        """A setting that is empty or alone must not leave the server on plain HTTP."""
        for field in dataclasses.fields(self):
            if field.name.startswith("ssl_") and (value := getattr(self, field.name)) != field.default:
                if value == "":
                    raise ValueError(f"{field.name} must not be empty.")
                if self.ssl_certfile is None:
                    raise ValueError(f"{field.name} is a setting of TLS, so it needs ssl_certfile.")
        if self.ssl_cert_reqs and self.ssl_ca_certs is None:
            raise ValueError("ssl_cert_reqs needs ssl_ca_certs, to check clients' certificates against.")

    @property
    def origins(self) -> list[str]:
        """The allowed origins, as browsers send them: in lower case, and without a default port."""
        return [_DEFAULT_PORT.sub(r"\1\2", origin.lower()) for origin in _listed(self.allowed_origins)]

    @property
    def cors_methods(self) -> list[str]:
        return [method.upper() for method in _listed(self.allowed_methods)] or ["*"]

    @property
    def cors_headers(self) -> list[str]:
        return _listed(self.allowed_headers) or ["*"]

    @property
    def names(self) -> list[str]:
        return _listed(self.served_model_name)

    @property
    def keys(self) -> list[str]:
        return _listed(self.api_key)

    @functools.cached_property
    def adapters(self) -> dict[str, LoRARequest]:
        adapters: dict[str, LoRARequest] = {}
        for number, (name, path) in enumerate(map(_lora_module, _listed(self.lora_modules)), 1):
            if name in (*self.names, *adapters):
                raise ValueError(f"lora_modules has the name {name!r}, which another model has too.")
            adapters[name] = LoRARequest(name, number, path)
        return adapters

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


def _lora_module(text: str) -> tuple[str, str]:
    """Reads NAME=FOLDER, or vLLM's other form: a JSON object with a name and a path."""
    try:
        fields = json.loads(text) if text.lstrip().startswith("{") else None
        name, path = (fields["name"], fields["path"]) if fields else text.split("=", 1)
    except (ValueError, KeyError):
        name = path = None
    if not (isinstance(name, str) and isinstance(path, str) and name.strip() and path.strip()):
        raise ValueError(
            f'Each of lora_modules must be NAME=FOLDER or {{"name": ..., "path": ...}}, not {text!r}.'
        )
    return name, path


def _domain(text: str) -> Domain:
    if not (match := _DOMAIN.fullmatch(text.lower())):
        raise ValueError(
            f"Each of allowed_media_domains must be HOST or HOST:PORT, with no wildcard, not {text!r}."
        )
    name, bracketed, port = match.groups()
    return name or bracketed, int(port) if port else None


def _listed(values: str | list[str] | None) -> list[str]:
    return [values] if isinstance(values, str) else list(values or ())
