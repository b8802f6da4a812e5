"""Translates a vLLM or SGLang command line into hybridserve's flags."""

import contextlib
import difflib
import json
import re
from collections.abc import Iterator, Mapping
from typing import Any
from urllib.parse import urlencode

import typer

from hybridserve.cli.flags import SIZE_SUFFIXES, json_object, parse_size
from hybridserve.options import REMOVED_OPTIONS
from hybridserve.tiers.stores import redacted
from hybridserve.tiers.stores.locations import require_scheme_for_address, scheme_of
from hybridserve.utils import checks

_CONFIG, _ALGORITHM = "--speculative-config", "--speculative-algorithm"
_DRAFT_MODEL, _STEPS = "--speculative-draft-model-path", "--speculative-num-steps"
_WINDOW, _BRANCHES = "--speculative-num-draft-tokens", "--speculative-eagle-topk"
_DRAFT_REVISION = "--speculative-draft-model-revision"
SPECULATION_FLAGS = _ALGORITHM, _DRAFT_MODEL, _DRAFT_REVISION, _STEPS, _WINDOW, _BRANCHES

_OVERRIDES = "--hf-overrides"

# With no draft model, SGLang's EAGLE runs the checkpoint's own MTP head.
_METHODS = {"NEXTN": "mtp", "EAGLE": "mtp", "EAGLE3": "eagle3", "STANDALONE": "draft_model", "NGRAM": "ngram"}

STORAGE = "--hicache-storage"
BACKEND, EXTRA_CONFIG = "--hicache-storage-backend", "--hicache-storage-backend-extra-config"

_SCHEMES = {
    "file": (None, "file", "local"),
    "mooncake": ("mooncake",),
    "redis": ("redis", "rediss", "unix"),
    "s3": ("s3", "s3a"),
    "gs": ("gs", "gcs"),
}
_MASTER = "master_server_address"
_MOONCAKE_SETTINGS = {
    **{name: name for name in ("protocol", "metadata_server", "local_hostname")},
    "device_name": "device",
    "global_segment_size": "segment_size",
}

_MODEL = "MODEL"
_DIST_INIT_ADDR = "--dist-init-addr"
_MEDIA_LIMITS = "--limit-mm-per-prompt"
_ALIASES = {
    **dict.fromkeys(("--model", "--model-path"), _MODEL),
    **dict.fromkeys(("-tp", "--tp", "--tp-size"), "--tensor-parallel-size"),
    **dict.fromkeys(("-dp", "--dp", "--dp-size"), "--data-parallel-size"),
    "-ep": "--enable-expert-parallel",
    "-n": "--nnodes",
    "-r": "--node-rank",
    "--nccl-init-addr": _DIST_INIT_ADDR,
    "-q": "--quantization",
    "--tokenizer-path": "--tokenizer",
    "--json-model-override-args": _OVERRIDES,
    "--rope-scaling": f"{_OVERRIDES}.rope_scaling",
    "--rope-theta": f"{_OVERRIDES}.rope_theta",
    "--limit-mm-per-prompt.image": "--max-images",
    "--limit-mm-data-per-request": _MEDIA_LIMITS,
    "--mamba-ssm-dtype": "--mamba-ssm-cache-dtype",
    "-sc": "--speculative-config",
    "--speculative-algo": "--speculative-algorithm",
    "--speculative-draft-model": "--speculative-draft-model-path",
    "--mem-fraction-static": "--gpu-memory-utilization",
    "--context-length": "--max-model-len",
    "--max-running-requests": "--max-num-seqs",
    "--chunked-prefill-size": "--max-num-batched-tokens",
    "--page-size": "--block-size",
    "--random-seed": "--seed",
    "--disable-radix-cache": "--no-enable-prefix-caching",
    "--disable-uvicorn-access-log": "--no-access-log",
    "-h": "--help",
}
_SEVERAL_VALUES = "--served-model-name", "--api-key", "--allowed-media-domains"
_FOLDED_INTO_OURS = _DIST_INIT_ADDR, _MEDIA_LIMITS, *SPECULATION_FLAGS, BACKEND, EXTRA_CONFIG

