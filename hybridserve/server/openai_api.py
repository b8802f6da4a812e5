"""OpenAI's `/v1/chat/completions` and `/v1/completions`: their fields, and their replies' shapes.

A whole reply is rendered as a stream's only chunk would be, so the two cannot differ.
"""

import abc
import codecs
import dataclasses
import math
import time
import uuid
from collections.abc import Iterator
from typing import Any, ClassVar, Literal

import pydantic

from hybridserve import unsupported
from hybridserve.engine.output_processor import changed_replies
from hybridserve.engine.request import Request
from hybridserve.errors import about_prompt
from hybridserve.outputs import CompletionOutput, Logprob, RequestOutput
from hybridserve.sampling_params import FROM_CHECKPOINT, MAX_LOGPROBS, MAX_SAMPLES, SamplingParams
from hybridserve.server.errors import ApiError
from hybridserve.server.protocol import Body, Caller, Exchange, Json, Outputs, to_json
from hybridserve.text.detokenizer import TokenPieces
from hybridserve.text.events import CallArguments, CallStart, Finish, ReasoningDelta, ReplyEvent, TextDelta
from hybridserve.text.grammars.builder import may_constrain
from hybridserve.text.input_processor import InputProcessor

_SAMPLING_FIELDS = frozenset(field.name for field in dataclasses.fields(SamplingParams))
_NEAREST_COMPLETION_FIELD = {
    "max_completion_tokens": "max_tokens",
    "top_logprobs": "logprobs",
    "messages": "prompt",
}
_ERROR_TYPES = {401: "authentication_error", 429: "rate_limit_error"}
_LOGPROB_FLOOR = -9999.0
"""OpenAI's logprob for an impossible token. JSON has no infinity."""
_Utf8Decoder = codecs.getincrementaldecoder("utf-8")


class StreamOptions(pydantic.BaseModel):
    model_config = pydantic.ConfigDict(strict=True)

    include_usage: bool | None = False
    continuous_usage_stats: bool | None = False


class GenerationBody(Body):
    """The fields that both routes have."""

    passed_on = _SAMPLING_FIELDS

    n: int = pydantic.Field(1, ge=1, le=MAX_SAMPLES)
    logit_bias: dict[str, float] | None = None
    stream: bool = False
    stream_options: StreamOptions = StreamOptions()
    cache_salt: str | None = None
    priority: int = 0
    return_token_ids: bool = False
    return_tokens_as_token_ids: bool = False

    @classmethod
    def _refuse_or_ignore(cls, name: str, value: Any, known: set[str]) -> None:
        """Also refuses a field of the other route, unless it has its default there."""
        other = CompletionBody if issubclass(cls, ChatBody) else ChatBody
        if name in unsupported.NAMES or name not in other.model_fields:
            super()._refuse_or_ignore(name, value, known)
        elif value not in (other.model_fields[name].default, []):
            nearest = _NEAREST_COMPLETION_FIELD.get(name)
            hint = f"; the nearest here is {nearest}" if nearest else ""
            message = f"{name} is a field of {other.route}, not of {cls.route}{hint}."
            raise ApiError(400, message, param=name, code="unsupported_parameter")

    def sampling(self, **fields: Any) -> SamplingParams:
        values = {**FROM_CHECKPOINT, **(self.model_extra or {}), **fields, "n": self.n}
        if values.get("stop") == "":
            del values["stop"]
        if self.stream and "prompt_logprobs" in (self.model_extra or {}):
            raise ValueError(
                "prompt_logprobs cannot be streamed; a completion can stream echo with logprobs."
            )
        try:
            biases = {int(token): bias for token, bias in (self.logit_bias or {}).items()}
        except ValueError:
            raise ValueError("The keys of logit_bias must be token ids.") from None
        return SamplingParams(**values, logit_bias=biases or None)


class TemplatedBody(Body):
    """The fields that shape a chat's prompt."""

    tools: list[Any] | None = None
    chat_template_kwargs: dict[str, Any] = pydantic.Field(default={})
    reasoning_effort: Literal["none", "minimal", "low", "medium", "high", "xhigh", "max"] | None = None
    add_generation_prompt: bool | None = None
    continue_final_message: bool = False

    def template_kwargs(self, defaults: dict[str, Any]) -> dict[str, Any]:
        kwargs = dict(defaults)
        if self.reasoning_effort:
            thinks = self.reasoning_effort != "none"
            kwargs |= {"reasoning_effort": self.reasoning_effort, "enable_thinking": thinks}
        if self.continue_final_message:
            kwargs |= {"continue_final_message": True, "add_generation_prompt": False}
        if self.add_generation_prompt is not None:
            kwargs["add_generation_prompt"] = self.add_generation_prompt
        return kwargs | self.chat_template_kwargs


