"""What `serve` checks before it reads a model, and what --dry-run prints. Nothing here imports jax."""

import dataclasses
import json
import os
from typing import Any

import yaml

from hybridserve.options import EngineOptions
from hybridserve.server import address, tls
from hybridserve.server.options import ServerOptions
from hybridserve.text.generation_config import GenerationConfig
from hybridserve.tiers.stores import check_location, redacted
from hybridserve.tiers.stores.locations import scheme_of
from hybridserve.utils.console import log

_SECRETS = "api_key", "ssl_keyfile_password", "hf_token"


def check_server(options: ServerOptions) -> None:
    """Finds the mistakes that would otherwise show only once the model has loaded."""
    tls.ssl_context(options)
    if options.uds:
        address.check_socket_path(options.uds)
    if not options.origins and (
        options.allowed_methods or options.allowed_headers or options.allow_credentials
    ):
        log.warning("CORS is off, since there is no --allowed-origins.")


def check_engine(model: str, options: EngineOptions) -> None:
    """Makes those checks of the engine's start that need no model, no device and no other host."""
    if not model.strip():
        raise ValueError("MODEL must not be empty.")
    GenerationConfig(options)
    if options.hicache_storage is not None:
        check_location(os.fspath(options.hicache_storage))
    if options.chat_template is not None:
        from hybridserve.text.tokenizer import read_template

        read_template(options.chat_template)


def described(
    model: str, server: ServerOptions, engine: EngineOptions, download_dir: str | None, hf_token: str | None
) -> str:
    """Returns the options that are not at their defaults, as the YAML that --config reads."""
    given = {"model": model, **_changed(engine), **_changed(server)}
    given |= {"download_dir": download_dir, "hf_token": hf_token}
    shown = {_flag(name): without_logins(value) for name, value in given.items() if name not in _SECRETS}
    text = yaml.safe_dump(
        {name: value for name, value in shown.items() if value is not None}, sort_keys=False
    )
    # A key with no value is an error in --config, where a stand-in would become the secret.
    return text + "".join(f"{_flag(name)}:  # hidden\n" for name in _SECRETS if given.get(name))


def _flag(name: str) -> str:
    return name.replace("_", "-")


def _changed(options: EngineOptions | ServerOptions) -> dict[str, Any]:
    fields = dataclasses.fields(options)
    changed = {
        field.name: value for field in fields if (value := getattr(options, field.name)) != field.default
    }
    for name in changed.keys() & {"speculative_config", "default_chat_template_kwargs"}:
        changed[name] = json.loads(changed[name])
    return changed


def without_logins(value: Any) -> Any:
    if isinstance(value, dict):
        return {key: without_logins(each) for key, each in value.items()}
    if isinstance(value, list):
        return list(map(without_logins, value))
    return redacted(value) if isinstance(value, str) and scheme_of(value) else value
