"""Translates a vLLM or SGLang command line into hybridserve's flags."""

import json
from collections.abc import Mapping
from typing import Any
from urllib.parse import urlencode

from hybridserve.cli.serve.known_flags import OBJECTS, SEVERAL_VALUES, KnownFlags
from hybridserve.cli.serve.launch_line import Setting, Settings, add_setting, read_settings
from hybridserve.options import BLOCK_SIZES
from hybridserve.tiers.stores import redacted
from hybridserve.tiers.stores.locations import require_scheme_for_address, scheme_of
from hybridserve.utils import checks
from hybridserve.utils.console import log
from hybridserve.utils.folders import cache_folder
from hybridserve.utils.foreign_flags import FlagPath, foreign_flag

_SPECULATION, _ALGORITHM = "--speculative-config", "--speculative-algorithm"
_STEPS, _WINDOW = "--speculative-num-steps", "--speculative-num-draft-tokens"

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


def translate(arguments: list[str], takes_value: Mapping[str, bool], command: str = "serve") -> list[str]:
    """Returns the arguments in our spelling, and logs those that have no effect.

    `takes_value` has an entry for each of our flags.
    """
    if any(word == "-h" or word.partition("=")[0] == "--help" for word in arguments):
        return ["--help"]
    if "--version" in arguments and "--version" in takes_value:
        return ["--version"]
    settings = read_settings(arguments, KnownFlags(takes_value))
    model = _take_model(settings, command)
    idle = _idle(settings, takes_value)
    settings = {path: each for path, each in settings.items() if path not in idle}
    _fold_parallelism(settings)
    _fold_speculation(settings)
    _fold_storage(settings)
    values = _joined(settings, takes_value)
    words = [word for name, value in values.items() for word in _words(name, value, takes_value)]
    _log_idle(idle)
    return [*words, "--", model]


def _take_model(settings: Settings, command: str) -> str:
    if model := settings.pop(("--model",), None):
        return str(model.value)
    lists = (each.flag for each in settings.values() if isinstance(each.value, list) and len(each.value) > 1)
    hint = f" Put it before {greedy}, which takes several values." if (greedy := next(lists, None)) else ""
    raise ValueError(f'{command} needs a MODEL: a hub name, a folder or "demo".{hint}')


def _idle(settings: Settings, ours: Mapping[str, bool]) -> Settings:
    """Returns the settings that have no effect. Raises one `ValueError` for all that are refused."""
    idle, refusals = {}, []
    for path, setting in settings.items():
        try:
            if _has_no_effect(path, settings, ours):
                idle[path] = setting
        except ValueError as refusal:
            refusals.append(str(refusal))
    if refusals:
        raise ValueError("\n".join(dict.fromkeys(refusals)))
    return idle


def _has_no_effect(path: FlagPath, settings: Settings, ours: Mapping[str, bool]) -> bool:
    """Raises `ValueError` for a setting that is refused."""

    def value_of(name: str, default: str | None = None) -> Any:
        return settings[name,].value if (name,) in settings else default

    setting = settings[path]
    match path:
        case ("--block-size",):
            return setting.value.isdecimal() and int(setting.value) not in (0, *BLOCK_SIZES)
        case ("--headless",) if value_of("--node-rank", "0") != "0":  # only host 0 ever listens
            return True
        case ("--tokenizer-revision",) if setting.value == value_of("--revision", "main"):
            if value_of("--tokenizer") is None:
                return True
        case (name,) if name == _WINDOW:  # in a chain of drafts, SGLang too lets the steps decide
            steps = value_of(_STEPS, "")
            return steps.isdecimal() and setting.value != str(int(steps) + 1)
    if (found := foreign_flag(path)) is None:
        return False
    name, flag = found
    is_neutral = flag.is_neutral(setting.value)
    if name in ours:
        return is_neutral and flag.refusal is None
    asks_nothing = setting.value is False or setting.value in (None, "", "None", {})
    if flag.refusal is None or is_neutral or asks_nothing:
        return True
    raise ValueError(flag.refused(name if "." in name else setting.flag))


