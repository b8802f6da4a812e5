"""Turns lm-eval's `model_args` and a task's `generation_kwargs` into our options."""

import dataclasses
import json
from collections.abc import Mapping
from typing import Any

from hybridserve.options import EngineOptions
from hybridserve.sampling_params import SamplingParams
from hybridserve.utils import checks
from hybridserve.utils.console import log

_ALIASES = {"max_length": "max_model_len", "max_batch_size": "max_num_seqs"}
_FOR_OTHER_MODELS = "batch_size", "device"
"""lm-eval's command passes these to every model, whether or not the user gave them."""


def engine_options(model_args: Mapping[str, Any]) -> dict[str, Any]:
    options = {name: value for name, value in model_args.items() if name not in _FOR_OTHER_MODELS}
    if len(options) < len(model_args):
        log.info("lm-eval's batch size and device do not apply: the engine batches, on jax's default device.")
    if options.pop("trust_remote_code", False):
        log.info("trust_remote_code has no effect on the model: no checkpoint's code is ever run.")
    for alias, name in _ALIASES.items():
        if alias in options:
            if name in options:
                raise ValueError(f"Give {alias} or {name}, not both.")
            options[name] = options.pop(alias)
    for field in dataclasses.fields(EngineOptions):
        if "none" in checks.choices_of(field) and options.get(field.name, "") is None:
            options[field.name] = "none"  # lm-eval reads that word as None
    if type(options.get("revision")) is int:  # lm-eval reads a name of digits as a number
        options["revision"] = str(options["revision"])
    if isinstance(config := options.get("speculative_config"), str):
        try:
            options["speculative_config"] = json.loads(config)
        except json.JSONDecodeError as error:
            raise ValueError(f"speculative_config must be a JSON object, not {config!r}.") from error
    return options


def sampling_params(generation: Mapping[str, Any], *, stops: bool) -> SamplingParams:
    """Converts lm-eval's normalised `generation_kwargs`. Without `stops`, it drops the stop strings."""
    fields = dict(generation)
    until = [stop for stop in fields.pop("until") if stop]
    fields["max_tokens"] = fields.pop("max_gen_toks")
    if not fields.pop("do_sample"):
        fields["temperature"] = 0
    if (beams := fields.pop("num_beams", 1)) != 1:
        raise ValueError(f"The task asks for num_beams={beams!r}, but there is no beam search.")
    checks.known_names("generation option", fields, [f.name for f in dataclasses.fields(SamplingParams)])
    if fields.get("n", 1) != 1:
        raise ValueError("lm-eval takes one reply to a request; set the task's `repeats` in place of n.")
    # A stop string or the end of reasoning can be a special token, which must then be in the text.
    # As in lm-eval's vLLM model, a task inherits nothing from the checkpoint's generation_config.json.
    defaults: dict[str, Any] = {"skip_special_tokens": False, "stop": until if stops else None}
    return SamplingParams(**defaults | fields)
