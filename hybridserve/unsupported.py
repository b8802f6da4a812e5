"""Request fields of OpenAI, vLLM and SGLang that are not supported here, and are refused by name."""

import json
from typing import Any

HARMLESS = frozenset(
    (
        *("user", "metadata", "store", "service_tier", "safety_identifier", "prediction", "session_id"),
        *("prompt_cache_key", "prompt_cache_retention", "request_id", "rid", "mm_payload"),
        *("stream_reasoning", "stream_interval"),
    )
)
"""Fields that are accepted and ignored, because they cannot change an answer."""

_GRAMMARS = (
    *("guided_json", "guided_regex", "guided_choice", "guided_grammar", "guided_whitespace_pattern"),
    *("structural_tag", "json_schema", "regex", "ebnf", "grammar"),
)
_NO_EQUIVALENT = (
    *("audio", "web_search_options", "prompt_embeds", "logits_processors"),
    *("custom_logit_processor", "mm_processor_kwargs", "kv_transfer_params", "typical_p"),
    *("repetition_detection", "ec_transfer_params", "session_params"),
)
_EXTRA_OUTPUTS = (
    *("return_hidden_states", "return_weight_versions", "return_token_offsets"),
    "return_routed_experts",
)

# For each field: its neutral value, which is accepted, and the nearest field that is supported.
_UNSUPPORTED: dict[str, tuple[Any, str | None]] = {
    "best_of": (1, "n"),
    "use_beam_search": (False, "n"),
    "length_penalty": (1, None),
    **dict.fromkeys(("echo", "return_prompt_text"), (False, None)),
    "suffix": ("", None),
    "functions": ([], "tools"),
    "function_call": ("none", "tool_choice"),
    "modalities": (["text"], None),
    "verbosity": ("medium", "max_tokens"),
    "chat_template": (None, "the flag --chat-template"),
    "spaces_between_special_tokens": (True, None),
    "separate_reasoning": (True, "the flag --reasoning-parser none"),
    "no_stop_trim": (False, "include_stop_str_in_output"),
    "stop_regex": (None, "stop"),
    "max_new_tokens": (None, "max_tokens"),
    "min_new_tokens": (0, "min_tokens"),
    "sampling_params": ({}, "each of its fields, at the top level"),
    "thinking_budget": (None, "thinking_token_budget"),
    "documents": ([], "chat_template_kwargs"),
    "prompt_logprob_token_ids": (None, "prompt_logprobs"),
    "prompt_logprob_start": (None, "prompt_logprobs_start"),
    "lora_path": (None, "model, with a name from --lora-modules"),
    "extra_key": (None, "cache_salt"),
    "sampling_seed": (None, "seed"),
    "watermarking": (False, None),
    "routed_experts_prompt_start": (0, None),
    **dict.fromkeys(("media_io_kwargs", "vllm_xargs", "custom_params"), ({}, None)),
    **dict.fromkeys(("enable_thinking", "thinking", "reasoning"), (None, "reasoning_effort")),
    **dict.fromkeys(_EXTRA_OUTPUTS, (False, None)),
    **dict.fromkeys(_GRAMMARS, (None, "structured_outputs")),
    **dict.fromkeys(_NO_EQUIVALENT, (None, None)),
}
NAMES = frozenset(_UNSUPPORTED)

IDLE_SAMPLING_OPTIONS = frozenset(("flat_logprobs", "skip_clone", "stream_interval"))
"""Arguments of vLLM's `SamplingParams` that only save it time, and are accepted and ignored."""
_SAMPLING_OPTIONS: dict[str, tuple[Any, str | None]] = {
    "extra_args": ({}, None),
    "logits_processors": ([], None),
    "guided_decoding": (None, "structured_outputs"),
    "output_kind": (None, None),
    "skip_reading_prefix_cache": (False, "cache_salt"),
    "trace_decode_token_ids": (None, "prompt_logprobs"),
}
"""Those that it has beyond a request's fields, in the same form as above."""
SAMPLING_NAMES = NAMES.union(_SAMPLING_OPTIONS, IDLE_SAMPLING_OPTIONS)


def refusal(name: str, value: Any) -> str | None:
    """The message that refuses this field. None if the field is not listed, or its value is neutral."""
    return _refusal(name, value, _UNSUPPORTED)


def sampling_refusal(name: str, value: Any) -> str | None:
    """Like `refusal`, for an argument of `SamplingParams`."""
    return _refusal(name, value, _UNSUPPORTED | _SAMPLING_OPTIONS)


def _refusal(name: str, value: Any, table: dict[str, tuple[Any, str | None]]) -> str | None:
    if name not in table or value is None:
        return None
    neutral, nearest = table[name]
    if neutral is not None and value == neutral:
        return None
    only = "" if neutral is None else f" except as {json.dumps(neutral)}"
    hint = f"; the nearest is {nearest}" if nearest else ""
    return f"{name} is not supported here{only}{hint}."
