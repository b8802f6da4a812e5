"""The rows of the matrix: the cache off and on, by speculation off and on."""

import dataclasses
from collections.abc import Collection

from hybridserve import checks
from hybridserve.console import log
from hybridserve.models.config import ModelConfig
from hybridserve.options import NO_TIERS, EngineOptions

COLD = "cold"


def configurations(
    options: EngineOptions, config: ModelConfig, chosen: Collection[str]
) -> dict[str, EngineOptions]:
    """By name, cold first. With none `chosen`, all that the options and the checkpoint allow."""
    drafting = options.speculative_config or {"method": "mtp"}
    method = options.speculation.method if options.speculation else "mtp"
    switches = {
        COLD: (False, None),
        "cache": (True, None),
        method: (False, drafting),
        f"cache+{method}": (True, drafting),
    }
    for name in chosen:
        checks.one_of("--config", name, tuple(switches))
        if switches[name][0] and not options.enable_prefix_caching:
            raise ValueError(f"--config {name} does not go with --no-enable-prefix-caching.")
    if not chosen and not options.speculation and (reason := _why_no_mtp(config)):
        log.warning(
            f"No configuration speculates: {reason} "
            """--speculative-config '{"method": "ngram"}' needs no head."""
        )
        chosen = ["cache"]
    return {
        name: dataclasses.replace(
            options, enable_prefix_caching=caches, speculative_config=drafts, **({} if caches else NO_TIERS)
        )
        for name, (caches, drafts) in switches.items()
        if (name == COLD or name in chosen or not chosen) and (options.enable_prefix_caching or not caches)
    }


def _why_no_mtp(config: ModelConfig) -> str | None:
    if config.mtp is None:
        return "this checkpoint has no MTP head."
    if not config.mtp.declared:
        return """config.json lists no MTP head. To try one: --speculative-config '{"method": "mtp"}'."""
    return config.mtp.refusal
