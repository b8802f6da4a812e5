"""How one request's reply is sampled, and when it ends."""

import copy
import dataclasses
import functools
from collections.abc import Mapping, Sequence
from typing import Any, Literal, Self

from hybridserve import unsupported
from hybridserve.utils import arrays, checks
from hybridserve.utils.checks import option

MAX_SAMPLES = 16384
MAX_LOGPROBS = 20
MAX_STOP_TOKENS = 128
MAX_LOGIT_BIASES = 1024
MAX_LOGPROB_TOKENS = 256
MAX_ALLOWED_TOKENS = 1024
MAX_BAD_WORDS = 1024
MAX_BAD_WORD_CHARACTERS = 32768

FROM_CHECKPOINT: Mapping[str, Any] = dict.fromkeys(
    ("temperature", "top_p", "top_k", "min_p", "repetition_penalty", "presence_penalty", "frequency_penalty")
)
"""The fields that a checkpoint's generation config can set, each None, which asks for that value."""
_TOKENIZATION = "truncate_prompt_tokens", "truncation_side", "add_special_tokens"
_TOKEN_LISTS = "stop_token_ids", "allowed_token_ids", "logprob_token_ids"
_FORMATS = "json", "regex", "choice", "grammar", "json_object"


@dataclasses.dataclass
class StructuredOutputsParams:
    """The format that a reply must follow, as in vLLM. Give exactly one of the first five fields."""

    json: str | Mapping[str, Any] | None = None
    """A JSON schema."""
    regex: str | None = None
    choice: Sequence[str] | None = None
    grammar: str | None = None
    """In Lark or GBNF."""
    json_object: bool | None = None
    # vLLM's other fields, which are refused unless they ask for nothing.
    disable_any_whitespace: bool = False
    disable_additional_properties: bool = False
    whitespace_pattern: str | None = None
    structural_tag: str | None = None

    def __post_init__(self) -> None:
        self.as_dict()

    def as_dict(self) -> dict[str, Any]:
        """The same as a request's `structured_outputs`. The format itself is checked on submission."""
        given = {name: each for name, each in vars(self).items() if each is not None and each is not False}
        if others := given.keys() - {*_FORMATS}:
            raise ValueError(f"{min(others)} is not supported here.")
        if len(given) != 1:
            raise ValueError(f"StructuredOutputsParams must have exactly one of {', '.join(_FORMATS)}.")
        return given


def _setting_other_keywords[Class: type](cls: Class) -> Class:
    """Has a dataclass pass unknown keywords to its `__setattr__`. Editors still see only its fields."""
    init, fields = vars(cls)["__init__"], vars(cls)["__dataclass_fields__"]

    @functools.wraps(init)
    def __init__(self: Any, **keywords: Any) -> None:
        for name in sorted(keywords.keys() - fields.keys()):
            setattr(self, name, keywords.pop(name))
        init(self, **keywords)

    cls.__init__ = __init__  # type: ignore[misc]
    return cls


