"""Checks and tokenises a prompt or a chat, and builds the engine's `Request` for it."""

import copy
import dataclasses
import functools
import random
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from hybridserve.cache.allocation import SnapshotHints
from hybridserve.engine.request import Request
from hybridserve.errors import ContextLengthError
from hybridserve.runner.batch import Sampling
from hybridserve.sampling_params import MAX_STOP_TOKENS, SamplingParams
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
from hybridserve.utils import checks
from hybridserve.utils.cancellation import checkpoint
from hybridserve.utils.console import log

type Prompt = str | Mapping[str, Any]
"""Text, or a dict with "prompt" or "prompt_token_ids", and perhaps "multi_modal_data" and "cache_salt"."""

_PROMPT_FIELDS = "prompt", "prompt_token_ids", "multi_modal_data", "cache_salt"
_GREEDY_BELOW = 1e-5
_NO_HINTS = SnapshotHints()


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

    def from_prompt(
        self, request_id: str, prompt: Prompt, params: SamplingParams, *, clamp: bool = False
    ) -> Request:
        """Builds the request for a raw prompt.

        With `clamp`, a `max_tokens` that the page pool cannot hold is lowered, rather than refused.
        """
        fields = {"prompt": prompt} if isinstance(prompt, str) else prompt
        if not isinstance(fields, Mapping) or not ("prompt" in fields or "prompt_token_ids" in fields):
            raise ValueError('A prompt must be a string, or a dict with "prompt" or "prompt_token_ids".')
        checks.known_names("prompt field", fields, _PROMPT_FIELDS)
        text = fields.get("prompt")
        if "prompt_token_ids" in fields:
            tokens = self._checked_token_ids(fields["prompt_token_ids"])
        else:
            tokens = self._prompt_tokens(text)
        expanded = self.expand(tokens, images_in(fields.get("multi_modal_data")))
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
    ) -> Request:
        """Builds the request for a chat. `clamp` is as in `from_prompt`.

        The template lists `tools`. Where messages add or remove some, the reply may call `callable_tools`.
        """
        chat = self.chat(messages, tools, template_kwargs)
        fits = chat.length < self.limits.longest  # finding snapshot hints renders it several times more
        text, tokens, hints = chat.rendered(with_hints=self.wants_hints and fits)
        expanded = self.expand(tokens, chat.images, hints)
        request = self._request(request_id, text, expanded, params, salt, clamp)
        callable_tools = tools if callable_tools is None else callable_tools
        shape = self._reply_shape(text, chat.continued, callable_tools, request.params)
        new_detokenizer = functools.partial(IncrementalDetokenizer, self.require_backend(), shape=shape)
        request = dataclasses.replace(request, new_detokenizer=new_detokenizer)
        return ChatRequest(**vars(self._with_constraints(request, shape)), shape=shape)

    def with_priority(self, request: Request, priority: Any) -> Request:
        """Gives a request its priority. As in vLLM, only the priority policy takes one other than 0."""
        if not (priority := checks.integer("priority", priority)):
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

    def chat(self, messages: Any, tools: Any, template_kwargs: Mapping[str, Any] | None) -> Chat:
        """Renders and tokenises a chat, unless it is far over the context."""
        require_template(self.tokenizer)
        images = self.images
        read_image = images.reader(self.limits.longest) if isinstance(images, ImageInputs) else lambda _: None
        return Chat(self.tokenizer, messages, tools, template_kwargs, self._length_guard, read_image)

    def chat_tokens(self, messages: Any, tools: Any, template_kwargs: Mapping[str, Any] | None) -> list[int]:
        """Returns the tokens of a chat's prompt, with those of its images."""
        chat = self.chat(messages, tools, template_kwargs)
        return self.expand(chat.rendered(with_hints=False).tokens, chat.images).tokens

    def encode(self, text: str, *, add_special_tokens: bool) -> list[int]:
        """Tokenises a text, unless it is far over the context."""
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
            log.warning("A chat has tools, but no tool_call_parser is in use, so calls stay in the content.")
        return ReplyShape.of(self.reply_format, prompt, tools, params, continued)

    def _with_constraints(self, request: Request, shape: ReplyShape | None) -> Request:
        """Gives the request a token masker, if it has a grammar or a thinking budget."""
        if (constraints := self.constraints.build(shape, request.params)) is None:
            return request
        if constraints.grammar and request.params.ignore_eos:
            raise ValueError("A constrained reply ends with its grammar, so ignore_eos does not go with it.")
        sampling = dataclasses.replace(request.sampling, masked=True)
        new_masker = functools.partial(TokenMasker, constraints)
        return dataclasses.replace(request, sampling=sampling, new_masker=new_masker)

    def _prompt_tokens(self, text: Any) -> list[int]:
        if not isinstance(text, str):
            raise ValueError(f"A prompt's text must be a string, not {type(text).__name__}.")
        if self.tokenizer is None:
            raise ValueError(
                'This checkpoint has no tokenizer, so prompts must be given as "prompt_token_ids".'
            )
        return self.encode(require_unicode(text), add_special_tokens=True) if text else []

    def _checked_token_ids(self, tokens: Any) -> list[int]:
        tokens = tokens.tolist() if isinstance(tokens, np.ndarray) else tokens
        if not isinstance(tokens, Sequence) or isinstance(tokens, str | bytes):
            raise ValueError("prompt_token_ids must be a list of integers.")
        self._require_room(len(tokens))
        if set(map(type, tokens)) <= {int}:
            return list(tokens)
        return [checks.integer("Each of prompt_token_ids", token) for token in tokens]

    def _request(
        self, request_id: str, text: str | None, prompt: ExpandedPrompt, params: Any, salt: Any, clamp: bool
    ) -> Request:
        checkpoint()
        tokens, images, hints = prompt
        if not isinstance(params, SamplingParams):
            raise ValueError(f"Sampling parameters must be a SamplingParams, not {type(params).__name__}.")
        params.check()
        # The formats can be large, and a call's prompts share them. They are read only to find the grammar.
        formats = params.response_format, params.structured_outputs
        params = copy.deepcopy(params, {id(each): each for each in formats})
        if not tokens:
            raise ValueError("The prompt is empty.")
        if salt is not None and not (isinstance(salt, str) and salt):
            raise ValueError(f"cache_salt must be a non-empty string, not {salt!r}.")
        if params.stop_strings and self.tokenizer is None:
            raise ValueError("This checkpoint has no tokenizer, so it cannot look for stop strings.")
        self.require_in_vocabulary("the prompt", tokens)
        self.require_in_vocabulary("stop_token_ids", params.stop_token_ids)
        self.require_in_vocabulary("logit_bias", params.logit_bias)
        sampling = self._sampling(len(tokens), params, clamp)
        images = tuple(dataclasses.replace(image, salt=salt) for image in images)
        backend = None if self.tokenizer is None else self.tokenizer.backend_tokenizer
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
            logprobs=params.logprobs,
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