_DTYPES = {"half": "float16", "fp16": "float16", "bf16": "bfloat16", "float": "float32", "fp32": "float32"}
_VALUE_ALIASES = {"--dtype": _DTYPES, "--kv-cache-dtype": _DTYPES, "--mamba-ssm-cache-dtype": _DTYPES}

# These ask for what is always so.
_ALWAYS_ON = (
    *("--enable-chunked-prefill", "--async-scheduling", "--enable-metrics"),
    *("--enable-cache-report", "--enable-prompt-tokens-details", "--enable-tokenizer-info-endpoint"),
    *("--disable-log-requests", "--no-enable-log-requests", "--disable-log-stats"),
)
_ONLY_VALUE = {
    **dict.fromkeys(("--pipeline-parallel-size", "-pp", "--pp-size"), "1"),
    **dict.fromkeys(("--limit-mm-per-prompt.video", "--limit-mm-per-prompt.audio"), "0"),
    **dict.fromkeys(("--generation-config", "--tokenizer-mode"), "auto"),
    "--grammar-backend": "llguidance",
    "--hicache-mem-layout": "page_first",
    "--hicache-storage-prefetch-policy": "timeout",
    "--hicache-write-policy": "write_through",
    "--schedule-policy": "fcfs",
}

# Where the nearest flag in meaning is not the nearest in spelling.
_NEAREST = {
    **dict.fromkeys(("--enforce-eager", "--disable-cuda-graph", "--compilation-config"), "--kernels"),
    **dict.fromkeys(("--attention-backend", "--device"), "--kernels"),
    **dict.fromkeys(("--max-total-tokens", "--num-gpu-blocks-override"), "--kv-cache-memory-bytes"),
    "--cpu-offload-gb": "--kv-cache-memory-bytes",
    **dict.fromkeys(("--swap-space", "--kv-offloading-size"), "--hicache-size"),
    **dict.fromkeys(("--mamba-full-memory-ratio", "--max-mamba-cache-size"), "--kv-cache-memory-bytes"),
    **dict.fromkeys(("--mamba-scheduler-strategy", "--mamba-block-size"), "--mamba-cache-mode"),
    **dict.fromkeys(("--ep-size", "--ep", "--expert-parallel-size"), "--enable-expert-parallel"),
    "--enable-dp-attention": "--data-parallel-size",
    **dict.fromkeys(("--log-level", "--uvicorn-log-level", "--log-requests"), "--access-log"),
    **dict.fromkeys(("--tokenizer-revision", "--code-revision"), "--revision"),
    "--hf-config-path": _OVERRIDES,
    **dict.fromkeys(("--hicache-io-backend", "--enable-lmcache"), "--enable-hierarchical-cache"),
    "--max-prefill-tokens": "--max-num-batched-tokens",
    "--enable-reasoning": "--reasoning-parser",
    "--allowed-local-media-path": "--allowed-media-domains",
}


def translate(arguments: list[str], takes_value: Mapping[str, bool], command: str = "serve") -> list[str]:
    """Returns the arguments in our spelling. `takes_value` has an entry for each of our flags."""
    if {"--help", "-h"} & {*arguments}:
        return ["--help"]
    settings: dict[str, Any] = {}
    spellings: dict[str, str] = {}
    for written, name, value in _read(arguments, takes_value):
        if name in _SEVERAL_VALUES:
            settings.setdefault(name, []).extend(value)
        elif settings.setdefault(name, value) != value:
            raise ValueError(f"{spellings[name]} conflicts with {written}.")
        spellings[name] = written
    if (model := settings.pop(_MODEL, None)) is None:
        greedy = next((name for name in _SEVERAL_VALUES if len(settings.get(name, ())) > 1), None)
        hint = f" Put it before {greedy}, which takes several values." if greedy else ""
        raise ValueError(f'{command} needs a MODEL: a hub name, a folder or "demo".{hint}')
    speculation = {name: settings.pop(name) for name in list(settings) if name.startswith("--speculative-")}
    if speculation:
        settings["--speculative-config"] = json.dumps(speculative_config(speculation))
    if overrides := {name: settings.pop(name) for name in list(settings) if name.startswith(_OVERRIDES)}:
        settings[_OVERRIDES] = json.dumps(_joined_overrides(overrides, spellings))
    if settings.keys() & {BACKEND, EXTRA_CONFIG}:
        given = (settings.pop(name, None) for name in (BACKEND, STORAGE, EXTRA_CONFIG))
        settings[STORAGE] = storage_location(*given)
    return [*(word for name, value in settings.items() for word in _words(name, value)), "--", model]