@_setting_other_keywords
@dataclasses.dataclass(kw_only=True)
class SamplingParams:
    """One request's sampling settings.

    As in vLLM, a field that is left out is neutral, whatever the checkpoint's generation config says.

    None for temperature, top_p, top_k, min_p or a penalty asks for the checkpoint's value.
    Numbers and lists of token ids may be NumPy or JAX arrays, and `seed` may be a PRNG key.
    """

    n: int = option(1, "How many replies to sample.", low=1, high=MAX_SAMPLES)
    temperature: float | None = option(1.0, "0 is greedy.", low=0, high=1_000_000)
    top_p: float | None = option(
        1.0, "Keeps the likeliest tokens, up to this total probability.", low=0, high=1, above=True
    )
    top_k: int | None = option(0, "Keeps this many tokens; 0 or -1 keeps all.", low=-1)
    min_p: float | None = option(0.0, "Drops tokens under this share of the top probability.", low=0, high=1)
    repetition_penalty: float | None = option(
        1.0, "Above 1, discourages tokens of the prompt and the reply.", low=0.001, high=1000
    )
    presence_penalty: float | None = option(
        0.0, "Subtracted from the logit of each token in the reply so far.", low=-2, high=2
    )
    frequency_penalty: float | None = option(
        0.0, "Subtracted from a logit for each time its token is in the reply.", low=-2, high=2
    )
    logit_bias: Mapping[int, float] | None = option(None, "Added to the logits of these token ids.")
    allowed_token_ids: Sequence[int] | None = option(None, "The only tokens that a reply may take.")
    bad_words: Sequence[str] | None = option(
        None, "Words or phrases that a reply may not complete, with or without a space before them."
    )
    seed: int | None = option(
        None,
        "Fixes the random draws. In float32 the reply is then the same in any batch; "
        "in 16 bits, rounding can change it.",
    )
    max_tokens: int | None = option(
        16, "The most tokens in a reply. None runs to max_new_tokens, or to the context's end.", low=1
    )
    min_tokens: int = option(0, "Nothing ends the reply before this many tokens.", low=0)
    stop: str | Sequence[str] | None = option(
        None, "Strings that end the reply, and are left out of its text. A chat's apply only to its answer."
    )
    stop_token_ids: Sequence[int] | None = option(
        None, "Tokens that end the reply, besides the model's end tokens."
    )
    ignore_eos: bool = option(False, "Keeps generating past the model's end tokens.")
    include_stop_str_in_output: bool = option(False, "Keeps the stop string in the text.")
    skip_special_tokens: bool = option(True, "Leaves special tokens out of the text.")
    detokenize: bool = option(True, "Whether a reply's tokens are turned into text. If not, it is empty.")
    logprobs: int | None = option(
        None,
        "Reports each sampled token's logprob, and this many of the likeliest.",
        low=0,
        high=MAX_LOGPROBS,
    )
    logprob_token_ids: Sequence[int] | None = option(
        None, "Reports the logprobs of these tokens at each position of a reply, in place of the likeliest."
    )
    prompt_logprobs: int | None = option(
        None,
        "Like logprobs, for the prompt. Tokens that are scored cannot come from the cache.",
        low=0,
        high=MAX_LOGPROBS,
    )
    prompt_logprobs_start: int = option(
        0,
        "The first prompt position to score. The tokens before it can be reused, and have no logprobs.",
        low=0,
    )
    thinking_token_budget: int | None = option(
        None, "Ends a chat reply's reasoning after this many tokens.", low=0
    )
    response_format: Mapping[str, Any] | None = option(
        None,
        'As in OpenAI\'s API: its "type" is text, json_object or json_schema. It holds after any reasoning.',
    )
    structured_outputs: Mapping[str, Any] | StructuredOutputsParams | None = option(
        None, 'The same in vLLM\'s form: one of "json", "json_object", "regex", "choice" and "grammar".'
    )
    tool_choice: str | Mapping[str, Any] = option(
        "auto", "In a chat with tools: none, auto, required, or OpenAI's object that names a function."
    )
    parallel_tool_calls: bool = option(True, "Whether a reply may make more than one tool call.")
    truncate_prompt_tokens: int | None = option(
        None, "Cuts a longer prompt to this many tokens. -1 leaves room for one token of reply.", low=-1
    )
    truncation_side: Literal["left", "right"] | None = option(
        None, "The side that a cut prompt loses. By default it is the left, so the prompt's end is kept."
    )
    add_special_tokens: bool | None = option(
        None,
        "Adds the tokenizer's tokens, such as BOS. By default text gets them, and a chat does not.",
    )

    def __post_init__(self) -> None:
        self.check()

    def __setattr__(self, name: str, value: Any) -> None:
        """Stores arrays as plain values. Refuses a name that is not a field, unless it changes no answer."""
        if name in self.__dataclass_fields__:
            object.__setattr__(self, name, _plain(name, value))
        elif message := unsupported.sampling_refusal(name, arrays.plain(name, value)):
            raise ValueError(message)
        elif name not in unsupported.SAMPLING_NAMES:
            checks.known_names("sampling option", [name], self.__dataclass_fields__)

    def clone(self) -> Self:
        """A copy that shares nothing with this one."""
        return copy.deepcopy(self)

    @property
    def stop_strings(self) -> tuple[str, ...]:
        return (self.stop,) if isinstance(self.stop, str) else tuple(self.stop or ())

    @property
    def first_scored(self) -> int:
        """The first prompt position that gets a logprob. Position 0 has none, since nothing precedes it."""
        return max(int(self.prompt_logprobs_start), 1)

    @property
    def constrained(self) -> bool:
        """Whether the content must follow a format."""
        return bool(self.structured_outputs) or (self.response_format or {}).get("type", "text") != "text"

    def check(self) -> None:
        """Raises `ValueError` for a bad value. It runs again on submission, since fields can be assigned."""
        checks.declared_options(self)
        self._check_logit_bias()
        self._check_ending()
        self._check_token_lists()
        self._check_bad_words()
        if self.truncate_prompt_tokens == 0:
            raise ValueError("truncate_prompt_tokens must be -1 or at least 1, not 0.")
        for name, other in ("response_format", None), ("structured_outputs", StructuredOutputsParams):
            if not isinstance(getattr(self, name), Mapping | other | None):
                raise ValueError(f"{name} must be a dict or JSON object, not {getattr(self, name)!r}.")

    def _check_logit_bias(self) -> None:
        biases = {} if self.logit_bias is None else self.logit_bias
        if not isinstance(biases, Mapping) or len(biases) > MAX_LOGIT_BIASES:
            raise ValueError(f"logit_bias must map at most {MAX_LOGIT_BIASES} token ids to numbers.")
        for token, bias in biases.items():
            checks.integer("A key of logit_bias", token, low=0)
            checks.number(f"logit_bias[{token}]", bias, -100, 100)

    def _check_ending(self) -> None:
        if self.max_tokens is not None and self.max_tokens < self.min_tokens:
            raise ValueError(
                f"min_tokens ({self.min_tokens}) must not exceed max_tokens ({self.max_tokens})."
            )
        listed = self.stop is None or isinstance(self.stop, Sequence)
        if not listed or not all(isinstance(stop, str) and stop for stop in self.stop_strings):
            raise ValueError(f"stop must be a non-empty string or a list of them, not {self.stop!r}.")
        if self.stop_strings and not self.detokenize:
            raise ValueError("stop strings are found in the text, so they need detokenize=True.")

    def _check_token_lists(self) -> None:
        _check_token_ids("stop_token_ids", self.stop_token_ids, MAX_STOP_TOKENS)
        _check_token_ids("allowed_token_ids", self.allowed_token_ids, MAX_ALLOWED_TOKENS)
        _check_token_ids("logprob_token_ids", self.logprob_token_ids, MAX_LOGPROB_TOKENS)
        if self.allowed_token_ids is not None and not self.allowed_token_ids:
            raise ValueError("allowed_token_ids must not be empty.")
        if self.logprob_token_ids and self.logprobs not in (None, 0, len(self.logprob_token_ids)):
            raise ValueError("logprob_token_ids takes the place of the likeliest tokens; leave logprobs out.")

    def _check_bad_words(self) -> None:
        if (words := self.bad_words) is None:
            return
        listed = isinstance(words, Sequence) and not isinstance(words, str) and len(words) <= MAX_BAD_WORDS
        if not listed or not all(isinstance(word, str) and word for word in words):
            raise ValueError(f"bad_words must be a list of at most {MAX_BAD_WORDS:,} non-empty strings.")
        if sum(map(len, words)) > MAX_BAD_WORD_CHARACTERS:
            raise ValueError(f"bad_words may have {MAX_BAD_WORD_CHARACTERS:,} characters in all.")


