"""Checks and tokenises a prompt or a chat, and builds the engine's `Request` for it."""

import copy
import dataclasses
import functools
import os
import random
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from hybridserve.cache.allocation import SnapshotHints
from hybridserve.engine.request import Masker, Request
from hybridserve.errors import ContextLengthError
from hybridserve.inputs import Prompt, is_token_ids
from hybridserve.runner.batch import Sampling
from hybridserve.sampling_params import MAX_STOP_TOKENS, SamplingParams, StructuredOutputsParams
from hybridserve.text.chat import Chat, require_template, require_unicode
from hybridserve.text.detokenizer import IncrementalDetokenizer, TokenPieces
from hybridserve.text.generation_config import ReplyLength
from hybridserve.text.grammars.builder import ConstraintBuilder
from hybridserve.text.grammars.masks import TokenMasker
from hybridserve.text.images.placeholders import ExpandedPrompt, ImageInputs, images_in
from hybridserve.text.lengths import LengthGuard
from hybridserve.text.parsers.formats import ReplyFormat
from hybridserve.text.parsers.reply import ChatRequest, ReplyReader
from hybridserve.text.parsers.shape import ReplyShape
from hybridserve.text.token_filter import FilterMasker, TokenFilter, Tokens, spellings_of
from hybridserve.text.tokenizer import read_template, with_template
from hybridserve.text.truncation import Truncation, cuts_an_image
from hybridserve.utils import arrays, checks
from hybridserve.utils.cancellation import checkpoint
from hybridserve.utils.console import log

_PROMPT_FIELDS = "prompt", "prompt_token_ids", "multi_modal_data", "cache_salt"
_GREEDY_BELOW = 1e-5
_NO_HINTS = SnapshotHints()
_FILTERS_KEPT, _TEMPLATES_KEPT = 16, 4


@dataclasses.dataclass(frozen=True)
class TokenLimits:
    vocab_size: int
    context: int
    """The most tokens in a prompt and its reply."""
    pool: int
    """The most tokens that the page pool can hold for one request."""

    @property
    def longest(self) -> int:
        """The most tokens in a prompt and its reply that can really be served."""
        return min(self.context, self.pool)


def _checked_copy(params: Any) -> SamplingParams:
    """Checks params, and copies them, so that the caller may go on to change its own."""
    if not isinstance(params, SamplingParams):
        raise ValueError(f"Sampling parameters must be a SamplingParams, not {type(params).__name__}.")
    params.check()
    # These can be large, and a call's prompts share them. They are read only to build the masks.
    shared = params.response_format, params.structured_outputs, params.allowed_token_ids, params.bad_words
    params = copy.deepcopy(params, {id(each): each for each in shared})
    if isinstance(params.structured_outputs, StructuredOutputsParams):
        params.structured_outputs = params.structured_outputs.as_dict()
    return params


