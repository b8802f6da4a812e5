"""The rows of the matrix: the cache off and on, by speculation off and on."""

import dataclasses
from collections.abc import Collection

from hybridserve.models.config import ModelConfig
from hybridserve.options import NO_TIERS, EngineOptions
from hybridserve.utils import checks
from hybridserve.utils.console import log

COLD = "cold"


def configurations(
    options: EngineOptions, config: ModelConfig, chosen: Collection[str], only: str | None = None
) -> dict[str, EngineOptions]:
    """By name, cold first. With none `chosen`, all that the options and the checkpoint allow."""
    if only is not None and chosen:
        raise ValueError("--only runs one configuration, so --config does not go with it.")
    flag, chosen = ("--config", chosen) if only is None else ("--only", [only])
    drafting = options.speculative_config or {"method": "mtp"}
    method = options.speculation.method if options.speculation else "mtp"
    switches = {
        COLD: (False, None),
        "cache": (True, None),
        method: (False, drafting),
        f"cache+{method}": (True, drafting),
    }
    for name in chosen:
        checks.one_of(flag, name, tuple(switches))
        if switches[name][0] and not options.enable_prefix_caching:
            raise ValueError(f"{flag} {name} does not go with --no-enable-prefix-caching.")
    if not chosen and not options.speculation and (reason := _why_no_mtp(config)):
        log.warning(
            f"No configuration speculates: {reason} "
            """--speculative-config '{"method": "ngram"}' needs no head."""
        )
        chosen = ["cache"]
    wanted = {only} if only else {COLD, *(chosen or switches)}
    return {
        name: dataclasses.replace(
            options, enable_prefix_caching=caches, speculative_config=drafts, **({} if caches else NO_TIERS)
        )
        for name, (caches, drafts) in switches.items()
        if name in wanted and (options.enable_prefix_caching or not caches)
    }


def _why_no_mtp(config: ModelConfig) -> str | None:
    if config.mtp is None:
        return "this checkpoint has no MTP head."
    if not config.mtp.declared:
        return """config.json lists no MTP head. To try one: --speculative-config '{"method": "mtp"}'."""
    return config.mtp.refusal