class ChatBody(GenerationBody, TemplatedBody):
    route = "/v1/chat/completions"

    messages: list[Any]
    max_tokens: int | None = None
    max_completion_tokens: int | None = pydantic.Field(None, ge=1)
    logprobs: bool = False
    top_logprobs: int = pydantic.Field(0, ge=0, le=MAX_LOGPROBS)
    include_reasoning: bool = True


class CompletionBody(GenerationBody):
    route = "/v1/completions"

    prompt: Any
    max_tokens: int | None = 16
    logprobs: int | None = None
    echo: bool = False
    add_special_tokens: bool = True


class OpenAIExchange(Exchange):
    """What the two routes share: `n` choices for each prompt, the chunks around them, and the usage."""

    id_prefix: ClassVar[str]
    whole_object: ClassVar[str]
    chunk_object: ClassVar[str]
    renderer_type: ClassVar[type["_ChoiceRenderer"]]
    body: GenerationBody

    def __init__(self, body: GenerationBody, model: str, params: SamplingParams, num_prompts: int) -> None:
        self.body, self.params, self.num_prompts = body, params, num_prompts
        self.streams, self.cache_salt = body.stream, body.cache_salt
        self.constrained = may_constrain(params, getattr(body, "tools", None))
        self._id = f"{self.id_prefix}-{uuid.uuid4().hex}"
        kind = self.chunk_object if body.stream else self.whole_object
        self._head = {"id": self._id, "object": kind, "created": int(time.time()), "model": model}
        self._outputs: Outputs = {}
        self._rendered: dict[int, list[CompletionOutput]] = {}

    def requests(self, processor: InputProcessor, params: list[SamplingParams]) -> list[Request]:
        requests = [self._request(processor, prompt, each) for prompt, each in enumerate(params)]
        try:
            requests = [processor.with_priority(request, self.body.priority) for request in requests]
        except ValueError as error:
            raise ApiError(400, str(error), param="priority") from None
        self._readers = list(map(processor.reader, requests))
        self._renderers = [
            self.renderer_type(index, self.body, self.params, processor.pieces)
            for index in range(self.num_prompts * self.body.n)
        ]
        return requests

    def whole(self, outputs: Outputs) -> Json:
        choices = list(self._render(dict(sorted(outputs.items()))))
        return {**self._head, "choices": choices, "usage": self._usage(), **self._prompt_fields()}

    def chunks(self, outputs: Outputs) -> Iterator[str]:
        options, first = self.body.stream_options, not self._outputs
        choices = list(self._render(outputs))  # all first, so that the usage sent with each counts them all
        usage = self._usage() if options.include_usage and options.continuous_usage_stats else None
        for choice in choices:
            chunk = {**self._head, "choices": [choice]}
            if options.include_usage:
                chunk["usage"] = usage
            if first:
                chunk, first = chunk | self._prompt_fields(), False
            yield _sse(chunk)

    def closing_chunks(self, error: ApiError | None) -> Iterator[str]:
        if error:
            yield _sse(self.error_body(error))
        elif self.body.stream_options.include_usage:
            yield _sse({**self._head, "choices": [], "usage": self._usage()})
        yield "data: [DONE]\n\n"

    @staticmethod
    def error_body(error: ApiError) -> Json:
        usual = "server_error" if error.status >= 500 else "invalid_request_error"
        kind = _ERROR_TYPES.get(error.status, usual)
        return {"error": {"message": str(error), "type": kind, "param": error.param, "code": error.code}}

    @abc.abstractmethod
    def _request(self, processor: InputProcessor, prompt: int, params: SamplingParams) -> Request: ...

    def _visible(self, output: RequestOutput) -> RequestOutput:
        """Returns the output as the client is to see it."""
        return output

    def _prompt_fields(self) -> Json:
        """Returns further fields for the first chunk."""
        return {}

    def _render(self, outputs: Outputs) -> Iterator[Json]:
        """Yields an entry of "choices" for each reply that has something to send."""
        for prompt, output in outputs.items():
            self._outputs[prompt] = output = self._visible(output)
            first = output.outputs[0]
            if output.prompt_logprobs is not None and not (first.token_ids or first.finish_reason):
                continue  # every choice starts with the prompt's logprobs, which the first sample computes
            changed = changed_replies(output.outputs, self._rendered.get(prompt, []))
            self._rendered[prompt] = output.outputs
            for reply in changed:
                renderer = self._renderers[prompt * self.body.n + reply.index]
                if choice := renderer.render(self._readers[prompt].events(reply), output, reply):
                    yield choice

    def _usage(self) -> Json:
        outputs = self._outputs.values()
        prompt = sum(len(output.prompt_token_ids) for output in outputs)
        completion = sum(len(reply.token_ids) for output in outputs for reply in output.outputs)
        reasoning = sum(each.finish.num_reasoning_tokens for each in self._renderers if each.finish)
        return {
            "prompt_tokens": prompt,
            "completion_tokens": completion,
            "total_tokens": prompt + completion,
            "prompt_tokens_details": {"cached_tokens": sum(output.num_cached_tokens for output in outputs)},
            "completion_tokens_details": {"reasoning_tokens": reasoning},
        }