@dataclasses.dataclass
class InputProcessor:
    """Builds requests on the caller's thread. Bad input raises ValueError here, and never in a step."""

    tokenizer: Any | None
    limits: TokenLimits
    defaults: dict[str, Any]
    reply_length: ReplyLength
    end_tokens: frozenset[int]
    wants_hints: bool
    """Whether the cache uses snapshot hints."""
    seeds: random.Random
    reply_format: ReplyFormat
    constraints: ConstraintBuilder
    images: ImageInputs | str
    """A string says why images are refused."""
    takes_priorities: bool = False
    _warned_of_tools: bool = dataclasses.field(default=False, init=False)

    def default_params(self, **overrides: Any) -> SamplingParams:
        length: dict[str, Any] = (
            {"max_tokens": self.reply_length.default} if self.reply_length.default else {}
        )
        return SamplingParams(**self.defaults | length | overrides)

    def require_images(self) -> ImageInputs:
        if isinstance(self.images, str):
            raise ValueError(self.images)
        return self.images

    def expand(
        self, tokens: list[int], images: Sequence[Any], hints: SnapshotHints = _NO_HINTS
    ) -> ExpandedPrompt:
        """Replaces each image's placeholder by one for each of its tokens, and shifts the hints to match."""
        if not images:
            return ExpandedPrompt(tokens, (), hints)
        return self.require_images().expand(tokens, list(images), hints, self.limits.longest)

    @functools.cached_property
    def tokenizer_for_users(self) -> Any | None:
        """A copy of the tokenizer, since one call with `truncation=True` would cut every later prompt."""
        return copy.deepcopy(self.tokenizer)

    @functools.cached_property
    def pieces(self) -> TokenPieces:
        return TokenPieces(self.tokenizer)

    @functools.cached_property
    def _length_guard(self) -> LengthGuard:
        return LengthGuard(self.require_backend(), self.limits.longest)

    @functools.cached_property
    def _special_tokens(self) -> tuple[list[int], list[int]]:
        """The tokens that `add_special_tokens` puts before a text, and after it."""
        probe = self.require_backend().encode("a")
        added = probe.special_tokens_mask
        start, end = added.index(0), len(added) - added[::-1].index(0)
        return probe.ids[:start], probe.ids[end:]

    @functools.cached_property
    def _token_filter(self) -> Callable[[Tokens, tuple[str, ...]], TokenFilter]:
        """Builds a filter from allowed tokens and bad words, once for all the prompts that have them."""

        def build(allowed: Tokens, words: tuple[str, ...]) -> TokenFilter:
            spellings = spellings_of(words, self.require_backend()) if words else []
            return TokenFilter(self.limits.vocab_size, allowed, spellings)

        return functools.lru_cache(_FILTERS_KEPT)(build)

    @functools.cached_property
    def _tokenizer_with(self) -> Callable[[str], Any]:
        """Returns the tokenizer with another chat template. It is kept, since its escaper is slow to make."""
        return functools.lru_cache(_TEMPLATES_KEPT)(functools.partial(with_template, self.tokenizer))

    def from_prompt(
        self, request_id: str, prompt: Prompt, params: SamplingParams, *, clamp: bool = False
    ) -> Request:
        """Builds the request for a raw prompt.

        With `clamp`, a `max_tokens` that the page pool cannot hold is lowered, rather than refused.
        """
        fields: Any = {"prompt": prompt} if isinstance(prompt, str) else prompt
        if is_token_ids(prompt):
            fields = {"prompt_token_ids": prompt}
        if not isinstance(fields, Mapping) or not ("prompt" in fields or "prompt_token_ids" in fields):
            raise ValueError(
                'A prompt must be a string, token ids, or a dict with "prompt" or "prompt_token_ids".'
            )
        checks.known_names("prompt field", fields, _PROMPT_FIELDS)
        text, params = fields.get("prompt"), _checked_copy(params)
        adds_special = "prompt_token_ids" not in fields and params.add_special_tokens is not False
        truncation = self._truncation(params, adds_special)
        if "prompt_token_ids" in fields:
            tokens = self._checked_token_ids(fields["prompt_token_ids"], truncation)
        else:
            tokens = self._prompt_tokens(text, adds_special, truncation)
        images = images_in(fields.get("multi_modal_data"))
        text, expanded = self._fitted(text, tokens, images, _NO_HINTS, truncation)
        request = self._request(request_id, text, expanded, params, fields.get("cache_salt"), clamp)
        if params.thinking_token_budget is not None or params.tool_choice not in ("auto", "none"):
            raise ValueError("thinking_token_budget and forced tool calls are for chats, not raw prompts.")
        return self._with_constraints(request, None)

    def from_chat(
        self,
        request_id: str,
        messages: Any,
        params: SamplingParams,
        tools: Any = None,
        template_kwargs: Mapping[str, Any] | None = None,
        salt: str | None = None,
        *,
        clamp: bool = False,
        callable_tools: Any = None,
        template: str | os.PathLike[str] | None = None,
    ) -> Request:
        """Builds the request for a chat. `clamp` is as in `from_prompt`.

        The template lists `tools`. Where messages add or remove some, the reply may call `callable_tools`.
        A `template` replaces the engine's for the prompt. The reply's parsers stay the same.
        """
        params = _checked_copy(params)
        truncation = self._truncation(params, bool(params.add_special_tokens))
        chat = self.chat(messages, tools, template_kwargs, truncation, template)
        # Finding snapshot hints renders it several times more.
        fits = chat.length <= (truncation.length if truncation else self.limits.longest - 1)
        whole, tokens, hints = chat.rendered(with_hints=self.wants_hints and fits)
        if params.add_special_tokens:
            before, after = self._special_tokens
            tokens, hints = before + tokens + after, hints.moved(lambda at: at + len(before))
        text, expanded = self._fitted(whole, tokens, chat.images, hints, truncation)
        request = self._request(request_id, text, expanded, params, salt, clamp)
        callable_tools = tools if callable_tools is None else callable_tools
        lost_end = params.truncation_side == "right" and text != whole
        ending, continued = (text, None) if lost_end else (whole, chat.continued)
        shape = self._reply_shape(ending, continued, callable_tools, params)
        if request.new_detokenizer:
            new_detokenizer = functools.partial(IncrementalDetokenizer, self.require_backend(), shape=shape)
            request = dataclasses.replace(request, new_detokenizer=new_detokenizer)
        return ChatRequest(**vars(self._with_constraints(request, shape)), shape=shape)

    def with_priority(self, request: Request, priority: Any) -> Request:
        """Gives a request its priority. As in vLLM, only the priority policy takes one other than 0."""
        if not (priority := checks.integer("priority", arrays.plain("priority", priority))):
            return request
        if not self.takes_priorities:
            raise ValueError(
                f"priority is {priority}, but priority scheduling is not enabled; "
                'start the engine with scheduling_policy="priority" (--scheduling-policy priority).'
            )
        return dataclasses.replace(request, priority=priority)

    def reader(self, request: Request) -> ReplyReader:
        """Returns what turns the request's outputs into events."""
        return ReplyReader(request, self.tokenizer)

    def chat(
        self,
        messages: Any,
        tools: Any,
        template_kwargs: Mapping[str, Any] | None,
        truncation: Truncation | None = None,
        template: str | os.PathLike[str] | None = None,
    ) -> Chat:
        """Renders and tokenises a chat, unless it is far over the context and will not be truncated."""
        tokenizer = self.tokenizer if template is None else self._tokenizer_with(read_template(template))
        require_template(tokenizer)
        images = self.images
        read_image = images.reader(self.limits.longest) if isinstance(images, ImageInputs) else lambda _: None
        return Chat(tokenizer, messages, tools, template_kwargs, self._length_guard, read_image, truncation)

    def chat_tokens(
        self,
        messages: Any,
        tools: Any,
        template_kwargs: Mapping[str, Any] | None,
        *,
        add_special_tokens: bool = False,
    ) -> list[int]:
        """Returns the tokens of a chat's prompt, with those of its images."""
        chat = self.chat(messages, tools, template_kwargs)
        before, after = self._special_tokens if add_special_tokens else ([], [])
        return before + self.expand(chat.rendered(with_hints=False).tokens, chat.images).tokens + after

    def encode(
        self, text: str, *, add_special_tokens: bool, truncation: Truncation | None = None
    ) -> list[int]:
        """Tokenises a text. One that is far over the context is refused, or with a truncation shortened."""
        if truncation:
            text = self._length_guard.shortened(text, truncation)
        else:
            self._length_guard.check(text)
        # Of the library's methods, only those for batches release the GIL.
        return self.require_backend().encode_batch_fast([text], add_special_tokens=add_special_tokens)[0].ids

    def decode(self, tokens: list[int], *, skip_special_tokens: bool = False) -> str:
        return self.require_backend().decode_batch([tokens], skip_special_tokens)[0]

    def require_backend(self) -> Any:
        if self.tokenizer is None:
            raise ValueError("This checkpoint has no tokenizer, so it serves only token ids.")
        return self.tokenizer.backend_tokenizer

    def _reply_shape(
        self, prompt: str, continued: str | None, tools: Any, params: SamplingParams
    ) -> ReplyShape:
        if params.thinking_token_budget is not None and self.reply_format.reasoning is None:
            raise ValueError("thinking_token_budget needs a reasoning_parser, and none is in use.")
        if tools and self.reply_format.tool_calls is None and not self._warned_of_tools:
            self._warned_of_tools = True
            log.warning(
                "A chat has tools, but no tool_call_parser is in use, so calls stay in the content. "
                "If the model's chat template has no place for tools, the model does not see them at all."
            )
        return ReplyShape.of(self.reply_format, prompt, tools, params, continued)

    def _with_constraints(self, request: Request, shape: ReplyShape | None) -> Request:
        """Gives the request a masker, if it has a grammar, a thinking budget or a token filter."""
        params, end_tokens = request.params, self.end_tokens
        constraints = self.constraints.build(shape, params)
        if constraints and constraints.grammar and params.ignore_eos:
            raise ValueError("A constrained reply ends with its grammar, so ignore_eos does not go with it.")
        allowed, words = tuple(params.allowed_token_ids or ()), tuple(params.bad_words or ())
        new_masker: Callable[[], Masker]
        if allowed or words:
            token_filter = self._token_filter(allowed, words)
            new_masker = functools.partial(FilterMasker, token_filter, constraints, end_tokens)
        elif constraints:
            new_masker = functools.partial(TokenMasker, constraints)
        else:
            return request
        sampling = dataclasses.replace(request.sampling, masked=True)
        return dataclasses.replace(request, sampling=sampling, new_masker=new_masker)

    def _truncation(self, params: SamplingParams, adds_special: bool) -> Truncation | None:
        if (length := params.truncate_prompt_tokens) is None:
            return None
        if length > (longest := self.limits.longest):
            raise ValueError(
                f"truncate_prompt_tokens is {length:,}, which is more than the context of {longest:,}; "
                "-1 keeps as many as fit."
            )
        before, after = self._special_tokens if adds_special else ([], [])
        side = params.truncation_side or "left"
        return Truncation(longest - 1 if length == -1 else int(length), side, (len(before), len(after)))

    def _fitted(
        self,
        text: Any,
        tokens: list[int],
        images: list[Any],
        hints: SnapshotHints,
        truncation: Truncation | None,
    ) -> tuple[Any, ExpandedPrompt]:
        """Expands a prompt's images, and then truncates it. If it is cut, its text is too."""
        too_long = truncation is not None and len(tokens) > truncation.length
        if too_long and images and tokens.count(self.require_images().placeholder) < len(images):
            raise cuts_an_image()  # it was in the text that was never tokenised
        prompt = self.expand(tokens, images, hints)
        if truncation is None or len(prompt.tokens) <= truncation.length:
            return text, prompt
        prompt = truncation.cut(prompt)
        self.require_in_vocabulary("the prompt", prompt.tokens)
        has_text = text is not None and self.tokenizer is not None
        return self.decode(truncation.text_tokens(prompt.tokens)) if has_text else None, prompt

    def _prompt_tokens(self, text: Any, adds_special: bool, truncation: Truncation | None) -> list[int]:
        if not isinstance(text, str):
            raise ValueError(f"A prompt's text must be a string, not {type(text).__name__}.")
        if self.tokenizer is None:
            raise ValueError(
                'This checkpoint has no tokenizer, so prompts must be given as "prompt_token_ids".'
            )
        if not text:
            return []
        return self.encode(require_unicode(text), add_special_tokens=adds_special, truncation=truncation)

    def _checked_token_ids(self, tokens: Any, truncation: Truncation | None) -> list[int]:
        tokens = arrays.plain("prompt_token_ids", tokens)
        if not isinstance(tokens, Sequence) or isinstance(tokens, str | bytes):
            raise ValueError("prompt_token_ids must be a list of integers.")
        if truncation is None:
            self._require_room(len(tokens))
        if set(map(type, tokens)) <= {int}:
            return list(tokens)
        name = "Each of prompt_token_ids"
        return [checks.integer(name, arrays.plain(name, token)) for token in tokens]

    def _request(
        self,
        request_id: str,
        text: str | None,
        prompt: ExpandedPrompt,
        params: SamplingParams,
        salt: Any,
        clamp: bool,
    ) -> Request:
        checkpoint()
        tokens, images, hints = prompt
        if not tokens:
            raise ValueError("The prompt is empty.")
        if salt is not None and not (isinstance(salt, str) and salt):
            raise ValueError(f"cache_salt must be a non-empty string, not {salt!r}.")
        if params.stop_strings and self.tokenizer is None:
            raise ValueError("This checkpoint has no tokenizer, so it cannot look for stop strings.")
        self.require_in_vocabulary("the prompt", tokens)
        for name in "stop_token_ids", "logit_bias", "allowed_token_ids", "logprob_token_ids":
            self.require_in_vocabulary(name, getattr(params, name))
        sampling = self._sampling(len(tokens), params, clamp)
        images = tuple(dataclasses.replace(image, salt=salt) for image in images)
        backend = (
            self.tokenizer.backend_tokenizer if self.tokenizer is not None and params.detokenize else None
        )
        new_detokenizer = functools.partial(IncrementalDetokenizer, backend) if backend else None
        decode_token = functools.cache(lambda token: backend.decode([token], False) if backend else None)
        return Request(
            request_id, text, tokens, params, sampling, hints, salt, images, new_detokenizer, decode_token
        )

    def require_in_vocabulary(self, place: str, tokens: Any) -> None:
        size = self.limits.vocab_size
        for token in (min(tokens), max(tokens)) if tokens else ():
            if not 0 <= token < size:
                raise ValueError(
                    f"The token id {token} in {place} is outside the vocabulary, 0 to {size - 1}."
                )

    def _sampling(self, prompt_length: int, params: SamplingParams, clamp: bool) -> Sampling:
        sampler_fields = {
            name: default if (given := getattr(params, name)) is None else given
            for name, default in self.defaults.items()
        }
        if sampler_fields["temperature"] < _GREEDY_BELOW:
            sampler_fields["temperature"] = 0.0
        if not 0 < sampler_fields["top_k"] < self.limits.vocab_size:
            sampler_fields["top_k"] = 0
        end_tokens = () if params.ignore_eos else self.end_tokens
        stop_tokens = frozenset(params.stop_token_ids or ()).union(end_tokens)
        if len(stop_tokens) > MAX_STOP_TOKENS:
            raise ValueError(
                f"stop_token_ids and the model's end tokens must be at most {MAX_STOP_TOKENS} in all."
            )
        max_length = self._max_length(prompt_length, self.reply_length.allowed(params.max_tokens), clamp)
        return Sampling(
            prompt_length=prompt_length,
            min_length=min(prompt_length + params.min_tokens, max_length),
            max_length=max_length,
            logit_bias=tuple((params.logit_bias or {}).items()),
            seed=self.seeds.getrandbits(64) if params.seed is None else int(params.seed),
            stop_tokens=stop_tokens,
            logprobs=0 if params.logprob_token_ids else params.logprobs,
            logprob_tokens=tuple(map(int, params.logprob_token_ids or ())),
            **sampler_fields,
        )

    def _require_room(self, prompt_length: int) -> None:
        if prompt_length < (longest := self.limits.longest):
            return
        room = f"a context of {longest:,}"
        if longest < self.limits.context:
            room += ", which is all that the cache's pool holds; kv_cache_memory_bytes sets that"
        message = f"The prompt has {prompt_length:,} tokens, which leaves no room for a reply in {room}."
        raise ContextLengthError(message, prompt_length, longest)

    def _max_length(self, prompt_length: int, max_tokens: int | None, clamp: bool) -> int:
        """Returns the most tokens that the prompt and its reply may have together."""
        context, pool = self.limits.context, self.limits.pool
        self._require_room(prompt_length)
        wanted = pool if max_tokens is None else prompt_length + int(max_tokens)
        if clamp:
            wanted = min(wanted, pool)
        if (length := min(wanted, context)) > pool:
            raise ValueError(
                f"The prompt and its reply can reach {length:,} tokens, but the cache's pool holds {pool:,}; "
                "lower max_tokens or raise kv_cache_memory_bytes."
            )
        return length