def with_tokenization(params: Any, tokenization_kwargs: Any) -> Any:
    """Sets vLLM's `tokenization_kwargs` in a copy of the params, or of each of a list of them."""
    if tokenization_kwargs is None:
        return params
    if not isinstance(tokenization_kwargs, Mapping):
        raise ValueError("tokenization_kwargs must be a dict.")
    checks.known_names("tokenization option", tokenization_kwargs, _TOKENIZATION)
    if isinstance(params, list | tuple):
        return [with_tokenization(each, tokenization_kwargs) for each in params]
    return (
        dataclasses.replace(params, **tokenization_kwargs) if isinstance(params, SamplingParams) else params
    )


def _plain(name: str, value: Any) -> Any:
    if name == "seed":
        return arrays.plain_seed(value)
    if name in _TOKEN_LISTS and isinstance(value, list | tuple) and any(map(arrays.is_array, value)):
        return [arrays.plain(name, token) for token in value]
    return arrays.plain(name, value)


def _check_token_ids(name: str, tokens: Any, most: int) -> None:
    if tokens is None:
        return
    if not isinstance(tokens, Sequence):
        raise ValueError(f"{name} must be a list of token ids, not {tokens!r}.")
    if len(tokens) > most:
        raise ValueError(f"{name} must be at most {most:,} in all.")
    for token in tokens:
        checks.integer(f"Each of {name}", token, low=0)