def _log_idle(idle: Settings) -> None:
    """Names the flags without their values, which may be secret."""
    keys = (found[0] if path[0] in OBJECTS and (found := foreign_flag(path)) else None for path in idle)
    names = dict.fromkeys(key or setting.flag for key, setting in zip(keys, idle.values(), strict=True))
    if names:
        runs_code = any(name.replace("_", "-").endswith(("plugin", "remote-code")) for name in names)
        never_run = " No plug-in and no checkpoint's code is ever run." * runs_code
        log.info(f"These flags have no effect here: {', '.join(names)}.{never_run}")


def _fold_parallelism(settings: Settings) -> None:
    if address := settings.pop(("--dist-init-addr",), None):
        host, _, port = address.value.rpartition(":")
        if not (host and port.isdigit()):
            raise ValueError(f"{address.flag} must be HOST:PORT, not {address.value!r}.")
        add_setting(settings, ("--master-addr",), address._replace(value=host))
        add_setting(settings, ("--master-port",), address._replace(value=port))
    if (experts := settings.pop(("--ep-size",), None)) and _integer(experts, low=1) > 1:
        add_setting(settings, ("--enable-expert-parallel",), experts._replace(value=True))


def _fold_speculation(settings: Settings) -> None:
    """Turns SGLang's flags into keys of --speculative-config."""
    if algorithm := settings.pop((_ALGORITHM,), None):
        checks.one_of(_ALGORITHM, name := algorithm.value.upper(), list(_METHODS))
        if name == "EAGLE" and (_SPECULATION, "model") in settings:
            raise ValueError(
                f"There is no {_ALGORITHM} EAGLE with a draft model here; the nearest is EAGLE3."
            )
        add_setting(settings, (_SPECULATION, "method"), algorithm._replace(value=_METHODS[name]))
    for flag, extra in (_STEPS, 0), (_WINDOW, 1):  # the window counts the token before the drafts too
        if count := settings.pop((flag,), None):
            if (_SPECULATION, "method") not in settings:
                raise ValueError(f"{flag} needs {_ALGORITHM}.")
            drafts = count._replace(value=_integer(count, low=1 + extra) - extra)
            add_setting(settings, (_SPECULATION, "num_speculative_tokens"), drafts)


def _integer(setting: Setting, low: int) -> int:
    return checks.integer(setting.flag, int(text) if (text := setting.value).isdecimal() else text, low)


def _fold_storage(settings: Settings) -> None:
    if settings.keys() & {(BACKEND,), (EXTRA_CONFIG,)}:
        given = [settings.pop((name,), None) for name in (BACKEND, STORAGE, EXTRA_CONFIG)]
        location = storage_location(*(each.value if each else None for each in given))
        settings[STORAGE,] = Setting(location, STORAGE, STORAGE)


def _joined(settings: Settings, ours: Mapping[str, bool]) -> dict[str, Any]:
    """Returns the value of each of our flags. The keys of a JSON object are put together again."""
    values: dict[str, Any] = {}
    for path, setting in sorted(settings.items(), key=lambda item: len(item[0])):
        if path[0] not in ours or (len(path) > 1 and path[0] not in OBJECTS):
            if setting.value in ({}, None):
                continue
            raise ValueError(f"There is no option {'.'.join(path) if len(path) > 1 else setting.shown} here.")
        section = values
        for parent in path[:-1]:
            if not isinstance(section := section.setdefault(parent, {}), dict):
                raise ValueError(f"{setting.shown} conflicts with another value of {parent}.")
        section[path[-1]] = setting.value
    return values


def _words(name: str, value: Any, ours: Mapping[str, bool]) -> list[str]:
    if isinstance(value, bool):
        return [word for word in [name if value else name.replace("--", "--no-", 1)] if word in ours]
    if name not in SEVERAL_VALUES:
        return [f"{name}={json.dumps(value) if name in OBJECTS else value}"]
    if not value and name not in ("--allowed-origins", "--allowed-media-domains"):
        raise ValueError(f"{name} needs a value.")
    return [f"{name}={each}" for each in value]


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