def _read(arguments: list[str], takes_value: Mapping[str, bool]) -> Iterator[tuple[str, str, Any]]:
    """Yields each setting's text (with passwords redacted), our name for it, and its value."""
    rest = arguments[::-1]
    while rest:
        if not _is_flag(word := rest.pop()):
            yield f"the model {redacted(word)}", _MODEL, word
            continue
        flag, equals, inline = word.partition("=")
        name = _ALIASES.get(dashed := flag.replace("_", "-"), dashed)
        if name in _ALWAYS_ON or takes_value.get(name) is False:
            if equals:
                raise ValueError(f"{flag} takes no value.")
            if name in takes_value:
                yield flag, name.replace("--no-", "--", 1), not name.startswith("--no-")
            continue
        if reason := REMOVED_OPTIONS.get(_option_of(name)):
            raise ValueError(f"{flag} is gone, since {reason}; leave it out.")
        dotted = name.startswith((f"{_CONFIG}.", f"{_OVERRIDES}."))
        if not (dotted or name in (_MODEL, *takes_value, *_ONLY_VALUE, *_FOLDED_INTO_OURS)):
            raise ValueError(f"There is no option {flag} here; the nearest is {_nearest(name, takes_value)}.")
        if not equals and (not rest or _is_flag(rest[-1])):
            raise ValueError(f"{flag} needs a value.")
        value = inline if equals else rest.pop()
        if name in _SEVERAL_VALUES:
            values = [value]
            while not equals and rest and not _is_flag(rest[-1]):
                values.append(rest.pop())
            yield flag, name, values
        elif name == _DIST_INIT_ADDR:
            host, _, port = value.rpartition(":")
            if not (host and port.isdigit()):
                raise ValueError(f"{flag} must be HOST:PORT, not {value!r}.")
            yield f"{flag} {value}", "--master-addr", host
            yield f"{flag} {value}", "--master-port", port
        elif name == _MEDIA_LIMITS:
            limits = json_object(flag, value) or {}
            images = limits.pop("image", None)
            if other := next((medium for medium, most in limits.items() if most), None):
                raise ValueError(f"{flag} allows {other}, which is not supported.")
            if images is not None:
                yield f"{flag} {value}", "--max-images", str(images)
        elif name not in _ONLY_VALUE:
            yield flag if name == EXTRA_CONFIG else f"{flag} {redacted(value)}", name, _our_value(name, value)
        elif value != _ONLY_VALUE[name]:
            raise ValueError(f"This release supports only {flag} {_ONLY_VALUE[name]}.")


def _is_flag(word: str) -> bool:
    return bool(re.match("--?[a-zA-Z]", word))


def _option_of(flag: str) -> str:
    return flag.removeprefix("--").replace("-", "_")


def _our_value(name: str, value: str) -> str:
    if suffixes := SIZE_SUFFIXES.get(_option_of(name)):
        with contextlib.suppress(typer.BadParameter):  # the flag's own parser reports that
            return str(parse_size(suffixes, value))
    return _VALUE_ALIASES.get(name, {}).get(value, value)


def _nearest(name: str, takes_value: Mapping[str, bool]) -> str:
    known = [flag for flag in (*takes_value, *_ALIASES, *_FOLDED_INTO_OURS) if flag not in ("-h", "--help")]
    return _NEAREST.get(name) or difflib.get_close_matches(name, known, n=1, cutoff=0)[0]


def _words(name: str, value: Any) -> list[str]:
    if isinstance(value, bool):
        return [name if value else name.replace("--", "--no-", 1)]
    return [f"{name}={each}" for each in (value if isinstance(value, list) else [value])]