class _ChoiceRenderer(abc.ABC):
    """Renders one reply's events as entries of "choices"."""

    def __init__(self, index: int, body: Any, params: SamplingParams, pieces: TokenPieces) -> None:
        self._index, self._body, self._params, self._pieces = index, body, params, pieces
        self._sent_tokens = 0
        self._started = self._called = False
        self.finish: Finish | None = None

    def render(self, events: list[ReplyEvent], output: RequestOutput, reply: CompletionOutput) -> Json | None:
        """Returns the next entry, or None if there is nothing to send yet."""
        finish = events[-1] if events and isinstance(events[-1], Finish) else None
        if self.finish or not (reply.token_ids or finish):
            return None
        tokens = reply.token_ids[self._sent_tokens :]
        shows_tokens = self._params.logprobs is not None or self._body.return_token_ids
        delta = self._delta(events)
        if self._started and not (delta or finish or (tokens and shows_tokens)):
            return None
        fields = self._fields(delta, tokens, output, reply) | {"index": self._index, "finish_reason": None}
        if finish:
            made_calls = self._called and finish.reason == "stop"
            fields["finish_reason"] = "tool_calls" if made_calls else finish.reason
            fields["stop_reason"] = finish.stop_reason
        if self._body.return_token_ids:
            fields["token_ids"] = tokens
        self._started, self.finish, self._sent_tokens = True, finish, len(reply.token_ids)
        return fields

    @abc.abstractmethod
    def _delta(self, events: list[ReplyEvent]) -> Json:
        """Renders the events. The result is empty if they add nothing that the client sees."""

    @abc.abstractmethod
    def _fields(self, delta: Json, tokens: list[int], output: RequestOutput, reply: CompletionOutput) -> Json:
        """Returns the route's fields, for that delta and the tokens that have not been sent."""

    def _name(self, token: int) -> str:
        return self._pieces.name(token, as_id=self._body.return_tokens_as_token_ids)