def _joined_overrides(flags: dict[str, str], spellings: Mapping[str, str]) -> dict[str, Any]:
    """Merges --hf-overrides with vLLM's flags for one key, such as --hf-overrides.text_config.rope_theta."""
    overrides = json_object(_OVERRIDES, flags.pop(_OVERRIDES, None)) or {}
    for flag, text in flags.items():
        _, *parents, key = flag.replace("-", "_").split(".")
        value: Any = text
        with contextlib.suppress(ValueError):  # a word needs no quotes
            value = json.loads(text)
        section: Any = overrides
        for parent in parents:
            section = section.setdefault(parent, {}) if isinstance(section, dict) else None
        if not isinstance(section, dict) or section.setdefault(key, value) != value:
            raise ValueError(f"{spellings[flag]} conflicts with another override.")
    return overrides


def speculative_config(flags: dict[str, str]) -> dict[str, Any]:
    """Merges vLLM's and SGLang's --speculative-* flags into one config."""
    config: dict[str, Any] = {}
    sources: dict[str, str] = {}
    for flag, text in flags.items():
        for key, value in _entries(flag, text):
            if config.setdefault(key, value) != value:
                raise ValueError(f"{sources[key]} conflicts with {flag} {text}.")
            sources[key] = f"{flag} {text}"
    if "method" not in config and flags.keys() & {*SPECULATION_FLAGS}:
        raise ValueError(f"{next(iter(flags))} needs {_ALGORITHM}.")
    if flags.get(_ALGORITHM, "").upper() == "EAGLE" and "model" in config:
        raise ValueError(f"There is no {_ALGORITHM} EAGLE with a draft model here; the nearest is EAGLE3.")
    return config


def _entries(flag: str, text: str) -> Iterator[tuple[str, Any]]:
    value: Any = int(text) if text.isdecimal() else text
    if flag == _CONFIG:
        yield from (json_object(flag, text) or {}).items()
    elif flag == _ALGORITHM:
        checks.one_of(flag, text.upper(), list(_METHODS))
        yield "method", _METHODS[text.upper()]
    elif flag == _DRAFT_MODEL:
        yield "model", text
    elif flag in (_DRAFT_REVISION, f"{_CONFIG}.revision"):
        yield "revision", text
    elif flag == _STEPS:
        yield "num_speculative_tokens", checks.integer(flag, value, low=1)
    elif flag == _WINDOW:  # SGLang counts the token before the drafts too
        yield "num_speculative_tokens", checks.integer(flag, value, low=2) - 1
    elif flag == _BRANCHES:
        if value != 1:
            raise ValueError(f"Drafts are a chain and not a tree here, so {flag} must be 1.")
    else:
        yield flag.removeprefix(f"{_CONFIG}.").replace("-", "_"), value


def storage_location(backend: str | None, location: str | None, extra_config: str | None) -> str:
    """Turns SGLang's storage flags into a value for --hicache-storage."""
    if backend is not None:
        checks.one_of(BACKEND, redacted(backend), list(_SCHEMES))
    if backend is None or extra_config is not None:
        if backend != "mooncake" or location is not None:
            raise ValueError(f"{EXTRA_CONFIG} goes only with {BACKEND} mooncake, in place of {STORAGE}.")
        return _mooncake_url(extra_config or "")
    if location is None:
        if backend != "file":
            raise ValueError(f"{BACKEND} {backend} needs its address, as in {STORAGE} {backend}://...")
        from hybridserve.setup.devices import cache_folder

        return str(cache_folder() / "prefixes")
    require_scheme_for_address(location)
    if scheme_of(location) not in _SCHEMES[backend]:
        raise ValueError(f"{BACKEND} {backend} conflicts with {STORAGE} {redacted(location)}.")
    return location


def _mooncake_url(extra_config: str) -> str:
    """Turns SGLang's Mooncake config into a URL. Errors quote no value, since one may be a password."""
    try:
        values = json.loads(extra_config)
    except ValueError:
        values = None
    if not isinstance(values, dict) or not isinstance(master := values.pop(_MASTER, None), str):
        raise ValueError(f'{EXTRA_CONFIG} must be a JSON object with "{_MASTER}": "HOST:PORT".')
    checks.known_names(f"{EXTRA_CONFIG} key", values, _MOONCAKE_SETTINGS)
    query = urlencode({_MOONCAKE_SETTINGS[name]: value for name, value in values.items() if value})
    return f"mooncake://{master}?{query}".removesuffix("?")