class _ChatRenderer(_ChoiceRenderer):
    _body: ChatBody
    _empty = True

    def _delta(self, events: list[ReplyEvent]) -> Json:
        reasoning = content = ""
        calls: dict[int, Json] = {}
        for event in events:
            match event:
                case TextDelta(text):
                    content += text
                case ReasoningDelta(text):
                    reasoning += text
                case CallStart(index, call_id, name):
                    function = {"name": name, "arguments": ""}
                    calls[index] = {"id": call_id, "type": "function", "function": function}
                    self._called = True
                case CallArguments(index, text):
                    calls.setdefault(index, {"function": {"arguments": ""}})["function"]["arguments"] += text
        self._empty = self._empty and not (reasoning or content or calls)
        delta: Json = {}
        if reasoning and self._body.include_reasoning:
            delta["reasoning_content"] = delta["reasoning"] = reasoning
        # Content is null beside reasoning or calls, and otherwise a string even if it is empty.
        if content or (self._empty and events and isinstance(events[-1], Finish)):
            delta["content"] = content
        if calls:
            indexed = [{"index": index, **call} for index, call in calls.items()]
            delta["tool_calls"] = indexed if self._body.stream else list(calls.values())
        return delta

    def _fields(self, delta: Json, tokens: list[int], output: RequestOutput, reply: CompletionOutput) -> Json:
        delta = delta if self._started else {"role": "assistant", **delta}
        logprobs = None
        if reply.logprobs is not None:
            entries = reply.logprobs[self._sent_tokens :]
            logprobs = {"content": list(map(self._logprob_entry, tokens, entries))}
        if self._body.stream:
            return {"delta": delta, "logprobs": logprobs}
        absent = dict.fromkeys(("content", "reasoning_content", "reasoning"))
        return {"message": absent | delta, "logprobs": logprobs}

    def _logprob_entry(self, token: int, entry: dict[int, Logprob]) -> Json:
        top = [self._token(*each) for each in _likeliest_first(entry)[: self._body.top_logprobs]]
        return self._token(token, finite(entry[token].logprob)) | {"top_logprobs": top}

    def _token(self, token: int, logprob: float) -> Json:
        return {"token": self._name(token), "logprob": logprob, "bytes": list(self._pieces.piece(token).data)}


class ChatExchange(OpenAIExchange):
    id_prefix, whole_object, chunk_object = "chatcmpl", "chat.completion", "chat.completion.chunk"
    body_type, renderer_type = ChatBody, _ChatRenderer
    body: ChatBody

    def __init__(self, body: ChatBody, caller: Caller) -> None:
        if body.top_logprobs and not body.logprobs:
            raise ValueError("top_logprobs needs logprobs to be true.")
        max_tokens = body.max_completion_tokens or body.max_tokens
        params = body.sampling(max_tokens=max_tokens, logprobs=body.top_logprobs if body.logprobs else None)
        super().__init__(body, caller.model, params, num_prompts=1)
        self.messages, self._template_kwargs = body.messages, body.template_kwargs(caller.template_defaults)

    def _request(self, processor: InputProcessor, prompt: int, params: SamplingParams) -> Request:
        chat, tools, variables = self.messages, self.body.tools, self._template_kwargs
        return processor.from_chat(self._id, chat, params, tools, variables, self.cache_salt, clamp=True)

    def _prompt_fields(self) -> Json:
        output = self._outputs[0]
        fields: Json = {"prompt_token_ids": output.prompt_token_ids} if self.body.return_token_ids else {}
        if output.prompt_logprobs is not None:
            fields["prompt_logprobs"] = _by_token_id(output.prompt_logprobs)
        return fields


class _CompletionRenderer(_ChoiceRenderer):
    _body: CompletionBody

    def __init__(self, index: int, body: CompletionBody, params: SamplingParams, pieces: TokenPieces) -> None:
        super().__init__(index, body, params, pieces)
        self._offset, self._decoder = 0, _Utf8Decoder("replace")

    def _delta(self, events: list[ReplyEvent]) -> Json:
        text = "".join(event.text for event in events if isinstance(event, TextDelta))
        return {"text": text} if text else {}

    def _fields(self, delta: Json, tokens: list[int], output: RequestOutput, reply: CompletionOutput) -> Json:
        body, text = self._body, delta.get("text", "")
        echoes = body.echo and not self._started
        fields: Json = {"text": (output.prompt or "") + text if echoes else text, "logprobs": None}
        if body.logprobs is not None:
            entries: list[Any] = (reply.logprobs or [])[self._sent_tokens :]
            offsets = self._prompt_offsets(output) if echoes else []
            offsets += map(self._reply_offset, tokens)
            if echoes:
                tokens, entries = output.prompt_token_ids + tokens, (output.prompt_logprobs or []) + entries
            fields["logprobs"] = self._logprobs(tokens, entries) | {"text_offset": offsets}
        if body.return_token_ids and not self._started:
            fields["prompt_token_ids"] = output.prompt_token_ids
        if "prompt_logprobs" in body.model_fields_set:
            fields["prompt_logprobs"] = _by_token_id(output.prompt_logprobs)
        return fields

    def _logprobs(self, tokens: list[int], entries: list[dict[int, Logprob] | None]) -> Json:
        pairs = zip(tokens, entries, strict=True)
        return {
            "tokens": list(map(self._name, tokens)),
            "token_logprobs": [entry and finite(entry[token].logprob) for token, entry in pairs],
            "top_logprobs": [entry and self._top(entry) for entry in entries],
        }

    def _top(self, entry: dict[int, Logprob]) -> dict[str, float]:
        top: dict[str, float] = {}
        for token, logprob in _likeliest_first(entry):
            top.setdefault(self._name(token), logprob)
        return top

    def _prompt_offsets(self, output: RequestOutput) -> list[int]:
        """Returns where each of the prompt's tokens starts in its text."""
        text, decoder = output.prompt or "", _Utf8Decoder("replace")
        offsets, offset = [], 0
        for token in output.prompt_token_ids:
            offsets.append(min(offset, len(text)))
            piece = self._pieces.piece(token)
            characters = decoder.decode(piece.data)
            if not text.startswith(characters, offset):  # the tokenizer added this token, or a space to it
                characters = "" if piece.special else characters.removeprefix(" ")
            offset += len(characters)
        self._offset = len(text)
        return offsets

    def _reply_offset(self, token: int) -> int:
        """Returns where the reply's next token starts in the text."""
        offset, piece = self._offset, self._pieces.piece(token)
        if not (piece.special and self._params.skip_special_tokens):
            self._offset += len(self._decoder.decode(piece.data))
        return offset


class CompletionExchange(OpenAIExchange):
    id_prefix, whole_object, chunk_object = "cmpl", "text_completion", "text_completion"
    body_type, renderer_type = CompletionBody, _CompletionRenderer
    body: CompletionBody

    def __init__(self, body: CompletionBody, caller: Caller) -> None:
        self._prompts = _prompt_list(body.prompt)
        # The engine always samples a token, which a request that only scores its prompt never sees.
        self._only_echoes = body.echo and body.max_tokens == 0
        fields: dict[str, Any] = {"max_tokens": 1 if self._only_echoes else body.max_tokens}
        if body.echo and body.logprobs is not None:
            fields["prompt_logprobs"] = body.logprobs
        params = body.sampling(logprobs=body.logprobs, **fields)
        super().__init__(body, caller.model, params, len(self._prompts))

    def _request(self, processor: InputProcessor, prompt: int, params: SamplingParams) -> Request:
        given = self._prompts[prompt]
        kind = "prompt" if isinstance(given, str) else "prompt_token_ids"
        fields = {kind: given, "cache_salt": self.cache_salt}
        try:
            if kind == "prompt" and not self.body.add_special_tokens:
                fields["prompt_token_ids"] = processor.encode(given, add_special_tokens=False)
            request = processor.from_prompt(f"{self._id}-{prompt}", fields, params, clamp=True)
        except ValueError as error:
            raise about_prompt(error, prompt, self.num_prompts) from None
        if self.body.echo and request.prompt is None and processor.tokenizer is not None:
            return dataclasses.replace(request, prompt=processor.decode(request.tokens))
        return request

    def _visible(self, output: RequestOutput) -> RequestOutput:
        if not self._only_echoes:
            return output
        nothing: Json = {"text": "", "token_ids": [], "logprobs": [], "stop_reason": None}
        replies = [
            dataclasses.replace(reply, **nothing, finish_reason=reply.finish_reason and "length")
            for reply in output.outputs
        ]
        return dataclasses.replace(output, outputs=replies)


def _prompt_list(prompt: Any) -> list[Any]:
    if isinstance(prompt, str):
        return [prompt]
    if not isinstance(prompt, list) or not prompt:
        raise ValueError("prompt must be a string, a list of token ids, or a non-empty list of either.")
    return prompt if isinstance(prompt[0], str | list) else [prompt]


def _sse(chunk: Json) -> str:
    return f"data: {to_json(chunk)}\n\n"


def finite(logprob: float) -> float:
    return max(logprob, _LOGPROB_FLOOR) if math.isfinite(logprob) else _LOGPROB_FLOOR


def _likeliest_first(entry: dict[int, Logprob]) -> list[tuple[int, float]]:
    return sorted(((token, finite(each.logprob)) for token, each in entry.items()), key=lambda pair: -pair[1])


def _by_token_id(entries: list[dict[int, Logprob] | None] | None) -> list[Any] | None:
    """Returns `prompt_logprobs` in vLLM's form."""
    return entries and [
        entry and {token: vars(each) | {"logprob": finite(each.logprob)} for token, each in entry.items()}
        for entry in entries
    ]
